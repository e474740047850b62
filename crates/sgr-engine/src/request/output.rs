//! What comes out of the engine for one request.

use std::time::Duration;

use sgr_executor::{Logprobs, RowError, TokenId};
use sgr_grammar::MatchError;
use tokio::sync::mpsc;

/// The timeout of one token's mask in a background job. The slowest mask of any real schema that has been measured takes 2 ms.
pub(crate) const BACKGROUND_MASK_TIMEOUT: Duration = Duration::from_millis(500);

/// A request's events are `Started`, any log-probabilities of the prompt, any tokens, and `Finished`. One with
/// nothing to compute has only the last.
#[derive(Clone, Debug, PartialEq)]
pub enum EngineEvent {
    Started {
        /// How many of the prompt's tokens came from the prefix cache.
        cached_token_count: usize,
    },
    PromptLogprobs(Logprobs),
    Token(OutputToken),
    Finished(FinishReason),
}

#[derive(Clone, Debug, PartialEq)]
pub struct OutputToken {
    pub id: TokenId,
    pub logprobs: Option<Logprobs>,
    /// Whether it is a stop token, which ends the output and is not part of it.
    pub is_stop: bool,
    /// Whether the constraint left no choice in it, but for whitespace.
    pub is_forced: bool,
    /// Whether `max_tokens` has forced the output towards completion, at this token or before.
    pub is_length_limited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The output is complete, and satisfies its constraint.
    Stop,
    /// `max_tokens` or `max_model_len` truncated the output, or forced its completion.
    Length,
}

/// Why a queued request did not finish.
#[derive(Debug, thiserror::Error)]
pub enum GenerationError {
    #[error(transparent)]
    Sampling(#[from] RowError),
    #[error(transparent)]
    Constraint(#[from] MatchError),
    #[error("the constraint's matcher panicked")]
    Panic,
    #[error("too many requests are waiting for slow grammars")]
    Overloaded,
    #[error(
        "computing one token's mask exceeds the timeout of {BACKGROUND_MASK_TIMEOUT:?} for one token; use fewer alternatives, or remove the ambiguity"
    )]
    GrammarTimeout,
    #[error("the engine has stopped")]
    EngineStopped,
}

/// The events of one request. Dropping it cancels the request before the next step.
pub struct OutputStream(pub(crate) mpsc::Receiver<Result<EngineEvent, GenerationError>>);

impl OutputStream {
    /// Waits for the next event. Nothing follows [`EngineEvent::Finished`] or an error.
    pub async fn next_event(&mut self) -> Result<EngineEvent, GenerationError> {
        self.0.recv().await.unwrap_or(Err(GenerationError::EngineStopped))
    }
}
