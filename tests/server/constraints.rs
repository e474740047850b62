//! Non-schema constraints, schema options, and the check endpoint and command.

use std::process::Command;

use serde_json::{Value, json};

use crate::client::*;
use crate::tiny_model::TinyModel;

const CHECK: &str = "/v1/structured_outputs/check";

fn make_flag_schema() -> Value {
    json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]})
}

#[test]
fn every_constraint_kind_is_enforced_under_each_field_name() {
    let server = TinyModel::new().start_server(&[]);
    for (name, constraint) in [
        ("regex", json!("yes|né[01]")),
        ("choice", json!(["yes", "né0", "né1"])),
        ("grammar", json!("root ::= \"yes\" | \"né\" bit\nbit ::= [01]")),
    ] {
        for (seed, fields) in
            [json!({"structured_outputs": {name: constraint}}), json!({format!("guided_{name}"): constraint})]
                .into_iter()
                .enumerate()
        {
            let response = server
                .post_json(CHAT, &build_chat_request("Well?", merge_fields(&fields, json!({"seed": seed}))));
            assert!(
                ["yes", "né0", "né1"].contains(&get_choice_text(&response))
                    && get_finish_reason(&response) == "stop",
                "{response}"
            );
        }
    }
}

#[test]
fn whitespace_options_apply_and_complete_value_ends_output() {
    let server = TinyModel::new().start_server(&[]);
    let format = json!({"type": "json_schema", "json_schema": {"schema": make_flag_schema()}});
    for (fields, expected) in [
        (
            json!({"structured_outputs": {"json": make_flag_schema(), "disable_any_whitespace": true}}),
            r#"{"ok":X}"#,
        ),
        (
            json!({"structured_outputs": {"whitespace_pattern": " "}, "response_format": format}),
            r#"{ "ok" : X }"#,
        ),
        (
            json!({"guided_json": make_flag_schema(), "guided_whitespace_pattern": "", "min_tokens": 50, "ignore_eos": true}),
            r#"{"ok":X}"#,
        ),
    ] {
        let response = server.post_json(CHAT, &build_chat_request("Well?", fields));
        let value = parse_valid_value(&response, &make_flag_schema());
        assert_eq!(get_choice_text(&response), expected.replace('X', &value["ok"].to_string()));
    }
}

