//! An executor that computes nothing: each step keeps a simulated device busy for a fixed time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use sgr_executor::{
    Executor, ExecutorLimits, RowError, SampledToken, SamplingMetadata, ScheduledSequence, StepError,
    StepOutput, TokenId,
};
use sgr_model::{LoadError, LoadOptions, ModelConfig, Weights};

pub const STEP_TIME: Duration = Duration::from_millis(10);
const PAGE_SIZE: usize = 16;
/// One token in this many is pseudorandom. The others depend only on the previous token, so drafts can be accepted.
const NOISE_PERIOD: u64 = 4;

const ZERO_CHUNK: [u32; 64] = [0; 64];

struct SimulatedExecutor {
    limits: ExecutorLimits,
    busy_until: Instant,
    /// The rows of the step that has been sampled, and when it ends.
    pending_output: Option<(Vec<Result<SampledToken, RowError>>, Instant)>,
}

pub fn load_executor(
    config: &ModelConfig,
    _: &Weights,
    options: &LoadOptions,
) -> Result<Box<dyn Executor>, LoadError> {
    let limits = ExecutorLimits {
        vocab_size: config.vocab_size,
        page_size: PAGE_SIZE,
        page_count: 1 << 16,
        max_sequence_len: options.max_sequence_len,
        // One draft token per sequence, which is more than a full batch gets on a GPU.
        max_logit_rows: 2 * options.max_sequences,
        is_asynchronous: true,
    };
    Ok(Box::new(SimulatedExecutor { limits, busy_until: Instant::now(), pending_output: None }))
}

/// Returns the first allowed token at or after a mask word that a hash selects.
fn choose_token(row: &SamplingMetadata<'_>) -> Result<SampledToken, RowError> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let noise = hasher.hash_one((row.params.seed, row.context.len()));
    let choice = if noise.is_multiple_of(NOISE_PERIOD) {
        noise / NOISE_PERIOD
    } else {
        hasher.hash_one(row.context.last())
    };
    let mask = row.mask.unwrap_or(&[u32::MAX]);
    let first_word = choice as usize % mask.len();
    let find_word = |start: usize| {
        // Skipping whole chunks of zeros keeps the simulated sampler's host time low.
        let start = start
            + ZERO_CHUNK.len()
                * mask[start..].chunks(ZERO_CHUNK.len()).take_while(|&chunk| chunk == ZERO_CHUNK).count();
        mask[start..].iter().position(|&word| word != 0).map(|offset| start + offset)
    };
    let word = find_word(first_word).or_else(|| find_word(0)).ok_or(RowError::EmptyMask)?;
    Ok(SampledToken { token_id: 32 * word as TokenId + mask[word].trailing_zeros(), logprobs: None })
}

impl Executor for SimulatedExecutor {
    fn get_limits(&self) -> ExecutorLimits {
        self.limits
    }

    fn execute_model(&mut self, _batch: &[ScheduledSequence<'_>]) -> Result<(), StepError> {
        self.busy_until = self.busy_until.max(Instant::now()) + STEP_TIME;
        Ok(())
    }

    fn sample_tokens(&mut self, rows: &[SamplingMetadata<'_>]) -> Result<(), StepError> {
        let rows = rows.iter().map(choose_token).collect();
        // The device is idle if the masks arrive after its forward pass has ended.
        self.busy_until = self.busy_until.max(Instant::now());
        self.pending_output = Some((rows, self.busy_until));
        Ok(())
    }

    fn wait_for_output(&mut self) -> Result<StepOutput, StepError> {
        let (rows, end) =
            self.pending_output.take().ok_or_else(|| StepError("no step has been sampled".into()))?;
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
        Ok(StepOutput { rows, device_time: STEP_TIME })
    }
}
