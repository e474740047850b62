//! One request inside the engine: its tokens, its KV pages and its constraint.

mod chunk;
mod drafting;
mod output;

use std::sync::Arc;
use std::time::Instant;

use prometheus_client::metrics::gauge::Gauge;
use sgr_executor::{SamplingParams, TokenCounts, TokenId};
use tokio::sync::mpsc;

use self::chunk::{Chunk, SampledChunk};
use crate::admission::{AdmissionController, AdmissionGuard};
use crate::kv_cache::{KvCache, PageTable};
use crate::metrics::Metrics;
use crate::request::{
    AdmissionPermit, EngineEvent, GenerationError, OutputStream, Request, RequestError, RequestKind,
};
use crate::spec_decode::DraftState;
use crate::structured_output::StructuredOutputState;
use crate::structured_output::stop_checker::StopChecker;

pub(crate) struct Sequence {
    /// The prompt, then the output so far, then during a step its drafts.
    token_ids: Vec<TokenId>,
    /// How many of the last `token_ids` are drafts.
    draft_count: usize,
    /// How many of the drafts have a mask after them, and so may be accepted.
    masked_draft_count: usize,
    draft_state: DraftState,
    parent_request_id: u32,
    prompt_len: usize,
    /// The length at which the output is truncated.
    max_len: usize,
    /// How many tokens have their keys and values in `page_table`.
    computed_token_count: usize,
    /// The first position whose logits are still needed: the last one, unless the prompt's log-probabilities are.
    next_logit_position: usize,
    /// Its part of the step that has been scheduled, until sampling is prepared.
    scheduled_chunk: Option<Chunk>,
    /// Its part of the step whose output has yet to be applied.
    sampled_chunk: Option<SampledChunk>,
    page_table: PageTable,
    /// Resuming from its own pages does not count as a hit in the cache.
    has_started: bool,
    sampling_params: SamplingParams,
    /// `None` unless it has penalties.
    token_counts: Option<TokenCounts>,
    stop_checker: Arc<StopChecker>,
    top_logprobs: Option<usize>,
    /// `None` for [`RequestKind::Generate`].
    scored_token_ids: Option<Vec<TokenId>>,
    returns_mask_diagnostics: bool,
    structured_output: Option<StructuredOutputState>,
    event_sender: mpsc::Sender<Result<EngineEvent, GenerationError>>,
    /// Events wait here until [`Self::flush_events`], since sending one may wake a thread.
    unsent_events: Vec<Result<EngineEvent, GenerationError>>,
    token_batch_size: usize,
    /// How many of `token_ids` the metrics have seen.
    reported_len: usize,
    /// `None` once it has finished or failed.
    admission_guard: Option<AdmissionGuard>,
    has_finish_reason: bool,
    /// When it arrived, and then when it last gained tokens.
    last_token_time: Instant,
}

impl Sequence {
    pub fn new(
        request: Request,
        admission: &AdmissionController,
    ) -> Result<(Self, OutputStream, AdmissionPermit), RequestError> {
        admission.limits.validate_request(&request)?;
        let prompt_len = request.prompt_token_ids.len();
        let max_len = prompt_len.saturating_add(request.max_tokens).min(admission.limits.max_model_len);
        let next_logit_position = if request.returns_prompt_logprobs { 0 } else { prompt_len - 1 };
        let stop_checker = Arc::new(StopChecker::new(&request, &admission.eos_token_ids));
        // There is capacity for every event, so a slow reader never blocks a step.
        let (event_sender, receiver) = mpsc::channel(max_len - next_logit_position + 1);
        let structured_output =
            StructuredOutputState::from_request(&request, &stop_checker, max_len - prompt_len, admission)?;
        let admission_guard = admission.admit_request(&request.kind)?;
        let permit = admission_guard.permit.clone();
        let mut sequence = Self {
            structured_output,
            admission_guard: Some(admission_guard),
            stop_checker,
            draft_state: DraftState::new(prompt_len),
            parent_request_id: request.parent_request_id,
            token_ids: request.prompt_token_ids,
            draft_count: 0,
            masked_draft_count: 0,
            prompt_len,
            max_len,
            computed_token_count: 0,
            next_logit_position,
            scheduled_chunk: None,
            sampled_chunk: None,
            page_table: PageTable::new(request.cache_scope),
            has_started: false,
            sampling_params: request.sampling_params,
            token_counts: request.sampling_params.has_penalties().then(TokenCounts::default),
            top_logprobs: request.top_logprobs,
            scored_token_ids: match request.kind {
                RequestKind::Generate => None,
                RequestKind::Score { token_ids, .. } => Some(token_ids),
            },
            returns_mask_diagnostics: request.returns_mask_diagnostics,
            event_sender,
            unsent_events: Vec::new(),
            token_batch_size: request.token_batch_size,
            reported_len: prompt_len,
            has_finish_reason: false,
            last_token_time: request.arrival_time,
        };
        sequence.update_token_counts();
        sequence.finish_if_length_limited();
        sequence.flush_events(&admission.metrics);
        Ok((sequence, OutputStream(receiver), permit))
    }

