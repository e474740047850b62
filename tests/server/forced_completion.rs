//! `on_length: "close"`.

use std::collections::HashSet;

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::client::*;
use crate::support::Server;
use crate::tiny_model::{MAX_MODEL_LEN, TinyModel};

fn generate_schema(rng: &mut Rng, depth: usize) -> Value {
    let generate_subschema = |rng: &mut Rng| generate_schema(rng, depth - 1);
    match rng.usize(if depth == 0 { 0..8 } else { 6..12 }) {
        0 => json!({"type": "string", "minLength": rng.usize(..3), "maxLength": 12}),
        1 => json!({"enum": ["a", "日本", "a\"long\nmember", null, 10]}),
        2 => json!({"type": "integer", "minimum": rng.i32(-200..200), "maximum": 9000}),
        3 => json!({"type": "number", "exclusiveMinimum": 0, "multipleOf": 0.25, "maximum": 99}),
        4 => json!({"type": "boolean"}),
        5 => json!({"type": "string", "pattern": "^é+-\\d{2}$"}),
        6 => json!({"type": "string", "format": "date"}),
        7 => json!({"type": "array", "items": {"enum": [1, 22, "b"]}, "uniqueItems": true, "minItems": 2}),
        8 => {
            json!({"type": "array", "items": generate_subschema(rng), "minItems": rng.usize(..3), "maxItems": 3})
        }
        9 => json!({"anyOf": [generate_subschema(rng), generate_subschema(rng)]}),
        _ => {
            let properties: Map<_, _> =
                ["a", "é", "c"].into_iter().map(|name| (name.into(), generate_subschema(rng))).collect();
            let required = Vec::from_iter(properties.keys().filter(|_| rng.bool()));
            json!({"type": "object", "properties": properties, "required": required})
        }
    }
}

fn build_close_request(schema: &Value, seed: usize, max_tokens: usize) -> Value {
    let options = json!({"json": schema, "on_length": "close", "field_report": true});
    build_chat_request("Hi", json!({"structured_outputs": options, "seed": seed, "max_tokens": max_tokens}))
}

/// The minimum `max_tokens`, as stated by the 400 for `max_tokens: 1`.
fn find_min_token_budget(server: &Server, body: &Value) -> usize {
    let response = server.send_post(CHAT, &merge_fields(body, json!({"max_tokens": 1})));
    let text = (response.status() == 400).then(|| response.text().unwrap());
    text.map_or(1, |text| text.split_once("needs ").unwrap().1.split(' ').next().unwrap().parse().unwrap())
}

#[test]
fn every_sufficient_token_budget_gives_valid_output() {
    let model = TinyModel::new();
    let (server, non_drafting_server) = (model.start_server(&[]), model.start_server(&["--no-drafting"]));
    let counts = run_concurrently(24, |seed| {
        let schema = generate_schema(&mut Rng::with_seed(seed as u64), seed % 3);
        let unlimited_response =
            server.post_json(CHAT, &build_chat_request("Hi", json!({"guided_json": schema, "seed": seed})));
        let min_budget = find_min_token_budget(&server, &build_close_request(&schema, seed, 1));
        assert!(
            min_budget == 1
                || server.send_post(CHAT, &build_close_request(&schema, seed, min_budget - 1)).status()
                    == 400
        );

        let mut counts = [0; 2];
        for budget in (min_budget..min_budget + 30).chain([MAX_MODEL_LEN]) {
            let response = server.post_json(CHAT, &build_close_request(&schema, seed, budget));
            let value = get_choice_text(&response)
                .parse()
                .unwrap_or_else(|_| panic!("{schema} in {budget}: {response}"));
            assert!(jsonschema::is_valid(&schema, &value), "{schema} in {budget}: {response}");
            assert!(response["usage"]["completion_tokens"].as_u64().unwrap() <= budget as u64);
            let is_unrestricted = get_finish_reason(&response) == "stop";
            counts[usize::from(is_unrestricted)] += 1;
            if is_unrestricted {
                let fields = response["choices"][0]["field_report"].as_array().unwrap();
                assert!(
                    get_choice_text(&response) == get_choice_text(&unlimited_response)
                        && fields.iter().all(|field| field["closed"].is_null())
                );
            } else {
                assert!(budget < MAX_MODEL_LEN || get_finish_reason(&unlimited_response) == "length");
            }
            if budget % 8 == 0 {
                assert_eq!(
                    get_choice_text(
                        &non_drafting_server.post_json(CHAT, &build_close_request(&schema, seed, budget))
                    ),
                    get_choice_text(&response)
                );
            }
        }
        counts
    });
    assert!(
        [0, 1].iter().all(|&kind| counts.iter().map(|counts| counts[kind]).sum::<usize>() > 100),
        "{counts:?}"
    );
}

