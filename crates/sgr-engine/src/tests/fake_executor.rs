//! An executor with no model, which checks everything that the engine passes to it.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sgr_executor::{
    Executor, ExecutorLimits, InputTokens, Logprobs, RowError, SampledToken, SamplingMetadata,
    ScheduledSequence, StepError, StepOutput, TokenId,
};

/// Tokens below this are their own byte.
pub const EOS: TokenId = 128;
/// A row that follows this token fails.
pub const BAD_ROW: TokenId = 129;
/// A step with this token fails.
pub const BAD_STEP: TokenId = 130;
/// A step with this token panics.
pub const PANIC: TokenId = 131;
pub const VOCAB_SIZE: usize = 132;
pub const MAX_LOGIT_ROWS: usize = 12;
/// With this seed, the next token mostly depends on the last one alone.
pub const REPETITIVE_SEED: u64 = 2;

/// For each step, each sequence's `(start, new tokens, sampled rows)`.
pub type Steps = Arc<Mutex<Vec<Vec<(usize, usize, usize)>>>>;

#[derive(Default)]
pub struct OverlapCounts {
    /// Forward passes that were enqueued before the previous output was taken.
    pub overlapped_steps: AtomicUsize,
    pub stale_rows: AtomicUsize,
}

pub struct FakeExecutor {
    pub limits: ExecutorLimits,
    /// Like real keys and values, a slot depends on its own token and on all those before it.
    slots: Vec<u64>,
    /// The slot of each row that awaits sampling.
    rows: Vec<u64>,
    token_count: usize,
    last_sampled: Vec<TokenId>,
    pending_output: Option<StepOutput>,
    pub steps: Steps,
    pub overlap_counts: Arc<OverlapCounts>,
    /// The device's time for a step of so many tokens.
    pub get_step_time: fn(usize) -> Duration,
}

impl FakeExecutor {
    pub fn new(page_count: usize, page_size: usize, is_asynchronous: bool) -> Self {
        let limits = ExecutorLimits {
            vocab_size: VOCAB_SIZE,
            page_size,
            page_count,
            max_sequence_len: 1000,
            max_logit_rows: MAX_LOGIT_ROWS,
            is_asynchronous,
        };
        Self {
            limits,
            slots: vec![0; page_count * page_size],
            rows: Vec::new(),
            token_count: 0,
            last_sampled: Vec::new(),
            pending_output: None,
            steps: Steps::default(),
            overlap_counts: Arc::default(),
            // So slow that the host's time, which the test does not control, is negligible.
            get_step_time: |token_count| Duration::from_secs(token_count.max(8) as u64),
        }
    }
}

