//! Fills most of a mask from the cache: the tokens that stay inside a string, whitespace or free text.

use std::sync::Arc;

use super::arena::{Expected, LexerState, ParserState, Scan, Span, StringState};
use super::number::NumberLexer;
use super::scalars::DfaScan;
use super::{JsonRecognizer, WHITESPACE};
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Encoding};
use crate::mask::{AdaptiveTokenMask, MaskQuery, TrieNode, TrieWalker};
use crate::recognizer::Recognizer;

const AFTER_WHITESPACE: ByteSet = ByteSet::from_bytes(b"{}[],:\"-0123456789tfn");
const AFTER_KEY: ByteSet = ByteSet::from_bytes(b": \t\r\n");
const AFTER_VALUE: ByteSet = ByteSet::from_bytes(b",]} \t\r\n");
/// Up to this many DFAs in one string, cache lookups are faster than validating every closing token.
const MAX_DFAS_FOR_LOOKUP: usize = 3;
/// Up to this many tokens, validating each is faster than building the masks of more DFAs.
const MAX_UNSET_TOKENS: usize = 512;
const QUOTE: ByteSet = ByteSet::from_bytes(b"\"");

impl JsonRecognizer<'_> {
    pub(super) fn apply_cached_masks(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &ParserState,
    ) -> ByteSet {
        match parser_state.lexer_state {
            LexerState::Whitespace(expected, state) if node.is_root() => {
                self.apply_whitespace_mask(walker, node, parser_state, expected, state)
            }
            LexerState::String(string) => self.apply_string_masks(walker, node, parser_state, &string),
            LexerState::Number { .. } if self.get_whitespace_dfa(parser_state).is_some() => {
                self.run_and_rollback(|recognizer| {
                    if let Some(mut next) = recognizer.end_number(parser_state)
                        && recognizer.is_live(&mut next)
                    {
                        walker.walk_subtree(recognizer, node, &next);
                    }
                });
                NumberLexer::BYTES
            }
            LexerState::Text(text_state) => {
                let query = MaskQuery {
                    dfa: self.get_tags().get_dfa(text_state),
                    state: text_state.state,
                    decoder: text_state.decoder,
                    encoding: Encoding::Utf8,
                    follow_bytes: ByteSet::ALL,
                    grammar_lead_bytes: ByteSet::ALL,
                };
                for &(exit, state) in &walker.allow_interior_tokens(node, &query, u32::MAX).exits {
                    self.run_and_rollback(|recognizer| {
                        let exit_state = recognizer.enter_text(parser_state, text_state, state);
                        walker.walk_subtree(recognizer, exit, &exit_state);
                    });
                }
                self.run_and_rollback(|recognizer| {
                    if let Some(value) = recognizer.open_untagged_value(text_state) {
                        walker.walk_subtree(recognizer, node, &value);
                    }
                });
                ByteSet::EMPTY
            }
            _ => self.list_next_bytes(parser_state),
        }
    }

    fn apply_whitespace_mask(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &ParserState,
        expected: Expected,
        state: StateId,
    ) -> ByteSet {
        let bytes = self.list_token_start_bytes(parser_state, expected);
        if let Some(dfa) = self.get_whitespace_dfa(parser_state) {
            let query = MaskQuery {
                dfa,
                state,
                decoder: CharDecoder::default(),
                encoding: Encoding::Utf8,
                follow_bytes: AFTER_WHITESPACE,
                grammar_lead_bytes: ByteSet::ALL,
            };
            for &(exit, state) in &walker.allow_interior_tokens(node, &query, u32::MAX).exits {
                walker.walk_children(
                    self,
                    exit,
                    &ParserState { lexer_state: LexerState::Whitespace(expected, state), ..*parser_state },
                    bytes,
                );
            }
        }
        bytes - WHITESPACE
    }

    fn apply_string_masks(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &ParserState,
        string: &StringState,
    ) -> ByteSet {
        let frame = *self.arena.get_frame(parser_state);
        let follow_bytes = match self.get_whitespace_dfa(parser_state) {
            Some(_) if string.is_key => AFTER_KEY,
            Some(_) => AFTER_VALUE,
            None => ByteSet::ALL,
        };
        let make_query = |dfa, state| MaskQuery {
            dfa,
            state,
            decoder: string.decoder,
            encoding: Encoding::JsonString,
            follow_bytes,
            grammar_lead_bytes: ByteSet::ALL,
        };
        let content_matters = frame.needs_digest
            || (string.is_key && (frame.has_non_alphanumeric_key_end || frame.has_finite_keys));
        // A known key that ends at this position is handled through the bytes returned below.
        let is_known_key = string.is_key && !content_matters && self.is_known_key(parser_state, string);
        let universal = self.has_many_languages(parser_state, string).then(Dfa::get_universal);
        let universal =
            universal.as_ref().map(|dfa| walker.get_adaptive_mask(node, &make_query(dfa, Dfa::START)));
        let (mut has_language, mut is_unbounded, mut accepts_any_key) = (false, false, false);
        // A union of many objects has many scans of the same DFA.
        let mut previous: Option<(DfaScan, Arc<AdaptiveTokenMask>)> = None;
        let mut is_done = false;
        for index in string.scans.to_range() {
            let scan = self.arena.scans[index];
            let Some(dfa_scan) = self.get_dfa_scan(parser_state, scan) else { continue };
            let DfaScan { dfa, state, min, max, .. } = dfa_scan;
            has_language = true;
            is_unbounded |= dfa_scan.is_unbounded;
            if is_done || !walker.should_continue() {
                continue;
            }
            accepts_any_key |= string.is_key && dfa.is_universal_state(state);
            let adaptive_mask = match previous.take() {
                Some((previous_scan, adaptive_mask))
                    if (previous_scan.dfa, previous_scan.state, previous_scan.max) == (dfa, state, max) =>
                {
                    adaptive_mask
                }
                _ => {
                    let adaptive_mask =
                        walker.allow_interior_tokens(node, &make_query(dfa, state), max - string.length);
                    if let Some(universal) = universal.as_ref().filter(|_| adaptive_mask.is_dense())
                        && let Some(unset_tokens) = walker.list_unset_tokens(universal, MAX_UNSET_TOKENS)
                    {
                        for token in unset_tokens.into_iter().chain(universal.list_closing_token_ids()) {
                            walker.allow_token_if_valid(self, node, parser_state, token);
                        }
                        is_done = true;
                        continue;
                    }
                    if content_matters {
                        adaptive_mask
                            .list_closing_token_ids()
                            .for_each(|token| walker.allow_token_if_valid(self, node, parser_state, token));
                    } else {
                        adaptive_mask
                            .uncertain_tokens
                            .iter()
                            .for_each(|&token| walker.allow_token_if_valid(self, node, parser_state, token));
                    }
                    adaptive_mask
                }
            };
            if !content_matters {
                let lengths =
                    min.saturating_sub(string.length).max(is_known_key.into())..=max - string.length;
                self.allow_string_closing_tokens(
                    walker,
                    node,
                    (parser_state, string),
                    scan,
                    &adaptive_mask,
                    lengths,
                );
            }
            previous = Some((dfa_scan, adaptive_mask));
        }
        if !has_language {
            return self.list_string_bytes(parser_state, string, true);
        }
        if !accepts_any_key && !is_done {
            self.walk_literals(walker, node, parser_state, string);
        }
        if !is_unbounded && self.may_be_duplicate(parser_state) {
            self.reject_duplicates(walker, node, parser_state);
        }
        if is_known_key && string.decoder.is_between_characters() { QUOTE } else { ByteSet::EMPTY }
    }

    fn has_many_languages(&self, parser_state: &ParserState, string: &StringState) -> bool {
        let scans = &self.arena.scans[string.scans.to_range()];
        let (languages, mut previous) =
            (scans.iter().filter_map(|&scan| self.get_dfa_scan(parser_state, scan)), None);
        scans.len() > MAX_DFAS_FOR_LOOKUP
            && languages.filter(|dfa_scan| previous.replace(dfa_scan.dfa) != Some(dfa_scan.dfa)).count()
                > MAX_DFAS_FOR_LOOKUP
    }

    fn walk_literals(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &ParserState,
        string: &StringState,
    ) {
        self.run_and_rollback(|recognizer| {
            let scans = &mut recognizer.arena.scans;
            let start = scans.len();
            for index in string.scans.to_range() {
                if let scan @ (Scan::Literal { .. } | Scan::Member { .. }) = scans[index] {
                    scans.push(scan);
                }
            }
            if let Some(scans) = Span::from_appended(start, scans) {
                walker.walk_subtree(
                    recognizer,
                    node,
                    &ParserState {
                        lexer_state: LexerState::String(StringState { scans, ..*string }),
                        ..*parser_state
                    },
                );
            }
        });
    }

    /// Rejects the cached tokens that can only lead to a duplicate. Each of them continues along an earlier
    /// string.
    fn reject_duplicates(&mut self, walker: &mut TrieWalker, node: TrieNode, parser_state: &ParserState) {
        for (byte, child) in walker.trie().list_children_in(node, self.list_next_bytes(parser_state)) {
            self.run_and_rollback(|recognizer| match recognizer.next_state(parser_state, byte) {
                Some(mut next @ ParserState { lexer_state: LexerState::String(_), .. })
                    if recognizer.may_be_duplicate(&next) =>
                {
                    if recognizer.is_live(&mut next) {
                        recognizer.reject_duplicates(walker, child, &next)
                    } else {
                        walker.reject_subtree(child)
                    }
                }
                _ => {}
            });
        }
    }
}
