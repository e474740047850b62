//! Builds an [`AdaptiveTokenMask`] without visiting most of the vocabulary.
//!
//! A permissive state usually accepts any run of characters from some class, up to some length. The tokens
//! that consist of that class form the initial mask, which a trie traversal then corrects. Each subtree has a
//! summary of its characters, and is skipped if the initial mask must already be correct for it.

use foldhash::HashMap;

use super::adaptive_mask::{AdaptiveTokenMask, ClosingToken, MaskQuery};
use super::loop_class::{LoopCharClass, RejectedMemberSet};
use super::trie::{Trie, TrieNode};

use super::{MaskCache, TokenBitmask, Vocabulary};
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded, Encoding, MUST_ESCAPE, is_continuation};
use crate::json::is_non_alphanumeric;

/// Above this many tokens, a list is slower to apply than a dense mask.
const MAX_SPARSE_TOKENS: usize = 1024;
const UNBOUNDED: u32 = u32::MAX;
/// The traversal falls back to a vocabulary scan after correcting `node_count / NODE_BUDGET_DIVISOR` trie
/// nodes.
const NODE_BUDGET_DIVISOR: usize = 64;

pub fn build_adaptive_mask(
    cache: &MaskCache,
    node: TrieNode,
    query: &MaskQuery,
    max_chars: u32,
) -> AdaptiveTokenMask {
    let vocabulary = &**cache.vocabulary();
    let is_whole_token = node.is_root() && query.decoder.is_between_characters();
    let mut builder = AdaptiveMaskBuilder::new(vocabulary, &vocabulary.trie, query, max_chars);
    // A dense mask is filtered by whole-token length, and only JSON strings have length limits.
    builder.may_be_dense = is_whole_token || query.encoding == Encoding::Utf8;
    if is_whole_token && query.encoding == Encoding::JsonString {
        builder.node_budget = vocabulary.trie.node_count() / NODE_BUDGET_DIVISOR;
    }
    builder.class = LoopCharClass::from_query(query).filter(|_| builder.may_be_dense);
    if let Some(class) = builder.class.as_ref().filter(|_| is_whole_token) {
        let mut initial_mask = cache.get_class_mask(&class.char_class).to_vec();
        let bounds = builder.compute_run_bounds(query.state, 0);
        builder.initial_mask_length = match builder.get_rejected_members(query.state, bounds) {
            0 => bounds.accepted_length,
            _ => builder.get_max_run_length(0).max(bounds.accepted_length),
        };
        TokenBitmask(&mut initial_mask)
            .combine_words(vocabulary.get_length_mask(builder.initial_mask_length), |a, b| a & b);
        builder.dense = Some(initial_mask);
    }
    let (state, decoder, is_in_initial_mask) = (query.state, query.decoder, builder.dense.is_some());
    let start = PathState {
        state,
        decoder,
        char_count: 0,
        last_char: ' ',
        is_in_initial_mask,
        has_escape: false,
        is_plain: false,
    };
    builder.visit_node(node, start);

    if builder.node_budget == 0 {
        let mut dense = vec![0; vocabulary.mask_words()];
        let max_match_distance =
            vocabulary.plain_tokens.scan_vocabulary(query.dfa, state, max_chars, &mut dense);

        builder = AdaptiveMaskBuilder {
            dense: Some(dense),
            max_match_distance,
            ..AdaptiveMaskBuilder::new(vocabulary, &vocabulary.non_plain_trie, query, max_chars)
        };
        builder.visit_node(TrieNode::ROOT, PathState { is_in_initial_mask: false, ..start });
    }
    builder.into_mask()
}

/// Whether a subtree has a token that is not interior, but might be accepted by what follows a match.
type MayExit = bool;

/// How the DFA treats runs of the loop class from one state.
#[derive(Clone, Copy)]
struct RunBounds {
    /// Every run of at most this length is accepted.
    accepted_length: u32,
    /// Whether every longer run is rejected.
    is_exact: bool,
    /// No shorter run ends in a match.
    min_match_length: u32,
}

#[derive(Clone, Copy)]
struct PathState {
    state: StateId,
    decoder: CharDecoder,
    char_count: u32,
    last_char: char,
    /// Whether the initial mask has the token that ends here.
    is_in_initial_mask: bool,
    has_escape: bool,
    /// Whether it is in a large subtree with no quote, escape or control character.
    is_plain: bool,
}

