//! Checks each keyword against the JSON Schema specification. `keywords.txt` has a schema on each line that
//! starts with `=`, followed by texts to accept (`+`), texts to reject (`-`), and prefixes to reject (`!`).

use crate::support::*;

#[test]
fn keywords_follow_json_schema_specification() {
    let mut current = None;
    for line in include_str!("keywords.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let (kind, text) = line.split_at(2);
        if kind == "= " {
            current = Some((text, compile_schema(text, &make_permissive_options())));
            continue;
        }
        let (schema, grammar) = current.as_ref().unwrap();
        match kind {
            "+ " => assert_language(grammar, schema, &[text], &[]),
            "- " => assert_language(grammar, schema, &[], &[text]),
            "! " => {
                assert!(match_prefix(grammar, text).is_none(), "{schema} should reject the prefix {text}")
            }
            _ => panic!("bad line: {line}"),
        }
    }
}

#[test]
fn invalid_utf8_is_rejected() {
    let grammar = compile_schema(r#"{"type": "string"}"#, &make_permissive_options());
    for bytes in
        [&b"\"\x80"[..], b"\"\xc0", b"\"\xc3a", b"\"\xe0\x80", b"\"\xed\xa0", b"\"\xf4\x90", b"\"\xc3\""]
    {
        assert!(match_prefix(&grammar, bytes).is_none(), "{}", bytes.escape_ascii());
    }
}

#[test]
fn nested_ambiguous_unions_avoid_exponential_work() {
    let make_branch = |last| {
        format!(r##"{{"properties": {{"a": {{"$ref": "#"}}, "{last}": true}}, "required": ["{last}"]}}"##)
    };
    let grammar = compile_schema(
        &format!(r#"{{"anyOf": [{}, {}]}}"#, make_branch("x"), make_branch("y")),
        &make_permissive_options(),
    );
    let text = format!("{}1{}", r#"{"a":"#.repeat(200), r#","x":1},"y":1}"#.repeat(100));
    assert!(is_text_accepted(&grammar, &text));
}