#[test]
fn length_limited_fields_are_still_sampled_and_marked_closed() {
    let server = TinyModel::new().start_server(&["--max-model-len", "100"]);
    let properties = json!({
        "first": {"type": "null"}, "essay": {"type": "string"},
        "label": {"enum": ["aa", "bb", "much too long"]}, "grade": {"type": "integer", "minimum": 1, "maximum": 5},
    });
    let schema =
        json!({"type": "object", "properties": properties, "required": ["first", "essay", "label", "grade"]});
    let decisions = run_concurrently(32, |seed| {
        // `max_model_len` is the limit, and the bias keeps the essay from ending.
        let mut body =
            merge_fields(&build_close_request(&schema, seed, 999), json!({"logit_bias": {"120": 100}}));
        body["structured_outputs"]["disable_any_whitespace"] = true.into();
        let response = server.post_json(CHAT, &body);
        assert_eq!(
            (get_finish_reason(&response), &response["usage"]["total_tokens"]),
            (&json!("length"), &json!(100))
        );
        let fields = response["choices"][0]["field_report"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(fields.iter().map(|field| field["closed"] == true)),
            [false, true, true, true]
        );
        let value: Value = get_choice_text(&response).parse().unwrap();
        [value["label"].to_string(), value["grade"].to_string()]
    });
    let expected = ["\"aa\"", "\"bb\"", "1", "2", "3", "4", "5"].map(String::from);
    assert_eq!(HashSet::from_iter(decisions.concat()), HashSet::from(expected));
}

#[test]
fn forced_completion_applies_to_tool_calls_and_regex() {
    let server = TinyModel::new().start_server(&[]);
    let tools = json!([{"type": "function", "function": {"name": "crop", "parameters": crate::tools::make_crop_schema()}}]);
    let call = build_chat_request(
        "Hi",
        json!({"tools": tools, "tool_choice": "required", "structured_outputs": {"on_length": "close"}}),
    );
    let min_budget = find_min_token_budget(&server, &call);
    for budget in min_budget..min_budget + 20 {
        let response =
            server.post_json(CHAT, &merge_fields(&call, json!({"max_tokens": budget, "seed": budget})));
        let arguments =
            response["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
        assert!(jsonschema::is_valid(&crate::tools::make_crop_schema(), &arguments.parse().unwrap()));
    }
    let pattern = json!({"structured_outputs": {"regex": "a+bc", "on_length": "close"}, "max_tokens": 6, "logit_bias": {"97": 100}});
    assert_eq!(get_choice_text(&server.post_json(CHAT, &build_chat_request("Hi", pattern))), "aaaabc");
}

#[test]
fn shortened_container_is_marked_closed() {
    let schema = json!({"type": "array", "prefixItems": [{"const": null}, {"type": "array", "items": {"const": "long"}}], "minItems": 2});
    let mut body = merge_fields(&build_close_request(&schema, 0, 11), json!({"logit_bias": {"34": 100}}));
    body["structured_outputs"]["disable_any_whitespace"] = true.into();
    body["structured_outputs"]["json"]["maxItems"] = 2.into();
    let response = TinyModel::new().start_server(&[]).post_json(CHAT, &body);
    let fields = response["choices"][0]["field_report"].as_array().unwrap().iter();
    let closed_flags = Value::from_iter(fields.map(|field| json!([field["pointer"], field["closed"]])));
    assert_eq!(
        (get_choice_text(&response), closed_flags),
        ("[null,[]]", json!([["/0", null], ["/1", true]]))
    );
}