struct AdaptiveMaskBuilder<'a> {
    vocabulary: &'a Vocabulary,
    /// The whole vocabulary if there is a class.
    trie: &'a Trie<u32>,
    /// The number of nodes that may still be visited in subtrees that a vocabulary scan would cover.
    node_budget: usize,
    query: &'a MaskQuery<'a>,
    /// The limit on a token's character count plus its distance to a match.
    max_chars: u32,
    may_be_dense: bool,
    class: Option<LoopCharClass>,
    initial_mask_length: u32,
    run_bounds: HashMap<(StateId, u32), RunBounds>,
    rejected_members: Option<HashMap<StateId, RejectedMemberSet>>,
    dense: Option<Vec<u32>>,
    max_match_distance: u32,
    plain: Vec<(u32, u32)>,
    escaped: Vec<(u32, u32)>,
    exits: Vec<(TrieNode, StateId)>,
    closing_tokens: Vec<(&'a [u8], ClosingToken)>,
    uncertain_tokens: Vec<u32>,
}

impl<'a> AdaptiveMaskBuilder<'a> {
    fn new(
        vocabulary: &'a Vocabulary,
        trie: &'a Trie<u32>,
        query: &'a MaskQuery<'a>,
        max_chars: u32,
    ) -> Self {
        Self {
            vocabulary,
            trie,
            node_budget: usize::MAX,
            query,
            max_chars,
            may_be_dense: true,
            class: None,
            initial_mask_length: 0,
            run_bounds: HashMap::default(),
            rejected_members: None,
            dense: None,
            max_match_distance: 0,
            plain: Vec::new(),
            escaped: Vec::new(),
            exits: Vec::new(),
            closing_tokens: Vec::new(),
            uncertain_tokens: Vec::new(),
        }
    }

    fn compute_run_bounds(&mut self, start: StateId, consumed_chars: u32) -> RunBounds {
        // Under a length limit, a state reached at a greater length has fewer characters remaining, so it is
        // a distinct visit.
        let max_chars = if self.max_chars == UNBOUNDED { UNBOUNDED } else { self.max_chars - consumed_chars };
        let make_visit_key =
            |state: StateId, length: u32| (state, if max_chars == UNBOUNDED { 0 } else { length });
        if let Some(&bounds) = self.run_bounds.get(&(start, max_chars)) {
            return bounds;
        }
        let dfa: &Dfa = self.query.dfa;
        let members = self.class.as_ref().map_or(&[][..], |class| &class.members);
        let mut bounds =
            RunBounds { accepted_length: UNBOUNDED, is_exact: true, min_match_length: UNBOUNDED };
        let mut lengths = HashMap::from_iter([(make_visit_key(start, 0), 0)]);
        let (mut frontier, mut next) = (vec![start], Vec::new());
        for length in 0..=self.vocabulary.get_max_char_count() {
            let mut has_successor = false;
            for state in frontier.drain(..) {
                if dfa.is_match_state(state) {
                    bounds.min_match_length = bounds.min_match_length.min(length);
                }
                let mut previous = None;
                for target in members.iter().map(|&class| dfa.get_transition(state, class)) {
                    match target.filter(|&target| length + 1 + dfa.get_distance(target) <= max_chars) {
                        None => bounds.accepted_length = length,
                        Some(target) if previous.replace(target) != Some(target) => {
                            has_successor = true;
                            self.max_match_distance = self.max_match_distance.max(dfa.get_distance(target));
                            let first_reached =
                                *lengths.entry(make_visit_key(target, length + 1)).or_insert_with(|| {
                                    next.push(target);
                                    length + 1
                                });
                            bounds.is_exact &= first_reached == length + 1;
                        }
                        Some(_) => {}
                    }
                }
            }
            if bounds.accepted_length == length || next.is_empty() {
                bounds.is_exact &= !has_successor;
                break;
            }
            std::mem::swap(&mut frontier, &mut next);
        }
        self.run_bounds.insert((start, max_chars), bounds);
        bounds
    }

    /// The maximum length, after `consumed_chars`, of a run that lacks one of the rejected members. Call
    /// [`Self::get_rejected_members`] first.
    fn get_max_run_length(&self, consumed_chars: u32) -> u32 {
        if self.max_chars == UNBOUNDED {
            UNBOUNDED
        } else {
            self.max_chars.saturating_sub(consumed_chars + self.max_match_distance)
        }
    }

