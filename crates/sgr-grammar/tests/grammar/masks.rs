//! A cached mask equals the result of validating every token individually.

use std::assert_matches;
use std::sync::Arc;

use serde_json::json;
use sgr_grammar::{
    Grammar, JsonOptions, MaskCache, MatchError, Matcher, Structure, Vocabulary, VocabularyError,
};

use crate::random_schemas;
use crate::support::*;

fn assert_masks_are_exact(name: &str, grammar: &Grammar, cache: &Arc<MaskCache>, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    run_random_walk(&mut Matcher::new(grammar, cache), &mut rng, 14, |matcher, text| {
        let mask_tokens = list_allowed_tokens(matcher);
        let mut probe = matcher.clone();
        for token in 0..VOCABULARY.len() as u32 {
            let is_allowed = probe.validate_token(token);
            let is_accepted = probe.accept(token).is_ok();
            assert_eq!(is_allowed, is_accepted, "{name}: token {token}");
            let bytes = VOCABULARY.bytes(token).escape_ascii();
            assert_eq!(
                mask_tokens.binary_search(&token).is_ok(),
                is_accepted,
                "{name}: `{bytes}` after `{}`",
                text.escape_ascii()
            );
            if is_accepted {
                probe = matcher.clone();
            }
        }
        assert!(mask_tokens.iter().all(|&token| (token as usize) < VOCABULARY.len()));
    });
}

fn build_edge_case_grammars() -> Vec<(String, Grammar)> {
    let patterns = [
        "^[a-f]{3,6}$",
        "^[A-Z][a-z]+$",
        "^[a-z]+( [a-z]+)*$",
        "^\\S+@\\S+\\.[a-e]{2}$",
        "^.*\\.ab$",
        "ab",
        "^[^é]{0,4}東$",
        "^[a-e][a-z_-]{0,5}$",
        "^\\p{L}+$",
        "^[a-zà-é京 ]{1,5}(東|\\u2028)?$",
        "[0-9]{3}",
        "^((?![aA]b).)*$",
        "^((?!a-).)*e$",
        "^(\\S+\\s+){0,2}\\S+$",
    ];
    let mut grammars = Vec::new();
    for (pattern, max) in
        patterns.into_iter().flat_map(|pattern| [(pattern, 9), (pattern, 24), (pattern, 1000)])
    {
        let schema = json!({"type": "array", "items": {"type": "string", "pattern": pattern, "minLength": 2, "maxLength": max}});
        grammars
            .push((schema.to_string(), Grammar::json_schema(&schema, &make_permissive_options()).unwrap()));
    }
    grammars.extend(patterns.map(|pattern| (pattern.to_owned(), Grammar::from_regex(pattern).unwrap())));
    let disjoint_value_types = json!({"type": "object", "patternProperties": {"ab": {"type": "null"}, "e-": {"type": "string"}, "_": {}}});
    let overlapping_value_types = json!({"type": "object", "patternProperties": {"ab": {"type": ["null", "string"]}, "e-": {"type": "string"}, "_": {}}});
    for schema in [disjoint_value_types, overlapping_value_types] {
        grammars
            .push((schema.to_string(), Grammar::json_schema(&schema, &make_permissive_options()).unwrap()));
    }
    for text in [
        r#"root ::= "<" ([^<]+ | root)* "<""#,
        r#"root ::= "<" ([^<]+ | root)+ "<""#,
        r#"root ::= "<" ([^<]+ | root){2,} "<""#,
        r#"root ::= item+  item ::= [a-f]+ | "(" root ")""#,
        r#"root ::= "(" item* ")"   item ::= [a-e]+ | root | " ""#,
        r#"root ::= root "," root | "\"" [^"]* "\"" | "[" root? "]""#,
        r#"root ::= [a-z]* root [a-c]{2} | "<" root ">" | """#,
    ] {
        grammars.push((text.to_owned(), Grammar::from_ebnf(text).unwrap()));
    }
    for schema in [json!({"type": ["string", "number"]}), json!({"type": "object"})] {
        let structures =
            [("a\"", "a"), ("ab", "")].map(|(begin, end)| Structure { begin, schema: &schema, end });
        grammars.push((
            format!("tags of {schema}"),
            Grammar::from_structural_tag(&structures, &["a"], &make_permissive_options()).unwrap(),
        ));
    }
    grammars
}

