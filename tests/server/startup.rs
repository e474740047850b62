//! The command line and the model's files.

use std::process::Command;

use serde_json::{Value, json};

use crate::client::*;
use crate::support::{Server, build_serve_command};
use crate::tiny_model::{MAX_MODEL_LEN, TinyModel};

#[track_caller]
pub fn assert_exits(command: &mut Command, expected_text: &str) {
    let log = Server::from_command(command).expect_err(expected_text);
    assert!(log.contains(expected_text), "{log}");
}

fn get_model_card(server: &Server) -> Value {
    server.send_get("/v1/models").json::<Value>().unwrap()["data"][0].take()
}

#[test]
fn server_listens_on_loopback_and_lists_model() {
    let server = TinyModel::new().start_server(&[]);
    assert!(server.url.starts_with("http://127.0.0.1:"), "{}", server.url);
    let model = get_model_card(&server);
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!("tiny"), &json!(MAX_MODEL_LEN)));
}

#[test]
fn invalid_flag_value_is_startup_error() {
    let model = TinyModel::new();
    assert_exits(model.build_command().args(["--max-model-len", "1025"]), "max_position_embeddings is 1024");
    assert_exits(model.build_command().args(["--kv-cache-memory-bytes", "262144"]), "--max-model-len to 256");
    assert_exits(
        model.build_command().args(["--gpu-memory-utilization", "1.5"]),
        "is 1.5, but must be above 0",
    );
    assert_exits(model.build_command().args(["--kernels", "emulated"]), "they need --dtype bfloat16");
    assert_exits(model.build_command().args(["--revision", "v2"]), "is a directory");
    assert_exits(model.build_command().args(["--max-num-seqs", "0"]), "--max-num-seqs");
    assert_exits(model.build_command().args(["--model", "other"]), "cannot be used with");
    assert_exits(&mut build_serve_command(model.path()), "has no model.safetensors");
    assert_exits(
        &mut build_serve_command(model.path().join("missing")),
        "neither a directory nor a Hugging Face id",
    );

    let first_server = model.start_server(&[]);
    let port = first_server.url.rsplit(':').next().unwrap();
    assert_exits(model.build_command().args(["--port", port]), "cannot listen");
}

#[test]
fn vllm_command_line_is_accepted() {
    let model = TinyModel::new();
    model.write_file("own.jinja", "\u{feff}[{{ messages[0].content }}]\r\n");
    let flags = "--port=0 --load_format dummy --max_model_len=1k --served-model-name first second_name \
        --structured-outputs-config.backend xgrammar --enable_auto_tool_choice --tool-call-parser hermes \
        -tp 1 --gpu-memory-utilization 0.9 --enforce-eager --chat-template own.jinja";
    let mut command = Command::new(env!("CARGO_BIN_EXE_sgr-serve"));
    let server =
        Server::from_command(command.current_dir(model.path()).args(["serve", "."]).args(flags.split(' ')))
            .unwrap();
    assert_eq!(get_model_card(&server)["max_model_len"], 1000);
    let body = build_chat_request("Hi", json!({"model": "second_name", "max_tokens": 1}));
    assert_eq!(
        (server.render_prompt(&body), &server.post_json(CHAT, &body)["model"]),
        ("[Hi]".into(), &json!("first"))
    );

    for (flags, expected_text) in [
        (["--tool-call-parser", "mistral"], "hermes"),
        (["--tensor-parallel-size", "2"], "possible values: 1"),
        (["--structured-outputs-config", r#"{"disable_any_whitespace": true}"#], "disable_any_whitespace"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
        (["--quantization", "awq"], "--quantization"),
    ] {
        assert_exits(model.build_command().args(flags), expected_text);
    }
}

#[test]
fn invalid_model_file_is_named_in_error() {
    for (file, content, expected_text) in [
        (
            "generation_config.json",
            r#"{"no_repeat_ngram_size": 3}"#,
            "no_repeat_ngram_size is not implemented",
        ),
        ("generation_config.json", "{", "generation_config.json"),
        ("tokenizer.json", "{}", "tokenizer.json"),
        ("chat_template.jinja", "{% for %}", "chat template"),
    ] {
        let model = TinyModel::new();
        model.write_file(file, content);
        assert_exits(&mut model.build_command(), expected_text);
    }
}

#[test]
fn separate_tokenizer_loads_without_truncation_or_padding() {
    let (model, other) = (TinyModel::new(), TinyModel::new());
    other.write_file("chat_template.jinja", "{{ messages[0].content }}{{ eos_token }}\n");
    let truncation = json!({"max_length": 4, "strategy": "LongestFirst", "stride": 0});
    let padding = json!({
        "strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!",
    });
    other.set_json_fields("tokenizer.json", json!({"truncation": truncation, "padding": padding}));

    let server = model.start_server(&["--tokenizer", other.path().to_str().unwrap()]);
    assert_eq!(
        server.post_json(CHAT, &build_chat_request("abcdefgh", json!({"max_tokens": 1})))["usage"]["prompt_tokens"],
        9
    );
    assert_eq!(server.post_json(COMPLETIONS, &json!({"prompt": "abcdefgh"}))["usage"]["prompt_tokens"], 8);
}

#[test]
fn missing_chat_template_allows_only_completions() {
    let model = TinyModel::new();
    model.write_file("tokenizer_config.json", "{}");
    let server = model.start_server(&[]);
    assert!(
        server
            .send_post(CHAT, &build_chat_request("Hi", json!({})))
            .text()
            .unwrap()
            .contains("no chat template")
    );
    server.post_json(COMPLETIONS, &json!({"prompt": "Hi"}));
}

#[test]
fn every_kernel_backend_generates_valid_outputs() {
    let schema =
        json!({"type": "array", "items": {"type": "string", "maxLength": 4}, "minItems": 1, "maxItems": 2});
    for (flags, expected_text) in [
        (&["--kernels", "reference"][..], "with the reference kernels"),
        (&["--kernels", "emulated", "--gpu-memory-utilization", "0.5"], "on an emulated GPU"),
        (&["--kernels", "emulated", "--enforce-eager"], "on an emulated GPU"),
    ] {
        let server = TinyModel::new()
            .start_server(&[flags, &["--dtype", "bfloat16", "--max-num-batched-tokens", "32"]].concat());
        assert!(server.startup_log.contains(expected_text), "{}", server.startup_log);
        let generate_output = |seed| {
            server.post_json(CHAT, &build_chat_request("Hi", json!({"guided_json": schema, "seed": seed})))
        };
        run_concurrently(5, generate_output)
            .iter()
            .for_each(|response| drop(parse_valid_value(response, &schema)));
    }
}
