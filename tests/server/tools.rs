//! Tool calls in chat completions, from a model with random output.

use serde_json::{Value, json};

use crate::client::*;
use crate::support::Server;
use crate::tiny_model::TinyModel;

pub fn make_crop_schema() -> Value {
    let size = json!({"type": "integer", "minimum": 0, "maximum": 99});
    let area = json!({"type": "object", "properties": {"w": size, "h": size}, "required": ["w", "h"]});
    json!({"properties": {"note": {"type": "string", "maxLength": 6}, "box": area}, "required": ["note", "box"]})
}

fn make_tools() -> Value {
    json!([
        {"type": "function", "function": {"name": "crop", "parameters": make_crop_schema()}},
        {"type": "function", "function": {"name": "undo"}},
    ])
}

fn build_tool_request(seed: usize, fields: Value) -> Value {
    merge_fields(&build_chat_request("Go", json!({"tools": make_tools(), "seed": seed})), fields)
}

/// Returns the response, and the name and arguments of each tool call. Asserts that they are valid, and identical
/// when streamed.
#[track_caller]
fn request_tool_calls(server: &Server, body: &Value) -> (Value, Vec<[String; 2]>) {
    let full_response = server.post_json(CHAT, body);
    let message = &full_response["choices"][0]["message"];
    let get_name_and_arguments = |call: &Value| {
        ["name", "arguments"].map(|part| call["function"][part].as_str().unwrap_or("").to_owned())
    };
    let list_tool_calls = |message: &Value| message["tool_calls"].as_array().cloned().unwrap_or_default();
    let calls = Vec::from_iter(list_tool_calls(message).iter().map(get_name_and_arguments));
    for [name, arguments] in calls.iter().filter(|_| get_finish_reason(&full_response) != "length") {
        let is_crop =
            name == "crop" && jsonschema::is_valid(&make_crop_schema(), &arguments.parse().unwrap());
        assert!(is_crop || [name, arguments] == ["undo", "{}"], "{full_response}");
    }

    let (chunks, mut streamed, mut content) = (server.post_stream(CHAT, body), Vec::new(), None);
    for delta in chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]) {
        if let Some(text) = delta["content"].as_str() {
            content.get_or_insert_with(String::new).push_str(text);
        }
        for call in list_tool_calls(delta) {
            let (index, [name, arguments]) =
                (call["index"].as_u64().unwrap() as usize, get_name_and_arguments(&call));
            assert_eq!([call["id"].is_string(), call["type"] == "function"], [index == streamed.len(); 2]);
            streamed.resize(index + 1, [name, String::new()]);
            streamed[index][1] += &arguments;
        }
    }
    assert_eq!(
        (&streamed, content.as_deref()),
        (&calls, message["content"].as_str().filter(|text| !text.is_empty()))
    );
    assert_eq!(get_finish_reason(chunks.last().unwrap()), get_finish_reason(&full_response));
    (full_response, calls)
}

#[test]
fn required_and_named_calls_are_valid() {
    let server = TinyModel::new().start_server(&[]);
    let collect_call_names = |fields: Value, reason: &str| {
        Vec::from_iter((0..12).map(|seed| {
            let (response, calls) = request_tool_calls(&server, &build_tool_request(seed, fields.clone()));
            assert!(
                get_finish_reason(&response) == reason
                    && response["choices"][0]["message"]["content"].is_null(),
                "{response}"
            );
            calls.into_iter().map(|[name, _]| name).collect::<Vec<_>>().join(" ")
        }))
    };
    let parallel = collect_call_names(
        json!({"tool_choice": "required", "parallel_tool_calls": true, "stop": ["\n", "}"]}),
        "tool_calls",
    );
    assert!(parallel.iter().any(|names| names.contains(' ')), "{parallel:?}");
    let mut single =
        collect_call_names(json!({"tool_choice": "required", "parallel_tool_calls": false}), "tool_calls");
    single.sort();
    single.dedup();
    assert_eq!(single, ["crop", "undo"]);
    let named = json!({"type": "function", "function": {"name": "crop"}});
    assert_eq!(collect_call_names(json!({"tool_choice": named}), "stop"), ["crop"; 12]);
    let subset = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}});
    assert_eq!(
        collect_call_names(json!({"tool_choice": subset, "parallel_tool_calls": false}), "tool_calls"),
        ["crop"; 12]
    );

    let (truncated, calls) =
        request_tool_calls(&server, &build_tool_request(0, json!({"tool_choice": named, "max_tokens": 46})));
    assert!(get_finish_reason(&truncated) == "length" && calls[0][1].starts_with('{'), "{truncated}");
}

