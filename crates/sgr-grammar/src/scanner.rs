//! The scanner shared by the regex and EBNF parsers: text position, quantifiers and character escapes.

use crate::decoder::decode_surrogate_pair;
use crate::error::{CompileErrorKind, quote_excerpt};

#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    text: &'a str,
    pub rest: &'a str,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, rest: text }
    }

    pub fn make_error(&self, reason: &'static str) -> CompileErrorKind {
        let consumed = &self.text[..self.text.len() - self.rest.len()];
        let line = self.text[consumed.rfind('\n').map_or(0, |newline| newline + 1)..].lines().next();
        CompileErrorKind::Syntax {
            reason,
            offset: consumed.chars().count(),
            text: quote_excerpt(line.unwrap_or_default()),
        }
    }

    pub fn peek_char(&self) -> Option<char> {
        self.rest.chars().next()
    }

    /// Consumes the next character, or fails with `error_reason` at the end of the text.
    pub fn take_char(&mut self, error_reason: &'static str) -> Result<char, CompileErrorKind> {
        let c = self.peek_char().ok_or_else(|| self.make_error(error_reason))?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    pub fn eat_prefix(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    pub fn expect_prefix(
        &mut self,
        prefix: &str,
        error_reason: &'static str,
    ) -> Result<(), CompileErrorKind> {
        if self.eat_prefix(prefix) { Ok(()) } else { Err(self.make_error(error_reason)) }
    }

    pub fn take_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|c| !predicate(c)).unwrap_or(self.rest.len()));
        taken
    }

    /// Parses `*`, `+`, `?` or a count in braces into its minimum and maximum. `padding` may surround a
    /// count.
    pub fn parse_quantifier(
        &mut self,
        padding: &[char],
    ) -> Result<Option<(u32, Option<u32>)>, CompileErrorKind> {
        for (symbol, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat_prefix(symbol) {
                return Ok(Some(bounds));
            }
        }
        let mut lookahead = *self;
        if !lookahead.eat_prefix("{") {
            return Ok(None);
        }
        let contents = lookahead.take_while(|c| c.is_ascii_digit() || c == ',' || padding.contains(&c));
        if !lookahead.eat_prefix("}") || !contents.contains(|c: char| c.is_ascii_digit()) {
            return Ok(None);
        }
        let parse_count =
            |digits: &str| digits.trim().parse().map_err(|_| self.make_error("expected {n}, {n,} or {n,m}"));
        let (min, max) = match contents.split_once(',') {
            None => (parse_count(contents)?, Some(parse_count(contents)?)),
            Some((min, max)) if max.trim().is_empty() => (parse_count(min)?, None),
            Some((min, max)) => (parse_count(min)?, Some(parse_count(max)?)),
        };
        if max.is_some_and(|max| max < min) {
            return Err(self.make_error("the quantifier's minimum exceeds its maximum"));
        }
        *self = lookahead;
        Ok(Some((min, max)))
    }

    pub fn parse_hex(&mut self, digit_count: usize) -> Result<u32, CompileErrorKind> {
        let text =
            self.rest.get(..digit_count).filter(|text| text.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let code =
            text.and_then(|text| u32::from_str_radix(text, 16).ok()).filter(|&code| code <= char::MAX.into());
        let code = code.ok_or_else(|| self.make_error("expected a code point in hexadecimal"))?;
        self.rest = &self.rest[digit_count..];
        Ok(code)
    }

    /// Parses the text after `\u`. Two escapes that form a surrogate pair are one code point.
    pub fn parse_unicode_escape(&mut self) -> Result<u32, CompileErrorKind> {
        if self.eat_prefix("{") {
            let code = self.parse_hex(self.rest.find('}').unwrap_or_default())?;
            self.eat_prefix("}");
            return Ok(code);
        }
        let code = self.parse_hex(4)?;
        let mut lookahead = *self;
        if (0xd800..0xdc00).contains(&code)
            && lookahead.eat_prefix("\\u")
            && let Ok(low @ 0xdc00..0xe000) = lookahead.parse_hex(4)
        {
            *self = lookahead;
            return Ok(decode_surrogate_pair(code, low));
        }
        Ok(code)
    }

    /// The characters from `first` to `last`, excluding surrogates, which valid text never contains.
    pub fn make_char_range(&self, first: u32, last: u32) -> Result<Option<(char, char)>, CompileErrorKind> {
        if first > last {
            return Err(self.make_error("the range is out of order"));
        }
        let range = (char::from_u32(first).unwrap_or('\u{e000}'), char::from_u32(last).unwrap_or('\u{d7ff}'));
        Ok(Some(range).filter(|(first, last)| first <= last))
    }
}