    /// Whether it has finished, failed or been cancelled.
    pub fn is_finished(&self) -> bool {
        self.admission_guard.is_none() || self.event_sender.is_closed()
    }

    pub fn move_to_gauge(&mut self, gauge: &Gauge) {
        self.admission_guard.iter_mut().for_each(|admission_guard| admission_guard.move_to_gauge(gauge));
    }

    /// Matches a cached prefix and allocates pages for the other tokens, or holds no page and returns false.
    ///
    /// It also waits while `others` have yet to compute its next page, so that requests which
    /// arrive together compute their shared prefix once.
    pub fn try_start(&mut self, kv_cache: &mut KvCache, others: &[Sequence], metrics: &Metrics) -> bool {
        let reusable_token_ids = &self.token_ids[..self.next_logit_position];
        let cached_token_count = kv_cache.match_prefix(&mut self.page_table, reusable_token_ids);
        let is_prefix_pending =
            reusable_token_ids.get(..cached_token_count + kv_cache.get_page_size()).is_some_and(|prefix| {
                others.iter().any(|other| {
                    other.computed_token_count < prefix.len()
                        && !other.is_waiting_for_grammar()
                        && other.page_table.get_scope() == self.page_table.get_scope()
                        && other.token_ids[..other.token_ids.len().min(other.max_len - 1)].starts_with(prefix)
                })
            });
        if is_prefix_pending || !self.allocate_slots(kv_cache) {
            self.free_pages(kv_cache);
            return false;
        }
        self.computed_token_count = cached_token_count;
        self.move_to_gauge(&metrics.running);
        if !std::mem::replace(&mut self.has_started, true) {
            if self.is_generation_request() {
                metrics.prompt_tokens.inc_by(self.prompt_len as u64);
                metrics.cached_tokens.inc_by(cached_token_count as u64);
            }
            self.push_event(Ok(EngineEvent::Started { cached_token_count }));
            self.flush_events(metrics);
        }
        true
    }

    /// Allocates pages for all uncomputed tokens. Returns false if `kv_cache` has too few.
    pub fn allocate_slots(&mut self, kv_cache: &mut KvCache) -> bool {
        let token_count = self.count_input_tokens();
        kv_cache.allocate_slots(&mut self.page_table, token_count)
    }

    pub fn cache_full_pages(&mut self, kv_cache: &mut KvCache) {
        kv_cache.cache_full_pages(&mut self.page_table, &self.token_ids[..self.computed_token_count]);
    }

    /// If it runs again, it recomputes what the prefix cache has evicted by then.
    pub fn free_pages(&mut self, kv_cache: &mut KvCache) {
        kv_cache.free_pages(&mut self.page_table);
        self.computed_token_count = 0;
    }

    fn is_waiting_for_grammar(&self) -> bool {
        self.structured_output.as_ref().is_some_and(StructuredOutputState::has_pending_job)
    }

    fn is_generation_request(&self) -> bool {
        self.scored_token_ids.is_none()
    }
}
