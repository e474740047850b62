//! Decides what each step runs, and applies its output.
//!
//! Sequences are served in order of arrival. Only the newest running one can be in a chunked prefill,
//! since it takes the rest of the token budget, so decoding always comes first. When the KV cache is full the
//! newest is preempted, so the oldest always finishes. Draft tokens get the remaining token budget, most likely
//! first, and never cause a preemption. A logit row is a position whose logits are computed and sampled.
//!
//! A step may be scheduled while the previous one is in flight. It then assumes that each sequence gains the one
//! token that it is sampling. A sequence that does not has a stale row, whose result is ignored.

pub(crate) mod step_loop;

use std::collections::{BinaryHeap, VecDeque};
use std::time::Instant;

use sgr_executor::{ExecutorLimits, SamplingMetadata, ScheduledSequence, StepOutput};

use crate::kv_cache::KvCache;
use crate::metrics::Metrics;
use crate::options::EngineOptions;
use crate::sequence::Sequence;
use crate::spec_decode::DraftProposer;
use crate::threads::batch_pool::BatchPool;

/// Drafting is skipped when the break-even acceptance probability exceeds this.
const MAX_BREAK_EVEN_PROBABILITY: f32 = 0.9;

/// How many times longer drafts may make a step that other sequences have to wait for.
const MAX_DRAFT_SLOWDOWN: f32 = 1.75;

/// The next `draft_cutoff` is this fraction of the highest acceptance probability among unscheduled drafts.
const DRAFT_CUTOFF_DECAY: f32 = 0.85;

/// The totals of a scheduled step. Each sequence stores its own chunk in `scheduled_chunk`.
pub(crate) struct ScheduledStep {
    token_count: usize,
    /// Whether the next step may be scheduled before this one's output is known.
    pub allows_overlap: bool,
    /// When scheduling began, if the step could have drafts.
    drafting_start: Option<Instant>,
}

/// The scheduled token count and the remaining budgets of a step.
#[derive(Clone, Copy)]
struct SchedulingBudget {
    token_count: usize,
    token_budget: usize,
    logit_row_budget: usize,
    /// The sequences that sample a token of their output.
    decoding_count: usize,
}

pub(crate) struct Scheduler {
    options: EngineOptions,
    limits: ExecutorLimits,
    kv_cache: KvCache,
    batch_pool: BatchPool,
    proposer: Option<DraftProposer>,
    /// Drafts with a lower acceptance probability are not proposed, because recent steps had no budget for them.
    draft_cutoff: f32,
    /// Oldest first, and all older than those that wait.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// These have no pages, and their outputs are recorded once the device has work.
    finished: Vec<Sequence>,
    metrics: Metrics,
}

impl Scheduler {
    pub fn new(
        limits: ExecutorLimits,
        options: EngineOptions,
        batch_pool: BatchPool,
        metrics: Metrics,
    ) -> Self {
        Self {
            proposer: options
                .enable_drafting
                .then(|| DraftProposer::new(options.eos_token_ids.clone(), limits.is_asynchronous)),
            options,
            limits,
            kv_cache: KvCache::new(limits.page_count, limits.page_size),
            batch_pool,
            draft_cutoff: 0.0,
            running: Vec::new(),
            waiting: VecDeque::new(),
            finished: Vec::new(),
            metrics,
        }
    }

    pub fn add_sequence(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// `None` if there is nothing to run, or if that depends on the output of the step in flight.
    pub fn schedule_step(&mut self, has_step_in_flight: bool) -> Option<ScheduledStep> {
        let started = Instant::now();
        self.running.iter_mut().for_each(|sequence| sequence.poll_background_job(&self.metrics));
        self.free_finished_sequences();
        let budget = self.reserve_pages(!has_step_in_flight).then(|| self.schedule_tokens());
        self.metrics.kv_usage.set(self.kv_cache.get_usage());
        let Some(mut budget) = budget.filter(|budget| budget.token_count > 0) else {
            self.record_finished_outputs();
            return None;
        };

        // Proposing drafts needs the last sampled token on the host, so such a step cannot overlap the previous one.
        let min_probability = self
            .get_draft_threshold(budget, budget)
            .filter(|&threshold| threshold <= MAX_BREAK_EVEN_PROBABILITY);
        let drafting_start = min_probability.filter(|_| !has_step_in_flight).map(|min_probability| {
            self.add_drafts(&mut budget, min_probability);
            started
        });
        let allows_overlap = self.limits.is_asynchronous && min_probability.is_none();
        Some(ScheduledStep { token_count: budget.token_count, allows_overlap, drafting_start })
    }

    /// The forward pass of the step that was scheduled last.
    pub fn build_batch(&self) -> Vec<ScheduledSequence<'_>> {
        self.running.iter().filter_map(Sequence::build_scheduled_sequence).collect()
    }

