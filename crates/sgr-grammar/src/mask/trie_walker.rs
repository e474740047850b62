//! Fills one mask, by running a recognizer over the parts of the token trie that no cached mask covers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::adaptive_mask::{AdaptiveTokenMask, ClosingToken, MaskQuery};
use super::bitmask::list_token_ids;
use super::trie::{Trie, TrieNode};
use super::{MaskCache, TokenBitmask, Vocabulary};
use crate::byte_set::ByteSet;
use crate::deadline::Deadline;
use crate::error::MatchError;
use crate::recognizer::Recognizer;

/// A subtree with fewer tokens is as fast to traverse as to look up in the cache.
const MIN_CACHED_SUBTREE_TOKENS: usize = 24;

/// Tokens longer than this are few enough to check against a length limit one by one.
const MIN_RARE_LENGTH: u32 = 14;

/// The number of steps between deadline polls. One poll costs as much as a few cheap steps.
const DEADLINE_POLL_INTERVAL: u32 = 16;

pub struct TrieWalker<'a> {
    cache: &'a MaskCache,
    vocabulary: &'a Vocabulary,
    mask: &'a mut [u32],
    /// Until the first write, `mask` has the caller's old contents, so a dense mask is copied instead of
    /// merged.
    is_uninitialized: bool,
    rejected_subtrees: Vec<TrieNode>,
    deadline: &'a dyn Deadline,
    step_count: u32,
    is_deadline_exceeded: bool,
}

impl<'a> TrieWalker<'a> {
    pub fn fill_mask<R: Recognizer>(
        cache: &'a MaskCache,
        recognizer: &mut R,
        parser_state: &R::ParserState,
        mask: &'a mut [u32],
        deadline: &'a dyn Deadline,
    ) -> Result<(), MatchError> {
        let vocabulary = &**cache.vocabulary();
        let mut walker = Self {
            cache,
            vocabulary,
            mask,
            is_uninitialized: true,
            rejected_subtrees: Vec::new(),
            deadline,
            step_count: 0,
            is_deadline_exceeded: false,
        };
        let bytes = recognizer.apply_cached_mask(&mut walker, TrieNode::ROOT, parser_state);
        walker.walk_children(recognizer, TrieNode::ROOT, parser_state, bytes);
        walker.allow_tokens(if recognizer.is_accepting(parser_state) {
            vocabulary.eos_token_ids()
        } else {
            &[]
        });
        for &token in
            walker.rejected_subtrees.iter().flat_map(|&node| vocabulary.trie.get_subtree_values(node))
        {
            TokenBitmask(&mut *walker.mask).remove(token);
        }
        if walker.is_deadline_exceeded { Err(MatchError::DeadlineExceeded) } else { Ok(()) }
    }

    /// Counts a step, and returns `false` once the deadline is exceeded.
    #[inline]
    pub fn should_continue(&mut self) -> bool {
        if self.step_count.is_multiple_of(DEADLINE_POLL_INTERVAL) && !self.is_deadline_exceeded {
            self.is_deadline_exceeded = self.deadline.is_exceeded();
        }
        self.step_count += 1;
        !self.is_deadline_exceeded
    }

    pub fn fill_eos_mask(vocabulary: &Vocabulary, mask: &mut [u32]) {
        mask.fill(0);
        vocabulary.eos_token_ids().iter().for_each(|&token| TokenBitmask(&mut *mask).insert(token));
    }

