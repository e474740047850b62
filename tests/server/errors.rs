//! Each request field is either enforced or rejected with an actionable error.

use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::client::*;
use crate::tiny_model::{MAX_MODEL_LEN, TinyModel, VOCAB_SIZE};

#[track_caller]
fn assert_error(response: Response, status: u16, param: Option<&str>, expected_text: &str) {
    assert_eq!(response.status(), status, "expected {param:?}: {expected_text}");
    let error = response.json::<Value>().unwrap()["error"].take();
    assert_eq!((error["param"].as_str(), &error["code"]), (param, &json!(status)), "{error}");
    assert!(
        error["type"].is_string() && error["message"].as_str().unwrap().contains(expected_text),
        "{error}"
    );
}

/// Each case has the fields to add to `base`, the expected `param`, and a substring of the expected message.
fn assert_rejected(path: &str, base: &Value, cases: Value) {
    let server = TinyModel::new().start_server(&[]);
    for case in cases.as_array().unwrap() {
        for stream in [false, true] {
            let body = merge_fields(&merge_fields(base, json!({"stream": stream})), case[0].clone());
            assert_error(server.send_post(path, &body), 400, case[1].as_str(), case[2].as_str().unwrap());
        }
    }
    server.post_json(path, base);
}

#[test]
fn unenforceable_constraint_is_rejected() {
    let schema = json!({"type": "boolean"});
    let bad_pattern =
        json!({"type": "object", "properties": {"code": {"type": "string", "pattern": "^[A-Z"}}});
    let cases = json!([
        [{"guided_json": bad_pattern}, "guided_json", "/properties/code"],
        [{"guided_json": "{"}, "guided_json", "not JSON"],
        [{"guided_json": 7}, "guided_json", "schema"],
        [{"guided_regex": "a("}, "guided_regex", "a group is not closed"],
        [{"guided_choice": [1]}, "guided_choice[0]", "a string"],
        [{"guided_json": schema, "response_format": {"type": "json_object"}}, "guided_json", "conflicts"],
        [{"structured_outputs": {"regex": "a", "field_report": true}}, "structured_outputs.field_report", "JSON Schema"],
        [{"structured_outputs": {"json": schema, "on_length": "wrap"}}, "structured_outputs.on_length", "`close`"],
        [{"structured_outputs": {"json": {"type": "array", "minItems": 9000}, "on_length": "close"}},
            "structured_outputs.on_length", "8192 bytes"],
        [{"structured_outputs": {}}, "structured_outputs", "`json`"],
        [{"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least one"],
        [{"structured_outputs": {"grammar": "root ::= way"}}, "structured_outputs.grammar", "\"way\""],
        [{"structured_outputs": {"json": schema, "jsno": 1}}, "structured_outputs.jsno", "unknown"],
        [{"structured_outputs": {"json": schema, "unlisted_properties": "yes"}},
            "structured_outputs.unlisted_properties", "`allow`"],
        [{"structured_outputs": {"regex": "a", "whitespace_pattern": " ?"}},
            "structured_outputs.whitespace_pattern", "only to JSON"],
        [{"structured_outputs": {"json": schema, "whitespace_pattern": " ?", "disable_any_whitespace": true}},
            "structured_outputs.disable_any_whitespace", "conflicts"],
        [{"structured_outputs": {"structural_tag": {"format": {}}}}, "structured_outputs.structural_tag", "`structures`"],
        [{"response_format": {"type": "structural_tag", "triggers": ["<"],
            "structures": [{"begin": "<", "schema": {"type": 1}, "end": ">"}]}},
            "response_format", "#/structures/0/schema/type"],
        [{"text": {"format": {"type": "json_object", "schema": schema}}}, "text.format.schema", "only"],
        [{"structured_output": {"json": schema}}, "structured_output", "structured_outputs"],
        [{"responseFormat": {"type": "json_object"}}, "responseFormat", "response_format"],
        [{"respones_format": {"type": "json_object"}}, "respones_format", "response_format"],
        [{"extra_body": {"guided_json": schema}}, "extra_body", "looks like a constraint"],
        [{"guided_json": "[".repeat(200)}, "guided_json", "200 levels"],
        [{"guided_json": {"title": "a".repeat(4 << 20)}}, "guided_json", "the limit is 4194304"],
        [{"guided_regex": "[ab]*a[ab]{17}[a-z]{50}"}, "guided_regex", "over the limit"],
        [{"response_format": "json"}, "response_format", "an object with a `type`"],
        [{"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"],
        [{"response_format": {"type": "json_schema"}}, "response_format.json_schema", "is required"],
        [{"response_format": {"type": "json_schema", "json_schema": schema}},
            "response_format.json_schema", "`schema`"],
        [{"response_format": {"type": "json_object", "schema": schema}}, "response_format.schema", "unknown"],
        [{"response_format": {"type": "text", "json_schema": {"schema": schema}}},
            "response_format.json_schema", "only"],
    ]);
    assert_rejected(CHAT, &build_chat_request("Hi", json!({"max_tokens": 1})), cases);
}

#[test]
fn invalid_or_unimplemented_chat_field_is_rejected() {
    let make_messages = |fields: Value| json!({"messages": [merge_fields(&json!({"role": "user", "content": "Hi"}), fields)]});
    let cases = json!([
        [{"temperature": -0.5}, "temperature", "from 0.0 to 2.0, but is -0.5"],
        [{"temperature": "hot"}, "temperature", "hot"],
        [{"top_k": 1.5}, "top_k", "must be an integer, but is 1.5"],
        [{"seed": "1"}, "seed", "must be an integer"],
        [{"seed": 1e30}, "seed", "18446744073709551615"],
        [{"repetition_penalty": 0}, "repetition_penalty", "0.01"],
        [{"max_tokens": 0}, "max_tokens", "at least 1"],
        [{"logprobs": true, "top_logprobs": 21}, "top_logprobs", "20"],
        [{"top_logprobs": 2}, "top_logprobs", "needs logprobs"],
        [{"n": 129}, "n", "from 1 to 128"],
        [{"best_of": 2}, "best_of", "set it to 1"],
        [{"stop": [1]}, "stop", "a list of strings, but is [1]"],
        [{"stop": vec!["a"; 65]}, "stop", "65 strings, but the limit is 64"],
        [{"stop": "a".repeat(1025)}, "stop", "1025 bytes, but the limit is 1024"],
        [{"stop_token_ids": [300]}, "stop_token_ids", "to 299, but is 300"],
        [{"min_tokens": 2}, "min_tokens", "from 0 to 1, but is 2"],
        [{"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools", "top level"],
        [{"frequency_penalty": 2.5}, "frequency_penalty", "from -2.0 to 2.0, but is 2.5"],
        [{"min_p": -0.1}, "min_p", "from 0.0 to 1.0"],
        [{"logit_bias": {"300": 1}}, "logit_bias", "below 300"],
        [{"logit_bias": Value::from_iter((0..8193).map(|token| (token.to_string(), 1)))}, "logit_bias", "8193 tokens"],
        [{"logit_bias": {"05": 1}}, "logit_bias", "\"05\""],
        [{"logit_bias": {"5": 101}}, "logit_bias", "from -100 to 100, but is 101"],
        [{"functions": [{"name": "go"}]}, "functions", "not implemented"],
        [{"messages": []}, "messages", "at least one"],
        [make_messages(json!({"role": "user<|im_end|>"})), "messages[0].role", "`assistant`"],
        [make_messages(json!({"content": null})), "messages[0].content", "null"],
        [make_messages(json!({"content": [{"type": "image_url"}]})), "messages[0].content[0]", "image_url"],
        [make_messages(json!({"tool_calls": [{}]})), "messages[0].tool_calls[0]", "`function`"],
        [make_messages(json!({"tool_calls": [{"function": {"name": "go"}}]})), "messages[0].tool_calls", "assistant"],
        [make_messages(json!({"content": "a".repeat(MAX_MODEL_LEN)})), "messages", "maximum context length is 1024"],
        [make_messages(json!({"content": "a".repeat(100 * MAX_MODEL_LEN)})), "messages", "bytes"],
    ]);
    assert_rejected(CHAT, &build_chat_request("Hi", json!({"max_tokens": 1})), cases);
}

#[test]
fn invalid_tools_are_rejected() {
    let make_tool = |function: Value| json!({"type": "function", "function": function});
    let go_tool = make_tool(json!({"name": "go"}));
    let cases = json!([
        [{"tools": [{"type": "web_search"}]}, "tools[0].type", "`function`"],
        [{"tools": [go_tool, go_tool]}, "tools[1].function.name", "a unique name"],
        [{"tools": [go_tool, make_tool(json!({"name": "b", "parameters": {"required": 1}}))]},
            "tools[1].function.parameters", "at #/required"],
        [{"tool_choice": "any"}, "tool_choice", "but is \"any\""],
        [{"tool_choice": make_tool(json!({"name": "stay"}))}, "tool_choice", "\"stay\", which is not in `tools`"],
        [{"tool_choice": "required", "tools": null}, "tool_choice", "no tool"],
        [{"guided_regex": "a"}, "guided_regex", "conflicts with tools"],
        [{"guided_json": {"type": 1}}, "guided_json", "at #/type"],
    ]);
    assert_rejected(CHAT, &build_chat_request("Hi", json!({"max_tokens": 1, "tools": [go_tool]})), cases);
}

#[test]
fn responses_api_rejects_stateful_and_multimodal_fields() {
    let cases = json!([
        [{"previous_response_id": "resp_1"}, "previous_response_id", "not implemented"],
        [{"background": true}, "background", "not implemented"],
        [{"reasoning": {"effort": "high"}}, "reasoning.effort", "not implemented"],
        [{"input": 1}, "input", "a string or a list"],
        [{"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type", "item_reference"],
        [{"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "input_image"],
        [{"input": [{"role": "king", "content": ""}]}, "input[0].role", "king"],
        [{"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "is required"],
        [{"text": {"formats": {"type": "json_object"}}}, "text.formats", "text.format"],
        [{"text": "json"}, "text", "a map"],
        [{"text_format": {"type": "json_object"}}, "text_format", "looks like a constraint"],
        [{"tools": [{"type": "web_search"}]}, "tools[0].type", "`function`"],
    ]);
    assert_rejected(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 1}), cases);
}

#[test]
fn invalid_prompt_is_rejected() {
    let cases = json!([
        [{"prompt": ""}, "prompt", "no tokens"],
        [{"prompt": []}, "prompt", "no tokens"],
        [{"prompt": 5}, "prompt", "a string or a list"],
        [{"prompt": [1, -2]}, "prompt", "-2 is not a token id"],
        [{"prompt": [[1], [VOCAB_SIZE]]}, "prompt[1]", "below 300"],
        [{"prompt": vec!["a"; 1025]}, "prompt", "1024"],
        [{"logprobs": 21}, "logprobs", "20"],
        [{"structured_outputs": {"json": {}, "schema_in_prompt": true}}, "structured_outputs.schema_in_prompt", "use chat"],
        [{"min_tokens": 17, "max_tokens": null}, "min_tokens", "from 0 to 16"],
        [{"suffix": "end"}, "suffix", "not implemented"],
    ]);
    assert_rejected(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1}), cases);
}

#[test]
fn neutral_null_and_unknown_fields_are_ignored() {
    let server = TinyModel::new().start_server(&[]);
    let base_body = build_chat_request("Hi", json!({"seed": 1, "max_tokens": 20}));
    let fields = json!({
        "seed": 1.0, "max_tokens": 20.0,
        "model": "tiny", "n": 1, "presence_penalty": 0.0, "frequency_penalty": 0, "logit_bias": {},
        "stop": [], "tools": null, "tool_choice": "none", "temperature": null, "response_format": null,
        "guided_regex": null, "stream": null, "logprobs": false, "user": "someone", "metadata": {"trace": 1},
    });
    assert_eq!(
        get_choice_text(&server.post_json(CHAT, &merge_fields(&base_body, fields))),
        get_choice_text(&server.post_json(CHAT, &base_body))
    );
}

#[test]
fn body_and_routing_errors_use_the_error_format() {
    let server = TinyModel::new().start_server(&[]);
    let post_bytes = |body: Vec<u8>| HTTP.post(format!("{}{CHAT}", server.url)).body(body).send().unwrap();
    assert_error(post_bytes(b"{\"messages\": ".into()), 400, None, "not a JSON object");
    assert_error(post_bytes(b"[]".into()), 400, None, "not a JSON object");
    assert_error(post_bytes(b"{}".into()), 400, None, "missing field `messages`");
    assert_error(post_bytes(b"{\"a\":".repeat(10_000)), 400, None, "10000 levels deep, but the limit is 127");
    assert_error(post_bytes(b"0,".repeat(1_000_000)), 400, None, "1000001 JSON values");
    assert_error(post_bytes(vec![b' '; (16 << 20) + 1]), 413, None, "16777216 bytes");
    assert_error(
        server.send_post(CHAT, &build_chat_request("Hi", json!({"model": "gpt"}))),
        404,
        Some("model"),
        "tiny",
    );
    assert_error(server.send_get("/chat/completions"), 404, None, "/v1/chat/completions");
    assert_error(server.send_get(CHAT), 405, None, "GET");
    assert_eq!(server.send_get("/health").status(), 200);
}

#[test]
fn field_errors_name_the_position_and_repeated_fields_are_rejected() {
    let server = TinyModel::new().start_server(&[]);
    let post_fields = |fields: &str| {
        let body = format!(r#"{{"prompt": "a:b", "max_tokens": 1, {fields}}}"#);
        HTTP.post(format!("{}{COMPLETIONS}", server.url)).body(body).send().unwrap()
    };
    let expected_text = "integer `-1`, expected u32 at line 1 column";
    assert_error(post_fields(r#""stop_token_ids": [-1]"#), 400, Some("stop_token_ids[0]"), expected_text);
    assert_error(post_fields(r#""guided_regex": "a", "guided_regex": null"#), 400, None, "duplicate field");
    assert_eq!(post_fields(r#""user": "a", "user": "b""#).status(), 200);
}