#[test]
fn masks_of_random_schemas_are_exact() {
    for seed in 0..std::env::var("WALK_SEEDS").map_or(250, |count| count.parse::<u64>().unwrap() / 6) {
        let schema = random_schemas::generate_schema(&mut fastrand::Rng::with_seed(seed), 2);
        let options = if seed % 2 == 0 { make_permissive_options() } else { JsonOptions::default() };
        if let Ok(grammar) = Grammar::json_schema(&schema, &options) {
            assert_masks_are_exact(&schema.to_string(), &grammar, &CACHE, seed);
        }
    }
}

#[test]
fn rollback_restores_earlier_masks() {
    // After either key, a string with the same schema is at the same depth, but what may follow it differs.
    let make_object_schema = |key: &str, extra_count: u32| json!({"type": "object", "properties": {key: {"$ref": "#/$defs/text"}}, "required": [key], "minProperties": 1 + extra_count, "maxProperties": 1 + extra_count});
    let schemas = [
        json!({"anyOf": [make_object_schema("a", 0), make_object_schema("b", 1)], "$defs": {"text": {"type": "string"}}}),
        json!({"type": "array", "uniqueItems": true, "items": {"enum": ["a", "ab", 1, 10, null]}}),
    ];
    let random_schemas =
        (0..100).map(|seed| random_schemas::generate_schema(&mut fastrand::Rng::with_seed(seed), 2));
    let json_grammars =
        (schemas.iter().cycle().take(60).cloned().chain(random_schemas)).filter_map(|schema| {
            Some((schema.to_string(), Grammar::json_schema(&schema, &make_permissive_options()).ok()?))
        });
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, grammar) in json_grammars.chain(build_edge_case_grammars()) {
        let mut actual = Matcher::new(&grammar, &CACHE);
        // The matcher after each tentative token, with the committed one first.
        let mut history = vec![actual.clone()];
        for _ in 0..60 {
            let tokens = list_allowed_tokens(&mut actual);
            let mut expected = history[history.len() - 1].clone();
            assert_eq!(
                (&tokens, actual.is_accepting()),
                (&list_allowed_tokens(&mut expected), expected.is_accepting()),
                "{name}"
            );
            let structural =
                tokens.iter().copied().filter(|&token| token < 256 && b"\"ab:,{[".contains(&(token as u8)));
            let token = rng
                .choice(Vec::from_iter(structural))
                .filter(|_| rng.u8(..4) > 0)
                .or(rng.choice(tokens))
                .unwrap();
            expected.accept(token).unwrap();
            match rng.u8(..30) {
                0 => {
                    actual.accept(token).unwrap();
                    history = vec![expected];
                }
                1..5 => {
                    let token_count = rng.usize(..=history.len());
                    actual.rollback(token_count);
                    history.truncate((history.len() - token_count).max(1));
                }
                _ => {
                    assert_eq!(
                        actual.accept_tentatively(SPECIAL_TOKEN_ID),
                        Err(MatchError::TokenRejected(SPECIAL_TOKEN_ID))
                    );
                    actual.accept_tentatively(token).unwrap();
                    history.push(expected);
                }
            }
        }
    }
}

#[test]
fn masks_are_exact_under_eviction_and_from_several_threads() {
    const MAX_BYTES: usize = 100_000;
    let (grammars, cache) =
        (build_edge_case_grammars(), Arc::new(MaskCache::new(VOCABULARY.clone(), MAX_BYTES)));
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (grammars, cache) = (&grammars, &cache);
            scope.spawn(move || {
                for (name, grammar) in grammars {
                    assert_masks_are_exact(name, grammar, cache, seed);
                    assert!(cache.get_memory_usage() <= MAX_BYTES);
                }
            });
        }
    });
    assert!(cache.get_memory_usage() > 0);
}

