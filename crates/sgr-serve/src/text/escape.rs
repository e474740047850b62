//! Prevents message text from being parsed as special tokens.
//!
//! A template concatenates its own special tokens and user text into one string. Wherever a special token begins in
//! user text, its first character is replaced beforehand by its code point between two delimiters. The tokenizer then
//! finds only the template's special tokens, and the characters are restored before the text between those is
//! tokenized. All other text reaches the template unchanged.

use std::collections::BTreeSet;
use std::ops::Bound;

/// A noncharacter, which Unicode reserves for internal use. It is escaped too, so texts may contain it.
const DELIMITER: char = '\u{FDD0}';

pub struct Escaper {
    special_tokens: BTreeSet<String>,
    first_chars: BTreeSet<char>,
}

impl Escaper {
    pub fn new(special_tokens: BTreeSet<String>) -> Self {
        let first_chars = special_tokens.iter().filter_map(|token| token.chars().next()).collect();
        Self { special_tokens, first_chars }
    }

    pub fn escape_text(&self, text: &str) -> String {
        // A template may trim the text and then join it to another.
        let trimmed_len = text.trim_end().len();
        let mut escaped = String::with_capacity(text.len());
        for (offset, char) in text.char_indices() {
            let may_begin_token = self.first_chars.contains(&char)
                && self.may_begin_token(&text[offset..trimmed_len.max(offset + char.len_utf8())]);
            if may_begin_token || char == DELIMITER {
                escaped += &format!("{DELIMITER}{}{DELIMITER}", u32::from(char));
            } else {
                escaped.push(char);
            }
        }
        escaped
    }

    /// Whether `suffix` begins with a special token, or is a prefix of one that later text could complete.
    fn may_begin_token(&self, suffix: &str) -> bool {
        for (offset, char) in suffix.char_indices() {
            let start = &suffix[..offset + char.len_utf8()];
            match self.special_tokens.range::<str, _>((Bound::Included(start), Bound::Unbounded)).next() {
                Some(token) if token == start => return true,
                Some(token) if token.starts_with(start) => {}
                _ => return false,
            }
        }
        true
    }
}

/// Reverses [`Escaper::escape_text`]. `None` if nothing in the text was escaped.
pub fn unescape_text(text: &str) -> Option<String> {
    if !text.contains(DELIMITER) {
        return None;
    }
    let mut unescaped = String::with_capacity(text.len());
    for (index, segment) in text.split(DELIMITER).enumerate() {
        match segment.parse().ok().and_then(char::from_u32) {
            Some(char) if index % 2 == 1 => unescaped.push(char),
            _ => unescaped += segment,
        }
    }
    Some(unescaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKENS: [&str; 3] = ["<|end|>", "<|e|>", "[é]"];

    fn make_escaper() -> Escaper {
        Escaper::new(TOKENS.map(String::from).into())
    }

    #[test]
    fn concatenated_escaped_texts_contain_no_special_token_and_round_trip() {
        let fragments = ["<", "|", "<|", "e", "end", "|>", "<|end|>", "[", "é", "]", " ", "60", "\u{FDD0}"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let texts = [(); 2].map(|()| {
                (0..rng.usize(..6)).map(|_| fragments[rng.usize(..fragments.len())]).collect::<String>()
            });
            let joined: String =
                texts.iter().map(|text| make_escaper().escape_text(text).trim().to_owned()).collect();
            assert!(!TOKENS.iter().any(|token| joined.contains(token)), "{texts:?}");
            assert_eq!(unescape_text(&joined).unwrap_or(joined), [texts[0].trim(), texts[1].trim()].concat());
        }
    }

    #[test]
    fn other_markup_is_not_escaped() {
        let text = "<think>1 < 2</think> [e] <|ending|>";
        assert_eq!(make_escaper().escape_text(text), text);
    }
}
