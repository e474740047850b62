//! What goes into the engine, and the limits that it is validated against.

mod output;

use std::sync::Arc;
use std::time::Instant;

use sgr_executor::{ExecutorLimits, SamplingParams, TokenId};
use sgr_grammar::Matcher;
use tokio::sync::OwnedSemaphorePermit;

pub(crate) use self::output::BACKGROUND_MASK_TIMEOUT;
pub use self::output::{EngineEvent, FinishReason, GenerationError, OutputStream, OutputToken};

/// One of the `max_requests` permits. It is released when its last clone is dropped.
#[derive(Clone)]
pub struct AdmissionPermit {
    pub(crate) _permit: Arc<OwnedSemaphorePermit>,
}

#[derive(Clone)]
pub enum RequestKind {
    /// Generates an output. It needs a permit of its own, and its tokens count in the metrics.
    Generate,
    /// Scores tokens for another request, under that request's permit.
    Score {
        /// These are reported in place of the most likely tokens.
        token_ids: Vec<TokenId>,
        parent_permit: AdmissionPermit,
    },
}

impl RequestKind {
    pub(crate) fn get_scored_token_ids(&self) -> &[TokenId] {
        match self {
            Self::Generate => &[],
            Self::Score { token_ids, .. } => token_ids,
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub kind: RequestKind,
    pub prompt_token_ids: Vec<TokenId>,
    pub sampling_params: SamplingParams,
    pub logit_bias: Arc<[(TokenId, f32)]>,
    /// Lowered to what the prompt leaves of `max_model_len`.
    pub max_tokens: usize,
    pub constraint: Option<Matcher>,
    pub stop_conditions: StopConditions,
    /// Asks for each token's log-probability, and for this many of the most likely tokens.
    pub top_logprobs: Option<usize>,
    /// Asks for [`OutputToken::is_forced`], and for the masked mass among log-probabilities.
    pub returns_mask_diagnostics: bool,
    /// The tokens of a complete output. If set, the output is forced to satisfy its constraint within `max_tokens`.
    pub shortest_completion: Option<Vec<TokenId>>,
    /// Asks for the log-probability of each token of the prompt but the first.
    pub returns_prompt_logprobs: bool,
    /// Only requests with the same scope share cached pages and draft history.
    pub cache_scope: Option<Arc<str>>,
    /// The same for the choices of one client request, which count as one output in the draft history.
    pub parent_request_id: u32,
    /// Tokens are held back until there are this many or the request ends, so that its reader is woken less often.
    pub token_batch_size: usize,
    /// When its client sent it, for the time to its first token.
    pub arrival_time: Instant,
}

impl Request {
    /// A request for free text, with greedy sampling.
    pub fn new_greedy(prompt_token_ids: Vec<TokenId>, max_tokens: usize) -> Self {
        Self {
            kind: RequestKind::Generate,
            prompt_token_ids,
            sampling_params: SamplingParams::GREEDY,
            logit_bias: Arc::default(),
            max_tokens,
            constraint: None,
            stop_conditions: StopConditions::default(),
            top_logprobs: None,
            returns_mask_diagnostics: false,
            shortest_completion: None,
            returns_prompt_logprobs: false,
            cache_scope: None,
            parent_request_id: 0,
            token_batch_size: 1,
            arrival_time: Instant::now(),
        }
    }
}

/// Where an output may end. Under a constraint, that is never before the text satisfies it.
#[derive(Clone, Debug, Default)]
pub struct StopConditions {
    /// Tokens that end it, besides the model's EOS tokens.
    pub stop_token_ids: Arc<[TokenId]>,
    /// Until it has this many tokens, one that would end it is sampled only if the mask allows no other.
    pub min_tokens: usize,
    /// Continues past the model's EOS tokens, for as long as its constraint allows.
    pub ignore_eos: bool,
}

/// What any request must stay within.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestLimits {
    /// The most tokens in a prompt and its output together.
    pub max_model_len: usize,
    /// Every token id is below this.
    pub vocab_size: usize,
    /// The most requests that run and wait at once.
    pub max_requests: usize,
}

impl RequestLimits {
    /// A sequence must fit in the KV cache alone, or preempting all the others would not let it finish.
    pub(crate) fn from_executor_limits(limits: ExecutorLimits, max_requests: usize) -> Self {
        let max_model_len = limits.max_sequence_len.min(limits.page_count * limits.page_size);
        Self { max_model_len, vocab_size: limits.vocab_size, max_requests }
    }

    pub(crate) fn validate_request(self, request: &Request) -> Result<(), RequestError> {
        let (Self { max_model_len, vocab_size, .. }, token_count) = (self, request.prompt_token_ids.len());
        if token_count == 0 {
            return Err(RequestError::EmptyPrompt);
        }
        if token_count + request.max_tokens.min(1) > max_model_len {
            return Err(RequestError::PromptTooLong { token_count, max_model_len });
        }
        let unknown_token_id = (request.prompt_token_ids.iter())
            .chain(request.logit_bias.iter().map(|(token_id, _)| token_id))
            .chain(&*request.stop_conditions.stop_token_ids)
            .chain(request.kind.get_scored_token_ids())
            .find(|&&token_id| token_id as usize >= vocab_size);
        unknown_token_id.map_or(Ok(()), |&token_id| Err(RequestError::UnknownToken { token_id, vocab_size }))
    }
}

/// Why a request was not queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    #[error(
        "the prompt has {token_count} tokens, but the maximum context length is {max_model_len} tokens, output included"
    )]
    PromptTooLong { token_count: usize, max_model_len: usize },
    #[error("the request has the token id {token_id}, but this model's ids are below {vocab_size}")]
    UnknownToken { token_id: TokenId, vocab_size: usize },
    #[error(
        "completing the output needs {required_tokens} tokens, but `max_tokens` and `max_model_len` leave {remaining_tokens}"
    )]
    CompletionExceedsTokenBudget { required_tokens: usize, remaining_tokens: usize },
    #[error("{limit} requests are running or waiting, which is the limit")]
    QueueFull { limit: usize },
    #[error("the engine has stopped")]
    EngineStopped,
}
