//! The parser state of the JSON recognizer, and the arena that backs it.
//!
//! A mask tests thousands of continuations, so a transition must be cheap to apply and to roll back. A
//! [`ParserState`] is a small value that indexes into a [`StateArena`]. Transitions only append to the arena,
//! and a rollback truncates it.

use std::ops::Range;
use std::sync::Arc;

use super::NodeId;
use super::closing_tokens::ClosingTokenCache;
use super::literals::LiteralPrefix;
use super::number::NumberLexer;
use super::object::ObjectState;
use super::tagged::TextState;
use super::uniqueness::{Digest, DigestSet};
use crate::automata::StateId;
use crate::decoder::CharDecoder;

/// A range of entries in the arena.
#[derive(Clone, Copy, Default)]
pub struct Span {
    start: u32,
    end: u32,
}

impl Span {
    /// The entries of `list` from index `start` on, or `None` if there are none.
    pub fn from_appended<T>(start: usize, list: &[T]) -> Option<Self> {
        (list.len() > start).then_some(Self { start: start as u32, end: list.len() as u32 })
    }

    pub fn to_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy)]
pub struct ParserState {
    pub lexer_state: LexerState,
    /// The innermost open stack frame.
    pub frame_index: u32,
    /// Whether the current item or key is known to have a completion that differs from all earlier ones.
    pub is_known_distinct: bool,
    /// Whether the uniqueness search found a completion, and only whitespace has been consumed since.
    pub is_known_live: bool,
}

#[derive(Clone, Copy)]
pub enum LexerState {
    /// Between JSON tokens, in this state of the whitespace DFA.
    Whitespace(Expected, StateId),
    String(StringState),
    /// `digits_end` is the end of its digits in the arena.
    Number {
        lexer: NumberLexer,
        scans: Span,
        digits_end: u32,
    },
    Keyword {
        keyword_index: u8,
        length: u8,
    },
    Done,
    /// In tagged text, outside the JSON values.
    Text(TextState),
    /// This many bytes into a tag's `end` text.
    TagEnd(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    Value,
    FirstItem,
    FirstKey,
    Key,
    Colon,
    Separator,
}

#[derive(Clone, Copy)]
pub struct StringState {
    pub is_key: bool,
    pub scans: Span,
    pub decoder: CharDecoder,
    pub length: u32,
    pub last_char: char,
    pub digest: Digest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Container {
    Root,
    Array,
    Object,
}

/// An open array or object, or the root of the text.
#[derive(Clone, Copy)]
pub struct StackFrame {
    pub container: Container,
    pub parent: u32,
    pub branches: Span,
    /// The number of items started, or of keys completed.
    pub count: u32,
    /// Distinguishes this frame's keys or items from those of other frames in the `DigestSet`.
    pub id: Digest,
    /// The digests of the members so far, and of the last key. Maintained only if `needs_digest`.
    pub contents_digest: Digest,
    pub key_digest: Digest,
    /// Whether its values are, or are nested in, items that must be unique.
    pub needs_digest: bool,
    /// Whether it is nested in an item that must differ from earlier items.
    pub is_in_non_first_unique_item: bool,
    pub is_unique: bool,
    pub has_finite_keys: bool,
    pub has_non_alphanumeric_key_end: bool,
}

/// One viable parse of a stack frame.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Branch {
    pub node: NodeId,
    /// An index into the node's arrays or objects, or into the tags for the root frame.
    pub shape: u32,
    /// An object's `ObjectState::group_positions`, or an array's NFA state.
    pub position: u64,
    pub additional_key_count: u32,
    /// The node that the current value must satisfy.
    pub expected_node: NodeId,
}

impl Branch {
    pub fn get_object_state(&self, frame: &StackFrame) -> ObjectState {
        ObjectState {
            group_positions: self.position,
            count: frame.count,
            additional_key_count: self.additional_key_count,
        }
    }

