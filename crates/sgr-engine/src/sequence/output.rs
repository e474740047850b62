//! Applies sampled tokens to a sequence, and sends its events.

use std::time::Instant;

use sgr_executor::{RowError, SampledToken};

use super::Sequence;
use super::chunk::SampledChunk;
use crate::metrics::Metrics;
use crate::request::{EngineEvent, FinishReason, GenerationError, OutputToken};
use crate::structured_output::{StructuredOutputState, TokenValidation, ValidatedToken};

/// What one step did for one sequence.
#[derive(Clone, Copy, Default)]
pub(crate) struct SequenceProgress {
    /// The tokens that its output gained.
    pub token_count: usize,
    pub draft_count: usize,
    pub accepted_count: usize,
}

impl Sequence {
    /// Applies its rows of a step's `results`.
    pub fn update_from_output(&mut self, results: &[Result<SampledToken, RowError>]) -> SequenceProgress {
        let Some(SampledChunk { chunk, output_rows, is_stale: false }) = self.sampled_chunk.take() else {
            return SequenceProgress::default();
        };
        let known_len = self.token_ids.len() - std::mem::take(&mut self.draft_count);
        let drafts = self.token_ids.split_off(known_len);
        self.computed_token_count = chunk.positions.end - drafts.len();
        let (draft_count, mut accepted_count) = (drafts.len(), 0);
        let (mut drafts, mut is_draft_rejected) = (drafts.iter().take(self.masked_draft_count), false);
        for result in results[output_rows].iter().cloned() {
            if self.admission_guard.is_none() || is_draft_rejected {
                continue;
            }
            let result = if self.next_logit_position + 1 < self.token_ids.len() {
                result.map(|sampled| self.append_prompt_logprobs(sampled)).map_err(GenerationError::from)
            } else {
                self.validate_token(result).map(|validated| {
                    let is_accepted = matches!(validated, Some((_, TokenValidation::Accepted { .. })));
                    is_draft_rejected = !is_accepted
                        || drafts.next() != validated.as_ref().map(|(sampled, _)| &sampled.token_id);
                    // A row that gave no token is computed again, so its page must not be shared yet.
                    self.computed_token_count = if is_accepted {
                        self.computed_token_count + usize::from(!is_draft_rejected)
                    } else {
                        self.next_logit_position
                    };
                    accepted_count += usize::from(!is_draft_rejected);
                    validated.into_iter().for_each(|validated| self.append_output_token(validated));
                })
            };
            if let Err(error) = result {
                // The pages may hold NaNs, so they must not reach the prefix cache.
                self.computed_token_count = chunk.positions.start;
                self.finish_with(Err(error));
            }
        }
        SequenceProgress { token_count: self.token_ids.len() - known_len, draft_count, accepted_count }
    }

    /// Continues from a token that a background job has validated.
    pub fn poll_background_job(&mut self, metrics: &Metrics) {
        // A row that was sampled during the job has no mask, and is discarded only if the job is still pending.
        if self.get_chunk_in_flight().is_some() {
            return;
        }
        match self.structured_output.as_mut().map_or(Ok(None), StructuredOutputState::poll_background_job) {
            Ok(validated) => validated.into_iter().for_each(|validated| self.append_output_token(validated)),
            Err(error) => self.finish_with(Err(error)),
        }
        self.flush_events(metrics);
    }

    /// `None` if the row's mask or its token's validation is in a background job.
    fn validate_token(
        &mut self,
        result: Result<SampledToken, RowError>,
    ) -> Result<Option<ValidatedToken>, GenerationError> {
        let sampled = result?;
        match &mut self.structured_output {
            Some(state) if state.has_pending_job() => Ok(None),
            Some(state) => state.validate_token(sampled),
            None => {
                let is_stop = self.stop_checker.is_stop_token(sampled.token_id, None);
                Ok(Some((sampled, TokenValidation::Accepted { is_stop, is_forced: false })))
            }
        }
    }

    fn append_prompt_logprobs(&mut self, sampled: SampledToken) {
        self.next_logit_position += 1;
        if let Some(logprobs) = sampled.logprobs {
            self.push_event(Ok(EngineEvent::PromptLogprobs(logprobs)));
        }
        self.finish_if_length_limited();
    }

    fn append_output_token(&mut self, (SampledToken { token_id, logprobs }, validation): ValidatedToken) {
        if let TokenValidation::Accepted { is_stop, is_forced } = validation {
            self.next_logit_position += 1;
            self.token_ids.push(token_id);
            self.update_token_counts();
            let is_length_limited =
                self.structured_output.as_ref().is_some_and(StructuredOutputState::is_length_limited);
            self.push_event(Ok(EngineEvent::Token(OutputToken {
                id: token_id,
                logprobs,
                is_stop,
                is_forced,
                is_length_limited,
            })));
            if !is_length_limited
                && (is_stop
                    || self.structured_output.as_ref().is_some_and(|state| state.get_matcher().is_finished()))
            {
                return self.finish_with(Ok(FinishReason::Stop));
            }
        }
        self.finish_if_length_limited();
    }

    pub(super) fn update_token_counts(&mut self) {
        if let Some(counts) = &mut self.token_counts {
            counts.update_from_context(&self.token_ids, self.prompt_len);
        }
    }

    pub(super) fn finish_if_length_limited(&mut self) {
        let is_force_completed = self
            .structured_output
            .as_ref()
            .is_some_and(|state| state.is_length_limited() && state.get_matcher().is_accepting());
        if self.next_logit_position + 1 == self.max_len || is_force_completed {
            self.finish_with(Ok(FinishReason::Length));
        }
    }

    pub(super) fn finish_with(&mut self, result: Result<FinishReason, GenerationError>) {
        // The permit is released before the client gets the event, so that the client may send another request at once.
        (self.admission_guard, self.has_finish_reason) = (None, result.is_ok());
        self.push_event(result.map(EngineEvent::Finished));
    }

    pub(super) fn push_event(&mut self, event: Result<EngineEvent, GenerationError>) {
        self.unsent_events.push(event);
    }

    /// Counts the new tokens first, so that a client that has one finds it in the metrics.
    pub fn flush_events(&mut self, metrics: &Metrics) {
        let previous_len = std::mem::replace(&mut self.reported_len, self.token_ids.len() - self.draft_count);
        let token_count = self.reported_len - previous_len;
        if token_count > 0 && self.is_generation_request() {
            let (is_first, now) = (previous_len == self.prompt_len, Instant::now());
            let histogram = if is_first { &metrics.first_token_seconds } else { &metrics.token_gap_seconds };
            histogram.0.observe((now - std::mem::replace(&mut self.last_token_time, now)).as_secs_f64());
            metrics.generated_tokens.inc_by(token_count as u64);
        }
        let is_generating = matches!(self.unsent_events.last(), Some(Ok(EngineEvent::Token(_))));
        if is_generating && self.unsent_events.len() < self.token_batch_size {
            return;
        }
        for event in self.unsent_events.drain(..) {
            // This fails only if the stream was dropped, which `is_finished` reports.
            let _ = self.event_sender.try_send(event);
        }
    }
}
