//! `field_report`, compared with probabilities that are computed from other requests.

use serde_json::{Value, json};

use crate::client::*;
use crate::support::{SMOLLM2, Server, build_serve_command};
use crate::tiny_model::TinyModel;

const PROMPT: &str = "A customer wrote: \"Two of the ten cups were broken.\" The decision, as JSON:\n";

fn get_field_report(response: &Value) -> &Vec<Value> {
    response["choices"][0]["field_report"].as_array().unwrap()
}

fn to_f64(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value}"))
}

fn tokenize_text(server: &Server, text: &str) -> Vec<u32> {
    serde_json::from_value(server.post_json("/tokenize", &json!({"prompt": text}))["tokens"].take()).unwrap()
}

#[test]
fn option_probabilities_match_separately_scored_alternatives() {
    let start_smollm2 = |flags: &[&str]| {
        Server::from_command(build_serve_command(SMOLLM2).args(["--dtype", "float32"]).args(flags)).unwrap()
    };
    let (server, non_drafting_server) =
        (start_smollm2(&[]), start_smollm2(&["--no-drafting", "--no-enable-prefix-caching"]));
    let labels = ["refund", "refund_partial", "reject", "replace"];
    let schema = json!({"type": "object", "properties": {"label": {"enum": labels}}, "required": ["label"]});
    let options = json!({"json": schema, "field_report": true, "disable_any_whitespace": true});
    let body = json!({
        "prompt": PROMPT, "structured_outputs": options, "temperature": 0, "max_tokens": 30, "logprobs": 0,
        "return_tokens_as_token_ids": true,
    });
    // A logit bias steers the output to one tokenization, and does not change its logprobs.
    let bias_towards = |path: &[u32]| {
        merge_fields(
            &body,
            json!({"logit_bias": Value::from_iter(path.iter().map(|token| (token.to_string(), 100)))}),
        )
    };
    let body = bias_towards(&tokenize_text(&server, "{\"label\":\""));
    let response = server.post_json(COMPLETIONS, &body);
    let field = &get_field_report(&response)[0];
    assert_eq!(get_field_report(&non_drafting_server.post_json(COMPLETIONS, &body))[0], *field);

    let scores = labels.map(|label| {
        let path = tokenize_text(&server, &format!("{{\"label\":\"{label}\"}}"));
        let biased_response = server.post_json(COMPLETIONS, &bias_towards(&path));
        let logprobs = &biased_response["choices"][0]["logprobs"];
        assert_eq!(
            logprobs["tokens"],
            Value::from_iter(path.iter().map(|token| format!("token_id:{token}")))
        );
        let offsets =
            logprobs["text_offset"].as_array().unwrap().iter().map(|offset| to_f64(offset) as usize);
        let shared_prefix_len = "{\"label\":\"".len() + if label.starts_with("refund") { 6 } else { 2 };
        let count = offsets.take_while(|&start| start <= shared_prefix_len).count();
        logprobs["token_logprobs"].as_array().unwrap()[..count].iter().map(to_f64).sum::<f64>().exp()
    });
    for (label, score) in labels.iter().zip(scores) {
        let (actual, expected) = (to_f64(&field["options"][label]), score / scores.iter().sum::<f64>());
        assert!((actual / expected - 1.0).abs() < 1e-3, "{label}: {actual} against {expected}");
    }
}

#[test]
fn probability_and_masked_mass_match_unmasked_logprobs() {
    let server = TinyModel::new().start_server(&[]);
    let options = json!({"json": {"type": "string", "pattern": "^[a-m]{3}$"}, "field_report": true});
    let token_id_fields = json!({"logprobs": 0, "return_tokens_as_token_ids": true});
    let response = server.post_json(
        COMPLETIONS,
        &merge_fields(
            &token_id_fields,
            json!({"prompt": [97], "structured_outputs": options, "seed": 2, "max_tokens": 30}),
        ),
    );
    let masked = &response["choices"][0]["logprobs"];
    let parse_token_id = |name: &Value| name.as_str().unwrap()["token_id:".len()..].parse::<u32>().unwrap();
    let prompt = Vec::from_iter(
        [97].into_iter().chain(masked["tokens"].as_array().unwrap().iter().map(parse_token_id)),
    );
    let unmasked = server.post_json(
        COMPLETIONS,
        &merge_fields(&token_id_fields, json!({"prompt": prompt, "echo": true, "max_tokens": 0})),
    );
    let get_token_logprobs = |logprobs: &Value, skip_count| {
        Vec::from_iter(logprobs["token_logprobs"].as_array().unwrap()[skip_count..].iter().map(to_f64))
    };
    let (masked, unmasked) =
        (get_token_logprobs(masked, 0), get_token_logprobs(&unmasked["choices"][0]["logprobs"], 1));

    let field = &get_field_report(&response)[0];
    let max_masked_mass = masked
        .iter()
        .zip(unmasked)
        .map(|(masked, unmasked)| 1.0 - (unmasked - masked).exp())
        .fold(0.0, f64::max);
    assert!((to_f64(&field["masked_mass"]) - max_masked_mass).abs() < 1e-5, "{field} {max_masked_mass}");
    assert!((to_f64(&field["probability"]).ln() - masked.iter().sum::<f64>()).abs() < 1e-4);
}