    /// Computed only if the length of a run does not already determine whether it is accepted.
    fn get_rejected_members(&mut self, state: StateId, bounds: RunBounds) -> RejectedMemberSet {
        let (dfa, start) = (self.query.dfa, self.query.state);
        let Some(class) =
            self.class.as_ref().filter(|_| !bounds.is_exact && bounds.accepted_length != UNBOUNDED)
        else {
            return 0;
        };
        let rejected_members = self.rejected_members.get_or_insert_with(|| {
            let rejected_members = class.compute_rejected_members(dfa, start);
            self.max_match_distance = rejected_members
                .keys()
                .map(|&state| dfa.get_distance(state))
                .fold(self.max_match_distance, u32::max);
            rejected_members
        });
        rejected_members.get(&state).copied().unwrap_or_default()
    }

    /// Classifies every token in the subtree of `node` at once, if its character summary is sufficient.
    fn resolve_subtree(&mut self, node: TrieNode, path: &PathState) -> Option<MayExit> {
        let (class, summary) = (self.class.as_ref()?, self.vocabulary.get_summary(node)?);
        let bytes = summary.lead_bytes;
        let (has_only_members, has_non_members) = (
            bytes.is_subset(class.member_only_lead_bytes),
            !((bytes - class.member_only_lead_bytes) & self.query.grammar_lead_bytes).is_empty(),
        );
        if path.has_escape
            || !(has_only_members
                || path.is_in_initial_mask && (bytes & class.non_member_lead_bytes).is_empty())
        {
            return None;
        }
        let bounds = self.compute_run_bounds(path.state, path.char_count);
        let avoids_rejected_members = bounds.accepted_length < summary.char_count && {
            let rejected_members = self.get_rejected_members(path.state, bounds);
            summary.char_count <= self.get_max_run_length(path.char_count)
                && self.class.as_ref()?.avoids_rejection(self.query.dfa, rejected_members, bytes)
        };
        let accepts_all = avoids_rejected_members || bounds.accepted_length >= summary.char_count;
        let may_exit = has_non_members || !accepts_all;
        let exit_bytes = if self.query.encoding == Encoding::JsonString {
            const { ByteSet::from_bytes(b"\"") }
        } else {
            self.query.follow_bytes
        };
        if may_exit
            && (avoids_rejected_members || bounds.min_match_length < summary.char_count)
            && !(bytes & exit_bytes).is_empty()
        {
            return None;
        }
        if path.is_in_initial_mask {
            let max_chars = self.initial_mask_length - path.char_count;
            if (accepts_all && max_chars >= summary.char_count)
                || (bounds.is_exact && bounds.accepted_length == max_chars)
            {
                return Some(may_exit);
            }
        }
        (accepts_all && has_only_members).then(|| {
            let dense = self.dense.get_or_insert_with(|| vec![0; self.vocabulary.mask_words()]);
            self.vocabulary
                .trie
                .get_subtree_values(node)
                .iter()
                .for_each(|&token| TokenBitmask(&mut *dense).insert(token));
            false
        })
    }

