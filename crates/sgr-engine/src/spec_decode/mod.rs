//! Speculative decoding: proposes draft tokens, so that one step can verify several.
//!
//! Every position is still sampled, and a draft is accepted only if it equals the sample, so nothing here can
//! change an output. Several sources propose candidates, the grammar rejects those that it does not allow, and
//! [`AcceptanceModel`] learns from every token how likely the rest are. A draft gets a row only if it is expected to
//! save more time than the row costs.

mod acceptance_model;
mod cost_model;
mod ngram_cache;
mod prompt_lookup;
mod throttle;

use std::time::Instant;

use sgr_executor::TokenId;
use sgr_grammar::Matcher;

use self::acceptance_model::{AcceptanceModel, ConstraintState, DraftCandidates, Feature};
pub(crate) use self::cost_model::StepCostModel;
use self::ngram_cache::NgramCache;
use self::prompt_lookup::NgramIndex;
use self::throttle::DraftThrottle;

/// Longer drafts are seldom accepted to the end, and each row needs a mask.
const MAX_DRAFT_TOKENS: usize = 24;
/// Few tokens are longer.
const MAX_FORCED_BYTES: usize = 20;

/// The state that all requests share and train.
pub(crate) struct DraftProposer {
    ngram_cache: NgramCache,
    acceptance_model: AcceptanceModel,
    pub cost_model: StepCostModel,
    pub throttle: DraftThrottle,
    eos_token_ids: Vec<TokenId>,
}

/// One sequence's state.
#[derive(Default)]
pub(crate) struct DraftState {
    prompt_index: NgramIndex,
    prompt_len: usize,
    /// Each token, and the probability that it and those before it are all accepted.
    pub proposals: Vec<(TokenId, f32)>,
    /// One for each proposal, and perhaps one more that gave none.
    candidate_sets: Vec<DraftCandidates>,
    /// A moving average of the time to fill one mask.
    mask_s: f32,
}

/// A sequence to draft for. Its tokens and its matcher are left as they were.
pub(crate) struct DraftRequest<'a> {
    pub scope: Option<&'a str>,
    pub token_ids: &'a mut Vec<TokenId>,
    pub matcher: Option<&'a mut Matcher>,
    pub max_count: usize,
    pub min_probability: f32,
}

impl DraftState {
    pub fn new(prompt_len: usize) -> Self {
        Self { prompt_len, ..Self::default() }
    }

    pub fn index_tokens(&mut self, tokens: &[TokenId]) {
        self.prompt_index.index_new_tokens(tokens);
    }

    pub fn clear(&mut self) {
        self.proposals.clear();
        self.candidate_sets.clear();
    }

    pub fn record_mask_time(&mut self, seconds: f32) {
        self.mask_s = self.mask_s.midpoint(seconds);
    }
}

impl DraftProposer {
    pub fn new(eos_token_ids: Vec<TokenId>, is_accelerator: bool) -> Self {
        Self {
            ngram_cache: NgramCache::new(),
            acceptance_model: AcceptanceModel::new(),
            cost_model: StepCostModel::new(is_accelerator),
            throttle: DraftThrottle::default(),
            eos_token_ids,
        }
    }

    /// The most time that one sequence's drafts may spend in its grammar, since every other sequence waits meanwhile.
    pub fn get_grammar_budget_s(&self) -> f32 {
        self.cost_model.estimate_step_seconds(1.0) / 4.0
    }

    pub fn propose_drafts(&self, state: &mut DraftState, mut request: DraftRequest<'_>) {
        let (known_len, budget_s) = (request.token_ids.len(), self.get_grammar_budget_s());
        state.index_tokens(request.token_ids);
        let (started, mut probability) = (Instant::now(), 1.0);
        while state.proposals.len() < request.max_count.min(MAX_DRAFT_TOKENS)
            && started.elapsed().as_secs_f32() + state.mask_s * (state.candidate_sets.len() + 1) as f32
                <= budget_s
            && let Some((token, token_probability)) = self.propose_draft_token(state, &mut request)
            && probability * token_probability > request.min_probability
            && (request.matcher.as_mut())
                .is_none_or(|matcher| matcher.accept_tentatively(token).is_ok() && !matcher.is_finished())
        {
            probability *= token_probability;
            state.proposals.push((token, probability));
            request.token_ids.push(token);
        }
        request.token_ids.truncate(known_len);
        request.matcher.into_iter().for_each(|matcher| matcher.rollback(state.candidate_sets.len()));
    }

    /// The most likely token after the request's, which end in the proposals so far, and its probability.
    fn propose_draft_token(
        &self,
        state: &mut DraftState,
        request: &mut DraftRequest<'_>,
    ) -> Option<(TokenId, f32)> {
        let (
            DraftState { prompt_index, prompt_len, candidate_sets, .. },
            DraftRequest { scope, token_ids: tokens, matcher, .. },
        ) = (state, request);
        let forced_bytes = matcher.as_mut().map(|matcher| matcher.compute_forced_bytes(MAX_FORCED_BYTES));
        let mut candidates = DraftCandidates::new(match &forced_bytes {
            None => ConstraintState::FreeText,
            Some(bytes) if bytes.is_empty() => ConstraintState::Open,
            Some(_) => ConstraintState::Forced,
        });
        let mut proposals = Vec::new();
        if let (Some(matcher), Some(forced_bytes)) = (&*matcher, forced_bytes) {
            let mut prefix_tokens =
                matcher.vocabulary().find_prefix_tokens(&forced_bytes).into_iter().rev().peekable();
            proposals.extend(prefix_tokens.peek().map(|&token| (token, Feature::LongestForced)));
            // A schema in the prompt shows how the tokenizer splits its keys.
            proposals.extend(
                prefix_tokens
                    .find(|&token| prompt_index.contains(token))
                    .map(|token| (token, Feature::ForcedAndInText)),
            );
            self.ngram_cache.propose_candidates(*scope, matcher, &tokens[*prompt_len..], &mut proposals);
        }
        // No row is needed after the last token of an output.
        let mut is_allowed = |token| {
            !self.eos_token_ids.contains(&token)
                && matcher.as_mut().is_none_or(|matcher| matcher.validate_token(token))
        };
        for (token, feature) in proposals {
            candidates.add_candidate(token, feature, &mut is_allowed);
        }
        prompt_index.propose_candidates(tokens, *prompt_len, |token, feature| {
            candidates.add_candidate(token, feature, &mut is_allowed)
        });

        let best = self.acceptance_model.score_candidates(&mut candidates);
        candidate_sets.push(candidates);
        best
    }

    /// `sampled_token_ids` are those that the step added to the output.
    pub fn update_from_output(&mut self, state: &mut DraftState, sampled_token_ids: &[TokenId]) {
        for (candidates, &token) in state.candidate_sets.drain(..).zip(sampled_token_ids) {
            self.acceptance_model.update_weights(&candidates, token);
        }
    }

    pub fn record_output(
        &mut self,
        scope: Option<&str>,
        parent_request_id: u32,
        matcher: &Matcher,
        output: &[TokenId],
    ) {
        self.ngram_cache.insert_output(scope, parent_request_id, matcher, output);
    }
}
