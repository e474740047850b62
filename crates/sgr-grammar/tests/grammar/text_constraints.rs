//! Regular expressions, choices, EBNF and structural tags.

use serde_json::json;
use sgr_grammar::{Grammar, Matcher, Structure};

use crate::support::*;

#[test]
fn regex_is_anchored() {
    assert_language(
        &Grammar::from_regex(r#"\d+|"é\n""#).unwrap(),
        "regex",
        &["42", "\"é\n\""],
        &["", "42a", "a42"],
    );
    assert!(Grammar::from_regex("a^b").is_err());
}

#[test]
fn random_regexes_agree_with_a_backtracking_engine() {
    fn generate_pattern(rng: &mut fastrand::Rng, depth: u32) -> String {
        let sample_part = |rng: &mut fastrand::Rng| match rng.u8(..if depth == 0 { 3 } else { 6 }) {
            0 => rng.choice(["^", "$", "\\b", "\\B", "a", "b"]).unwrap().to_owned(),
            1 | 2 => [
                rng.choice(["a", "b", "-", ".", "[^a]", "\\w"]),
                rng.choice(["", "", "*", "+", "?", "{1,2}"]),
            ]
            .map(Option::unwrap)
            .concat(),
            3 => format!("({}{})", rng.choice(["?=", "?!"]).unwrap(), generate_pattern(rng, depth - 1)),
            _ => format!(
                "(a{}|{}b){}",
                generate_pattern(rng, depth - 1),
                generate_pattern(rng, depth - 1),
                rng.choice(["", "*", "{2}"]).unwrap()
            ),
        };
        (0..rng.usize(1..4)).map(|_| sample_part(rng)).collect()
    }
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..500 {
        let pattern = generate_pattern(&mut rng, 2);
        let oracle = fancy_regex::Regex::new(&pattern).unwrap();
        let grammar =
            Grammar::json_schema(&json!({"type": "string", "pattern": pattern}), &make_permissive_options())
                .ok();
        for _ in 0..30 {
            let text: String = (0..rng.usize(..6)).map(|_| rng.choice(['a', 'b', '-']).unwrap()).collect();
            let is_accepted = grammar.as_ref().is_some_and(|grammar| {
                let mut matcher = Matcher::new(grammar, &CACHE);
                format!("\"{text}\"").bytes().all(|byte| matcher.accept(byte.into()).is_ok())
            });
            assert_eq!(is_accepted, oracle.is_match(&text).unwrap(), "{pattern} on {text:?}");
        }
    }
}

#[test]
fn choice_matches_texts_literally() {
    let grammar = Grammar::from_choices(&["no", "not sure", "a.b*", "да"]).unwrap();
    assert_language(&grammar, "choice", &["no", "not sure", "a.b*", "да"], &["", "not", "axb", "\"no\""]);
    assert!(
        !match_prefix(&grammar, "no").unwrap().is_finished()
            && match_prefix(&grammar, "да").unwrap().is_finished()
    );
    assert!(Grammar::from_choices(&[] as &[&str]).is_err());
}

const ARITHMETIC: &str = r#"
    # Left recursion, an unproductive rule, and XGrammar's hint after a rule.
    root   ::= root space ("+" | "\x2d") space term
             | term
    term   ::= number | "(" root ")" | "[" endless "]" | "max(" root ("," root){1,2} ")"
    number ::= [1-9] digits (= [+)-])
    digits ::= ([0-9] digits)?
    space  ::= " "?
    endless ::= "x" endless "x"
"#;

#[test]
fn ebnf_matches_context_free_languages() {
    let grammar = Grammar::from_ebnf(ARITHMETIC).unwrap();
    assert_language(
        &grammar,
        "arithmetic",
        &["7", "10 + (2-(3))", "max(1,2,3+4)"],
        &["", "07", "(1", "1)", "max(1)", "max(1,2,3,4)"],
    );
    assert!(match_prefix(&grammar, "[").is_none());
    assert_eq!(append_completion(&match_prefix(&grammar, "(max((1+").unwrap(), b""), "1),1))");

    let nested = Grammar::from_ebnf(r#"root ::= "(" ([a-c]+ | root | " ")* ")""#).unwrap();
    assert_language(&nested, "nested", &["()", "(ab (c)() a)"], &["(a", "(a))", "(d)"]);

    let palindromes = Grammar::from_ebnf(r#"root ::= "a" root "a" | "b" root "b" | [ab]?"#).unwrap();
    assert_language(&palindromes, "palindromes", &["", "abba", "babab", "aaaa"], &["ab", "abab"]);
}

#[test]
fn every_prefix_of_an_ebnf_text_completes() {
    let grammar = Grammar::from_ebnf(ARITHMETIC).unwrap();
    for seed in 0..30 {
        run_random_walk(
            &mut Matcher::new(&grammar, &CACHE),
            &mut fastrand::Rng::with_seed(seed),
            30,
            |matcher, text| {
                let text = append_completion(matcher, text);
                assert_eq!(text.matches('(').count(), text.matches(')').count(), "{text}");
                assert!(text.ends_with(|c: char| c == ')' || c.is_ascii_digit()), "{text}");
            },
        );
    }
}

#[test]
fn invalid_ebnf_is_rejected_with_reason() {
    for (text, reason) in [
        (r#"root ::= "go " direction"#, r#"the rule "direction" is used but not defined"#),
        (r#"start ::= "a""#, r#"the rule "root""#),
        (r#"root ::= "a"#, "a string is not closed"),
        ("root ::= \"a\"\nroot ::= \"b\"", "defined twice"),
        (r#"root ::= "a" root"#, "no output can satisfy"),
        (r#"root ::= ("a" root "b"){0,99999999}"#, "over the limit"),
    ] {
        let error = Grammar::from_ebnf(text).unwrap_err().to_string();
        assert!(error.contains(reason), "{text}: {error}");
    }
}

#[test]
fn trigger_forces_structure() {
    let (city, count) = (json!({"type": "object", "required": ["city"]}), json!({"type": "integer"}));
    let structures = [
        Structure { begin: "<f=go>", schema: &city, end: "</f>" },
        Structure { begin: "<f=n>", schema: &count, end: "" },
    ];
    let grammar = Grammar::from_structural_tag(&structures, &["<f="], &make_permissive_options()).unwrap();
    assert_language(
        &grammar,
        "tags",
        &["", "a < b <f", r#"Sure <<f=go>{"city": 1}</f> and <f=n>12 more"#, "<f=n>3"],
        &["<f=", "<<f=x", "<f=go>{}</f>", r#"<f=go>{"city": 1}"#, "<f=n>a"],
    );
    assert_eq!(append_completion(&match_prefix(&grammar, "<f=g").unwrap(), b""), r#"o>{"city":1}</f>"#);

    let error = Grammar::from_structural_tag(&structures, &["<f=g"], &make_permissive_options()).unwrap_err();
    assert!(error.to_string().contains("starts with a trigger"), "{error}");
    let ambiguous_end = [Structure { end: "end", ..structures[1] }];
    assert!(
        Grammar::from_structural_tag(&ambiguous_end, &["<"], &make_permissive_options())
            .unwrap_err()
            .to_string()
            .contains("continuation of the number")
    );
    let invalid_schema = [Structure { schema: &json!({"type": 1}), ..structures[0] }];
    assert_eq!(
        Grammar::from_structural_tag(&invalid_schema, &["<"], &make_permissive_options())
            .unwrap_err()
            .pointer
            .as_deref(),
        Some("/0/schema/type")
    );
}