#[test]
fn every_leaf_kind_is_reported_by_every_endpoint() {
    let server = TinyModel::new().start_server(&[]);
    let make_branch =
        |tag: &str| json!({"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]});
    let properties = json!({
        "a/b": {"type": "string", "maxLength": 3}, "day": {"type": "string", "format": "date"}, "ok": {"type": "boolean"},
        "n": {"enum": [1, 10, -0.5]}, "odd": {"enum": ["true", true]}, "many": {"enum": Vec::from_iter(0..257)},
        "step": {"oneOf": [make_branch("go"), make_branch("gö")]},
        "set": {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": true, "minItems": 2},
    });
    let schema = json!({"type": "object", "required": Vec::from_iter(properties.as_object().unwrap().keys()), "properties": properties});
    let without_report = build_chat_request(
        "Hi",
        json!({"guided_json": schema, "seed": 1, "logit_bias": {"122": 100}, "guided_whitespace_pattern": " ?"}),
    );
    let body = merge_fields(&without_report, json!({"structured_outputs": {"field_report": true}}));
    let (response, without_report) = (server.post_json(CHAT, &body), server.post_json(CHAT, &without_report));
    assert!(
        get_choice_text(&response) == get_choice_text(&without_report)
            && without_report["choices"][0].get("field_report").is_none()
    );
    assert_eq!(
        (&response["usage"]["total_tokens"], &response["choices"][0]["logprobs"]),
        (&without_report["usage"]["total_tokens"], &Value::Null)
    );

    let summarize_field = |field: &Value| {
        let options = field["options"].as_object().cloned().unwrap_or_default();
        assert!(options.is_empty() || (options.values().map(to_f64).sum::<f64>() - 1.0).abs() < 1e-5);
        let flags = ["hit_max_length", "options_omitted"].into_iter().filter(|flag| !field[flag].is_null());
        Vec::from_iter(
            [field["pointer"].as_str().unwrap()]
                .into_iter()
                .chain(flags)
                .chain(options.keys().map(String::as_str)),
        )
        .join(" ")
    };
    let last = format!("/set/1 {}", parse_valid_value(&response, &schema)["set"][1].as_str().unwrap());
    let expected = [
        "/a~1b hit_max_length",
        "/day",
        "/ok false true",
        "/n -0.5 1 10",
        "/odd \"true\" true",
        "/many options_omitted",
        "/step/tag go gö",
        "/set/0 x y",
        &last,
    ];
    assert_eq!(Vec::from_iter(get_field_report(&response).iter().map(summarize_field)), expected);

    let chunks = server.post_stream(CHAT, &merge_fields(&body, json!({"logprobs": true})));
    assert_eq!(get_field_report(chunks.last().unwrap()), get_field_report(&response));
    let entries = chunks.iter().map(|chunk| &chunk["choices"][0]["logprobs"]["content"][0]);
    let forced: String = entries
        .filter(|entry| entry["forced"] == true)
        .map(|entry| entry["token"].as_str().unwrap())
        .collect();
    assert!(forced.contains("day") && !forced.contains('z'), "{forced}");
    let responses_api_response =
        server.post_json(RESPONSES, &merge_fields(&body, json!({"messages": null, "input": "Hi"})));
    assert_eq!(responses_api_response["field_report"].as_array().unwrap(), get_field_report(&response));

    let tools = json!([{"type": "function", "function": {"name": "go", "parameters": make_branch("go")}}]);
    let call = build_chat_request(
        "Hi",
        json!({"tools": tools, "tool_choice": "required", "structured_outputs": {"field_report": true}}),
    );
    let response = server.post_json(CHAT, &call);
    assert_eq!(
        (summarize_field(&get_field_report(&response)[0]), &get_field_report(&response)[0]["call"]),
        ("/tag go".into(), &json!(0))
    );
}

#[test]
fn overlong_alternatives_set_options_omitted() {
    let server = TinyModel::new().start_server(&["--max-model-len", "50"]);
    for (length, omitted) in [(10, Value::Null), (55, json!("no_room")), (48_000, json!("too_many"))] {
        let members = ["a".to_owned(), "1".repeat(length) + "x", "1".repeat(length) + "y"];
        let options = json!({"json": {"enum": members}, "field_report": true});
        let response = server.post_json(
            COMPLETIONS,
            &json!({"prompt": "a", "structured_outputs": options, "logit_bias": {"97": 100}}),
        );
        let field = &get_field_report(&response)[0];
        assert_eq!((&field["options_omitted"], field["options"].is_object()), (&omitted, omitted.is_null()));
    }
}
