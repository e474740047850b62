//! A sequence's part of a step: which tokens it computes, and how their logits are sampled.

use std::ops::Range;
use std::time::Instant;

use sgr_executor::{InputTokens, SamplingMetadata, ScheduledSequence};

use super::Sequence;

pub(crate) struct Chunk {
    /// The positions to compute.
    pub positions: Range<usize>,
    /// The last of those positions, whose logits are needed.
    pub rows: Range<usize>,
    /// Whether the last row gives a token of the output.
    pub samples_output: bool,
}

pub(super) struct SampledChunk {
    pub chunk: Chunk,
    /// Where its rows are among the step's.
    pub output_rows: Range<usize>,
    /// Whether the sequence has ended since the chunk was scheduled, or did not gain the token that it assumed.
    pub is_stale: bool,
}

impl Sequence {
    /// Schedules the longest next chunk with at most this many tokens and rows of logits. There is none while its
    /// grammar has a pending background job, or if the step in flight reaches `max_len`.
    pub fn schedule_chunk(&mut self, token_budget: usize, logit_row_budget: usize) -> Option<&Chunk> {
        let start = self.get_chunk_in_flight().map_or(self.computed_token_count, |chunk| chunk.positions.end);
        let first_row = self.next_logit_position.max(start);
        let end = self
            .count_input_tokens()
            .min(start.saturating_add(token_budget))
            .min(first_row + logit_row_budget);
        self.scheduled_chunk = (start < end && !self.is_waiting_for_grammar()).then(|| Chunk {
            positions: start..end,
            rows: first_row.min(end)..end,
            samples_output: end >= self.token_ids.len(),
        });
        self.scheduled_chunk.as_ref()
    }

    pub fn build_scheduled_sequence(&self) -> Option<ScheduledSequence<'_>> {
        let Chunk { positions, rows, .. } = self.scheduled_chunk.as_ref()?;
        let input = match &self.sampled_chunk {
            Some(sampled) if positions.end > self.token_ids.len() => {
                InputTokens::LastSampled { row: sampled.output_rows.end - 1 }
            }
            _ => InputTokens::Known(&self.token_ids[positions.clone()]),
        };
        Some(ScheduledSequence {
            input,
            start_position: positions.start,
            pages: self.page_table.get_page_ids(),
            logit_row_count: rows.len(),
        })
    }

    /// Moves on to sampling the scheduled chunk, whose results will start at `first_output_row`. Returns its row count.
    pub fn begin_sampling(&mut self, first_output_row: usize) -> usize {
        self.sampled_chunk = self.scheduled_chunk.take().map(|chunk| SampledChunk {
            output_rows: first_output_row..first_output_row + chunk.rows.len(),
            is_stale: self.is_finished() || self.computed_token_count != chunk.positions.start,
            chunk,
        });
        self.sampled_chunk.as_ref().map_or(0, |sampled| sampled.output_rows.len())
    }

    /// Fills a mask for each token that this step may sample under a constraint, and returns their count.
    pub fn fill_masks(&mut self, budget_s: f32) -> usize {
        self.masked_draft_count = self.draft_count;
        let samples_output = self.get_chunk_in_flight().is_some_and(|chunk| chunk.samples_output);
        let Some(state) = self.structured_output.as_mut().filter(|_| samples_output) else { return 0 };
        let started = Instant::now();
        let drafts = &self.token_ids[self.token_ids.len() - self.draft_count..];
        let mask_count = state.fill_masks(drafts, || started.elapsed().as_secs_f32() < 2.0 * budget_s);
        let mask_count = mask_count.unwrap_or_else(|error| {
            self.finish_with(Err(error));
            0
        });
        self.masked_draft_count = mask_count.saturating_sub(1);
        self.draft_state.record_mask_time(started.elapsed().as_secs_f32() / mask_count.max(1) as f32);
        mask_count
    }

    pub fn build_sampling_rows(&self) -> impl Iterator<Item = SamplingMetadata<'_>> {
        self.sampled_chunk.iter().flat_map(move |SampledChunk { chunk, is_stale, .. }| {
            chunk.rows.clone().map(move |position| {
                if *is_stale { SamplingMetadata::GREEDY } else { self.build_sampling_row(position) }
            })
        })
    }

    /// What to do with the logits at `position`, which predict the token after it.
    fn build_sampling_row(&self, position: usize) -> SamplingMetadata<'_> {
        let preceding_draft_count = (position + 1).checked_sub(self.token_ids.len() - self.draft_count);
        let target_token_id = preceding_draft_count.is_none().then(|| self.token_ids[position + 1]);
        SamplingMetadata {
            params: self.sampling_params,
            context: &self.token_ids[..=position],
            prompt_len: self.prompt_len,
            token_counts: self.token_counts.as_ref().filter(|_| target_token_id.is_none()),
            logit_bias: self.stop_checker.get_logit_bias((position + 1).saturating_sub(self.prompt_len)),
            mask: preceding_draft_count
                .zip(self.structured_output.as_ref())
                .map(|(index, state)| state.get_mask(index)),
            target_token_id,
            top_logprobs: self.top_logprobs.or(target_token_id.map(|_| 0)),
            logprob_token_ids: self.scored_token_ids.as_deref().unwrap_or_default(),
            returns_masked_mass: self.returns_mask_diagnostics && target_token_id.is_none(),
        }
    }

    pub(super) fn get_chunk_in_flight(&self) -> Option<&Chunk> {
        self.sampled_chunk.as_ref().filter(|sampled| !sampled.is_stale).map(|sampled| &sampled.chunk)
    }

    /// The tokens that go through the model, with one that is being sampled. Nothing is predicted from the last
    /// token of a full sequence.
    pub(super) fn count_input_tokens(&self) -> usize {
        let is_sampling = self.get_chunk_in_flight().is_some_and(|chunk| chunk.samples_output);
        (self.token_ids.len() + usize::from(is_sampling)).min(self.max_len - 1)
    }
}
