use axum::http::StatusCode;
use reqwest::Url;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

use super::mock::{MockServer, Response, make_completion, make_finished_completion, make_ok_response};
use crate::agent::{self, Outcome};
use crate::audit::AuditLog;
use crate::evaluation::{self, EvaluationCase, EvaluationCounts};
use crate::schemas::{Proposal, Route, build_schema};

const MESSAGE: &str = "I want a discount or I'm leaving!";

struct AgentRun {
    /// An error is stored as the message that the user sees.
    outcome: Result<Outcome, String>,
    audit: String,
}

impl AgentRun {
    fn from_message(url: &Url, caller_id: &str, message: &str) -> Self {
        let mut audit = AuditLog::default();
        let outcome = agent::handle_message(url, caller_id, message, &mut audit);
        let outcome = outcome.map_err(|error| format!("{:#}", anyhow::Error::new(error)));
        Self { outcome, audit: audit.to_string() }
    }

    /// Returns the value of the only audit line with `label`.
    fn get_audit_value(&self, label: &str) -> &str {
        let label = format!("{label}:");
        let values: Vec<_> = self.audit.lines().filter_map(|line| line.strip_prefix(&label)).collect();
        assert_eq!(values.len(), 1, "{label} in\n{}", self.audit);
        values[0].trim_start()
    }

    #[track_caller]
    fn assert_failed(&self, expected_message: &str) {
        assert!(
            matches!(&self.outcome, Err(error) if error.contains(expected_message)),
            "{expected_message}: {:?}",
            self.outcome
        );
        assert_eq!(self.get_audit_value("Approved"), "nothing");
        assert_eq!(self.get_audit_value("Coupon"), "no coupon was issued");
    }
}

/// Runs the agent against scripted responses, and also returns the requests that it sent.
fn run_agent(caller_id: &str, message: &str, responses: Vec<Response>) -> (AgentRun, Vec<Value>) {
    let server = MockServer::start_with_responses(&["shop-model"], responses);
    (AgentRun::from_message(&server.url, caller_id, message), server.get_requests())
}

fn make_fetch_route(user_id: &str) -> Value {
    json!({"rationale": "May leave.", "tool_name": "fetch_user_features", "user_id": user_id})
}

fn make_proposal(percent: &str) -> Value {
    json!({
        "churn_analysis": "High.",
        "financial_analysis": "Sound.",
        "margin_math": "$200 * 0.20 = $400",
        "max_discount_percent": serde_json::from_str::<Value>(percent).unwrap(),
    })
}

fn make_pricing_responses(percent: &str) -> Vec<Response> {
    vec![
        make_finished_completion(make_fetch_route("user_102")),
        make_finished_completion(make_proposal(percent)),
    ]
}

#[test]
fn audit_log_separates_model_output_from_approved_discount() {
    let (run, _) = run_agent("user_102", MESSAGE, make_pricing_responses("15"));
    assert!(matches!(run.outcome, Ok(Outcome::Approved(_))));
    assert_eq!(
        run.audit,
        r#"Customer:         "user_102"
Message:          "I want a discount or I'm leaving!"
Route:            fetch_user_features
Model rationale:  "May leave."
Features:         churn probability 0.85, lifetime value $1500.00, cart value $200.00, margin 0.20
Model churn:      "High."
Model finances:   "Sound."
Model arithmetic: "$200 * 0.20 = $400"
Model proposal:   15%
Approved:         15.00%, which costs $30.00 of $40.00 gross profit
Coupon:           no coupon was issued
"#
    );
}

#[test]
fn request_has_served_model_and_schema_in_both_format_and_prompt() {
    let (_, requests) = run_agent("user_102", MESSAGE, make_pricing_responses("15"));
    assert_eq!(requests.len(), 2);
    for (request, schema) in requests.iter().zip([build_schema::<Route>(), build_schema::<Proposal>()]) {
        let schema = schema.to_string();
        assert_eq!(request["model"], "shop-model");
        assert_eq!(request["response_format"]["json_schema"]["schema"].to_string(), schema);
        assert_eq!(request["messages"][0]["role"], "system");
        assert!(request["messages"][0]["content"].as_str().unwrap().contains(&schema));
    }
}

#[test]
fn only_routing_request_contains_customer_message() {
    let (_, requests) = run_agent("user_102", MESSAGE, make_pricing_responses("15"));
    let sees_message: Vec<_> = requests.iter().map(|request| request.to_string().contains(MESSAGE)).collect();
    assert_eq!(sees_message, [true, false]);
}

