//! Soundness and liveness, against the `jsonschema` crate.

use serde_json::{Value, json};
use sgr_grammar::{CompileErrorKind, Grammar, JsonOptions, Matcher, Whitespace};

use crate::random_schemas;
use crate::support::*;

/// Set `WALK_SEEDS` for a longer run.
fn get_seed_range() -> std::ops::Range<u64> {
    0..std::env::var("WALK_SEEDS").map_or(1500, |count| count.parse().unwrap())
}

fn assert_walks_end_valid(schema: &Value, grammar: &Grammar, rng: &mut fastrand::Rng, walk_count: usize) {
    let validator = build_validator(schema);
    for _ in 0..walk_count {
        run_random_walk(&mut Matcher::new(grammar, &CACHE), rng, 25, |matcher, text| {
            let text = append_completion(matcher, text);
            assert!(validator.is_valid(&parse_json(&text)), "{schema} accepted the invalid text {text}");
        });
    }
}

#[test]
fn every_prefix_of_a_random_schema_completes_to_a_valid_text() {
    let mut compiled_count = 0;
    for seed in get_seed_range() {
        let mut rng = fastrand::Rng::with_seed(seed);
        let schema = random_schemas::generate_schema(&mut rng, 3);
        let mut options = if rng.bool() { make_permissive_options() } else { JsonOptions::default() };
        if rng.u8(..8) == 0 {
            options.whitespace = Whitespace::Pattern(rng.choice([" +", "\\n?", ""]).unwrap().into());
        }
        if let Ok(grammar) = Grammar::json_schema(&schema, &options) {
            println!("seed {seed}: {schema}");
            assert_walks_end_valid(&schema, &grammar, &mut rng, 2);
            compiled_count += 1;
        }
    }
    assert!(compiled_count > get_seed_range().end * 6 / 10, "only {compiled_count} compiled");
}

#[test]
fn grammar_agrees_with_validator_on_random_values() {
    let (mut valid_count, mut rejected_count) = (0, 0);
    for seed in get_seed_range() {
        let mut rng = fastrand::Rng::with_seed(seed);
        let schema = random_schemas::generate_schema(&mut rng, 2);
        let grammar = match Grammar::json_schema(&schema, &make_permissive_options()) {
            Ok(grammar) => Some(grammar),
            Err(error) if error.kind == CompileErrorKind::Unsatisfiable => None,
            Err(_) => continue,
        };
        let validator = build_validator(&schema);
        for _ in 0..40 {
            let value = random_schemas::generate_value(&mut rng, 2);
            let text = value.to_string();
            let is_accepted = grammar.as_ref().is_some_and(|grammar| {
                let mut matcher = Matcher::new(grammar, &CACHE);
                text.bytes().all(|byte| matcher.accept(byte.into()).is_ok()) && matcher.is_accepting()
            });
            if !validator.is_valid(&value) {
                assert!(!is_accepted, "{schema} accepted the invalid text {text}");
            } else if !text.contains(['{', '[']) {
                assert!(is_accepted, "{schema} rejected {text}");
            } else {
                // Key order and the bounded expansion of negations exclude some valid containers.
                valid_count += 1;
                rejected_count += u32::from(!is_accepted);
            }
        }
    }
    assert!(
        rejected_count * 25 < valid_count,
        "{rejected_count} of {valid_count} valid containers were rejected"
    );
}

#[test]
fn formats_generate_only_what_a_validator_accepts() {
    let formats = "date time date-time duration email idn-email hostname idn-hostname ipv4 ipv6 uri uri-reference iri \
                   iri-reference uri-template json-pointer relative-json-pointer regex uuid";
    for format in formats.split_whitespace() {
        let schema = json!({"type": "string", "format": format});
        let grammar = Grammar::json_schema(&schema, &make_permissive_options()).unwrap();
        assert_walks_end_valid(
            &schema,
            &grammar,
            &mut fastrand::Rng::with_seed(1),
            get_seed_range().end as usize / 50,
        );
    }
}

#[test]
fn unique_items_and_finite_key_sets_have_no_dead_states() {
    let make_unique_array = |items: Value, min: u32| json!({"type": "array", "uniqueItems": true, "items": items, "minItems": min});
    let pair = json!({"type": "object", "properties": {"a": {"type": "boolean"}, "b": {"enum": [1, 2]}}, "required": ["a", "b"], "additionalProperties": false});
    let make_tagged_object = |tag| json!({"type": "object", "properties": {"a": {"const": tag}}, "required": ["a"], "additionalProperties": false});
    let keys = json!({"pattern": "^[ab]{1,2}$"});
    for schema in [
        make_unique_array(json!({"enum": ["a", "ab", "abc", 1, 1.5, null]}), 6),
        make_unique_array(json!({"type": "integer", "minimum": 0, "maximum": 11}), 12),
        make_unique_array(json!({"type": "string", "pattern": "^[ab]{0,2}$"}), 7),
        make_unique_array(json!({"type": "string", "maxLength": 1}), 3),
        make_unique_array(pair, 4),
        make_unique_array(json!({"type": "number"}), 100),
        make_unique_array(
            json!({"type": "array", "items": {"enum": [0, 1]}, "minItems": 4, "maxItems": 4}),
            16,
        ),
        make_unique_array(
            json!({"anyOf": [make_tagged_object("a"), make_tagged_object("b"), make_tagged_object("c")]}),
            3,
        ),
        make_unique_array(make_unique_array(json!({"type": "boolean"}), 0), 2),
        make_unique_array(
            json!({"type": "object", "propertyNames": keys, "additionalProperties": {"const": 1}}),
            0,
        ),
        json!({"type": "object", "propertyNames": keys, "minProperties": 6}),
    ] {
        let grammar = Grammar::json_schema(&schema, &make_permissive_options()).unwrap();
        assert_walks_end_valid(&schema, &grammar, &mut fastrand::Rng::with_seed(2), 6);
    }
}
