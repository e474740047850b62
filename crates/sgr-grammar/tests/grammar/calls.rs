//! Tool calls.

use serde_json::{Value, json};
use sgr_grammar::{CompileError, Content, Grammar, JsonOptions, Matcher, Tool, ToolCalls};

use crate::support::*;

fn list_tool_schemas() -> [(&'static str, Value); 3] {
    [
        ("go", json!({"properties": {"to": {"type": "string"}}, "required": ["to"]})),
        ("gone", json!({"properties": {}})),
        (
            "né",
            json!({"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "type": "object"}),
        ),
    ]
}

fn compile_tool_grammar(parallel: bool, content: Content) -> Grammar {
    let schemas = list_tool_schemas();
    let tools = schemas.each_ref().map(|(name, parameters)| Tool { name, parameters });
    Grammar::from_tool_calls(&ToolCalls { tools: &tools, parallel, content }, &JsonOptions::default())
        .unwrap()
}

fn format_call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn content_and_parallel_options_determine_accepted_outputs() {
    let (one_call, number) = (format_call("go", r#"{"to": "</tool_call>"}"#), json!({"type": "integer"}));
    let two_calls = format!("{one_call}\n{}", format_call("né", r#"{"next": {"next": null}}"#));
    let texts = [&one_call, &two_calls, &format!("So: {one_call}"), "a <tool", "", "12"];
    for (parallel, content, expected) in [
        (false, Content::None, [true, false, false, false, false, false]),
        (true, Content::None, [true, true, false, false, false, false]),
        (false, Content::Text, [true, false, true, true, true, true]),
        (true, Content::Text, [true; 6]),
        (true, Content::Json(&number), [true, true, false, false, false, true]),
    ] {
        let grammar = compile_tool_grammar(parallel, content);
        assert_eq!(texts.map(|text| is_text_accepted(&grammar, text)), expected, "{parallel} {content:?}");
        let invalid = [
            format_call("go", "{}"),
            format_call("go", "1"),
            format_call("g", "{}"),
            format!("{one_call}\n"),
            format!("{one_call} Done."),
            format!("{one_call}\n12"),
            "<tool_call>".into(),
        ];
        assert_language(&grammar, "calls", &[], &invalid.each_ref().map(String::as_str));
    }
    assert!(match_prefix(&compile_tool_grammar(false, Content::Text), &one_call).unwrap().is_finished());
    assert!(!is_text_accepted(
        &compile_tool_grammar(true, Content::Json(&number)),
        &format!("12\n{one_call}")
    ));
}

#[test]
fn masks_are_exact_and_every_prefix_completes_to_valid_calls() {
    let list = json!({"type": "array", "items": {"type": "boolean"}});
    for (seed, content) in (0..18).zip([Content::None, Content::Text, Content::Json(&list)].iter().cycle()) {
        let mut matcher = Matcher::new(&compile_tool_grammar(true, *content), &CACHE);
        let start = if seed % 2 == 0 { "<tool_c" } else { "" };
        matcher.accept_bytes(start.as_bytes()).unwrap();
        run_random_walk(&mut matcher, &mut fastrand::Rng::with_seed(seed), 70, |matcher, text| {
            let validated_tokens =
                (0..VOCABULARY.len() as u32).filter(|&token| matcher.validate_token(token));
            assert_eq!(
                Vec::from_iter(validated_tokens),
                list_allowed_tokens(matcher),
                "{}",
                text.escape_ascii()
            );
            let text = format!("{start}{}", append_completion(matcher, text));
            for call in text.split("<tool_call>\n").skip(1) {
                let call = parse_json(call.trim_end().strip_suffix("</tool_call>").unwrap());
                let (_, schema) =
                    list_tool_schemas().into_iter().find(|(name, _)| call["name"] == *name).unwrap();
                assert!(
                    call["arguments"].is_object() && build_validator(&schema).is_valid(&call["arguments"])
                );
            }
        });
    }
}

#[test]
fn compile_error_points_to_invalid_tool() {
    let (object, names) = (json!({}), Vec::from_iter((0..512).map(|n| format!("{n}_tool_with_a_long_name"))));
    let compile_with_last_tool = |last: Tool| -> Result<Grammar, CompileError> {
        let tools = names.iter().map(|name| Tool { name, parameters: &object });
        let tools = Vec::from_iter(tools.chain([last]));
        Grammar::from_tool_calls(
            &ToolCalls { tools: &tools, parallel: true, content: Content::Text },
            &make_permissive_options(),
        )
    };
    assert!(is_text_accepted(
        &compile_with_last_tool(Tool { name: "last", parameters: &object }).unwrap(),
        &format_call("last", "{}")
    ));
    for (name, parameters, pointer) in [
        (&*names[7], &object, "/tools/512/name"),
        ("a\"b", &object, "/tools/512/name"),
        ("last", &json!({"type": "string"}), "/tools/512/parameters"),
        ("last", &json!({"required": 1}), "/tools/512/parameters/required"),
    ] {
        assert_eq!(
            compile_with_last_tool(Tool { name, parameters }).unwrap_err().pointer.as_deref(),
            Some(pointer)
        );
    }
}

#[test]
fn completion_prefers_json_content_when_shorter_than_call() {
    let grammar = compile_tool_grammar(true, Content::Json(&json!({"type": "object"})));
    assert_eq!(append_completion(&Matcher::new(&grammar, &CACHE), b""), "{}");
}
