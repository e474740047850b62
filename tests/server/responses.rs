//! `/v1/responses`.

use serde_json::{Value, json};

use crate::client::*;
use crate::support::Server;
use crate::tiny_model::TinyModel;
use crate::tools::make_crop_schema;

fn remove_ids(mut output: Value) -> Value {
    for item in output.as_array_mut().unwrap() {
        item.as_object_mut().unwrap().retain(|name, _| !name.ends_with("id"));
    }
    output
}

/// Returns the non-streaming response and the stream's event types. Asserts that the stream builds the same response.
#[track_caller]
fn request_both_modes(server: &Server, body: &Value) -> (Value, String) {
    let full_response = server.post_json(RESPONSES, body);
    let stream = server.send_post(RESPONSES, &merge_fields(body, json!({"stream": true}))).text().unwrap();
    let (mut event_types, mut texts, mut last) = (Vec::new(), Vec::<String>::new(), Value::Null);
    for (sequence_number, event) in stream.split_terminator("\n\n").enumerate() {
        let (event_type, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        last = data.parse().unwrap();
        assert_eq!((&last["type"], &last["sequence_number"]), (&json!(event_type), &json!(sequence_number)));
        texts.extend((event_type == "response.output_item.added").then(String::new));
        if let Some(delta) = last["delta"].as_str() {
            texts[last["output_index"].as_u64().unwrap() as usize] += delta;
        }
        event_types.push(event_type.strip_prefix("response.").unwrap());
    }
    let items = full_response["output"].as_array().unwrap().iter();
    assert_eq!(
        texts,
        Vec::from_iter(
            items.map(|item| item["arguments"].as_str().or(item["content"][0]["text"].as_str()).unwrap())
        )
    );
    assert_eq!(remove_ids(last["response"]["output"].take()), remove_ids(full_response["output"].clone()));
    assert_eq!(last["response"]["usage"]["total_tokens"], full_response["usage"]["total_tokens"]);
    event_types.dedup();
    (full_response, event_types.join(" "))
}

#[test]
fn responses_api_output_matches_chat_completion() {
    let server = TinyModel::new().start_server(&[]);
    let format = json!({"type": "json_schema", "name": "crop", "schema": merge_fields(&make_crop_schema(), json!({"type": "object"}))});
    let body = json!({"instructions": "Be brief.", "input": "Hi", "seed": 3, "text": {"format": format}, "top_logprobs": 1});
    let (response, events) = request_both_modes(&server, &body);
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]);
    let chat_response = server.post_json(CHAT, &json!({"messages": messages, "seed": 3, "guided_json": format["schema"], "logprobs": true, "top_logprobs": 1}));
    let part = &response["output"][0]["content"][0];
    assert_eq!(
        (&part["text"], &part["logprobs"]),
        (&json!(get_choice_text(&chat_response)), &chat_response["choices"][0]["logprobs"]["content"])
    );
    assert_eq!(
        (&response["status"], &response["usage"]["total_tokens"]),
        (&json!("completed"), &chat_response["usage"]["total_tokens"])
    );
    let expected = "created in_progress output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done completed";
    assert_eq!(events, expected);

    let (truncated, events) =
        request_both_modes(&server, &merge_fields(&body, json!({"max_output_tokens": 3})));
    assert_eq!([&truncated["status"], &truncated["output"][0]["status"]], ["incomplete"; 2]);
    assert!(
        truncated["incomplete_details"]["reason"] == "max_output_tokens"
            && events.ends_with("done incomplete")
    );
    let (empty, _) = request_both_modes(&server, &json!({"input": "Hi", "logit_bias": {"264": 100}}));
    assert_eq!(empty["output"][0]["content"][0]["text"], "");
}

#[test]
fn function_call_items_round_trip_as_input() {
    let server = TinyModel::new().start_server(&[]);
    let tools = json!([{"type": "function", "name": "crop", "parameters": make_crop_schema()}]);
    let body = json!({"input": "Hi", "seed": 1, "tools": tools, "tool_choice": {"type": "function", "name": "crop"}});
    let (response, events) = request_both_modes(&server, &body);
    let call = &response["output"][0];
    assert!(jsonschema::is_valid(&make_crop_schema(), &call["arguments"].as_str().unwrap().parse().unwrap()));
    let expected = "created in_progress output_item.added function_call_arguments.delta function_call_arguments.done \
        output_item.done completed";
    assert_eq!(events, expected);
    let responses = (0..12).map(|seed| {
        request_both_modes(
            &server,
            &merge_fields(
                &body,
                json!({"tool_choice": "required", "parallel_tool_calls": true, "seed": seed}),
            ),
        )
        .0
    });
    assert!(responses.filter(|response| response["output"][1].is_object()).count() > 0);

    let input = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So:", "annotations": []}]},
        call,
        {"type": "function_call_output", "call_id": call["call_id"], "output": "done"},
    ]);
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "So:", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "done"},
    ]);
    let sampling_fields = json!({"seed": 1, "max_tokens": 9, "ignore_eos": true});
    let next = server.post_json(RESPONSES, &merge_fields(&sampling_fields, json!({"input": input})));
    let chat_response =
        server.post_json(CHAT, &merge_fields(&sampling_fields, json!({"messages": messages})));
    assert_eq!(next["output"][0]["content"][0]["text"], get_choice_text(&chat_response));
    assert_eq!(next["usage"]["input_tokens"], chat_response["usage"]["prompt_tokens"]);
}
