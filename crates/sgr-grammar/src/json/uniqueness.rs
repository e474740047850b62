//! Enforces `uniqueItems` and unique object keys, which no pushdown automaton can express.
//!
//! Values are compared by digest when they end. A collision can only reject a valid value, never accept a
//! duplicate. That leaves dead states: after `["ab", "a` in a list of `ab` and `ac`, the `b` must be masked.
//! So while a duplicate is possible, a bounded search looks for a completion without one. It stops at the
//! first unseen string prefix or number, which is nearly always one byte away.

use std::sync::Arc;

use foldhash::HashSet;

use super::JsonRecognizer;
use super::arena::{Container, Expected, LexerState, ParserState, Scan, StringState};
use super::number::NumberPrefix;
use crate::byte_set::ByteSet;
use crate::recognizer::Recognizer;

/// A state whose search exceeds the step limit counts as dead. The limit suffices to revisit every seen
/// digest. The search from the next state on a found path is part of the same search, so that state stays
/// live.
const BASE_SEARCH_STEPS: usize = 50_000;
const SEARCH_STEPS_PER_DIGEST: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(u64);

impl Digest {
    pub const STRING: Self = Self(1);
    pub const NUMBER: Self = Self(2);
    pub const KEYWORD: Self = Self(3);
    pub const ARRAY: Self = Self(4);
    pub const OBJECT: Self = Self(5);
    pub const FRAME: Self = Self(6);

    /// The digest of this followed by `next`.
    #[inline]
    pub fn append_u64(self, next: u64) -> Self {
        let folded_multiply = |value: u64, multiplier: u64| {
            let product = u128::from(value) * u128::from(multiplier);
            (product >> 64) as u64 ^ product as u64
        };
        Self(folded_multiply(folded_multiply(self.0, 0x9e37_79b9_7f4a_7c15) ^ next, 0xd6e8_feb8_6659_fd93))
    }

    pub fn append_digest(self, next: Self) -> Self {
        self.append_u64(next.0)
    }

    /// The digest of this and `other` in any order.
    pub fn combine_unordered(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }

    /// The digest of this followed by any character whose UTF-8 starts with `byte`.
    pub fn append_lead_byte(self, byte: u8) -> Self {
        self.append_u64(1 << 32 | u64::from(byte))
    }

    pub fn append_text(self, text: &str) -> Self {
        text.chars().fold(self, |digest, c| digest.append_u64(c.into()))
    }

    /// A digest that is equal for every encoding of the same number.
    pub fn from_number(NumberPrefix { lexer, digits }: NumberPrefix) -> Self {
        let Some(first) = digits.iter().position(|&digit| digit != 0) else { return Self::NUMBER };
        let last = digits.iter().rposition(|&digit| digit != 0).unwrap_or(first);
        let order = i64::from(lexer.integer_digit_count) - first as i64 + lexer.get_exponent();
        let start = Self::NUMBER.append_u64(lexer.is_negative.into()).append_u64(order as u64);
        digits[first..=last].iter().fold(start, |digest, &digit| digest.append_u64(digit.into()))
    }
}

/// The digests seen so far. Clones of a matcher share the committed ones, copy-on-write.
#[derive(Clone, Default)]
pub struct DigestSet {
    committed: Arc<HashSet<Digest>>,
    tentative: Vec<Digest>,
}

impl DigestSet {
    pub fn contains(&self, digest: Digest) -> bool {
        self.committed.contains(&digest) || self.tentative.contains(&digest)
    }

    fn len(&self) -> usize {
        self.committed.len() + self.tentative.len()
    }

    /// Returns whether `digest` was absent.
    pub fn insert(&mut self, digest: Digest) -> bool {
        let is_absent = !self.contains(digest);
        self.tentative.extend(is_absent.then_some(digest));
        is_absent
    }

    pub fn create_checkpoint(&self) -> usize {
        self.tentative.len()
    }

    pub fn rollback_to(&mut self, checkpoint: usize) {
        self.tentative.truncate(checkpoint);
    }

    pub fn commit_digests(&mut self) {
        if !self.tentative.is_empty() {
            Arc::make_mut(&mut self.committed).extend(self.tentative.drain(..));
        }
    }
}

