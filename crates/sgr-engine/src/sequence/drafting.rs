//! Adds draft tokens to a sequence's scheduled chunk, and trains the proposer on its output.

use super::Sequence;
use crate::kv_cache::KvCache;
use crate::spec_decode::{DraftProposer, DraftRequest};
use crate::structured_output::{StructuredOutputState, catch_matcher_panic};

impl Sequence {
    /// Proposes up to `max_count` drafts that are more likely than `min_probability`.
    pub fn propose_drafts(&mut self, proposer: &DraftProposer, min_probability: f32, max_count: usize) {
        self.draft_state.clear();
        let samples_output = self.scheduled_chunk.as_ref().is_some_and(|chunk| chunk.samples_output);
        if !samples_output || self.structured_output.as_ref().is_some_and(|state| !state.allows_drafts()) {
            return;
        }
        let request = DraftRequest {
            scope: self.page_table.get_scope(),
            max_count: max_count.min(self.max_len - self.token_ids.len() - 1),
            min_probability,
            token_ids: &mut self.token_ids,
            matcher: self.structured_output.as_mut().map(StructuredOutputState::get_matcher_mut),
        };
        if let Err(error) = catch_matcher_panic(|| proposer.propose_drafts(&mut self.draft_state, request)) {
            self.draft_state.clear();
            self.finish_with(Err(error));
        }
    }

    pub fn index_tokens_for_drafts(&mut self) {
        self.draft_state.index_tokens(&self.token_ids[..self.token_ids.len() - self.draft_count]);
    }

    /// The probability that the next proposal and the drafts before it are all accepted.
    pub fn get_next_draft_probability(&self) -> Option<f32> {
        self.draft_state.proposals.get(self.draft_count).map(|&(_, probability)| probability)
    }

    /// Adds the next proposal to the scheduled chunk, if there is a page for it.
    pub fn schedule_next_draft(&mut self, kv_cache: &mut KvCache) -> bool {
        let Some(chunk) = &mut self.scheduled_chunk else { return false };
        let has_page = kv_cache.allocate_slots(&mut self.page_table, self.token_ids.len() + 1);
        if has_page {
            self.token_ids.push(self.draft_state.proposals[self.draft_count].0);
            self.draft_count += 1;
            (chunk.positions.end, chunk.rows.end) = (self.token_ids.len(), self.token_ids.len());
        }
        has_page
    }

    /// Trains the proposer on the last `token_count` tokens.
    pub fn update_proposer(&mut self, proposer: &mut DraftProposer, token_count: usize) {
        proposer
            .update_from_output(&mut self.draft_state, &self.token_ids[self.token_ids.len() - token_count..]);
    }

    /// Only an output that finished is recorded. A cancelled request may be retried, and must not count twice.
    pub fn record_output(&self, proposer: &mut DraftProposer) {
        if let Some(state) =
            self.structured_output.as_ref().filter(|_| self.has_finish_reason && self.is_generation_request())
        {
            proposer.record_output(
                self.page_table.get_scope(),
                self.parent_request_id,
                state.get_matcher(),
                &self.token_ids[self.prompt_len..],
            );
        }
    }
}