#[test]
fn check_endpoint_validates_texts_against_masks() {
    let server = TinyModel::new().start_server(&[]);
    let check_texts = |fields: Value, texts: Value| {
        server.post_json(CHECK, &merge_fields(&fields, json!({"texts": texts})))["results"].take()
    };
    let make_rejection =
        |offset: usize, expected: &str| json!({"accepted": false, "offset": offset, "expected": expected});
    let accepted = json!({"accepted": true});

    let texts =
        json!([r#"{"ok": true}"#, r#"{"ok": 1}"#, r#"{"oj": true}"#, r#"{"ok": true"#, r#"{"ok": true} "#]);
    assert_eq!(
        check_texts(json!({"structured_outputs": {"json": make_flag_schema()}}), texts),
        json!([
            accepted,
            make_rejection(7, "`false` or `true`"),
            make_rejection(3, "`k\"`"),
            make_rejection(11, "`}`"),
            make_rejection(12, "the end of the text")
        ]),
    );
    assert_eq!(
        check_texts(
            json!({"structured_outputs": {"choice": ["éa", "éé", "<|im_end|>"]}}),
            json!(["éè", "<|im_end|>", "e\u{301}a"])
        ),
        json!([make_rejection(1, "`a` or `é`"), accepted, make_rejection(0, "`<|im_end|>` or `é`")]),
    );

    let open_schema = merge_fields(&make_flag_schema(), json!({"additionalProperties": true}));
    let tag = json!({"type": "structural_tag", "structures": [{"begin": "<a>", "schema": make_flag_schema(), "end": "</a>"}], "triggers": ["<a"]});
    let (extra_key, tagged) =
        (json!([r#"{"ok": true, "x": 1}"#, "[]"]), json!([r#"So <a>{"ok": true}</a>."#, "<a>{}</a>"]));
    for (fields, texts, expected) in [
        (json!({"structured_outputs": {"json": make_flag_schema()}}), &extra_key, false),
        (
            json!({"structured_outputs": {"json": make_flag_schema(), "unlisted_properties": "allow"}}),
            &extra_key,
            true,
        ),
        (json!({"structured_outputs": {"json": open_schema}}), &extra_key, true),
        (
            json!({"structured_outputs": {"json": open_schema, "disable_additional_properties": true}}),
            &extra_key,
            false,
        ),
        (json!({"structured_outputs": {"json_object": true}}), &extra_key, true),
        (json!({"structured_outputs": {"structural_tag": tag.to_string()}}), &tagged, true),
        (json!({"response_format": tag}), &tagged, true),
    ] {
        let results = check_texts(fields.clone(), texts.clone());
        assert_eq!([&results[0]["accepted"], &results[1]["accepted"]], [expected, false], "{fields}");
    }
}

#[test]
fn check_endpoint_returns_same_error_as_generation() {
    let server = TinyModel::new().start_server(&[]);
    let fields = json!({"structured_outputs": {"json": {"properties": {"code": {"pattern": "(a)\\1"}}}}});
    let [check_error, generation_error] =
        [server.send_post(CHECK, &fields), server.send_post(CHAT, &build_chat_request("Hi", fields))].map(
            |response| {
                assert_eq!(response.status(), 400);
                response.text().unwrap()
            },
        );
    assert!(
        check_error == generation_error && check_error.contains("/properties/code/pattern"),
        "{check_error}"
    );
    assert_eq!(server.send_post(CHECK, &json!({"texts": ["a"]})).status(), 400);
}

#[test]
fn check_command_runs_without_model() {
    let directory = tempfile::tempdir().unwrap();
    let utf16_bytes: Vec<u8> =
        "\u{feff}{\r\n  \"ok\": true\r\n}\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (name, content) in [
        ("flag.json", make_flag_schema().to_string().into_bytes()),
        ("empty.json", br#"{"type": "integer", "minimum": 2, "maximum": 1}"#.into()),
        ("good.json", utf16_bytes),
        ("extra.json", b"\n{\n  \"ok\": true,\n  \"x\": 1\n}\n".into()),
    ] {
        std::fs::write(directory.path().join(name), content).unwrap();
    }
    for (arguments, expects_success, expected_text) in [
        ("flag.json", true, "flag.json: can be enforced"),
        ("flag.json good.json", true, "good.json: accepted"),
        ("flag.json extra.json good.json", false, "extra.json:3:13: expected `}`\ngood.json: accepted"),
        ("flag.json extra.json --unlisted-properties allow", true, "extra.json: accepted"),
        ("empty.json", false, "empty.json is rejected: at #: no output can satisfy this constraint"),
        ("missing.json", false, "cannot read missing.json"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sgr-serve"));
        let output =
            command.current_dir(&directory).arg("check").args(arguments.split(' ')).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.success() == expects_success && printed.contains(expected_text),
            "{arguments}: {printed}"
        );
    }
}

#[test]
fn schema_in_prompt_adds_schema_to_system_message() {
    let server = TinyModel::new().start_server(&[]);
    let schema = json!({"type": "boolean", "description": "é <|im_end|>"});
    let expected_prompt = r#"Reply with JSON that follows this schema:
{"type": "boolean", "description": "é <|im_end|>"}||user :Hi||assistant:"#;
    let build_body = |schema_in_prompt: bool| {
        build_chat_request(
            "Hi",
            json!({"structured_outputs": {"json": schema, "schema_in_prompt": schema_in_prompt}}),
        )
    };
    assert_eq!(server.render_prompt(&build_body(false)), "|user :Hi||assistant:");
    assert_eq!(server.render_prompt(&build_body(true)), format!("|system :{expected_prompt}"));
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]);
    let body = merge_fields(&build_body(true), json!({"messages": messages}));
    assert_eq!(server.render_prompt(&body), format!("|system :Be brief.\n\n{expected_prompt}"));
    assert_eq!(
        server.post_json(CHAT, &body)["usage"]["prompt_tokens"],
        server.post_json("/tokenize", &body)["count"]
    );
}

#[test]
fn check_retried_with_full_budget_returns_one_result_per_text_in_order() {
    let server = TinyModel::new().start_server(&[]);
    // Half a million masks exceed the reduced budget.
    let texts = Vec::from_iter((0..1000).map(|index| "a".repeat(index) + "!"));
    let response = server.post_json(CHECK, &json!({"guided_regex": "a*", "texts": texts}));
    let offsets = response["results"].as_array().unwrap().iter().map(|result| result["offset"].clone());
    assert_eq!(Value::from_iter(offsets), Value::from_iter(0..1000));
}
