//! Request helpers, and assertions on responses.

use std::sync::LazyLock;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use serde_json::{Value, json};

use crate::support::Server;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";

pub static HTTP: LazyLock<Client> =
    LazyLock::new(|| Client::builder().no_proxy().timeout(Duration::from_secs(300)).build().unwrap());

impl Server {
    pub fn send_get(&self, path: &str) -> Response {
        HTTP.get(format!("{}{path}", self.url)).send().unwrap()
    }

    pub fn send_post(&self, path: &str, body: &Value) -> Response {
        HTTP.post(format!("{}{path}", self.url)).json(body).send().unwrap()
    }

    /// The JSON response to a request that must succeed.
    #[track_caller]
    pub fn post_json(&self, path: &str, body: &Value) -> Value {
        let response = self.send_post(path, body);
        assert_eq!(response.status(), 200, "{body}: {}", response.text().unwrap());
        response.json().unwrap()
    }

    /// The prompt of a chat request to the tiny model, with `|` for each special token.
    pub fn render_prompt(&self, body: &Value) -> String {
        let tokens: Vec<u32> =
            serde_json::from_value(self.post_json("/tokenize", body)["tokens"].take()).unwrap();
        let tokens =
            Vec::from_iter(tokens.into_iter().map(|token| if token >= 262 { b'|'.into() } else { token }));
        self.post_json("/detokenize", &json!({"tokens": tokens}))["prompt"].as_str().unwrap().to_owned()
    }

    /// The chunks of a streamed response.
    #[track_caller]
    pub fn post_stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let response = self.send_post(path, &merge_fields(body, json!({"stream": true})));
        assert_eq!(response.status(), 200, "{body}: {}", response.text().unwrap());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let text = response.text().unwrap();
        let events =
            text.strip_suffix("data: [DONE]\n\n").expect("the stream is closed").split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }
}

/// `body` with `fields` added or replaced.
pub fn merge_fields(body: &Value, fields: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// A chat request with one message.
pub fn build_chat_request(message: &str, fields: Value) -> Value {
    merge_fields(&json!({"messages": [{"role": "user", "content": message}]}), fields)
}

/// The text of the first choice in a response or a chunk, from either endpoint.
pub fn get_choice_text(response: &Value) -> &str {
    let choice = &response["choices"][0];
    let candidates = [&choice["message"]["content"], &choice["delta"]["content"], &choice["text"]];
    candidates.into_iter().find_map(Value::as_str).unwrap_or_else(|| panic!("no text in {response}"))
}

pub fn get_finish_reason(response: &Value) -> &Value {
    &response["choices"][0]["finish_reason"]
}

/// The JSON value in a response, which must be complete and satisfy `schema`.
#[track_caller]
pub fn parse_valid_value(response: &Value, schema: &Value) -> Value {
    assert_eq!(get_finish_reason(response), "stop", "{response}");
    let value =
        serde_json::from_str(get_choice_text(response)).unwrap_or_else(|error| panic!("{error}: {response}"));
    assert!(jsonschema::is_valid(schema, &value), "{value} does not satisfy {schema}");
    value
}

/// Calls `job` with each of `0..count`, each on its own thread.
pub fn run_concurrently<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let job = &job;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || job(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

impl Server {
    #[track_caller]
    pub fn get_counter(&self, name: &str) -> f64 {
        self.get_metric(&format!("{name}_total"))
    }

    /// The metric's sum over all label values.
    #[track_caller]
    pub fn get_metric(&self, name: &str) -> f64 {
        let metrics = self.send_get("/metrics").text().unwrap();
        let lines = metrics.lines().filter(|line| line.split([' ', '{']).next() == Some(name));
        let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap());
        values.reduce(|sum: f64, value| sum + value).unwrap_or_else(|| panic!("no {name} in {metrics}"))
    }

    pub fn wait_for_metric(&self, name: &str, value: f64) {
        let start_time = std::time::Instant::now();
        while self.get_metric(name) != value {
            assert!(
                start_time.elapsed() < Duration::from_secs(60),
                "{name} stays at {}",
                self.get_metric(name)
            );
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