fn hash_value(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn hash_prefix(tokens: &[TokenId]) -> u64 {
    tokens.iter().fold(0, |before, token| hash_value((before, token)))
}

/// The fake model's choice, which depends on the row alone.
pub fn sample_row_token(row: &SamplingMetadata<'_>) -> Result<SampledToken, RowError> {
    if row.context.last() == Some(&BAD_ROW) {
        return Err(RowError::NotFinite);
    }
    let mut token_counts = Vec::new();
    if row.params.has_penalties() && row.target_token_id.is_none() {
        row.append_token_counts(&mut token_counts);
    }
    let penalties = Vec::from_iter(token_counts.iter().map(|count| (count.token_id, count.output_count)));
    let noise = hash_value((hash_prefix(row.context), row.params.seed, penalties));
    let allowed: Vec<TokenId> = match row.mask {
        Some(mask) => (0..=EOS).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect(),
        None => (EOS - 15..=EOS).collect(),
    };
    if allowed.is_empty() {
        return Err(RowError::EmptyMask);
    }
    let choice = if row.params.seed == REPETITIVE_SEED && noise >> 61 != 0 {
        hash_value(row.context.last())
    } else {
        noise
    };
    let token = row.target_token_id.unwrap_or(allowed[choice as usize % allowed.len()]);
    let chosen = -((hash_value((noise, token)) % 1000) as f32);
    Ok(SampledToken {
        token_id: token,
        logprobs: row.top_logprobs.map(|_| Logprobs {
            sampled_logprob: chosen,
            top_logprobs: Vec::new(),
            masked_mass: None,
        }),
    })
}

impl Executor for FakeExecutor {
    fn get_limits(&self) -> ExecutorLimits {
        self.limits
    }

    fn execute_model(&mut self, batch: &[ScheduledSequence<'_>]) -> Result<(), StepError> {
        assert!(self.rows.is_empty(), "the last forward pass was not sampled");
        assert!(self.limits.is_asynchronous || self.pending_output.is_none());
        self.overlap_counts
            .overlapped_steps
            .fetch_add(self.pending_output.is_some().into(), Ordering::Relaxed);
        self.token_count = batch.iter().map(|sequence| sequence.input.count_tokens()).sum();
        let size = self.limits.page_size;
        let get_slot =
            |sequence: &ScheduledSequence, at: usize| sequence.pages[at / size] as usize * size + at % size;
        let mut touched: HashSet<usize> = batch
            .iter()
            .flat_map(|sequence| (0..sequence.start_position).map(|at| get_slot(sequence, at)))
            .collect();
        for sequence in batch {
            let tokens = match sequence.input {
                InputTokens::Known(tokens) => tokens,
                InputTokens::LastSampled { row } => &self.last_sampled[row..=row],
            };
            assert!(!tokens.is_empty() && !tokens.contains(&PANIC));
            if tokens.contains(&BAD_STEP) {
                return Err(StepError("the device is gone".into()));
            }
            // A slot holds its token in its low byte, so a prefix can be read back and checked as a whole.
            let earlier = (0..sequence.start_position).map(|at| self.slots[get_slot(sequence, at)]);
            let mut before = earlier.fold(0, |before, stored| {
                let expected = hash_value((before, stored as u8 as TokenId));
                assert_eq!(stored >> 8, expected >> 8, "a page holds another prefix's keys and values");
                expected
            });
            for (index, &token) in tokens.iter().enumerate() {
                let slot = get_slot(sequence, sequence.start_position + index);
                assert!(touched.insert(slot), "a slot is written while another sequence uses it");
                before = hash_value((before, token));
                self.slots[slot] = before & !0xFF | u64::from(token);
                if index + sequence.logit_row_count >= tokens.len() {
                    self.rows.push(before);
                }
            }
        }
        let step = batch.iter().map(|sequence| {
            (sequence.start_position, sequence.input.count_tokens(), sequence.logit_row_count)
        });
        self.steps.lock().unwrap().push(step.collect());
        Ok(())
    }

    fn sample_tokens(&mut self, rows: &[SamplingMetadata<'_>]) -> Result<(), StepError> {
        let computed_digests = std::mem::take(&mut self.rows);
        assert_eq!(rows.len(), computed_digests.len());
        let sample_row = |(row, computed_digest): (&SamplingMetadata<'_>, u64)| {
            if row.context.is_empty() {
                // A stale row returns `PANIC`, so the test fails if the engine uses its result.
                self.overlap_counts.stale_rows.fetch_add(1, Ordering::Relaxed);
                return Ok(SampledToken { token_id: PANIC, logprobs: None });
            }
            assert_eq!(hash_prefix(row.context), computed_digest, "the row does not match the forward pass");
            sample_row_token(row)
        };
        let rows = Vec::from_iter(rows.iter().zip(computed_digests).map(sample_row));
        self.last_sampled =
            rows.iter().map(|row| row.as_ref().map_or(0, |sampled| sampled.token_id)).collect();
        let output = StepOutput { rows, device_time: (self.get_step_time)(self.token_count) };
        assert!(self.pending_output.replace(output).is_none(), "the last output was not taken");
        Ok(())
    }

    fn wait_for_output(&mut self) -> Result<StepOutput, StepError> {
        Ok(self.pending_output.take().expect("no step has been sampled"))
    }
}
