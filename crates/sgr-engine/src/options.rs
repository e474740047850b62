//! The settings of an engine.

use std::num::NonZeroUsize;
use std::time::Duration;

use sgr_executor::TokenId;

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The most sequences that run at once.
    pub max_sequences: NonZeroUsize,
    /// The most new tokens in a step. A longer prompt is computed in chunks.
    pub max_batch_tokens: NonZeroUsize,
    /// Whether full KV pages are kept for later requests that begin with the same tokens.
    pub enable_prefix_caching: bool,
    /// Whether steps verify draft tokens. Beyond rounding, it changes no output.
    pub enable_drafting: bool,
    /// The tokens with which the model ends an output.
    pub eos_token_ids: Vec<TokenId>,
    /// The most requests that run and wait together.
    pub max_requests: usize,
    /// The most time that a step gives to one sequence's grammar. Longer work becomes a background job.
    pub grammar_step_timeout: Duration,
}

impl EngineOptions {
    /// Settings that suit a CPU.
    pub fn new(eos_token_ids: Vec<TokenId>) -> Self {
        Self {
            max_sequences: const { NonZeroUsize::new(32).unwrap() },
            max_batch_tokens: const { NonZeroUsize::new(512).unwrap() },
            enable_prefix_caching: true,
            enable_drafting: true,
            eos_token_ids,
            max_requests: 1024,
            // Several times the slowest mask of any real schema that has been measured.
            grammar_step_timeout: Duration::from_millis(5),
        }
    }
}