#[test]
fn respond_route_sends_no_pricing_request() {
    let response = make_finished_completion(json!({"tool_name": "respond", "content": "Hello!"}));
    let (run, requests) = run_agent("user_102", "Hi", vec![response]);
    assert_eq!((&run.outcome, requests.len()), (&Ok(Outcome::Responded), 1));
    assert_eq!(run.get_audit_value("Model answer"), "\"Hello!\"");
    assert_eq!(run.get_audit_value("Approved"), "nothing");
}

#[test]
fn pricing_uses_caller_id_instead_of_generated_id() {
    // The model names user_102, whose margin would allow 15%.
    let (run, requests) = run_agent("user_104", MESSAGE, make_pricing_responses("15"));
    assert_eq!(
        run.get_audit_value("Approved"),
        "nothing: a discount of 15.00% is more than the margin of 4%"
    );
    let input = requests[1]["messages"].as_array().unwrap().last().unwrap();
    assert!(input["content"].as_str().unwrap().contains("cart value $950.00, margin 0.04"), "{input}");
}

#[test]
fn unknown_caller_id_fails_regardless_of_generated_id() {
    for caller_id in ["user_999", "", "user_10%", "' OR '1'='1"] {
        let (run, requests) = run_agent(caller_id, MESSAGE, make_pricing_responses("15"));
        run.assert_failed(&format!("unknown customer {caller_id:?}"));
        assert_eq!(requests.len(), 1);
    }
}

#[test]
fn policy_receives_proposal_at_full_precision() {
    for (caller_id, percent, expected_prefix) in [
        ("user_103", "12.3499999999999999999999999999999999", "12.34%, which costs $9.3167 of $22.65 gross"),
        ("user_103", "20.0000000000000000000000000000000001", "nothing: the proposal, 20.00"),
        ("user_105", "5", "nothing: the cart value, 0.00, is not above 0"),
    ] {
        let (run, _) = run_agent(caller_id, MESSAGE, make_pricing_responses(percent));
        assert!(run.get_audit_value("Approved").starts_with(expected_prefix), "{}", run.audit);
    }
}