    pub fn trie(&self) -> &'a Trie<u32> {
        &self.vocabulary.trie
    }

    #[inline]
    fn get_initialized_mask(&mut self) -> &mut [u32] {
        if std::mem::take(&mut self.is_uninitialized) {
            self.mask.fill(0);
        }
        self.mask
    }

    #[inline]
    fn allow_tokens(&mut self, tokens: &[u32]) {
        let mask = self.get_initialized_mask();
        tokens.iter().for_each(|&token| TokenBitmask(&mut *mask).insert(token));
    }

    /// Rejects every token in the subtree of `node`, even if it is allowed elsewhere.
    pub fn reject_subtree(&mut self, node: TrieNode) {
        self.rejected_subtrees.push(node);
    }

    /// Allows the valid tokens below `node`. `parser_state` has consumed the bytes up to `node`.
    pub fn walk_subtree<R: Recognizer>(
        &mut self,
        recognizer: &mut R,
        node: TrieNode,
        parser_state: &R::ParserState,
    ) {
        let is_large = self.trie().get_subtree_values(node).len() >= MIN_CACHED_SUBTREE_TOKENS;
        let bytes = if is_large {
            recognizer.apply_cached_mask(self, node, parser_state)
        } else {
            recognizer.list_next_bytes(parser_state)
        };
        self.walk_children(recognizer, node, parser_state, bytes);
    }

    /// [`Self::walk_subtree`], for the tokens whose next byte is one of `bytes`.
    pub fn walk_children<R: Recognizer>(
        &mut self,
        recognizer: &mut R,
        node: TrieNode,
        parser_state: &R::ParserState,
        bytes: ByteSet,
    ) {
        let trie = self.trie();
        let checkpoint = recognizer.create_checkpoint();
        for (byte, child) in trie.list_children_in(node, bytes) {
            if !self.should_continue() {
                return;
            }
            if let Some(mut next) = recognizer.next_state(parser_state, byte) {
                let tokens = trie.get_values(child);
                if (tokens.is_empty() && trie.get_subtree_values(child).len() < MIN_CACHED_SUBTREE_TOKENS)
                    || recognizer.is_live(&mut next)
                {
                    self.allow_tokens(tokens);
                    if !trie.is_leaf(child) {
                        self.walk_subtree(recognizer, child, &next);
                    }
                }
            }
            recognizer.rollback_to(checkpoint);
        }
    }

    /// [`Self::walk_subtree`] without cached masks, skipping the subtrees whose tokens are all allowed
    /// already.
    pub fn walk_unset_tokens<R: Recognizer>(
        &mut self,
        recognizer: &mut R,
        node: TrieNode,
        parser_state: &R::ParserState,
    ) {
        let trie = self.trie();
        for (byte, child) in trie.list_children_in(node, recognizer.list_next_bytes(parser_state)) {
            if !self.should_continue() {
                return;
            }
            let mask = self.get_initialized_mask();
            if trie.get_subtree_values(child).iter().all(|&token| TokenBitmask(&*mask).contains(token)) {
                continue;
            }
            recognizer.run_and_rollback(|recognizer| {
                if let Some(next) = recognizer.consume_bytes(parser_state, &[byte]) {
                    self.allow_tokens(trie.get_values(child));
                    self.walk_unset_tokens(recognizer, child, &next);
                }
            });
        }
    }

    /// Allows `token` if its bytes after `node` are valid from `parser_state`.
    pub fn allow_token_if_valid<R: Recognizer>(
        &mut self,
        recognizer: &mut R,
        node: TrieNode,
        parser_state: &R::ParserState,
        token: u32,
    ) {
        let suffix = &self.vocabulary.bytes(token)[self.trie().get_depth(node)..];
        if self.should_continue()
            && recognizer
                .run_and_rollback(|recognizer| recognizer.consume_bytes(parser_state, suffix).is_some())
        {
            self.allow_tokens(&[token]);
        }
    }

    /// Allows the closing tokens whose character count is in `lengths`.
    #[inline]
    pub fn allow_closing_tokens(&mut self, closing_tokens: &[ClosingToken], lengths: &RangeInclusive<u32>) {
        let mask = self.get_initialized_mask();
        for closing_token in
            closing_tokens.iter().filter(|closing_token| lengths.contains(&closing_token.char_count))
        {
            TokenBitmask(&mut *mask).insert(closing_token.token);
        }
    }

    /// The cached mask of the tokens below `node`, without applying it.
    pub fn get_adaptive_mask(&self, node: TrieNode, query: &MaskQuery) -> Arc<AdaptiveTokenMask> {
        self.cache.get_adaptive_mask(node, query, u32::MAX)
    }

    /// The interior tokens of a dense mask that are not allowed yet, if there are at most `limit`.
    pub fn list_unset_tokens(&mut self, adaptive_mask: &AdaptiveTokenMask, limit: usize) -> Option<Vec<u32>> {
        let words = adaptive_mask
            .dense
            .as_ref()?
            .iter()
            .zip(&*self.get_initialized_mask())
            .map(|(interior, allowed)| interior & !allowed);
        let tokens = list_token_ids(words);
        Some(tokens.take(limit + 1).collect::<Vec<_>>()).filter(|tokens| tokens.len() <= limit)
    }

    /// Allows the interior tokens below `node` that can reach a match within `max_chars` characters. The
    /// caller handles the tokens that leave the DFA.
    pub fn allow_interior_tokens(
        &mut self,
        node: TrieNode,
        query: &MaskQuery,
        max_chars: u32,
    ) -> Arc<AdaptiveTokenMask> {
        // A cache miss is slow, so poll the deadline on the next step.
        self.step_count = 0;
        let (vocabulary, mut adaptive_mask) =
            (self.vocabulary, self.cache.get_adaptive_mask(node, query, u32::MAX));
        if adaptive_mask.dense.is_some()
            && adaptive_mask.max_match_distance > 0
            && max_chars.saturating_sub(adaptive_mask.max_match_distance) < MIN_RARE_LENGTH
        {
            adaptive_mask = self.cache.get_adaptive_mask(node, query, max_chars);
        }
        if let Some(dense) = &adaptive_mask.dense {
            let safe_length = max_chars.saturating_sub(adaptive_mask.max_match_distance);
            if safe_length >= vocabulary.get_max_char_count() {
                if std::mem::take(&mut self.is_uninitialized) {
                    self.mask.copy_from_slice(dense);
                } else {
                    TokenBitmask(&mut *self.mask).combine_words(dense, |a, b| a | b);
                }
                return adaptive_mask;
            }
            let safe_tokens = vocabulary.get_length_mask(safe_length);
            let allowed_words = dense.iter().zip(safe_tokens).map(|(interior, short)| interior & short);
            if std::mem::take(&mut self.is_uninitialized) {
                self.mask.iter_mut().zip(allowed_words).for_each(|(word, allowed)| *word = allowed);
            } else {
                self.mask.iter_mut().zip(allowed_words).for_each(|(word, allowed)| *word |= allowed);
            }
            if safe_length < max_chars {
                self.allow_tokens_within_limit(dense, safe_tokens, query, max_chars);
            }
        }
        let mask = self.get_initialized_mask();
        for &(token, required_chars) in &adaptive_mask.sparse {
            TokenBitmask(&mut *mask).insert_if(token, required_chars <= max_chars);
        }
        adaptive_mask
    }

    /// Checks individually the tokens that are within `max_chars` themselves, but may be too far from a
    /// match.
    fn allow_tokens_within_limit(
        &mut self,
        dense: &[u32],
        safe_tokens: &[u32],
        query: &MaskQuery,
        max_chars: u32,
    ) {
        let vocabulary = self.vocabulary;
        let unchecked_words = dense
            .iter()
            .zip(safe_tokens)
            .zip(vocabulary.get_length_mask(max_chars))
            .map(|((interior, safe_tokens), short)| interior & short & !safe_tokens);
        for token in list_token_ids(unchecked_words) {
            if query
                .count_required_chars(vocabulary.bytes(token))
                .is_some_and(|required_chars| required_chars <= max_chars)
            {
                TokenBitmask(&mut *self.mask).insert(token);
            }
        }
    }
}