    fn visit_node(&mut self, node: TrieNode, path: PathState) -> MayExit {
        let (trie, &MaskQuery { dfa, encoding, follow_bytes, grammar_lead_bytes, .. }) =
            (self.trie, self.query);
        let is_char_boundary = path.decoder.is_between_characters();
        let can_end = is_char_boundary && dfa.is_match_state(path.state);
        let mut is_exit = false;
        let mut may_exit = false;
        let mut record_child = |byte: u8, child_may_exit: MayExit| {
            may_exit |= child_may_exit;
            is_exit |= child_may_exit && follow_bytes.contains(byte);
        };
        let class_bytes = self.class.as_ref().map_or(ByteSet::EMPTY, |class| class.char_class.lead_bytes);
        for (byte, child) in trie.list_children(node) {
            if self.node_budget == 0 {
                break;
            }
            self.node_budget -= usize::from(path.is_plain);
            if can_end && encoding == Encoding::JsonString && byte == b'"' {
                self.record_closing_tokens(child, &path);
                continue;
            }
            let is_in_initial_mask = path.is_in_initial_mask
                && if is_char_boundary {
                    class_bytes.contains(byte) && path.char_count < self.initial_mask_length
                } else {
                    is_continuation(byte)
                };
            let transition = path
                .decoder
                .push_byte(byte, encoding)
                .and_then(|decoded| Some((decoded, dfa.next_state_decoded(path.state, decoded)?)));
            let Some((decoded, (state, distance))) =
                transition.filter(|(_, (_, distance))| path.char_count + 1 + distance <= self.max_chars)
            else {
                if let Some(dense) = self.dense.as_mut().filter(|_| is_in_initial_mask) {
                    trie.get_subtree_values(child)
                        .iter()
                        .for_each(|&token| TokenBitmask(&mut *dense).remove(token));
                }
                record_child(byte, !is_char_boundary || grammar_lead_bytes.contains(byte));
                continue;
            };
            if is_char_boundary && let Some(child_may_exit) = self.resolve_subtree(child, &path) {
                record_child(byte, child_may_exit);
                continue;
            }
            let is_in_initial_mask = is_in_initial_mask
                && self.class.as_ref().is_some_and(|class| class.char_class.may_contain(decoded));
            let next = match decoded {
                Decoded::Character(last_char) => PathState {
                    state,
                    decoder: CharDecoder::default(),
                    char_count: path.char_count + 1,
                    last_char,
                    is_in_initial_mask,
                    ..path
                },
                Decoded::Partial(decoder) => PathState {
                    decoder,
                    is_in_initial_mask,
                    has_escape: path.has_escape || decoder.is_in_escape(),
                    ..path
                },
            };
            self.max_match_distance = self.max_match_distance.max(distance);
            if !is_in_initial_mask {
                let tokens =
                    trie.get_values(child).iter().map(|&token| (token, path.char_count + 1 + distance));
                if next.has_escape { self.escaped.extend(tokens) } else { self.plain.extend(tokens) }
            }
            if !trie.is_leaf(child) {
                let summary = self.vocabulary.get_summary(child).filter(|_| self.node_budget != usize::MAX);
                let is_plain = path.is_plain
                    || summary.is_some_and(|summary| (summary.lead_bytes & MUST_ESCAPE).is_empty());
                record_child(byte, self.visit_node(child, PathState { is_plain, ..next }));
            }
        }
        if is_exit && can_end && encoding == Encoding::Utf8 && path.char_count > 0 {
            self.exits.push((node, path.state));
        }
        may_exit
    }

    /// Records the tokens that close the string at the trie node `quote`.
    fn record_closing_tokens(&mut self, quote: TrieNode, path: &PathState) {
        let (vocabulary, trie) = (self.vocabulary, self.trie);
        let longer_tokens = trie
            .list_children_in(quote, self.query.follow_bytes)
            .flat_map(|(_, child)| trie.get_subtree_values(child));
        for &token in trie.get_values(quote).iter().chain(longer_tokens) {
            let suffix = &vocabulary.bytes(token)[trie.get_depth(quote)..];
            let after_comma = suffix.iter().skip_while(|&&byte| byte != b',');
            let may_contain_key =
                suffix.contains(&b':') && after_comma.filter(|&&byte| byte == b'"').count() > 1;
            if may_contain_key || !is_non_alphanumeric(path.last_char) {
                self.uncertain_tokens.push(token);
            } else {
                self.closing_tokens.push((suffix, ClosingToken { token, char_count: path.char_count }));
            }
        }
    }

    fn into_mask(mut self) -> AdaptiveTokenMask {
        if self.may_be_dense && (self.dense.is_some() || self.plain.len() > MAX_SPARSE_TOKENS) {
            let dense = self.dense.get_or_insert_with(|| vec![0; self.vocabulary.mask_words()]);
            self.plain
                .drain(..)
                .chain(self.escaped.iter().copied())
                .for_each(|(token, _)| TokenBitmask(&mut *dense).insert(token));
        }
        self.plain.append(&mut self.escaped);
        AdaptiveTokenMask {
            dense: self.dense.map(Vec::into_boxed_slice),
            max_match_distance: if self.max_chars == UNBOUNDED { self.max_match_distance } else { 0 },
            sparse: self.plain.into(),
            exits: self.exits.into(),
            closing_tokens: Trie::new(self.closing_tokens),
            uncertain_tokens: self.uncertain_tokens.into(),
        }
    }
}
