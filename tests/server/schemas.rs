//! Outputs follow their schema, regardless of the model's logits.

use serde_json::{Value, json};

use crate::client::*;
use crate::tiny_model::TinyModel;

fn make_decision_schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "why": {"type": "string", "minLength": 2, "maxLength": 12},
            "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
            "percent": {"type": "number", "minimum": 0, "maximum": 20},
            "actions": {"type": "array", "minItems": 1, "maxItems": 3, "items": {"$ref": "#/$defs/action"}},
        },
        "required": ["why", "code", "percent", "actions"],
        "$defs": {"action": {"anyOf": [
            {"type": "object", "properties": {"tool": {"const": "wait"}}, "required": ["tool"]},
            {"enum": ["é", "🦀", null]},
        ]}},
    })
}

#[test]
fn every_schema_field_enforces_schema_and_key_order() {
    let server = TinyModel::new().start_server(&[]);
    let schema = make_decision_schema();
    let field_variants = [
        json!({"structured_outputs": {"json": schema}}),
        json!({"structured_outputs": {"json": schema.to_string()}}),
        json!({"structured_outputs": {"json": schema, "regex": null, "disable_any_whitespace": false}}),
        json!({"structured_outputs": {"json": schema}, "response_format": {"type": "text"}}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "d", "schema": schema}}}),
        json!({"guided_json": schema, "guided_decoding_backend": "xgrammar"}),
        json!({"guided_json": schema.to_string()}),
    ];
    run_concurrently(4 * field_variants.len(), |seed| {
        let fields = merge_fields(
            &field_variants[seed % field_variants.len()],
            json!({"seed": seed, "max_tokens": 900}),
        );
        let response = match seed / field_variants.len() {
            0 => server.post_json(COMPLETIONS, &merge_fields(&fields, json!({"prompt": "Decide."}))),
            _ => server.post_json(CHAT, &build_chat_request("Decide.", fields)),
        };
        let value = parse_valid_value(&response, &schema);
        assert_eq!(Vec::from_iter(value.as_object().unwrap().keys()), ["why", "code", "percent", "actions"]);
    });
}

#[test]
fn bounds_are_exact_beyond_f64() {
    let server = TinyModel::new().start_server(&[]);
    let number = "123456789012345678901";
    let schema = format!(r#"{{"type": "integer", "minimum": {number}, "maximum": {number}}}"#);
    let response = server.post_json(
        CHAT,
        &build_chat_request("Count.", json!({"guided_json": schema.parse::<Value>().unwrap()})),
    );
    assert_eq!((get_choice_text(&response), get_finish_reason(&response)), (number, &json!("stop")));
}

#[test]
fn truncated_value_finishes_with_length_even_if_it_parses() {
    let server = TinyModel::new().start_server(&[]);
    let truncated = server.post_json(
        CHAT,
        &build_chat_request("Decide.", json!({"guided_json": make_decision_schema(), "max_tokens": 5})),
    );
    assert_eq!(
        (get_finish_reason(&truncated), &truncated["usage"]["completion_tokens"]),
        (&json!("length"), &json!(5))
    );

    let number = json!({"type": "integer", "minimum": 1});
    let truncated = server
        .post_json(CHAT, &build_chat_request("Count.", json!({"guided_json": number, "max_tokens": 1})));
    assert!(get_choice_text(&truncated).parse::<u8>().is_ok(), "{truncated}");
    assert_eq!(get_finish_reason(&truncated), "length");
}

#[test]
fn logprobs_are_computed_after_masking() {
    let server = TinyModel::new().start_server(&[]);
    let fields = json!({"guided_json": {"type": "boolean"}, "logprobs": true, "top_logprobs": 5});
    let response = server.post_json(CHAT, &build_chat_request("True?", fields));
    let tokens = response["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(
        tokens.iter().map(|entry| entry["token"].as_str().unwrap()).collect::<String>(),
        get_choice_text(&response)
    );

    let first = tokens[0]["top_logprobs"].as_array().unwrap();
    let mut bytes: Vec<_> = first.iter().map(|entry| entry["bytes"].to_string()).collect();
    bytes.sort();
    assert_eq!(bytes, ["[102]", "[116]"]);
    let total_probability: f64 = first.iter().map(|entry| entry["logprob"].as_f64().unwrap().exp()).sum();
    assert!((total_probability - 1.0).abs() < 1e-4, "{total_probability}");
    assert!(tokens[1]["logprob"].as_f64().unwrap().abs() < 1e-6);
}
