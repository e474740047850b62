//! The interface shared by the JSON and Earley recognizers, over which masks and completions are computed.

use std::hash::BuildHasher;

use crate::byte_set::ByteSet;
use crate::error::MatchError;
use crate::mask::{TrieNode, TrieWalker};

/// Consumes text one byte at a time. A parser state stays valid until a rollback to a checkpoint created
/// before it.
pub trait Recognizer {
    type ParserState: Copy;
    type Checkpoint: Copy;

    fn create_checkpoint(&self) -> Self::Checkpoint;

    fn rollback_to(&mut self, checkpoint: Self::Checkpoint);

    /// Invalidates every checkpoint, and every parser state except `parser_state`.
    fn commit_state(&mut self, parser_state: &mut Self::ParserState);

    /// The state after `byte`. An accepting state is reachable from it if [`Self::is_live`] holds.
    fn next_state(&mut self, parser_state: &Self::ParserState, byte: u8) -> Option<Self::ParserState>;

    /// A superset of the bytes for which [`Self::next_state`] succeeds.
    fn list_next_bytes(&self, parser_state: &Self::ParserState) -> ByteSet;

    /// [`Self::list_next_bytes`] without optional whitespace and alternative encodings of the same value.
    fn list_canonical_bytes(&self, parser_state: &Self::ParserState) -> ByteSet {
        self.list_next_bytes(parser_state)
    }

    fn is_accepting(&mut self, parser_state: &Self::ParserState) -> bool;

    /// The part of the liveness check that is too expensive to run on every byte.
    fn is_live(&mut self, _parser_state: &mut Self::ParserState) -> bool {
        true
    }

    /// An estimate of the distance to an accepting state, in the format of [`pack_distance`].
    fn compute_distance(&self, parser_state: &Self::ParserState) -> u64;

    /// Sets the tokens of a large trie subtree from the mask cache. Returns the next bytes whose subtrees
    /// `walker` must still traverse.
    fn apply_cached_mask(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &Self::ParserState,
    ) -> ByteSet;

    /// Fails if a byte was rejected because the work limit was exceeded.
    fn check_work_limit(&self) -> Result<(), MatchError> {
        Ok(())
    }

    /// Runs `operation`, then rolls back the bytes that it consumed.
    #[inline]
    fn run_and_rollback<T>(&mut self, operation: impl FnOnce(&mut Self) -> T) -> T {
        let checkpoint = self.create_checkpoint();
        let result = operation(self);
        self.rollback_to(checkpoint);
        result
    }

    /// The state after `bytes`, if it is live.
    fn consume_bytes(&mut self, parser_state: &Self::ParserState, bytes: &[u8]) -> Option<Self::ParserState> {
        let mut parser_state = bytes
            .iter()
            .try_fold(*parser_state, |parser_state, &byte| self.next_state(&parser_state, byte))?;
        self.is_live(&mut parser_state).then_some(parser_state)
    }

    /// Whether `byte` leads to a live state.
    fn is_byte_allowed(&mut self, parser_state: &Self::ParserState, byte: u8) -> bool {
        self.run_and_rollback(|recognizer| recognizer.consume_bytes(parser_state, &[byte]).is_some())
    }

    /// A byte that reduces the distance to an accepting state, or else one that increases it least. `salt`
    /// breaks ties among the latter, so that unique values do not each grow by one character.
    fn choose_completion_byte(&mut self, parser_state: &Self::ParserState, salt: usize) -> Option<u8> {
        let (bytes, current_distance) =
            (self.list_canonical_bytes(parser_state), self.compute_distance(parser_state));
        let preferred_bytes = const {
            [
                ByteSet::from_bytes(b"\""),
                ByteSet::from_range(b'a', b'z'),
                ByteSet::from_range(b'1', b'9'),
                ByteSet::from_range(b'0', b'~'),
            ]
        };
        let mut remaining = bytes;
        let ranked_bytes =
            preferred_bytes.into_iter().chain([ByteSet::ALL]).enumerate().flat_map(|(rank, group)| {
                let members = remaining & group;
                remaining = remaining - group;
                members.iter().map(move |byte| (rank, byte))
            });
        let mut fallbacks = Vec::new();
        for (rank, byte) in ranked_bytes {
            match self.run_and_rollback(|recognizer| {
                recognizer.consume_bytes(parser_state, &[byte]).map(|next| recognizer.compute_distance(&next))
            }) {
                Some(next_distance) if next_distance < current_distance => return Some(byte),
                Some(next_distance) => fallbacks.push(((next_distance, rank), byte)),
                None => {}
            }
        }
        let (min_cost, _) = *fallbacks.iter().min()?;
        fallbacks.retain(|&(cost, _)| cost == min_cost);
        Some(
            fallbacks
                [(foldhash::quality::FixedState::default().hash_one(salt) % fallbacks.len() as u64) as usize]
                .1,
        )
    }
}

/// Orders distances by the characters not yet started, and then by the remaining bytes of the current one.
pub fn pack_distance(char_count: u32, pending_bytes: u32) -> u64 {
    u64::from(char_count) << 32 | u64::from(pending_bytes)
}
