//! Overload, shutdown, logs, metrics and CORS.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::client::*;
use crate::support::Server;
use crate::tiny_model::{MAX_MODEL_LEN, TinyModel};

const RUNNING: &str = "vllm:num_requests_running";
const WAITING: &str = "vllm:num_requests_waiting";

/// A server whose context is so long that an unbounded request never finishes during a test.
fn start_long_context_server(flags: &[&str]) -> Server {
    let model = TinyModel::new();
    model.set_json_fields("config.json", json!({"max_position_embeddings": 1024 * MAX_MODEL_LEN}));
    model.start_server(&[&["--kv-cache-memory-bytes", "1G"], flags].concat())
}

fn build_unbounded_request(stream: bool) -> Value {
    build_chat_request("Hi", json!({"ignore_eos": true, "stream": stream}))
}

/// Sends a request except for its last `withheld_byte_count` bytes, and reads nothing.
fn open_connection(server: &Server, body: &Value, withheld_byte_count: usize) -> TcpStream {
    let (mut socket, body) = (TcpStream::connect(&server.url["http://".len()..]).unwrap(), body.to_string());
    let request =
        format!("POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(&request.as_bytes()[..request.len() - withheld_byte_count]).unwrap();
    socket
}

fn read_log_line(server: &Server) -> String {
    server.log_receiver.lock().unwrap().recv_timeout(Duration::from_secs(60)).unwrap()
}

#[test]
fn full_queue_returns_429_until_client_disconnects() {
    let server = start_long_context_server(&["--max-num-seqs", "1", "--max-num-queued-reqs", "2"]);
    for stream in [false, true] {
        let running = open_connection(&server, &build_unbounded_request(stream), 0);
        server.wait_for_metric(RUNNING, 1.0);
        let waiting = open_connection(&server, &build_unbounded_request(stream), 0);
        server.wait_for_metric(WAITING, 1.0);
        let rejected = server.send_post(CHAT, &build_unbounded_request(stream));
        assert_eq!(
            (rejected.status().as_u16(), rejected.headers()["retry-after"].to_str().unwrap()),
            (429, "1")
        );
        assert!(rejected.text().unwrap().contains("2 requests are running or waiting"));
        assert!(server.get_metric("vllm:kv_cache_usage_perc") > 0.0);

        drop(waiting);
        server.wait_for_metric(WAITING, 0.0);
        drop(running);
        server.wait_for_metric("vllm:kv_cache_usage_perc", 0.0);
    }
    let get_status_for_n = |n: usize| {
        server.send_post(CHAT, &build_chat_request("Hi", json!({"n": n, "max_tokens": 1}))).status().as_u16()
    };
    assert_eq!([get_status_for_n(2), get_status_for_n(3)], [200, 400]);
}

#[test]
fn stalled_clients_do_not_block_other_requests() {
    let server = start_long_context_server(&[]);
    let large_output_body = merge_fields(
        &build_unbounded_request(true),
        json!({"logprobs": true, "top_logprobs": 20, "max_tokens": 6000}),
    );
    let _stalled_reader = open_connection(&server, &large_output_body, 0);
    let _stalled_writers = Vec::from_iter(
        (0..40).map(|index| open_connection(&server, &build_unbounded_request(false), 1 + 2 * index)),
    );
    server.wait_for_metric("vllm:generation_tokens_total", 6000.0);
    server.post_json(CHAT, &build_chat_request("Hi", json!({"max_tokens": 2})));
}

#[test]
fn stalled_reader_of_a_field_report_releases_its_permits() {
    let server = start_long_context_server(&["--max-num-seqs", "4", "--max-num-queued-reqs", "4"]);
    let constraint = json!({"json": {"type": "string", "minLength": 5000}, "field_report": true});
    let fields = json!({
        "stream": true, "n": 4, "logprobs": true, "top_logprobs": 20, "max_tokens": 2000,
        "structured_outputs": constraint,
    });
    let _stalled_reader = open_connection(&server, &build_chat_request("Hi", fields), 0);
    server.wait_for_metric("vllm:generation_tokens_total", 8000.0);
    let body = build_chat_request("Hi", json!({"n": 4, "max_tokens": 1}));
    let deadline = Instant::now() + Duration::from_secs(60);
    while !server.send_post(CHAT, &body).status().is_success() {
        assert!(Instant::now() < deadline, "the permits were not released");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn grammar_timeout_fails_only_its_own_request() {
    let server = TinyModel::new().start_server(&[]);
    let rules = String::from_iter(
        (0..2000).map(|n| format!("r{n} ::= r{} root | root r{} | [a-z]\n", (n + 1) % 2000, (n + 7) % 2000)),
    );
    let expensive_body = build_chat_request(
        "Hi",
        json!({"guided_grammar": format!("root ::= r0\n{rules}"), "ignore_eos": true}),
    );
    let responses = run_concurrently(2, |index| {
        server.send_post(
            CHAT,
            &if index == 0 { expensive_body.clone() } else { build_chat_request("Hi", json!({})) },
        )
    });
    assert_eq!(Vec::from_iter(responses.iter().map(|response| response.status().as_u16())), [400, 200]);
    assert!(responses.into_iter().next().unwrap().text().unwrap().contains("remove the ambiguity"));
}

#[test]
fn concurrent_slow_constraint_is_compiled_once() {
    let server = TinyModel::new().start_server(&[]);
    let body = build_chat_request("Hi", json!({"guided_regex": "[ab]*a[ab]{13}", "max_tokens": 1}));
    run_concurrently(4, |_| server.post_json(CHAT, &body));
    assert_eq!(server.get_counter("sgr_compiles"), 1.0);
}

#[test]
fn sigterm_drains_requests_within_shutdown_timeout() {
    for (shutdown_timeout, max_tokens, expects_completion) in
        [("600", json!(3000), true), ("0", Value::Null, false)]
    {
        let mut server = start_long_context_server(&["--shutdown-timeout", shutdown_timeout]);
        let mut stream = BufReader::new(server.send_post(
            CHAT,
            &merge_fields(&build_unbounded_request(true), json!({"max_tokens": max_tokens})),
        ));
        let mut text = String::new();
        stream.read_line(&mut text).unwrap();
        kill_process(Pid::from_child(&server.child), Signal::TERM).unwrap();
        while !read_log_line(&server).contains("shutting down") {}
        assert!(TcpStream::connect(&server.url["http://".len()..]).is_err());

        let _ = stream.read_to_string(&mut text);
        assert_eq!(text.ends_with("data: [DONE]\n\n"), expects_completion);
        assert!(server.child.wait().unwrap().success());
    }
}

#[test]
fn access_log_has_request_id_and_no_request_text() {
    let server = Server::from_command(
        TinyModel::new().build_command().args(["--api-key", "a", "SECRET"]).env("RUST_LOG", "info"),
    )
    .unwrap();
    let send_and_read_log = |path: &str, id: &str, body: Value| {
        let request =
            HTTP.post(format!("{}{path}", server.url)).bearer_auth("SECRET").header("x-request-id", id);
        let response = request.json(&body).send().unwrap();
        let id = response.headers()["x-request-id"].to_str().unwrap().to_owned();
        let (text, line) = (response.text().unwrap(), read_log_line(&server));
        assert!(
            line.contains(&format!("request id={id} method=POST ")) && !line.contains("SECRET"),
            "{line}"
        );
        (id, text, line)
    };
    for stream in [false, true] {
        let body = build_chat_request(
            "SECRET",
            json!({"guided_choice": ["SECRET"], "stream": stream, "cache_salt": stream.to_string()}),
        );
        let (id, text, line) = send_and_read_log(CHAT, "trace-1", body);
        let expected_fields = "route=/v1/chat/completions status=200 key=1 prompt_tokens=25 cached_tokens=0 completion_tokens=6 finish=stop";
        assert!(
            id == "trace-1" && text.contains("chatcmpl-trace-1") && line.contains(expected_fields),
            "{line}"
        );
    }
    assert!(
        send_and_read_log(CHAT, "a SECRET=1", build_chat_request("Hi", json!({"seed": "SECRET"})))
            .2
            .contains("status=400")
    );
    assert!(send_and_read_log("/SECRET?SECRET", "", json!({})).2.contains("route=unknown status=404"));
    assert!(!server.send_get("/metrics").text().unwrap().contains("SECRET"));
}

#[test]
fn metrics_use_vllm_names_and_labels() {
    let server = TinyModel::new().start_server(&["--no-drafting"]);
    server.post_json(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 4, "ignore_eos": true}));
    server.post_json(
        COMPLETIONS,
        &json!({"prompt": "abc", "logit_bias": {"97": 100}, "stop": "a", "max_tokens": 1}),
    );
    for (name, value) in [
        ("prompt_tokens_total", 6.0),
        ("generation_tokens_total", 5.0),
        ("request_success_total", 2.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("inter_token_latency_seconds_count", 3.0),
        ("e2e_request_latency_seconds_count", 2.0),
        ("num_requests_running", 0.0),
    ] {
        server.wait_for_metric(&format!("vllm:{name}"), value);
    }
    let line = r#"vllm:request_success_total{engine="0",model_name="tiny",finished_reason="stop"} 1"#;
    assert!(server.send_get("/metrics").text().unwrap().contains(line));
}

#[test]
fn cors_permits_only_allowed_origins() {
    let allowed_origin = "https://app.example.com";
    let send_preflight_and_post = |server: &Server, origin: &str| {
        [Method::OPTIONS, Method::POST].map(|method| {
            let request = HTTP.request(method, format!("{}/tokenize", server.url)).header("origin", origin);
            let response = request
                .header("access-control-request-method", "POST")
                .body(r#"{"prompt": "a"}"#)
                .send()
                .unwrap();
            (response.status().as_u16(), response.headers().contains_key("access-control-allow-origin"))
        })
    };
    let model = TinyModel::new();
    assert_eq!(
        send_preflight_and_post(&model.start_server(&[]), allowed_origin),
        [(405, false), (403, false)]
    );
    let server = model.start_server(&["--allowed-origins", r#"["https://APP.example.com/"]"#]);
    assert_eq!(send_preflight_and_post(&server, allowed_origin), [(200, true); 2]);
    assert_eq!(send_preflight_and_post(&server, "https://example.com"), [(200, false), (403, false)]);
    crate::startup::assert_exits(
        model.build_command().args(["--allowed-origins", "example.com"]),
        "is not an origin",
    );
}