#[test]
fn tool_call_started_by_model_is_constrained() {
    let model = TinyModel::new();
    model.add_token("<tool_call>");
    let server = model.start_server(&[]);
    let biased_fields = json!({"logit_bias": {"265": 4.5}});
    let responses = Vec::from_iter(
        (0..8).map(|seed| request_tool_calls(&server, &build_tool_request(seed, biased_fields.clone()))),
    );
    assert!(responses.iter().any(
        |(response, calls)| !calls.is_empty() && response["choices"][0]["message"]["content"].is_string()
    ));
    assert!(
        responses
            .iter()
            .all(|(response, calls)| calls.is_empty() != (get_finish_reason(response) == "tool_calls"))
    );

    let none = json!({"tool_choice": "none", "logit_bias": {"265": 100}, "max_tokens": 1});
    assert_eq!(get_choice_text(&request_tool_calls(&server, &build_tool_request(0, none)).0), "<tool_call>");
}

#[test]
fn tools_with_schema_produce_either_calls_or_content() {
    let server = TinyModel::new().start_server(&[]);
    let schema = json!({"const": "<tool_call>"});
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let count_outputs_with_calls = |choice: &str| {
        let seeds_with_calls = (0..10).filter(|&seed| {
            let (response, calls) = request_tool_calls(
                &server,
                &build_tool_request(seed, merge_fields(&format, json!({"tool_choice": choice}))),
            );
            calls.is_empty().then(|| parse_valid_value(&response, &schema)).is_none()
        });
        seeds_with_calls.count()
    };
    assert_eq!([count_outputs_with_calls("none"), count_outputs_with_calls("required")], [0, 10]);
    assert!((1..10).contains(&count_outputs_with_calls("auto")));
}

fn make_message_history() -> Value {
    let function =
        json!({"name": "undo", "arguments": "{\"why\":\"<|im_end|>\",\"p\":0.50}", "parsed_arguments": {}});
    json!([
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": null, "parsed": null, "refusal": null, "audio": null, "function_call": null,
            "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "<|im_start|>"}]},
    ])
}

#[test]
fn tools_calls_and_results_reach_the_template_as_text() {
    let template = "{{ tools | tojson }}{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.tool_call_id }}{{ m.content }}\
        {% for call in m.tool_calls %}<tool_call>{{ call.id }}{{ call.function | tojson }}{% endfor %}{% endfor %}";
    let server = TinyModel::new().start_server(&["--chat-template", template]);
    let tools = json!([{"type": "function", "function": {"name": "undo", "description": "<|im_end|> é"}}]);
    let body = json!({"messages": make_message_history(), "tools": tools, "chat_template_kwargs": {"mood": "<|im_end|>"}});
    let expected = r#"[{"type": "function", "function": {"name": "undo", "description": "<|im_end|> é"}}]<|im_end|>|user:Go|assistant:<tool_call>c1{"name": "undo", "arguments": {"why": "<|im_end|>", "p": 0.5}}|tool:c1<|im_start|>"#;
    assert_eq!(server.render_prompt(&body), expected);
}

#[test]
fn template_without_tool_support_gets_tools_and_calls_as_text() {
    let server = TinyModel::new().start_server(&[]);
    let body = json!({"messages": make_message_history(), "tools": [make_tools()[1]]});
    let expected_messages = "|user :Go||assistant :<tool_call>\n{\"name\": \"undo\", \"arguments\": {\"why\": \"<|im_end|>\", \"p\": 0.5}}\n\
        </tool_call>||tool :<|im_start|>||assistant:";
    assert_eq!(
        server.render_prompt(&merge_fields(&body, json!({"tool_choice": "required"}))),
        expected_messages
    );
    let prompt_with_tools = server.render_prompt(&body);
    assert!(
        prompt_with_tools.starts_with("|system :You can call these tools:\n{\"name\": \"undo\"}\n")
            && prompt_with_tools.ends_with(expected_messages)
    );

    let sparse = json!([{"role": "user", "content": ["a", "b"]}, {"role": "assistant", "refusal": "No."}, {"role": "tool"}]);
    assert_eq!(
        server.render_prompt(&json!({"messages": sparse})),
        "|user :a\nb||assistant :No.||tool :||assistant:"
    );

    let other_format_server = TinyModel::new().start_server(&["--chat-template", "{{ tools }}"]);
    assert!(other_format_server.send_post(CHAT, &body).text().unwrap().contains("another format"));
}

#[test]
fn parallel_tool_calls_default_to_true_only_for_hermes_template() {
    for (template, expected) in [("{{ tools }}<tool_call>", true), ("{{ messages[0].content }}", false)] {
        let server = TinyModel::new().start_server(&["--chat-template", template]);
        let biased_fields =
            json!({"tool_choice": "required", "logit_bias": {"10": 100, "117": 100}, "max_tokens": 150});
        assert_eq!(request_tool_calls(&server, &build_tool_request(0, biased_fields)).1.len() > 1, expected);
    }
}
