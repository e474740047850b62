//! Proposes what followed the same n-gram in earlier outputs: those of the same constraint, and for JSON's
//! punctuation and whitespace those of any.
//!
//! An accepted draft shows in the response time. So nothing is shared between scopes, and a token is proposed only once
//! the outputs of two requests have had it in the same context.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use quick_cache::unsync::Cache;
use sgr_executor::TokenId;
use sgr_grammar::{Matcher, Vocabulary};

use super::acceptance_model::{Agreement, Feature};

/// The lengths of the contexts, in tokens.
pub(super) const ORDERS: [usize; 5] = [1, 2, 3, 5, 9];
pub(super) const STYLE_ORDERS: [usize; 3] = [1, 2, 4];
/// About 30 MB.
const MAX_CONTEXTS: usize = 1 << 18;
/// Of one output, so that inserting it never blocks a step for long.
const MAX_TOKENS: usize = 1024;
/// Counts are halved here, so that they follow a change.
const MAX_TOTAL: u16 = 256;
/// Stands for any token but JSON's punctuation and whitespace.
const NON_STYLE_TOKEN: TokenId = TokenId::MAX;

#[derive(Clone, Copy, Default)]
struct NextTokenCount {
    token: TokenId,
    first_request_id: u32,
    count: u16,
    is_shared: bool,
}

#[derive(Clone, Default)]
struct Context {
    total: u16,
    next_tokens: [NextTokenCount; 4],
}

impl Context {
    fn count_next_token(&mut self, token: TokenId, parent_request_id: u32) {
        if self.total == MAX_TOTAL {
            self.total /= 2;
            self.next_tokens.iter_mut().for_each(|entry| entry.count /= 2);
        }
        self.total += 1;
        if token == NON_STYLE_TOKEN {
            return;
        }
        let is_other = |entry: &NextTokenCount| entry.token != token || entry.count == 0;
        let slot = self.next_tokens.iter_mut().min_by_key(|entry| (is_other(entry), entry.count));
        match slot {
            Some(rarest) if is_other(rarest) => {
                *rarest =
                    NextTokenCount { token, first_request_id: parent_request_id, count: 1, is_shared: false }
            }
            Some(known) => {
                (known.count, known.is_shared) =
                    (known.count + 1, known.is_shared || known.first_request_id != parent_request_id)
            }
            None => {}
        }
    }

    fn list_shared_tokens(&self) -> impl Iterator<Item = (TokenId, Agreement)> {
        let next_tokens = self.next_tokens.iter().filter(|entry| entry.is_shared);
        next_tokens.map(|entry| (entry.token, Agreement::from_counts(entry.count, self.total)))
    }
}

pub(super) struct NgramCache {
    /// By a keyed hash of the scope, the constraint and the tokens.
    contexts: Cache<u64, Context>,
    hasher: RandomState,
}

/// The token itself if it is whitespace or holds JSON's punctuation and no word.
fn to_style_token(vocabulary: &Vocabulary, token: TokenId) -> TokenId {
    let bytes = vocabulary.bytes(token);
    let is_layout = bytes.iter().all(|byte| byte.is_ascii_punctuation() || byte.is_ascii_whitespace());
    let is_json = bytes.iter().any(|byte| br#"{}[]:,""#.contains(byte)) || bytes.trim_ascii().is_empty();
    if is_layout && is_json { token } else { NON_STYLE_TOKEN }
}

/// A suffix shorter than `order` marks the start of an output.
fn get_suffix(tokens: &[TokenId], order: usize) -> &[TokenId] {
    &tokens[tokens.len().saturating_sub(order)..]
}

impl NgramCache {
    pub fn new() -> Self {
        Self { contexts: Cache::new(MAX_CONTEXTS), hasher: RandomState::default() }
    }

    /// The keys of the contexts at the end of `output`: those of its constraint, and those of its style.
    fn compute_keys(
        &self,
        scope: u64,
        matcher: &Matcher,
        output: &[TokenId],
    ) -> ([u64; ORDERS.len()], [u64; STYLE_ORDERS.len()]) {
        let mut style = [NON_STYLE_TOKEN; STYLE_ORDERS[STYLE_ORDERS.len() - 1]];
        let recent = get_suffix(output, style.len());
        style
            .iter_mut()
            .zip(recent)
            .for_each(|(style, &token)| *style = to_style_token(matcher.vocabulary(), token));
        let compute_key = |grammar: Option<u64>, tokens, order| {
            self.hasher.hash_one((scope, grammar, order, get_suffix(tokens, order)))
        };
        (
            ORDERS.map(|order| compute_key(Some(matcher.grammar_id()), output, order)),
            STYLE_ORDERS.map(|order| compute_key(None, &style[..recent.len()], order)),
        )
    }

    pub fn insert_output(
        &mut self,
        scope: Option<&str>,
        parent_request_id: u32,
        matcher: &Matcher,
        output: &[TokenId],
    ) {
        let scope = self.hasher.hash_one(scope);

        for (index, &token) in output.iter().enumerate().take(MAX_TOKENS) {
            let (constraint_keys, style) = self.compute_keys(scope, matcher, &output[..index]);
            let style = style.map(|key| (key, to_style_token(matcher.vocabulary(), token)));
            for (key, token) in constraint_keys.map(|key| (key, token)).into_iter().chain(style) {
                let Ok(context) =
                    self.contexts.get_mut_or_insert_with(&key, || Ok::<_, !>(Context::default()));
                if let Some(mut context) = context {
                    context.count_next_token(token, parent_request_id);
                }
            }
        }
    }

    pub fn propose_candidates(
        &self,
        scope: Option<&str>,
        matcher: &Matcher,
        output: &[TokenId],
        proposals: &mut Vec<(TokenId, Feature)>,
    ) {
        let (constraint_keys, style) = self.compute_keys(self.hasher.hash_one(scope), matcher, output);
        // A lookup is a CPU cache miss. If a context is unknown, so are the longer ones that end in it.
        let find_context = |key| self.contexts.peek(&key);
        for (order, context) in constraint_keys.into_iter().map_while(find_context).enumerate() {
            proposals.extend(
                context
                    .list_shared_tokens()
                    .map(|(token, agreement)| (token, Feature::CachedNgram { order, agreement })),
            );
        }
        for (order, context) in style.into_iter().map_while(find_context).enumerate() {
            proposals.extend(
                context
                    .list_shared_tokens()
                    .map(|(token, agreement)| (token, Feature::Style { order, agreement })),
            );
        }
    }
}
