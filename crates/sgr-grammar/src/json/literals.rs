//! A sorted list of string literals, used as a trie: a prefix is the range of literals that share it.

use std::ops::Range;
use std::sync::Arc;

use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded, MUST_ESCAPE};

#[derive(Default)]
pub struct LiteralSet(Vec<Arc<str>>);

/// The literals from `start` to `end`, which share their first `depth` bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LiteralPrefix {
    start: u32,
    end: u32,
    depth: u32,
}

impl LiteralPrefix {
    pub fn to_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// No JSON serializer escapes these. Rejecting their escapes keeps a model from stalling in a key.
fn is_never_escaped(c: char) -> bool {
    matches!(c, ' '..='~') && !matches!(c, '"' | '\\' | '/')
}

impl LiteralSet {
    pub fn new(sorted: Vec<Arc<str>>) -> Self {
        Self(sorted)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|literal| &**literal)
    }

    pub fn get_root_prefix(&self) -> LiteralPrefix {
        LiteralPrefix { start: 0, end: self.0.len() as u32, depth: 0 }
    }

    /// The part of literal `index` after the prefix.
    pub fn get_suffix(&self, prefix: LiteralPrefix, index: usize) -> &str {
        &self.0[index][prefix.depth as usize..]
    }

    /// The index of the literal that equals the prefix.
    pub fn find_exact_match(&self, prefix: LiteralPrefix) -> Option<usize> {
        prefix.to_range().next().filter(|&index| self.0[index].len() == prefix.depth as usize)
    }

    /// The prefix after a byte decoded from `previous_decoder`, if a literal for which `is_allowed` holds has
    /// it.
    #[inline]
    pub fn advance_prefix(
        &self,
        prefix: LiteralPrefix,
        previous_decoder: CharDecoder,
        decoded: Decoded,
        is_allowed: impl Fn(usize) -> bool,
    ) -> Option<LiteralPrefix> {
        match decoded {
            Decoded::Character(c) if previous_decoder.is_in_escape() && is_never_escaped(c) => None,
            Decoded::Character(c) => {
                let (literals, depth) = (&self.0[prefix.to_range()], prefix.depth as usize);
                let get_next_char = |literal: &str| literal[depth..].chars().next();
                let skipped_count = literals.partition_point(|literal| get_next_char(literal) < Some(c));
                let count =
                    literals[skipped_count..].partition_point(|literal| get_next_char(literal) == Some(c));
                let start = prefix.start + skipped_count as u32;
                let extended = LiteralPrefix {
                    start,
                    end: start + count as u32,
                    depth: prefix.depth + c.len_utf8() as u32,
                };
                extended.to_range().any(is_allowed).then_some(extended)
            }
            Decoded::Partial(decoder) => {
                self.list_candidates(prefix, decoder).any(is_allowed).then_some(prefix)
            }
        }
    }

    /// The literals whose next character may be the partial character in `decoder`.
    pub fn list_candidates(
        &self,
        prefix: LiteralPrefix,
        decoder: CharDecoder,
    ) -> impl Iterator<Item = usize> {
        let candidates = decoder.list_candidate_ranges();
        let is_candidate = move |c: char| {
            !(decoder.is_in_escape() && is_never_escaped(c))
                && candidates.clone().any(|(first, last)| (first..=last).contains(&c.into()))
        };
        prefix.to_range().filter(move |&index| {
            decoder.is_between_characters()
                || self.get_suffix(prefix, index).chars().next().is_some_and(&is_candidate)
        })
    }

    /// The bytes that continue or close the literals for which `is_allowed` holds. A backslash is included
    /// for a character that must be escaped, and with `include_optional_escapes` for one that may be.
    pub fn list_next_bytes(
        &self,
        prefix: LiteralPrefix,
        include_optional_escapes: bool,
        is_allowed: impl Fn(usize) -> bool,
    ) -> ByteSet {
        let mut bytes = ByteSet::EMPTY;
        for index in prefix.to_range().filter(|&index| is_allowed(index)) {
            let next = self.0[index].as_bytes().get(prefix.depth as usize).copied();
            bytes.insert(next.unwrap_or(b'"'));
            if next.is_some_and(|byte| {
                !is_never_escaped(byte.into()) && (include_optional_escapes || MUST_ESCAPE.contains(byte))
            }) {
                bytes.insert(b'\\');
            }
        }
        bytes
    }
}
