//! Schema-guided chat completions from an OpenAI-compatible server.

use std::time::Duration;

use reqwest::blocking::RequestBuilder;
use reqwest::{StatusCode, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::schemas::build_schema;

const MAX_TOKENS: u32 = 1024;
/// Long enough for a 7B model on a CPU.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Text from the server is shown with `{:?}`, which escapes line breaks and terminal controls.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no response from the server (start sgr-serve, or give its address with --url)")]
    Unreachable(#[from] reqwest::Error),
    #[error("{url} returned {status}: {message:?}")]
    Status { url: Url, status: StatusCode, message: String },
    #[error("the server lists no model")]
    NoModel,
    #[error("the model refused: {0:?}")]
    ModelRefusal(String),
    #[error("the output is incomplete: its finish_reason is {0:?}, not \"stop\"")]
    Incomplete(String),
    #[error("the output is empty")]
    Empty,
    #[error("the response does not match the expected type: {0:?}")]
    Malformed(String),
}

pub struct Prompt {
    pub instructions: &'static str,
    /// Few-shot examples: each input with its expected JSON output.
    pub examples: Vec<(&'static str, Value)>,
    pub input: String,
}

pub struct Client {
    http_client: reqwest::blocking::Client,
    base_url: String,
    model: String,
}

impl Client {
    /// Connects to the first model that the server lists.
    pub fn connect_to_server(url: &Url) -> Result<Self, ClientError> {
        // The server is self-hosted: customer data must not pass through a web proxy.
        let http_client = reqwest::blocking::Client::builder().no_proxy().timeout(TIMEOUT).build()?;
        let base_url = url.as_str().trim_end_matches('/').to_owned();
        let models: ModelList = send_request(http_client.get(format!("{base_url}/models")))?;
        let model = models.data.into_iter().next().ok_or(ClientError::NoModel)?.id;
        Ok(Self { http_client, base_url, model })
    }

    /// Requests a `T`, and returns it only if `finish_reason` is `stop`.
    pub fn request_structured_output<T: JsonSchema + DeserializeOwned>(
        &self,
        prompt: &Prompt,
    ) -> Result<T, ClientError> {
        // The server enforces the schema but does not show it to the model.
        let schema = build_schema::<T>();
        let system_prompt =
            format!("{}\n\nReply with JSON that follows this schema:\n{schema}", prompt.instructions);
        let mut messages = vec![build_message("system", &system_prompt)];
        for (input, output) in &prompt.examples {
            messages.extend([build_message("user", input), build_message("assistant", &output.to_string())]);
        }
        messages.push(build_message("user", &prompt.input));

        let request = self.http_client.post(format!("{}/chat/completions", self.base_url)).json(&json!({
            "model": self.model,
            "messages": messages,
            "temperature": 0,
            "max_tokens": MAX_TOKENS,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": T::schema_name(), "schema": schema},
            },
        }));
        parse_json(&send_request::<Completion>(request)?.into_finished_text()?)
    }
}

fn build_message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn send_request<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, ClientError> {
    let response = request.send()?;
    let (url, status) = (response.url().clone(), response.status());
    let body = response.text()?;
    if !status.is_success() {
        let message = parse_json::<ErrorResponse>(&body).map_or(body, |response| response.error.message);
        return Err(ClientError::Status { url, status, message });
    }
    parse_json(&body)
}

fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, ClientError> {
    serde_json::from_str(text).map_err(|error| ClientError::Malformed(error.to_string()))
}

#[derive(Deserialize)]
struct ModelList {
    data: Vec<Model>,
}

#[derive(Deserialize)]
struct Model {
    id: String,
}

#[derive(Deserialize)]
struct ErrorResponse {
    error: ErrorDetail,
}

#[derive(Deserialize)]
struct ErrorDetail {
    message: String,
}

#[derive(Deserialize)]
struct Completion {
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    message: AssistantMessage,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct AssistantMessage {
    content: Option<String>,
    refusal: Option<String>,
}

impl Completion {
    /// Checks `refusal` and `finish_reason` first, since a truncated output may still parse.
    fn into_finished_text(self) -> Result<String, ClientError> {
        let Choice { message, finish_reason } = self.choices.into_iter().next().ok_or(ClientError::Empty)?;
        if let Some(refusal) = message.refusal {
            return Err(ClientError::ModelRefusal(refusal));
        }
        if finish_reason.as_deref() != Some("stop") {
            return Err(ClientError::Incomplete(finish_reason.unwrap_or_default()));
        }
        message.content.filter(|text| !text.trim().is_empty()).ok_or(ClientError::Empty)
    }
}
