//! The contract between the engine, which decides what runs, and the model, which runs it.
//!
//! A step is one flat batch in which each sequence is extended by some tokens. Prefill, a chunk of
//! prefill, decoding and verifying drafts are all that one operation. It takes three calls, so that the
//! engine can fill a step's token masks and enqueue the next step while a GPU is busy: see [`Executor`].

mod token_counts;

use std::time::Duration;

pub use token_counts::{TokenCount, TokenCounts};

/// An index into the model's logits.
pub type TokenId = u32;

/// An index into the executor's pool of KV pages.
pub type PageId = u32;

/// The lowest bias that a row may have. With it, a token is sampled only if the mask allows no other.
pub const MIN_LOGIT_BIAS: f32 = -1e6;

/// The sizes that an executor was built with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExecutorLimits {
    /// Logits in a row. A model may have more of them than its tokenizer has tokens.
    pub vocab_size: usize,
    /// Positions in one KV page.
    pub page_size: usize,
    /// Pages in the pool.
    pub page_count: usize,
    /// The most positions that one sequence may have.
    pub max_sequence_len: usize,
    /// The most sampled rows that a step handles in one LM head pass.
    pub max_logit_rows: usize,
    /// Whether a step runs after the calls that enqueue it have returned, so that a second one is worth enqueuing.
    pub is_asynchronous: bool,
}

/// The new tokens of one sequence in a step.
#[derive(Clone, Copy, Debug)]
pub enum InputTokens<'a> {
    /// Never empty.
    Known(&'a [TokenId]),
    /// The token of this row of the last [`Executor::sample_tokens`], or any token if that row failed.
    LastSampled { row: usize },
}

impl InputTokens<'_> {
    pub fn count_tokens(self) -> usize {
        match self {
            Self::Known(tokens) => tokens.len(),
            Self::LastSampled { .. } => 1,
        }
    }
}

/// One sequence's share of a step.
#[derive(Clone, Copy, Debug)]
pub struct ScheduledSequence<'a> {
    pub input: InputTokens<'a>,
    /// The position of the first new token. Earlier steps wrote the keys and values before it to `pages`.
    pub start_position: usize,
    /// The sequence's pages in order, covering the new tokens.
    pub pages: &'a [PageId],
    /// How many of the last new tokens get a row of logits.
    pub logit_row_count: usize,
}

/// How a token is sampled, in the order that the settings apply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingParams {
    /// Divides the positive logits of tokens seen before, and multiplies their negative ones.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token that the output has.
    pub presence_penalty: f32,
    /// Subtracted once for each time that the output has it.
    pub frequency_penalty: f32,
    /// Zero takes the most likely token.
    pub temperature: f32,
    /// Drops the tokens that have less than this share of the most likely one's probability.
    pub min_p: f32,
    /// Keeps this many of the most likely tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest likely tokens that hold this share of what is left.
    pub top_p: f32,
    /// Noise depends on (seed, position, token) alone, so batching cannot change an output.
    pub seed: u64,
}

impl SamplingParams {
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        temperature: 0.0,
        min_p: 0.0,
        top_k: 0,
        top_p: 1.0,
        seed: 0,
    };

    pub fn has_penalties(&self) -> bool {
        (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)
    }
}

/// What to do with one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct SamplingMetadata<'a> {
    pub params: SamplingParams,
    /// Every token before the one being sampled, prompt included. Its length is the position.
    pub context: &'a [TokenId],
    /// How many tokens of `context` are the prompt.
    pub prompt_len: usize,
    /// The counts of a prefix of `context`. Penalties then have to scan only the rest of it.
    pub token_counts: Option<&'a TokenCounts>,
    /// Added to logits, after the mask and before all else.
    pub logit_bias: &'a [(TokenId, f32)],
    /// Bit `t % 32` of word `t / 32` is set if token `t` may be sampled. `None` allows every token.
    pub mask: Option<&'a [u32]>,
    /// Reports this token instead of sampling one, which scores a prompt.
    pub target_token_id: Option<TokenId>,
    /// Asks for the token's log-probability and this many of the most likely tokens.
    pub top_logprobs: Option<usize>,
    /// If there are any, these tokens are reported in place of the most likely ones.
    pub logprob_token_ids: &'a [TokenId],
    /// Adds [`Logprobs::masked_mass`], which needs the logits of every token.
    pub returns_masked_mass: bool,
}

impl SamplingMetadata<'_> {
    pub const GREEDY: Self = Self {
        params: SamplingParams::GREEDY,
        context: &[],
        prompt_len: 0,
        token_counts: None,
        logit_bias: &[],
        mask: None,
        target_token_id: None,
        top_logprobs: None,
        logprob_token_ids: &[],
        returns_masked_mass: false,
    };

    /// How many tokens besides the sampled one have their log-probabilities reported, at most.
    pub fn count_reported_tokens(&self) -> Option<usize> {
        self.top_logprobs
            .map(|count| if self.logprob_token_ids.is_empty() { count } else { self.logprob_token_ids.len() })
    }
}

/// Log-probabilities after the mask, and before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub sampled_logprob: f32,
    /// The tokens of `logprob_token_ids`, or else the most likely first, without those that are masked.
    pub top_logprobs: Vec<(TokenId, f32)>,
    /// The share of the model's probability that the mask removed.
    pub masked_mass: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token_id: TokenId,
    pub logprobs: Option<Logprobs>,
}

/// A failure of one row, which does not affect the other rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RowError {
    #[error("the model produced a logit that is not a finite number")]
    NotFinite,
    #[error("the token mask allows no token")]
    EmptyMask,
}

/// A failure of the whole step, after which the executor's pages cannot be trusted.
#[derive(Debug, thiserror::Error)]
#[error("the model failed: {0}")]
pub struct StepError(pub Box<dyn std::error::Error + Send + Sync>);

#[derive(Clone, Debug, PartialEq)]
pub struct StepOutput {
    /// One for each row that was given to [`Executor::sample_tokens`].
    pub rows: Vec<Result<SampledToken, RowError>>,
    /// How long the device worked on the step, without the time that it waited for the host.
    pub device_time: Duration,
}

/// A model with its KV pages. All calls come from one thread, and steps run in the order of the calls.
///
/// Each step takes the three calls in order. The next step's `execute_model` may come before this step's
/// `wait_for_output`, so that two steps are in flight. No call keeps a borrowed argument.
pub trait Executor: Send {
    fn get_limits(&self) -> ExecutorLimits;

    /// Enqueues the forward pass, which writes the new tokens' keys and values into their pages.
    fn execute_model(&mut self, batch: &[ScheduledSequence<'_>]) -> Result<(), StepError>;

    /// Enqueues sampling. `rows` has one entry for each sampled row of the last batch, in its order.
    fn sample_tokens(&mut self, rows: &[SamplingMetadata<'_>]) -> Result<(), StepError>;

    /// Waits for the last `sample_tokens`, and not for any later forward pass.
    fn wait_for_output(&mut self) -> Result<StepOutput, StepError>;

    /// Finishes a step when no other is to overlap it.
    fn sample_and_wait(&mut self, rows: &[SamplingMetadata<'_>]) -> Result<StepOutput, StepError> {
        self.sample_tokens(rows)?;
        self.wait_for_output()
    }
}
