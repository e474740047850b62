//! The generation policy: which of the texts that satisfy a schema are generated.

use sgr_grammar::{JsonOptions, UnlistedProperties, Whitespace};

use crate::support::*;

#[track_caller]
fn assert_default_language(schema: &str, valid: &[&str], invalid: &[&str]) {
    assert_language(&compile_schema(schema, &JsonOptions::default()), schema, valid, invalid);
}

#[test]
fn keys_follow_declared_order() {
    assert_default_language(
        r#"{"anyOf": [{"properties": {"verdict": {"const": 1}}}], "properties": {"why": true, "verdict": true}}"#,
        &[r#"{"why": 1, "verdict": 1}"#, r#"{"verdict": 1}"#],
        &[r#"{"verdict": 1, "why": 1}"#],
    );
    assert_default_language(
        r#"{"allOf": [{"required": ["b"]}, {"properties": {"a": true, "b": true}}], "properties": {"c": true}}"#,
        &[r#"{"a": 1, "b": 1, "c": 1}"#],
        &[r#"{"b": 1, "a": 1}"#],
    );
}

#[test]
fn overlapping_property_lists_keep_every_declared_order() {
    let schema =
        r#"{"allOf": [{"properties": {"verdict": true}}, {"properties": {"why": true, "verdict": true}}]}"#;
    for options in [JsonOptions::default(), make_permissive_options()] {
        assert_language(
            &compile_schema(schema, &options),
            schema,
            &[r#"{"why": 1, "verdict": 1}"#],
            &[r#"{"verdict": 1, "why": 1}"#],
        );
    }
}

#[test]
fn property_groups_interleave_only_if_unlisted_keys_are_allowed() {
    let schema = r#"{"allOf": [{"properties": {"a": true, "b": true}}, {"properties": {"c": true}}], "required": ["y", "z"]}"#;
    let (in_order, mixed) = (r#"{"a":1,"b":1,"c":1,"y":1,"z":1}"#, r#"{"z":1,"a":1,"c":1,"y":1,"b":1}"#);
    assert_default_language(schema, &[in_order], &[mixed]);
    assert_language(
        &compile_schema(schema, &make_permissive_options()),
        schema,
        &[in_order, mixed],
        &[r#"{"b":1,"a":1,"y":1,"z":1}"#, r#"{"z":1}"#],
    );

    let names: Vec<String> = (0..200).map(|number| number.to_string()).collect();
    let many = compile_schema(
        &serde_json::json!({"type": "object", "required": names}).to_string(),
        &make_permissive_options(),
    );
    assert_eq!(
        parse_json(&append_completion(&match_prefix(&many, r#"{"7":"#).unwrap(), br#"{"7":"#))
            .as_object()
            .unwrap()
            .len(),
        200
    );
}

#[test]
fn unlisted_keys_follow_the_option() {
    let (unspecified, explicit) =
        (r#"{"properties": {"a": true}}"#, r#"{"properties": {"a": true}, "additionalProperties": true}"#);
    let (patterned, open) =
        (r#"{"properties": {}, "patternProperties": {"^b": true}}"#, r#"{"type": "object"}"#);
    for (unlisted_properties, expected) in [
        (UnlistedProperties::Allow, [true, true, true, true]),
        (UnlistedProperties::Invited, [false, true, true, true]),
        (UnlistedProperties::Forbid, [false, false, true, true]),
    ] {
        let options = JsonOptions { unlisted_properties, ..JsonOptions::default() };
        let actual = [unspecified, explicit, patterned, open]
            .map(|schema| is_text_accepted(&compile_schema(schema, &options), r#"{"b": 1}"#));
        assert_eq!(actual, expected, "{unlisted_properties:?}");
    }
}

#[test]
fn unlisted_key_is_allowed_if_schema_requires_one() {
    assert_default_language(
        r#"{"type": "object", "properties": {}, "required": ["z"]}"#,
        &[r#"{"z": 1}"#],
        &[r#"{"z": 1, "y": 1}"#],
    );
    assert_default_language(
        r#"{"type": "object", "properties": {"a": true}, "minProperties": 2}"#,
        &[r#"{"a": 1, "x": 1}"#],
        &[],
    );
    assert_default_language(
        r#"{"type": "object", "properties": {"a": false}, "minProperties": 1}"#,
        &[r#"{"x": 1}"#],
        &[],
    );
    assert_default_language(
        r#"{"type": "object", "properties": {}, "not": {"properties": {"b": {"type": "null"}}}}"#,
        &[r#"{"b": 1}"#],
        &["{}"],
    );
}

#[test]
fn policy_preserves_combinator_semantics() {
    assert_default_language(
        r#"{"allOf": [{"properties": {"a": true}}, {"properties": {"b": true}}]}"#,
        &[r#"{"a": 1, "b": 1}"#],
        &[],
    );
    // Each invalid text satisfies both branches, though the policy would generate it under only one.
    assert_default_language(
        r#"{"type": "object", "oneOf": [{"properties": {"a": {"type": "integer"}}}, {"properties": {"a": true, "b": true}}]}"#,
        &[r#"{"a": "x", "b": 1}"#],
        &[r#"{"b": 1}"#, r#"{"a": 1, "b": 1}"#, "{}"],
    );
}

#[test]
fn union_discriminator_is_always_generated() {
    let make_branch = |tag| {
        format!(
            r#"{{"type": "object", "properties": {{"kind": {{"const": "{tag}", "default": "{tag}"}}, "n": true}}}}"#
        )
    };
    for union in ["anyOf", "oneOf"] {
        let schema = format!(r#"{{"{union}": [{}, {}]}}"#, make_branch("cat"), make_branch("dog"));
        assert_default_language(&schema, &[r#"{"kind": "dog"}"#], &["{}", r#"{"n": 1}"#]);
    }
}

#[test]
fn discriminator_is_found_through_all_of() {
    let make_branch = |tag| {
        format!(
            r##"{{"allOf": [{{"$ref": "#/$defs/pet"}}, {{"properties": {{"kind": {{"const": "{tag}"}}}}}}]}}"##
        )
    };
    let pet = r#""$defs": {"pet": {"type": "object", "properties": {"n": true}}}, "discriminator": {"propertyName": "kind"}"#;
    let schema = format!(r#"{{{pet}, "anyOf": [{}, {}]}}"#, make_branch("cat"), make_branch("dog"));
    assert_default_language(&schema, &[r#"{"n": 1, "kind": "dog"}"#], &[r#"{"n": 1}"#]);
}

#[test]
fn bounded_whitespace_accepts_common_styles_and_rejects_excess() {
    let value = parse_json(r#"{"a": [[[[{"b": [], "c": {}}]]]], "d": 1}"#);
    let pretty = serde_json::to_string_pretty(&value).unwrap();
    let styles = [
        value.to_string(),
        pretty.replace("  ", "\t"),
        pretty.replace("  ", "    ").replace('\n', "\r\n"),
        pretty,
    ];
    let over_limit = [
        format!("[{}1]", " ".repeat(9)),
        "[\n\n1]".into(),
        "{\"a\"\n:1}".into(),
        format!("[\n{}1]", " ".repeat(97)),
        " 1".into(),
        "[] ".into(),
    ];
    assert_default_language(
        "true",
        &styles.each_ref().map(String::as_str),
        &over_limit.each_ref().map(String::as_str),
    );
}

#[test]
fn whitespace_follows_the_option() {
    let compile_with =
        |whitespace| compile_schema("true", &JsonOptions { whitespace, ..JsonOptions::default() });
    assert_language(&compile_with(Whitespace::None), "no whitespace", &[r#"{"a":[1,2]}"#], &[r#"{"a": 1}"#]);
    assert_language(
        &compile_with(Whitespace::Pattern(" ?".into())),
        "one space",
        &["[1, 2]"],
        &["[1,  2]", "[\n1]"],
    );
    assert_language(
        &compile_with(Whitespace::Pattern("\\s".into())),
        "always one",
        &["[ 1\n,\t2 ]"],
        &["[1 ]", "[\u{c}]"],
    );
}

#[test]
fn digits_are_bounded() {
    let over_limit = ["1".repeat(41), format!("0.{}", "1".repeat(33)), "1e0000".into()];
    for schema in [r#"{"type": "number"}"#, r#"{"type": "number", "exclusiveMinimum": 0}"#] {
        assert_default_language(
            schema,
            &[&u128::MAX.to_string(), "0.000012345678901234567"],
            &over_limit.each_ref().map(String::as_str),
        );
    }
}

#[test]
fn completions_are_short() {
    let schema = r#"{"type": "object", "required": ["rate", "tags", "day"], "properties": {
        "note": {"type": "string"},
        "rate": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 2, "uniqueItems": true},
        "day": {"enum": ["Wednesday", "Monday"]}}}"#;
    let matcher = match_prefix(&compile_schema(schema, &JsonOptions::default()), r#"{"note": "so"#).unwrap();
    assert_eq!(append_completion(&matcher, b""), r#"","rate":0.1,"tags":["","e"],"day":"Monday"}"#);
    assert_eq!(matcher.find_completion_bytes(5, &sgr_grammar::NoDeadline), Ok(None));
    struct ExceededDeadline;
    impl sgr_grammar::Deadline for ExceededDeadline {
        fn is_exceeded(&self) -> bool {
            true
        }
    }
    assert_eq!(
        matcher.find_completion_bytes(10_000, &ExceededDeadline),
        Err(sgr_grammar::MatchError::DeadlineExceeded)
    );
}

#[test]
fn completion_keeps_unique_items_short() {
    for kind in ["integer", "string"] {
        let schema = format!(
            r#"{{"type": "array", "items": {{"type": "{kind}"}}, "uniqueItems": true, "minItems": 250}}"#
        );
        let text = append_completion(
            &match_prefix(&compile_schema(&schema, &make_permissive_options()), "").unwrap(),
            b"",
        );
        assert!(text.len() < 250 * 7, "{text}");
    }
}

#[test]
fn is_at_max_length_only_if_max_length_blocks_next_char() {
    for (keywords, text, expected) in [
        (r#""maxLength": 2"#, "\"a", false),
        (r#""maxLength": 2"#, "\"aé", true),
        (r#""maxLength": 5, "pattern": "^(aa)+$""#, "\"aaaa", true),
        (r#""maxLength": 2, "pattern": "^aa$""#, "\"aa", false),
    ] {
        let grammar = compile_schema(&format!("{{{keywords}}}"), &make_permissive_options());
        assert_eq!(match_prefix(&grammar, text).unwrap().is_at_max_length(), expected, "{keywords}");
    }
}
