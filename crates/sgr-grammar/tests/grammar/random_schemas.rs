//! Generates small schemas and values from a few shared names and numbers, so that keywords interact.

use fastrand::Rng;
use serde_json::{Map, Value, json};

const NAMES: [&str; 4] = ["a", "b", "c", "a_"];

pub fn generate_value(rng: &mut Rng, depth: usize) -> Value {
    match rng.u8(..if depth == 0 { 5 } else { 8 }) {
        0 => rng.choice([json!(null), json!(true), json!(false)]).unwrap(),
        1 => json!(rng.i32(-2..4)),
        2 => json!(rng.choice([0.5, -1.5, 2.25]).unwrap()),
        3 | 4 => json!(rng.choice(["", "a", "b", "ab", "abc", "é", "a\"", "1"]).unwrap()),
        5 => (0..rng.usize(..4)).map(|_| generate_value(rng, depth - 1)).collect(),
        _ => Value::Object(generate_members(rng, |rng| generate_value(rng, depth - 1))),
    }
}

fn generate_members(rng: &mut Rng, mut member: impl FnMut(&mut Rng) -> Value) -> Map<String, Value> {
    let names: Vec<_> = NAMES.into_iter().filter(|_| rng.bool()).collect();
    names.into_iter().map(|name| (name.to_owned(), member(rng))).collect()
}

pub fn generate_schema(rng: &mut Rng, depth: usize) -> Value {
    generate_subschema(rng, depth, false)
}

fn generate_subschema(rng: &mut Rng, depth: usize, may_recurse: bool) -> Value {
    if rng.u8(..12) == 0 {
        return json!(rng.bool());
    }
    let same_value_schema = |rng: &mut Rng| generate_subschema(rng, depth.saturating_sub(1), may_recurse);
    let child_schema = |rng: &mut Rng| generate_subschema(rng, depth.saturating_sub(1), true);
    let generate_list = |rng: &mut Rng, generate_item: &dyn Fn(&mut Rng) -> Value| {
        (0..rng.usize(1..4)).map(|_| generate_item(rng)).collect::<Value>()
    };
    let sample_names = |rng: &mut Rng| {
        generate_members(rng, |_| Value::Null).into_iter().map(|(name, _)| name).collect::<Value>()
    };
    let sample_pattern = |rng: &mut Rng| {
        let patterns =
            ["^a", "b$", "^[ab]{1,2}$", "^[a-e]+$", "^(a|bc)*$", "^\\w+( \\w+)*$", "é", "^.{2,5}$", "^(?!a)"];
        rng.choice(patterns).unwrap().to_owned()
    };
    let type_index = rng.u8(..4);
    let mut keywords = Map::new();
    if rng.u8(..4) > 0 {
        let number = if rng.bool() { "number" } else { "integer" };
        keywords.insert("type".into(), json!([number, "string", "array", "object"][usize::from(type_index)]));
    }
    for _ in 0..rng.usize(1..5) {
        let count = json!(rng.u8(..4));
        let bound = json!(f64::from(rng.i32(-4..7)) / 2.0);
        let (keyword, argument) = match (type_index, rng.u8(..if depth == 0 { 6 } else { 16 })) {
            (_, 0) if rng.bool() => ("enum", generate_list(rng, &|rng| generate_value(rng, 1))),
            (0, 0 | 1) => ("minimum", bound),
            (0, 2) => ("maximum", bound),
            (0, 3) => (if rng.bool() { "exclusiveMinimum" } else { "exclusiveMaximum" }, bound),
            (0, 4) => ("multipleOf", json!(rng.choice([0.25, 1.5, 2.0, 3.0]).unwrap())),
            (1, 0 | 1) => ("minLength", count),
            (1, 2) => ("maxLength", json!(rng.u8(..9))),
            (1, 3 | 4) => ("pattern", json!(sample_pattern(rng))),
            (2, 0 | 1) => ("minItems", count),
            (2, 2) => ("maxItems", count),
            (2, 3) => ("uniqueItems", json!(true)),
            (2, 4) => (if rng.bool() { "minContains" } else { "maxContains" }, count),
            (2, 6 | 7) => ("items", child_schema(rng)),
            (2, 8) => ("prefixItems", generate_list(rng, &child_schema)),
            (2, 9) => (if rng.bool() { "contains" } else { "unevaluatedItems" }, child_schema(rng)),
            (3, 0 | 1) => ("required", sample_names(rng)),
            (3, 2) => (if rng.bool() { "minProperties" } else { "maxProperties" }, count),
            (3, 3) => ("propertyNames", json!({"pattern": sample_pattern(rng), "maxLength": rng.u8(1..9)})),
            (3, 4) => ("dependentRequired", Value::Object(generate_members(rng, sample_names))),
            (3, 6 | 7) => ("properties", Value::Object(generate_members(rng, child_schema))),
            (3, 8) => ("patternProperties", json!({sample_pattern(rng): child_schema(rng)})),
            (3, 9) => {
                (if rng.bool() { "additionalProperties" } else { "unevaluatedProperties" }, child_schema(rng))
            }
            (_, 5) if may_recurse && rng.u8(..3) == 0 => ("$ref", json!("#")),
            (_, 10) => ("allOf", generate_list(rng, &same_value_schema)),
            (_, 11) => ("anyOf", generate_list(rng, &same_value_schema)),
            (_, 12) => ("oneOf", generate_list(rng, &same_value_schema)),
            (_, 13) => ("not", same_value_schema(rng)),
            (_, 14) => {
                keywords.insert("if".into(), same_value_schema(rng));
                (if rng.bool() { "then" } else { "else" }, same_value_schema(rng))
            }
            _ => continue,
        };
        keywords.insert(keyword.into(), argument);
    }
    Value::Object(keywords)
}
