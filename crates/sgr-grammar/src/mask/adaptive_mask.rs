//! The precomputed classification of the tokens in a trie subtree, for one DFA state.

use super::trie::{Trie, TrieNode};
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded, Encoding};

pub struct MaskQuery<'a> {
    pub dfa: &'a Dfa,
    pub state: StateId,
    pub decoder: CharDecoder,
    pub encoding: Encoding,
    /// The bytes that may come after a match, or after the quote that ends a JSON string.
    pub follow_bytes: ByteSet,
    /// For plain text: the lead bytes of every character that the grammar can consume, here or later.
    pub grammar_lead_bytes: ByteSet,
}

impl MaskQuery<'_> {
    /// The number of characters that `bytes` starts, plus the distance from there to a match.
    pub(super) fn count_required_chars(&self, bytes: &[u8]) -> Option<u32> {
        let (mut state, mut decoder, mut complete_chars, mut required_chars) =
            (self.state, self.decoder, 0, 0);
        for &byte in bytes {
            let decoded = decoder.push_byte(byte, self.encoding)?;
            let distance;
            (state, distance) = self.dfa.next_state_decoded(state, decoded)?;
            required_chars = complete_chars + 1 + distance;
            (decoder, complete_chars) = match decoded {
                Decoded::Character(_) => (CharDecoder::default(), complete_chars + 1),
                Decoded::Partial(decoder) => (decoder, complete_chars),
            };
        }
        Some(required_chars)
    }
}

/// An *interior* token is one that the DFA consumes entirely. Length limits are applied when the mask is
/// used, so that one entry serves every `maxLength`.
pub struct AdaptiveTokenMask {
    /// The interior tokens as a bitmask, if there are many.
    pub(super) dense: Option<Box<[u32]>>,
    /// The maximum distance to a match after any token of `dense`.
    pub(super) max_match_distance: u32,
    /// The interior tokens, each with its character count plus its distance to a match. If `dense` is set,
    /// this has only the tokens with an escape, whose decoded length is less than their raw length.
    pub(super) sparse: Box<[(u32, u32)]>,
    /// For plain text: the trie nodes at which a match may end, on the path to a token that is not interior.
    pub exits: Box<[(TrieNode, StateId)]>,
    /// For a JSON string: the tokens that close it, keyed by their suffix after the quote. Hundreds of tokens
    /// share a few dozen suffixes.
    pub closing_tokens: Trie<ClosingToken>,
    /// For a JSON string: the closing tokens that might complete a specific key, and so must be checked
    /// individually.
    pub uncertain_tokens: Box<[u32]>,
}

#[derive(Clone, Copy)]
pub struct ClosingToken {
    pub token: u32,
    /// The number of characters before the closing quote.
    pub char_count: u32,
}

impl AdaptiveTokenMask {
    pub fn is_dense(&self) -> bool {
        self.dense.is_some()
    }

    pub fn list_closing_token_ids(&self) -> impl Iterator<Item = u32> {
        self.closing_tokens
            .values()
            .iter()
            .map(|closing_token| closing_token.token)
            .chain(self.uncertain_tokens.iter().copied())
    }

    pub(super) fn count_heap_bytes(&self) -> usize {
        size_of::<Self>()
            + self.dense.as_deref().map_or(0, size_of_val)
            + size_of_val(&*self.sparse)
            + size_of_val(&*self.exits)
            + self.closing_tokens.count_heap_bytes()
            + size_of_val(&*self.uncertain_tokens)
    }
}
