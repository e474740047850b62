use std::sync::{Arc, LazyLock};

use serde_json::Value;
use sgr_grammar::{
    Grammar, JsonOptions, MaskCache, Matcher, NoDeadline, TokenBitmask, UnlistedProperties, Vocabulary,
};

pub const EOS_TOKEN_ID: u32 = 256;
pub const SPECIAL_TOKEN_ID: u32 = 257;

/// Every single byte, an EOS token, a special token, and then tokens that span lexeme and character
/// boundaries.
pub static VOCABULARY: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| {
    let punctuation = [
        "\"", "\"", "\"", "\":", "\",", ":", ",", "{", "}", "[", "]", " ", " ", "\n", "\t", "\\", "\\n",
        "\\u", "\\\"", "-", ".", "@", "/", "<", ">", "_", "(", ")", "0", "1", "2", "00", "e", "true", "null",
        "a", "b", "c", "é", "東",
    ];
    let letters = [
        "a", "b", "c", "d", "e", "f", "x", "t", "n", "A", "E", "ab", "the", "é", "東", "京", "😀", "\u{2028}",
    ];
    let mut rng = fastrand::Rng::with_seed(7);
    let mut multibyte_tokens = std::collections::BTreeSet::new();
    for round in 0..4000 {
        let mut token = rng.choice(["", "", " ", "\""]).unwrap().as_bytes().to_vec();
        let fragments =
            if round % 2 == 0 { &punctuation[..] } else { &letters[..if round % 4 == 1 { 11 } else { 18 }] };
        for _ in 0..rng.usize(1..if round % 50 == 1 { 20 } else { 5 }) {
            token.extend(rng.choice(fragments).unwrap().bytes());
        }
        match rng.u8(..20) {
            0 => drop(token.pop()),
            1 => drop(token.remove(0)),
            _ => {}
        }
        multibyte_tokens.extend((token.len() > 1).then_some(token));
    }
    let tokens =
        (0..=u8::MAX).map(|byte| vec![byte]).chain([b"</s>".to_vec(), Vec::new()]).chain(multibyte_tokens);
    Arc::new(Vocabulary::new(tokens.collect(), &[EOS_TOKEN_ID]).unwrap())
});

pub static CACHE: LazyLock<Arc<MaskCache>> =
    LazyLock::new(|| Arc::new(MaskCache::new(VOCABULARY.clone(), 32 << 20)));

pub fn make_permissive_options() -> JsonOptions {
    JsonOptions { unlisted_properties: UnlistedProperties::Allow, ..JsonOptions::default() }
}

pub fn parse_json(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"))
}

#[track_caller]
pub fn compile_schema(schema: &str, options: &JsonOptions) -> Grammar {
    Grammar::json_schema(&parse_json(schema), options).unwrap_or_else(|error| panic!("{schema}: {error}"))
}

pub fn list_allowed_tokens(matcher: &mut Matcher) -> Vec<u32> {
    let mut mask = vec![u32::MAX; VOCABULARY.mask_words()];
    matcher.fill_mask(&mut mask).unwrap();
    TokenBitmask(&mask).iter().collect()
}

/// The matcher after `prefix`, or `None` if it is rejected. Each byte is checked against the mask.
pub fn match_prefix(grammar: &Grammar, prefix: impl AsRef<[u8]>) -> Option<Matcher> {
    let mut matcher = Matcher::new(grammar, &CACHE);
    for &byte in prefix.as_ref() {
        let is_allowed = list_allowed_tokens(&mut matcher).contains(&byte.into());
        assert_eq!(matcher.accept(byte.into()).is_ok(), is_allowed);
        is_allowed.then_some(())?;
    }
    Some(matcher)
}

pub fn is_text_accepted(grammar: &Grammar, text: &str) -> bool {
    match_prefix(grammar, text)
        .is_some_and(|mut matcher| list_allowed_tokens(&mut matcher).contains(&EOS_TOKEN_ID))
}

#[track_caller]
pub fn assert_language(grammar: &Grammar, name: &str, valid: &[&str], invalid: &[&str]) {
    valid.iter().for_each(|text| assert!(is_text_accepted(grammar, text), "{name} should accept {text}"));
    invalid.iter().for_each(|text| assert!(!is_text_accepted(grammar, text), "{name} should reject {text}"));
}

/// Accepts up to `max_steps` random allowed tokens, preferring structural ones, and calls `visit` in each
/// state.
pub fn run_random_walk(
    matcher: &mut Matcher,
    rng: &mut fastrand::Rng,
    max_steps: usize,
    mut visit: impl FnMut(&mut Matcher, &[u8]),
) {
    let mut text = Vec::new();
    for _ in 0..=max_steps {
        visit(matcher, &text);
        let mut tokens = list_allowed_tokens(matcher);
        assert!(!tokens.is_empty(), "empty mask after {}", text.escape_ascii());
        tokens.retain(|&token| token != EOS_TOKEN_ID);
        let preferred_bytes: &[u8] = rng.choice([&b"\",:[{"[..], b"\"]}", b"ab01", b"", b""]).unwrap();
        let preferred_tokens: Vec<u32> = tokens
            .iter()
            .copied()
            .filter(|&token| preferred_bytes.contains(&VOCABULARY.bytes(token)[0]))
            .collect();
        let Some(token) = rng.choice(preferred_tokens).or(rng.choice(tokens)) else { return };
        matcher.accept(token).unwrap();
        text.extend(VOCABULARY.bytes(token));
    }
}

/// `text` followed by the matcher's completion.
pub fn append_completion(matcher: &Matcher, text: &[u8]) -> String {
    let completion = matcher
        .find_completion_bytes(10_000, &NoDeadline)
        .unwrap()
        .unwrap_or_else(|| panic!("no completion after {}", text.escape_ascii()));
    String::from_utf8([text, &completion].concat()).unwrap()
}

pub fn build_validator(schema: &Value) -> jsonschema::Validator {
    jsonschema::options()
        .should_validate_formats(true)
        .build(schema)
        .unwrap_or_else(|error| panic!("{schema}: {error}"))
}
