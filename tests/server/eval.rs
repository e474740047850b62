//! `sgr-serve eval`, against the real server and against a mock that returns invalid responses.

use std::process::Command;

use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::tiny_model::TinyModel;

struct EvalResult {
    succeeded: bool,
    /// With consecutive spaces collapsed.
    printed: String,
    records: Vec<Value>,
}

fn run_eval(cases: &str, schema: &Value, flags: &[&str]) -> EvalResult {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("cases.jsonl"), cases).unwrap();
    std::fs::write(directory.path().join("schema.json"), schema.to_string()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_sgr-serve"));
    command.current_dir(&directory).args([
        "eval",
        "cases.jsonl",
        "--schema",
        "schema.json",
        "--output",
        "out.jsonl",
    ]);
    let output = command.args(flags).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let records = std::fs::read_to_string(directory.path().join("out.jsonl")).unwrap_or_default();
    EvalResult {
        succeeded: output.status.success(),
        printed: Vec::from_iter(printed.split(' ').filter(|word| !word.is_empty())).join(" "),
        records: records.lines().map(|line| line.parse().unwrap()).collect(),
    }
}

fn format_case(message: &str, expected: Value) -> String {
    format!("{}\r\n", json!({"messages": [{"role": "user", "content": message}], "expected": expected}))
}

#[test]
fn each_outcome_is_counted_separately() {
    // The mock echoes the message. A leading `!` makes its finish reason `length`.
    let echo_handler = async |Json(request): Json<Value>| {
        let message = request["messages"][0]["content"].as_str().unwrap();
        let (content, reason) = message.strip_prefix('!').map_or((message, "stop"), |rest| (rest, "length"));
        let choices = json!([{"message": {"content": content}, "finish_reason": reason}]);
        let response = json!({"choices": choices, "usage": {"prompt_tokens": 10, "completion_tokens": 3}});
        (if message == "fail" { StatusCode::BAD_GATEWAY } else { StatusCode::OK }, Json(response))
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(
        axum::serve(listener, Router::new().route("/v1/chat/completions", post(echo_handler))).into_future(),
    );

    let schema =
        json!({"type": "object", "properties": {"label": {"enum": ["a", "b"]}, "n": {"type": "number"}}});
    let (a, b) = (r#"{"label": "a", "n": 1.0}"#, r#"{"label": "b"}"#);
    let outputs = [a, a, b, "{}", r#"{"label": "c"}"#, "prose", &format!("!{a}"), "fail"];
    let cases = outputs.map(|response| format_case(response, json!({"/label": "a", "/n": 1}))).concat()
        + "\n"
        + &format_case(b, json!({"/label": "b"}));
    let result = run_eval(&format!("\u{feff}{cases}"), &schema, &["--url", &url, "--model", "echo"]);
    for expected_text in [
        "Cases 9\nRight 3\nWrong values 2\nSchema failures 2\nIncomplete outputs 1\nRequest errors 1\n",
        "/label 3 2 4 33.3% 12.1% to 64.6%\n/n 2 2 4 25.0% 7.1% to 59.1%\n",
        "actual \"a\" \"b\" (absent)\n\"a\" 2 1 1\n\"b\" 0 1 0\n\nTokens 80 in prompts, 24 in outputs",
        "1 of 9 requests failed, such as line 8",
    ] {
        assert!(result.printed.contains(expected_text), "{expected_text} in {}", result.printed);
    }
    let last = result.records.iter().find(|record| record["line"] == 10).unwrap();
    assert!(!result.succeeded && result.records.len() == 9 && last["value"]["label"] == "b");
}

#[test]
fn eval_sends_api_key_and_extra_body() {
    let server = TinyModel::new().start_server(&["--api-key", "secret"]);
    let extra = r#"{"structured_outputs": {"field_report": true}}"#;
    let flags = ["--url", &format!("{}/v1/", server.url), "--api-key", "secret", "--extra-body", extra];
    let cases = format_case("Hi", json!({"/0": true})).repeat(3);
    let result = run_eval(&cases, &json!({"const": [true]}), &flags);
    assert!(
        result.succeeded && result.printed.contains("/0 3 0 0 100.0% 43.8% to 100.0%"),
        "{}",
        result.printed
    );
    assert_eq!(result.records[2]["choice"]["field_report"][0]["pointer"], "/0");
    assert!(run_eval(&cases, &json!({}), &flags[..2]).printed.contains("401"));
}

#[test]
fn invalid_case_line_is_reported_before_any_request() {
    for (line, expected_text) in [
        ("{\"messages\": [", "it is not JSON"),
        ("{\"messages\": [{}]}", "missing field `expected`"),
        (&format_case("Hi", json!({"label": 1})), "such as \"/label\""),
    ] {
        let result = run_eval(&format!("{}\n{line}", format_case("Hi", json!({}))), &json!({}), &[]);
        assert!(
            !result.succeeded
                && result.printed.contains("cases.jsonl, line 3: ")
                && result.printed.contains(expected_text),
            "{}",
            result.printed
        );
    }
}
