//! Allows the tokens that close a string whose content affects nothing later, by their suffix after the
//! quote.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::JsonRecognizer;
use super::arena::{ParserState, Scan, StringState};
use super::uniqueness::Digest;
use crate::mask::{AdaptiveTokenMask, ClosingToken, TrieNode, TrieWalker};
use crate::recognizer::Recognizer;

/// The valid closing tokens of one string. They are cached because most strings stay in one DFA state for
/// many tokens.
pub struct ClosingTokenCache {
    /// The frame id, the string's index in that frame, and whether it is a key.
    string_id: (Digest, u32, bool),
    scan: Scan,
    adaptive_mask: Arc<AdaptiveTokenMask>,
    closing_tokens: Vec<ClosingToken>,
}

impl JsonRecognizer<'_> {
    /// Allows the closing tokens of `adaptive_mask` whose character count is in `lengths`, for a string that
    /// satisfies `scan`.
    pub(super) fn allow_string_closing_tokens(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        (parser_state, string): (&ParserState, &StringState),
        scan: Scan,
        adaptive_mask: &Arc<AdaptiveTokenMask>,
        lengths: RangeInclusive<u32>,
    ) {
        if adaptive_mask.closing_tokens.values().is_empty() {
            return;
        }
        // Below the trie root the string is speculative, and another string may later have the same
        // `string_id`.
        if !node.is_root() || !adaptive_mask.is_dense() {
            return self.visit_valid_closing_tokens(parser_state, scan, adaptive_mask, |closing_tokens| {
                walker.allow_closing_tokens(closing_tokens, &lengths)
            });
        }
        let frame = self.arena.get_frame(parser_state);
        let string_id = (frame.id, frame.count, string.is_key);
        let cached = self.arena.closing_token_cache.take();
        let cached = cached.filter(|cached| {
            (cached.string_id, cached.scan) == (string_id, scan)
                && Arc::ptr_eq(&cached.adaptive_mask, adaptive_mask)
        });
        let closing_token_cache = cached.unwrap_or_else(|| {
            let mut closing_tokens = Vec::with_capacity(adaptive_mask.closing_tokens.values().len());
            self.visit_valid_closing_tokens(parser_state, scan, adaptive_mask, |valid_tokens| {
                closing_tokens.extend_from_slice(valid_tokens)
            });
            Arc::new(ClosingTokenCache {
                string_id,
                scan,
                adaptive_mask: adaptive_mask.clone(),
                closing_tokens,
            })
        });
        walker.allow_closing_tokens(&closing_token_cache.closing_tokens, &lengths);
        self.arena.closing_token_cache = Some(closing_token_cache);
    }

    fn visit_valid_closing_tokens(
        &mut self,
        parser_state: &ParserState,
        scan: Scan,
        adaptive_mask: &AdaptiveTokenMask,
        mut on_valid: impl FnMut(&[ClosingToken]),
    ) {
        self.run_and_rollback(|recognizer| {
            if let Some(closed_state) = recognizer.close_any_string(parser_state, scan) {
                recognizer.walk_suffixes(adaptive_mask, TrieNode::ROOT, closed_state, &mut on_valid);
            }
        });
    }

    fn walk_suffixes(
        &mut self,
        adaptive_mask: &AdaptiveTokenMask,
        node: TrieNode,
        mut parser_state: ParserState,
        on_valid: &mut impl FnMut(&[ClosingToken]),
    ) {
        let suffixes = &adaptive_mask.closing_tokens;
        if !self.is_live(&mut parser_state) {
            return;
        }
        on_valid(suffixes.get_values(node));
        if suffixes.is_leaf(node) {
            return;
        }
        let checkpoint = self.create_checkpoint();
        for (byte, child) in suffixes.list_children_in(node, self.list_next_bytes(&parser_state)) {
            if let Some(next) = self.next_state(&parser_state, byte) {
                self.walk_suffixes(adaptive_mask, child, next, on_valid);
            }
            self.rollback_to(checkpoint);
        }
    }

    /// The state after a string that satisfies `scan`, regardless of its content.
    fn close_any_string(&mut self, parser_state: &ParserState, scan: Scan) -> Option<ParserState> {
        match scan {
            Scan::Language { node, .. } => {
                self.arena.nodes.clear();
                self.arena.nodes.push(node);
                self.end_value(parser_state, Digest::STRING)
            }
            Scan::AdditionalKey { branch, class, .. } => {
                let start = self.arena.branches.len();
                self.push_additional_key(parser_state, branch, class);
                self.finish_key(parser_state, start, Digest::STRING, true)
            }
            _ => None,
        }
    }

    /// Whether the key so far equals a member name or an earlier key, so that its content matters if it ends
    /// here.
    pub(super) fn is_known_key(&self, parser_state: &ParserState, key: &StringState) -> bool {
        let is_name = |&scan: &Scan| match scan {
            Scan::Member { branch, prefix } => {
                self.get_key_branch(parser_state, branch).1.names.find_exact_match(prefix).is_some()
            }
            Scan::AdditionalKey { branch, .. } => {
                self.get_key_branch(parser_state, branch).1.has_name(key.digest)
            }
            _ => false,
        };
        self.arena.scans[key.scans.to_range()].iter().any(is_name)
            || self.arena.digest_set.contains(self.arena.get_frame(parser_state).id.append_digest(key.digest))
    }
}