impl JsonRecognizer<'_> {
    /// Whether every completion might end in a duplicate.
    #[inline]
    pub(super) fn may_be_dead_state(&self, parser_state: &ParserState) -> bool {
        self.may_be_duplicate(parser_state)
            && !matches!(&parser_state.lexer_state, LexerState::String(string) if self.can_be_distinct(parser_state, string))
    }

    /// Whether the current item or key might be a prefix of an earlier one.
    #[inline]
    pub(super) fn may_be_duplicate(&self, parser_state: &ParserState) -> bool {
        let frame = self.arena.get_frame(parser_state);
        if parser_state.is_known_distinct || !(frame.needs_digest || frame.has_finite_keys) {
            return false;
        }
        let in_key = match parser_state.lexer_state {
            LexerState::Whitespace(expected, _) => expected == Expected::Key,

            LexerState::String(string) => string.is_key,
            _ => false,
        };
        let in_item = frame.container == Container::Array
            && !matches!(parser_state.lexer_state, LexerState::Whitespace(Expected::Separator, _));
        frame.is_in_non_first_unique_item
            || (in_item && frame.is_unique && frame.count > 1)
            || (in_key && frame.has_finite_keys && frame.count > 0)
    }

    /// Whether the string has an unseen completion that can be found without a search.
    fn can_be_distinct(&self, parser_state: &ParserState, string: &StringState) -> bool {
        self.arena.scans[string.scans.to_range()].iter().any(|&scan| match scan {
            Scan::Literal { node, prefix } => {
                let literals = &self.nodes[node].literals;
                let mut suffixes = literals
                    .list_candidates(prefix, string.decoder)
                    .map(|index| literals.get_suffix(prefix, index));
                suffixes.any(|suffix| {
                    !suffix.is_empty() && !self.arena.digest_set.contains(string.digest.append_text(suffix))
                })
            }
            _ => self.get_dfa_scan(parser_state, scan).is_some_and(|dfa_scan| dfa_scan.is_unbounded),
        })
    }

    /// Whether the state is known to be live without a search, or would be if its number ended here.
    fn is_trivially_live(&mut self, parser_state: &ParserState) -> bool {
        !self.may_be_dead_state(parser_state)
            || self.run_and_rollback(|recognizer| {
                recognizer.end_number(parser_state).is_some_and(|next| !recognizer.may_be_dead_state(&next))
            })
    }

    /// For a state between JSON tokens, a digest that is equal for every encoding of the text so far.
    fn compute_state_digest(&self, parser_state: &ParserState) -> Option<Digest> {
        let LexerState::Whitespace(expected, state) = parser_state.lexer_state else { return None };
        let frame = self.arena.get_frame(parser_state);
        let fields =
            [expected as u64, state.into(), frame.count.into(), frame.branches.to_range().len() as u64];
        Some(fields.into_iter().fold(
            frame.id.append_digest(frame.contents_digest).append_digest(frame.key_digest),
            Digest::append_u64,
        ))
    }

    /// Runs a depth-first search, lowest distance first, for a state that is trivially live.
    pub(super) fn has_unique_completion(&mut self, start: &ParserState) -> bool {
        if self.is_trivially_live(start) {
            return true;
        }
        let (initial_checkpoint, max_steps) = (
            self.create_checkpoint(),
            BASE_SEARCH_STEPS + SEARCH_STEPS_PER_DIGEST * self.arena.digest_set.len(),
        );
        let (mut pending, mut visited, mut step_count) = (Vec::new(), HashSet::default(), 0);
        let mut parser_state = *start;
        let found = 'search: loop {
            let checkpoint = self.create_checkpoint();
            let is_unvisited = self
                .compute_state_digest(&parser_state)
                .is_none_or(|state_digest| visited.insert(state_digest));
            let bytes = if is_unvisited { self.list_canonical_bytes(&parser_state) } else { ByteSet::EMPTY };
            // Outside a string, a bad choice could nest containers indefinitely.
            let is_branching =
                bytes.iter().nth(1).is_some() && !matches!(parser_state.lexer_state, LexerState::String(_));
            let mut candidates = Vec::new();
            for byte in bytes.iter() {
                step_count += 1;
                if let Some(next) = self.next_state(&parser_state, byte) {
                    if self.is_trivially_live(&next) {
                        break 'search true;
                    }
                    candidates.push((if is_branching { self.compute_distance(&next) } else { 0 }, byte));
                }
                self.rollback_to(checkpoint);
            }
            candidates.sort_unstable();
            pending.extend(candidates.into_iter().rev().map(|(_, byte)| (parser_state, checkpoint, byte)));
            let Some((from, checkpoint, byte)) = pending.pop().filter(|_| step_count < max_steps) else {
                break false;
            };
            self.rollback_to(checkpoint);
            parser_state =
                self.next_state(&from, byte).expect("this transition succeeded earlier in the search");
        };
        self.rollback_to(initial_checkpoint);
        found
    }
}
