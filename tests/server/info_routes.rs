//! The tokenization routes and the OpenAPI document.

use serde_json::{Value, json};

use crate::client::*;
use crate::tiny_model::{MAX_MODEL_LEN, TinyModel};

#[test]
fn tokenize_and_detokenize_round_trip() {
    let server = TinyModel::new().start_server(&[]);
    let tokenized =
        server.post_json("/tokenize", &json!({"prompt": "aé<|im_end|>", "return_token_strs": true}));
    let names = ["a", "Ã©", "<|im_end|>"];
    assert_eq!(
        tokenized,
        json!({"count": 3, "max_model_len": MAX_MODEL_LEN, "tokens": [97, 261, 264], "token_strs": names})
    );
    assert_eq!(server.post_json("/detokenize", &tokenized), json!({"prompt": "aé<|im_end|>"}));
    assert_eq!(
        server.post_json("/tokenize", &json!({"prompt": "a".repeat(50 * MAX_MODEL_LEN)}))["count"],
        50 * MAX_MODEL_LEN
    );

    let body = build_chat_request("Hi", json!({"max_tokens": 1}));
    assert_eq!(
        server.post_json("/tokenize", &body)["count"],
        server.post_json(CHAT, &body)["usage"]["prompt_tokens"]
    );
    for (path, body) in [("/tokenize", json!({})), ("/detokenize", json!({"tokens": [300]}))] {
        assert_eq!(server.send_post(path, &body).status(), 400);
    }
}

#[test]
fn requests_and_responses_match_openapi_document() {
    let server = TinyModel::new().start_server(&[]);
    let document: Value = server.send_get("/openapi.json").json().unwrap();
    let matches_schema = |schema: &Value, value: &Value| {
        assert!(schema.is_object());
        jsonschema::is_valid(&json!({"allOf": [schema], "components": document["components"]}), value)
    };
    let function = json!({"name": "go", "parameters": {"properties": {}}});
    let calls = json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required", "logprobs": true});
    let tools = [merge_fields(&function, json!({"type": "function"}))];
    for (path, body) in [
        (CHAT, build_chat_request("Hi", calls)),
        (COMPLETIONS, json!({"prompt": [[1, 2]], "logprobs": 1, "echo": true, "stop": "a"})),
        (
            RESPONSES,
            json!({"input": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": "required"}),
        ),
        (
            RESPONSES,
            json!({"input": "Hi", "max_output_tokens": 2, "text": {"format": {"type": "json_object"}}}),
        ),
        ("/v1/structured_outputs/check", json!({"guided_regex": "a", "texts": ["a", "b"]})),
        ("/tokenize", json!({"prompt": "Hi"})),
        ("/detokenize", json!({"tokens": [1]})),
    ] {
        let operation = &document["paths"][path]["post"];
        let (request, responses) =
            (&operation["requestBody"]["content"]["application/json"]["schema"], &operation["responses"]);
        let (content, invalid_body) =
            (&responses["200"]["content"], merge_fields(&body, json!({"model": 1, "texts": 1})));
        assert!(matches_schema(request, &body) && !matches_schema(request, &invalid_body), "{path}");
        assert!(
            matches_schema(&content["application/json"]["schema"], &server.post_json(path, &body)),
            "{path}"
        );
        assert!(!matches_schema(&content["application/json"]["schema"], &json!({})), "{path}");
        let error = server.send_post(path, &invalid_body).json().unwrap();
        assert!(
            matches_schema(&responses["default"]["content"]["application/json"]["schema"], &error),
            "{path}"
        );
        if let Some(events) = content.get("text/event-stream") {
            let stream =
                server.send_post(path, &merge_fields(&body, json!({"stream": true}))).text().unwrap();
            for data in stream.lines().filter_map(|line| line.strip_prefix("data: {")) {
                assert!(
                    matches_schema(&events["schema"]["x-event-data"], &format!("{{{data}").parse().unwrap()),
                    "{data}"
                );
            }
        }
    }
    for path in ["/v1/models", "/version"] {
        let schema =
            &document["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"];
        assert!(matches_schema(schema, &server.send_get(path).json().unwrap()), "{path}");
    }
}