#[test]
fn eos_requires_accepting_state_and_special_tokens_are_rejected() {
    let grammar = compile_schema(r#"{"type": ["string", "integer"]}"#, &make_permissive_options());
    let mut in_string = match_prefix(&grammar, "\"a").unwrap();
    assert!(
        !list_allowed_tokens(&mut in_string).contains(&EOS_TOKEN_ID)
            && !list_allowed_tokens(&mut in_string).contains(&SPECIAL_TOKEN_ID)
    );
    assert_eq!(in_string.accept(EOS_TOKEN_ID), Err(MatchError::TokenRejected(EOS_TOKEN_ID)));
    assert_eq!(in_string.accept(SPECIAL_TOKEN_ID), Err(MatchError::TokenRejected(SPECIAL_TOKEN_ID)));
    assert_eq!(in_string.accept(u32::MAX), Err(MatchError::TokenRejected(u32::MAX)));

    let mut closed = match_prefix(&grammar, "\"a\"").unwrap();
    assert!(closed.is_finished());
    assert_eq!(list_allowed_tokens(&mut closed), [EOS_TOKEN_ID]);

    let mut number = match_prefix(&grammar, "12").unwrap();
    assert!(number.is_accepting() && !number.is_finished());
    number.accept(EOS_TOKEN_ID).unwrap();
    assert_eq!(list_allowed_tokens(&mut number), [EOS_TOKEN_ID]);
}

#[test]
fn ambiguous_loop_avoids_exponential_work_on_long_tokens() {
    let runs =
        (1..120).flat_map(|length| ["", "<"].map(|end| format!("{}{end}", " ".repeat(length)).into_bytes()));
    let tokens: Vec<Vec<u8>> = [Vec::new(), b"<".to_vec()].into_iter().chain(runs).collect();
    let cache = Arc::new(MaskCache::new(Arc::new(Vocabulary::new(tokens, &[0]).unwrap()), 1 << 20));
    let mut matcher =
        Matcher::new(&Grammar::from_ebnf(r#"root ::= "<" ([^<>]+ | root){2,} ">""#).unwrap(), &cache);
    let mut mask = [0; 8];
    matcher.accept(1).unwrap();
    matcher.fill_mask(&mut mask).unwrap();
    assert_eq!(mask.map(u32::count_ones).iter().sum::<u32>(), 239);
}

#[test]
fn forced_bytes_stop_at_next_branch() {
    let grammar = compile_schema(
        r#"{"type": "object", "properties": {"abc": {"enum": ["then", "they"]}}, "required": ["abc"]}"#,
        &JsonOptions::default(),
    );
    for (text, max_bytes, expected) in
        [("", 9, "{"), ("{", 9, ""), ("{\"", 9, "abc\""), ("{\"", 2, "ab"), ("{\"abc\":\"", 9, "the")]
    {
        assert_eq!(
            match_prefix(&grammar, text).unwrap().compute_forced_bytes(max_bytes),
            expected.as_bytes(),
            "{text}"
        );
    }
    assert_eq!(
        match_prefix(&Grammar::from_regex("ab(cd)?").unwrap(), "").unwrap().compute_forced_bytes(9),
        b"ab"
    );
    let vocabulary = Vocabulary::new(["", "the", "t", "then", "h"].map(Vec::from).into(), &[0]).unwrap();
    assert_eq!(vocabulary.find_prefix_tokens(b"they"), [2, 1]);
}

#[test]
fn invalid_mask_length_and_eos_token_ids_return_errors() {
    let mut matcher = Matcher::new(&Grammar::from_regex("a").unwrap(), &CACHE);
    assert_eq!(
        matcher.fill_mask(&mut [0]),
        Err(MatchError::MaskLength { expected: VOCABULARY.mask_words(), found: 1 })
    );
    assert_matches!(Vocabulary::new(vec![vec![1]], &[]).err(), Some(VocabularyError::NoEosToken));
    assert_matches!(
        Vocabulary::new(vec![vec![1]], &[1]).err(),
        Some(VocabularyError::OutOfRange { token: 1, vocab_size: 1 })
    );
}