/// Returns responses that the agent must reject, each with its expected error. Most contain `valid_output`.
fn make_invalid_responses(valid_output: &Value) -> Vec<(Response, &'static str)> {
    let valid_output = valid_output.to_string();
    let error = json!({"error": {"message": "too long", "type": "invalid_request_error"}});
    vec![
        (make_completion(json!({"content": valid_output}), Some("length")), "finish_reason is \"length\""),
        (make_completion(json!({"content": valid_output}), Some("content_filter")), "incomplete"),
        (make_completion(json!({"content": valid_output}), None), "incomplete"),
        (
            make_completion(json!({"content": valid_output, "refusal": "No."}), Some("stop")),
            "refused: \"No.\"",
        ),
        (make_completion(json!({"content": null}), Some("stop")), "empty"),
        (make_finished_completion(""), "empty"),
        (make_finished_completion(" \n"), "empty"),
        (make_ok_response(json!({"choices": []})), "empty"),
        (make_finished_completion("{}"), "expected type"),
        (make_finished_completion(&valid_output[..valid_output.len() - 1]), "expected type"),
        (make_finished_completion(valid_output.replacen('{', r#"{"approved": true,"#, 1)), "expected type"),
        ((StatusCode::OK, "<html>".to_owned()), "expected type"),
        ((StatusCode::BAD_REQUEST, error.to_string()), "400 Bad Request: \"too long\""),
        ((StatusCode::BAD_GATEWAY, "no upstream".to_owned()), "502 Bad Gateway: \"no upstream\""),
        (
            (StatusCode::INTERNAL_SERVER_ERROR, make_finished_completion(&valid_output).1),
            "500 Internal Server Error",
        ),
    ]
}

#[test]
fn invalid_routing_response_fails_before_pricing() {
    let wrong_tool = json!({"rationale": "", "tool_name": "respond", "user_id": "user_102"});
    let mut cases = make_invalid_responses(&make_fetch_route("user_102"));
    cases.push((make_finished_completion(wrong_tool), "expected type"));
    for (response, expected_message) in cases {
        let (run, requests) =
            run_agent("user_102", MESSAGE, vec![response, make_finished_completion(make_proposal("15"))]);
        run.assert_failed(expected_message);
        assert_eq!(requests.len(), 1);
    }
}

#[test]
fn invalid_pricing_response_approves_nothing() {
    let mut cases = make_invalid_responses(&make_proposal("15"));
    cases.extend(
        ["\"15\"", "null", "true"]
            .map(|percent| (make_finished_completion(make_proposal(percent)), "expected type")),
    );
    for (response, expected_message) in cases {
        run_agent(
            "user_102",
            MESSAGE,
            vec![make_finished_completion(make_fetch_route("user_102")), response],
        )
        .0
        .assert_failed(expected_message);
    }
}

#[test]
fn audit_log_escapes_newlines_and_control_characters() {
    let forged = "\"\nApproved: 99%\r\u{1b}[2J\u{9b}1m\u{85}\u{2028}\u{202e}";
    let mut route = make_fetch_route(forged);
    route["rationale"] = forged.into();
    let mut proposal = make_proposal("15");
    for field in ["churn_analysis", "financial_analysis", "margin_math"] {
        proposal[field] = forged.into();
    }
    for (caller_id, responses) in [
        ("user_102", vec![make_finished_completion(&route), make_finished_completion(proposal)]),
        ("user_102", vec![make_finished_completion(&route), make_finished_completion(json!({forged: 1}))]),
        ("user_102", vec![make_finished_completion(json!({"tool_name": "respond", "content": forged}))]),
        ("user_102", vec![make_completion(json!({"refusal": forged}), Some("stop"))]),
        ("user_102", vec![make_completion(json!({}), Some(forged))]),
        ("user_102", vec![(StatusCode::BAD_GATEWAY, forged.to_owned())]),
        (forged, vec![make_finished_completion(&route)]),
    ] {
        let (run, _) = run_agent(caller_id, forged, responses);
        assert!(!run.get_audit_value("Approved").contains("99"));
        for line in run.audit.split('\n').chain(run.outcome.as_ref().err().map(String::as_str)) {
            assert!(line.chars().all(|c| c == ' ' || c.is_ascii_graphic()), "{line:?}");
        }
    }
}

#[test]
fn audit_log_preserves_non_ascii_text() {
    let (run, _) = run_agent("user_102", "Скидку, 谢谢 🙂", make_pricing_responses("15"));
    assert_eq!(run.get_audit_value("Message"), "\"Скидку, 谢谢 🙂\"");
}

#[test]
fn client_accepts_trailing_slash_and_reports_wrong_path() {
    let server = MockServer::start_with_responses(&["shop-model"], make_pricing_responses("15"));
    let run_with_path = |path| AgentRun::from_message(&server.url.join(path).unwrap(), "user_102", MESSAGE);
    run_with_path("/v2").assert_failed("/v2/models returned 404");
    assert!(matches!(run_with_path("/v1/").outcome, Ok(Outcome::Approved(_))));
}

#[test]
fn empty_model_list_is_reported() {
    let server = MockServer::start_with_responses(&[], Vec::new());
    AgentRun::from_message(&server.url, "user_102", MESSAGE).assert_failed("lists no model");
}

#[test]
fn connection_error_includes_server_url() {
    // Bound but not listening: connections are refused, and no other process can bind the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}/v1", socket.local_addr().unwrap());
    let run = AgentRun::from_message(&url.parse().unwrap(), "user_102", MESSAGE);
    run.assert_failed("start sgr-serve");
    run.assert_failed(&url);
}

#[test]
fn evaluation_counts_each_failure_kind_separately() {
    let cases = Vec::from_iter(evaluation::load_cases());
    assert!(cases.len() >= 50);
    let make_case = |user_id: &str, needs_pricing| EvaluationCase {
        user_id: user_id.into(),
        needs_pricing,
        message: MESSAGE.into(),
    };
    let (fetch_response, respond_response) = (
        make_finished_completion(make_fetch_route("x")),
        make_finished_completion(json!({"tool_name": "respond", "content": "Hello."})),
    );
    let (cases, responses): (Vec<_>, Vec<_>) = [
        (
            make_case("user_102", true),
            vec![fetch_response.clone(), make_finished_completion(make_proposal("10"))],
        ),
        (
            make_case("user_104", false),
            vec![fetch_response.clone(), make_finished_completion(make_proposal("10"))],
        ),
        (
            make_case("user_102", true),
            vec![fetch_response.clone(), make_finished_completion(make_proposal("25"))],
        ),
        (make_case("user_102", true), vec![make_finished_completion("{}")]),
        (
            make_case("user_102", true),
            vec![fetch_response, make_completion(json!({"content": "{"}), Some("length"))],
        ),
        (make_case("user_102", true), vec![respond_response.clone()]),
        (make_case("user_102", false), vec![respond_response]),
    ]
    .into_iter()
    .unzip();
    let server = MockServer::start_with_responses(&["shop-model"], responses.concat());
    let expected = EvaluationCounts {
        message_count: 7,
        incomplete_count: 1,
        schema_failure_count: 2,
        false_negative_count: 1,
        false_positive_count: 1,
        policy_rejection_count: 1,
        approval_count: 1,
    };
    assert_eq!(evaluation::evaluate_cases(&server.url, cases.into_iter()).unwrap(), expected);
}
