//! A constraint that cannot be enforced is rejected, with the JSON pointer of the cause.

use serde_json::{Value, json};
use sgr_grammar::{Grammar, JsonOptions, Whitespace};

use crate::support::*;

#[track_caller]
fn assert_rejected(schema: Value, pointer: &str, reason: &str) {
    let error = Grammar::json_schema(&schema, &JsonOptions::default()).unwrap_err();
    assert_eq!(error.pointer.as_deref(), Some(pointer), "{error}");
    assert!(error.to_string().contains(reason), "{error}");
}

fn wrap_in_property(schema: Value) -> Value {
    json!({"type": "object", "properties": {"a/b": schema}, "required": ["a/b"]})
}

#[test]
fn invalid_keyword_error_has_its_pointer() {
    for (keyword, value, reason) in [
        ("pattern", json!("^[A-Z"), "not closed"),
        ("pattern", json!("(a)\\1"), "back-reference"),
        ("pattern", json!("(?<=a)b"), "lookbehind"),
        ("pattern", json!("[[:alpha:]]"), "POSIX"),
        ("pattern", json!("a.{40}$"), "over the limit"),
        ("pattern", json!("(a{1000}){1000}"), "over the limit"),
        ("pattern", json!("(".repeat(5000)), "nesting of groups"),
        ("pattern", json!("\\p{L}".repeat(200_000)), "over the limit"),
        ("minimum", parse_json("1e700"), "at most 400 digits"),
        ("type", json!("float"), r#"found "float""#),
        ("minLength", json!(-1), "found -1"),
        ("minItems", json!(1e12), "limit of 1000000"),
        ("maximum", parse_json("1e999999999"), "at most 400 digits"),
        ("multipleOf", json!(0), "above 0"),
        ("required", json!(true), "a list of property names"),
        ("items", json!(3), "a schema"),
        ("$ref", json!("https://example.com/schema.json"), "never fetched"),
        ("$ref", json!("#/$defs/missing"), "does not resolve"),
        ("$recursiveRef", json!("#"), "name the target with $ref"),
    ] {
        assert_rejected(
            wrap_in_property(json!({keyword: value})),
            &format!("/properties/a~1b/{keyword}"),
            reason,
        );
    }
    assert_rejected(
        json!({"$schema": "http://json-schema.org/draft-03/schema#"}),
        "/$schema",
        "draft 4 or later",
    );
}

#[test]
fn unsatisfiable_schema_error_points_to_cause() {
    for schema in [
        json!({"type": "integer", "minimum": 1.2, "maximum": 1.8}),
        json!({"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 3}),
        json!({"type": "object", "required": ["a", "b"], "maxProperties": 1}),
        json!({"type": "array", "contains": {"const": 1}, "items": {"const": 2}}),
        json!({"oneOf": [{"type": "null"}, {"const": null}]}),
    ] {
        let error = Grammar::json_schema(&wrap_in_property(schema), &JsonOptions::default()).unwrap_err();
        assert_eq!(
            error.to_string().split(';').next(),
            Some("at #/properties/a~1b: no output can satisfy this constraint")
        );
    }
    assert_rejected(wrap_in_property(json!({"$ref": "#"})), "", "no output can satisfy");
    assert_rejected(json!(false), "", "no output can satisfy");
    let too_few_values =
        json!({"type": "array", "items": {"type": "boolean"}, "uniqueItems": true, "minItems": 3});
    assert_rejected(wrap_in_property(too_few_values), "/properties/a~1b", "lower minItems");
}

#[test]
fn reference_cycles_and_exponential_expansion_are_rejected() {
    assert_rejected(json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), "", "reference cycle");

    let make_link = |index: usize| {
        (index.to_string(), json!({"$ref": format!("#/$defs/{}", index + 1), "minimum": index}))
    };
    let chain: serde_json::Map<_, _> =
        (0..5000).map(make_link).chain([("5000".into(), json!(true))]).collect();
    assert_rejected(json!({"$ref": "#/$defs/0", "$defs": chain}), "/$defs/0", "over the limit of 256");

    let make_union =
        |index| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    assert_rejected(
        json!({"allOf": (0..40).map(make_union).collect::<Value>()}),
        "",
        "over the limit of 4096",
    );
}

#[test]
fn combined_number_constraints_have_bounded_size() {
    let steps = (0..300).map(|index| parse_json(&format!(r#"{{"multipleOf": 1{index:0300}}}"#)));
    assert_rejected(json!({"allOf": steps.collect::<Value>()}), "", "limit of 400");

    let make_level = |index: usize| {
        let inner = json!({"$ref": format!("#/$defs/{}", index + 1)});
        (index.to_string(), json!({"allOf": [inner, {"anyOf": [inner, {"type": "null"}]}]}))
    };
    let odd = json!({"type": "integer", "not": {"multipleOf": 2}});
    let doubling: serde_json::Map<_, _> = (0..40).map(make_level).chain([("40".into(), odd)]).collect();
    assert_language(
        &compile_schema(
            &json!({"$ref": "#/$defs/0", "$defs": doubling}).to_string(),
            &make_permissive_options(),
        ),
        "doubling",
        &["3"],
        &["4"],
    );

    let exclusions = (0..5000).map(|index| json!({"not": {"const": index}}));
    assert_language(
        &compile_schema(
            &json!({"allOf": exclusions.collect::<Value>()}).to_string(),
            &make_permissive_options(),
        ),
        "exclusions",
        &["5000"],
        &["4999"],
    );
}

#[test]
fn whitespace_pattern_without_whitespace_is_rejected() {
    let options = JsonOptions { whitespace: Whitespace::Pattern("x+".into()), ..JsonOptions::default() };
    assert!(Grammar::json_schema(&json!(true), &options).unwrap_err().to_string().contains(r#"found "x+""#));
}