    /// Fills that step's masks. The output of every earlier step must have been applied.
    pub fn prepare_sampling(&mut self) {
        self.running.iter_mut().fold(0, |first_row, sequence| first_row + sequence.begin_sampling(first_row));
        let (started, budget_s) =
            (Instant::now(), self.proposer.as_ref().map_or(0.0, DraftProposer::get_grammar_budget_s));
        let mask_count: usize = self
            .batch_pool
            .map_items(&mut self.running, |sequence| sequence.fill_masks(budget_s))
            .into_iter()
            .sum();
        if mask_count > 0 {
            self.metrics.masks.inc_by(mask_count as u64);
            self.metrics.mask_seconds.inc_by(started.elapsed().as_secs_f64());
        }
    }

    /// Work that no step waits for, to be done while the device is busy.
    pub fn run_deferred_work(&mut self) {
        self.record_finished_outputs();
        if self.proposer.as_ref().is_some_and(|proposer| proposer.throttle.is_about_to_resume()) {
            self.batch_pool.map_items(&mut self.running, Sequence::index_tokens_for_drafts);
        }
    }

    pub fn build_sampling_rows(&self) -> Vec<SamplingMetadata<'_>> {
        self.running.iter().flat_map(Sequence::build_sampling_rows).collect()
    }

    pub fn update_from_output(&mut self, step: &ScheduledStep, output: StepOutput) {
        let (mut decoding_count, mut draft_count, mut output_token_count) = (0, 0, 0);
        let progress = self
            .batch_pool
            .map_items(&mut self.running, |sequence| sequence.update_from_output(&output.rows));
        self.metrics.drafted_tokens.inc_by(progress.iter().map(|progress| progress.draft_count as u64).sum());
        self.metrics
            .accepted_tokens
            .inc_by(progress.iter().map(|progress| progress.accepted_count as u64).sum());
        // In a loop of its own, so that the threads that receive outputs wake once per step and not per sequence.
        self.running.iter_mut().for_each(|sequence| sequence.flush_events(&self.metrics));
        for (sequence, progress) in self.running.iter_mut().zip(progress) {
            if let Some(proposer) = self.proposer.as_mut().filter(|_| progress.token_count > 0) {
                sequence.update_proposer(proposer, progress.token_count);
                decoding_count += 1;
                draft_count += progress.draft_count;
                output_token_count += progress.token_count;
            }
            if self.options.enable_prefix_caching {
                sequence.cache_full_pages(&mut self.kv_cache);
            }
        }

        let device_s = output.device_time.as_secs_f32();
        self.record_step_time(step.token_count, device_s);
        let Some(DraftProposer { cost_model, throttle, .. }) =
            self.proposer.as_mut().filter(|_| decoding_count > 0)
        else {
            return;
        };
        cost_model.record_acceptance(decoding_count, decoding_count + draft_count, output_token_count);
        match step.drafting_start.filter(|_| self.limits.is_asynchronous) {
            Some(started) => {
                let estimate_seconds = |row_count: usize| cost_model.estimate_step_seconds(row_count as f32);
                let saved_step_count = (output_token_count - decoding_count) as f32 / decoding_count as f32;
                let draft_row_s =
                    estimate_seconds(step.token_count) - estimate_seconds(step.token_count - draft_count);
                let step_s = started.elapsed().as_secs_f32().max(device_s);
                let net_saving_s =
                    saved_step_count * estimate_seconds(decoding_count) - draft_row_s - (step_s - device_s);
                throttle.record_drafting_step(net_saving_s / step_s);
            }
            None => throttle.record_step_without_drafts(),
        }
    }

    pub fn record_step_time(&mut self, token_count: usize, seconds: f32) {
        if let Some(proposer) = &mut self.proposer {
            proposer.cost_model.record_step_time(token_count, seconds);
        }
    }

    /// A step in flight may still use the pages. The executor runs it before any step that reuses them.
    fn free_finished_sequences(&mut self) {
        self.waiting.retain(|sequence| !sequence.is_finished());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_finished()) {
            sequence.free_pages(&mut self.kv_cache);
            // It may have failed since the last output, with a step in flight.
            sequence.flush_events(&self.metrics);
            self.finished.push(sequence);
        }
        debug_assert!(
            !self.running.is_empty() || self.kv_cache.are_all_pages_available(),
            "a KV page was leaked"
        );
    }

    fn record_finished_outputs(&mut self) {
        for sequence in self.finished.drain(..) {
            self.proposer.iter_mut().for_each(|proposer| sequence.record_output(proposer));
        }
    }

    /// Returns whether every running sequence has its pages.
    fn reserve_pages(&mut self, may_preempt: bool) -> bool {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.allocate_slots(&mut self.kv_cache) {
                index += 1;
            } else if let Some(mut newest) = self.running.pop_if(|_| may_preempt) {
                self.metrics.preemptions.inc();
                tracing::debug!("the KV cache is full, so a request is preempted");
                newest.free_pages(&mut self.kv_cache);
                newest.move_to_gauge(&self.metrics.waiting);
                self.waiting.push_front(newest);
            } else {
                return false;
            }
        }
        true
    }

    /// Divides the token budget into one chunk for each of the first running sequences.
    fn schedule_tokens(&mut self) -> SchedulingBudget {
        let mut sequence_budget = self.options.max_sequences.get();
        let mut budget = SchedulingBudget {
            token_count: 0,
            token_budget: self.options.max_batch_tokens.get(),
            logit_row_budget: self.limits.max_logit_rows.max(sequence_budget),
            decoding_count: 0,
        };
        let mut index = 0;
        while budget.token_budget.min(budget.logit_row_budget).min(sequence_budget) > 0
            && (index < self.running.len() || self.admit_request())
        {
            // A sequence that has nothing to compute in this step does not count against `max_sequences`.
            if let Some(chunk) =
                self.running[index].schedule_chunk(budget.token_budget, budget.logit_row_budget)
            {
                budget.token_count += chunk.positions.len();
                budget.token_budget -= chunk.positions.len();
                budget.logit_row_budget -= chunk.rows.len();
                budget.decoding_count += usize::from(chunk.samples_output);
                sequence_budget -= 1;
            }
            index += 1;
        }
        budget
    }

    /// Starts the oldest waiting sequence, if it can run.
    fn admit_request(&mut self) -> bool {
        let prefix_sources = if self.options.enable_prefix_caching { &self.running[..] } else { &[] };
        let admitted = self
            .waiting
            .pop_front_if(|sequence| sequence.try_start(&mut self.kv_cache, prefix_sources, &self.metrics));
        admitted.map(|sequence| self.running.push(sequence)).is_some()
    }

    /// The break-even acceptance probability of one more draft token, or `None` if the step has no budget for it.
    fn get_draft_threshold(&self, without_drafts: SchedulingBudget, budget: SchedulingBudget) -> Option<f32> {
        let cost_model =
            &self.proposer.as_ref().filter(|proposer| !proposer.throttle.is_suspended())?.cost_model;
        let max_seconds =
            MAX_DRAFT_SLOWDOWN * cost_model.estimate_step_seconds(without_drafts.token_count as f32);
        let has_capacity = budget.token_budget.min(budget.logit_row_budget).min(budget.decoding_count) > 0
            && (budget.decoding_count == 1
                || cost_model.estimate_step_seconds(budget.token_count as f32 + 1.0) <= max_seconds);
        has_capacity
            .then(|| cost_model.compute_break_even_probability(budget.decoding_count, budget.token_count))
    }

    fn add_drafts(&mut self, budget: &mut SchedulingBudget, min_probability: f32) {
        let Some(proposer) = &self.proposer else { return };
        let min_probability = min_probability.max(self.draft_cutoff);
        let (without_drafts, max_count) = (*budget, budget.token_budget.min(budget.logit_row_budget));
        self.batch_pool.map_items(&mut self.running, |sequence| {
            sequence.propose_drafts(proposer, min_probability, max_count)
        });
        // The bits of a positive float sort as the float does.
        let get_candidate = |sequence: &Sequence, index| {
            sequence.get_next_draft_probability().map(|probability| (probability.to_bits(), index))
        };
        let mut candidates = BinaryHeap::from_iter(
            self.running.iter().enumerate().filter_map(|(index, sequence)| get_candidate(sequence, index)),
        );
        while let Some((probability, index)) = candidates.pop()
            && self
                .get_draft_threshold(without_drafts, *budget)
                .is_some_and(|threshold| f32::from_bits(probability) > threshold)
        {
            if self.running[index].schedule_next_draft(&mut self.kv_cache) {
                budget.token_count += 1;
                budget.token_budget -= 1;
                budget.logit_row_budget -= 1;
                candidates.extend(get_candidate(&self.running[index], index));
            }
        }
        let best_rejected = candidates.peek().map(|&(probability, _)| f32::from_bits(probability));
        self.draft_cutoff = DRAFT_CUTOFF_DECAY * best_rejected.unwrap_or(self.draft_cutoff);
    }
}
