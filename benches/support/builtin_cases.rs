//! The built-in schemas: the three Schema-Guided Reasoning patterns, and worst cases for mask computation.

use serde_json::{Value, json};

use super::TestCase;

const PROSE: &str = "The customer has ordered 14 times, and their \"churn\" score of 0.82 is high; a small discount pays for itself.";

fn make_object_schema(properties: Value) -> Value {
    let names: Vec<&String> =
        properties.as_object().into_iter().flat_map(|properties| properties.keys()).collect();
    json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false})
}

fn make_array_schema(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

/// Maps each `index` below 10,000 to a distinct word.
fn make_unique_word(index: usize) -> String {
    const SYLLABLES: [&str; 10] = ["al", "ber", "con", "de", "ex", "for", "gen", "hy", "in", "lo"];
    (index * 7919 % 10_000).to_string().bytes().map(|digit| SYLLABLES[usize::from(digit - b'0')]).collect()
}

pub fn make_builtin_cases() -> Vec<TestCase> {
    let string_schema = json!({"type": "string"});
    let make_tool_schema = |index| {
        make_object_schema(
            json!({"why": string_schema, "tool": {"const": make_unique_word(index)}, make_unique_word(index + 1): {"type": "integer"}}),
        )
    };
    let make_tool_call =
        |index| json!({"why": PROSE, "tool": make_unique_word(index), make_unique_word(index + 1): 42});
    let nested_value = (0..20).fold(json!({"right": null}), |inner, _| json!({"inner": inner, "left": null}));
    let make_branch_schema = |required_key: &str| json!({"type": "object", "properties": {"inner": {"$ref": "#"}, required_key: {"type": "null"}}, "required": [required_key]});
    let cases = [
        (
            "cascade",
            make_object_schema(
                json!({"analysis": string_schema, "risk": {"enum": ["low", "medium", "high"]}, "percent": {"type": "number", "minimum": 0, "maximum": 20}}),
            ),
            json!({"analysis": PROSE, "risk": "high", "percent": 12.5}),
        ),
        (
            "routing",
            make_object_schema(json!({"action": {"anyOf": (0..5).map(make_tool_schema).collect::<Value>()}})),
            json!({"action": make_tool_call(3)}),
        ),
        (
            "cycle",
            make_object_schema(
                json!({"steps": {"type": "array", "items": make_object_schema(json!({"thought": string_schema, "done": {"type": "boolean"}})), "minItems": 2, "maxItems": 5}}),
            ),
            json!({"steps": vec![json!({"thought": PROSE, "done": false}); 4]}),
        ),
        (
            "patterns",
            make_object_schema(
                json!({"slug": {"pattern": "^[a-z][a-z0-9-]{2,62}$"}, "order": {"pattern": "^[A-Z]{3}-\\d{6}$"}, "file": {"pattern": "\\.ya?ml$"}}),
            ),
            json!({"slug": "spring-sale-for-returning-customers", "order": "INV-004711", "file": "deploy/production/values.yaml"}),
        ),
        (
            "formats",
            make_object_schema(
                json!({"at": {"format": "date-time"}, "to": {"format": "email"}, "see": {"format": "uri", "maxLength": 2083}}),
            ),
            json!({"at": "2026-02-28T09:30:00Z", "to": "billing.team@example.org", "see": "https://example.org/orders/4711?tab=refunds"}),
        ),
        (
            "maxLength 200",
            make_array_schema(json!({"type": "string", "maxLength": 200})),
            json!(vec![PROSE; 5]),
        ),
        (
            "maxLength 65536",
            make_array_schema(json!({"type": "string", "maxLength": 65536})),
            json!(vec![PROSE; 5]),
        ),
        ("maxItems 10", json!({"items": {"type": "integer"}, "maxItems": 10}), (0..10).collect()),
        (
            "maxItems 100000",
            json!({"items": {"type": "integer"}, "maxItems": 100_000}),
            (0..10_000).map(|n| n % 10).collect(),
        ),
        (
            "enum of 10000",
            make_array_schema(json!({"enum": (0..10_000).map(make_unique_word).collect::<Value>()})),
            (0..20).map(make_unique_word).collect(),
        ),
        (
            "500 optional keys",
            json!({"properties": (0..500).map(|n| (make_unique_word(n), string_schema.clone())).collect::<Value>(), "additionalProperties": false}),
            (0..20).map(|n| (make_unique_word(25 * n), "yes")).collect(),
        ),
        ("open object", json!({"type": "object"}), (0..1000).map(|n| (make_unique_word(n), n)).collect()),
        (
            "unique items",
            json!({"items": string_schema, "uniqueItems": true}),
            (0..1000).map(make_unique_word).collect(),
        ),
        (
            "union of 200",
            make_array_schema(json!({"oneOf": (0..200).map(make_tool_schema).collect::<Value>()})),
            (0..3).map(make_tool_call).collect(),
        ),
        (
            "deep unions",
            json!({"anyOf": [make_branch_schema("left"), make_branch_schema("right")]}),
            nested_value,
        ),
    ];
    let make_case = |(name, schema, value): (&str, Value, Value)| {
        let valid_texts = vec![format!("{value:#}"), value.to_string()];
        TestCase { name: name.into(), schema, valid: valid_texts, invalid: Vec::new() }
    };
    cases.map(make_case).into()
}