    pub fn with_object_state(self, object_state: ObjectState, expected_node: NodeId) -> Self {
        Self {
            position: object_state.group_positions,
            additional_key_count: object_state.additional_key_count,
            expected_node,
            ..self
        }
    }
}

/// One viable parse of the current string or number. `branch` is an index within the frame.
#[derive(Clone, Copy, PartialEq)]
pub enum Scan {
    Literal { node: NodeId, prefix: LiteralPrefix },
    Language { node: NodeId, shape: u32, state: StateId },
    Number { node: NodeId, shape: u32 },
    Member { branch: u32, prefix: LiteralPrefix },
    AdditionalKey { branch: u32, class: u32, state: StateId },
}

#[derive(Clone, Default)]
pub struct StateArena {
    pub frames: Vec<StackFrame>,
    pub branches: Vec<Branch>,
    pub scans: Vec<Scan>,
    pub digits: Vec<u8>,
    pub digest_set: DigestSet,
    pub opened_frame_count: u64,
    /// Scratch space for the nodes that a value starts or satisfies.
    pub nodes: Vec<NodeId>,
    pub closing_token_cache: Option<Arc<ClosingTokenCache>>,
    /// The entry count at which unreachable entries are next dropped.
    compaction_threshold: usize,
}

#[derive(Clone, Copy)]
pub struct Checkpoint([u32; 5]);

/// A checkpoint that stays valid across mask computations. It also saves the closing token cache, because a
/// different string may have the same `string_id` after a rollback.
#[derive(Clone)]
pub struct TokenCheckpoint(Checkpoint, Option<Arc<ClosingTokenCache>>);

impl StateArena {
    pub fn create_token_checkpoint(&self) -> TokenCheckpoint {
        TokenCheckpoint(self.create_checkpoint(), self.closing_token_cache.clone())
    }

    pub fn rollback_to_token_checkpoint(
        &mut self,
        TokenCheckpoint(checkpoint, closing_token_cache): TokenCheckpoint,
    ) {
        self.rollback_to(checkpoint);
        self.closing_token_cache = closing_token_cache;
    }

    pub fn get_frame(&self, parser_state: &ParserState) -> &StackFrame {
        &self.frames[parser_state.frame_index as usize]
    }

    pub fn push_frame(&mut self, frame: StackFrame) -> u32 {
        self.frames.push(frame);
        self.frames.len() as u32 - 1
    }

    #[inline]
    pub fn create_checkpoint(&self) -> Checkpoint {
        Checkpoint(
            [
                self.frames.len(),
                self.branches.len(),
                self.scans.len(),
                self.digits.len(),
                self.digest_set.create_checkpoint(),
            ]
            .map(|n| n as u32),
        )
    }

    #[inline]
    pub fn rollback_to(
        &mut self,
        Checkpoint([frame_count, branch_count, scan_count, digit_count, digest_count]): Checkpoint,
    ) {
        self.frames.truncate(frame_count as usize);
        self.branches.truncate(branch_count as usize);
        self.scans.truncate(scan_count as usize);
        self.digits.truncate(digit_count as usize);
        self.digest_set.rollback_to(digest_count as usize);
    }

    /// Invalidates every other state, and periodically drops the entries that `parser_state` cannot reach.
    pub fn commit_state(&mut self, parser_state: &mut ParserState) {
        self.digest_set.commit_digests();
        if self.count_entries() < self.compaction_threshold {
            return;
        }
        let get_parent = |&index: &u32| {
            let frame = &self.frames[index as usize];
            (frame.container != Container::Root).then_some(frame.parent)
        };
        let mut open_frames: Vec<u32> =
            std::iter::successors(Some(parser_state.frame_index), get_parent).collect();
        open_frames.reverse();
        // No entry moves to a higher index, so none is read after it has been overwritten.
        let mut branch_count = 0;
        for (depth, &index) in open_frames.iter().enumerate() {
            let mut frame = self.frames[index as usize];
            frame.branches = move_span(&mut self.branches, frame.branches, branch_count);
            frame.parent = depth.saturating_sub(1) as u32;
            branch_count = frame.branches.end;
            self.frames[depth] = frame;
        }
        self.frames.truncate(open_frames.len());
        self.branches.truncate(branch_count as usize);
        parser_state.frame_index = open_frames.len() as u32 - 1;

        let mut scan_count = 0;
        if let LexerState::String(StringState { scans, .. }) | LexerState::Number { scans, .. } =
            &mut parser_state.lexer_state
        {
            *scans = move_span(&mut self.scans, *scans, 0);
            scan_count = scans.end;
        }
        self.scans.truncate(scan_count as usize);
        if !matches!(parser_state.lexer_state, LexerState::Number { .. }) {
            self.digits.clear();
        }
        self.compaction_threshold = 2 * self.count_entries() + 64;
    }

    fn count_entries(&self) -> usize {
        self.frames.len() + self.branches.len() + self.scans.len()
    }
}

fn move_span<T: Copy>(list: &mut [T], span: Span, start: u32) -> Span {
    list.copy_within(span.to_range(), start as usize);
    Span { start, end: start + (span.end - span.start) }
}
