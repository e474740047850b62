//! A sequence's constraint: the mask before each token, and the token's validation after it is sampled.
//!
//! That work takes microseconds, and is done within a step. If it exceeds `grammar_step_timeout`, it moves to the
//! worker pool, and the sequence is not scheduled until the job finishes.

pub(crate) mod deadline;
pub(crate) mod forced_completion;
pub(crate) mod stop_checker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use sgr_executor::{SampledToken, TokenId};
use sgr_grammar::{Deadline, MatchError, Matcher};
use tokio::sync::oneshot::{self, error::TryRecvError};

use self::deadline::CpuDeadline;
use self::forced_completion::ForcedCompletion;
use self::stop_checker::StopChecker;
use crate::admission::AdmissionController;
use crate::request::{BACKGROUND_MASK_TIMEOUT, GenerationError, Request, RequestError};
use crate::threads::worker_pool::WorkerPool;

/// A sequence's time budget refills over this many tokens, so a grammar that is always a little slow exhausts it too.
const TOKENS_TO_REFILL_BUDGET: u32 = 10;

#[derive(Clone, Copy)]
pub(crate) enum TokenValidation {
    Accepted {
        is_stop: bool,
        is_forced: bool,
    },
    /// No completion fits after the token, so its position is sampled again.
    ExceedsTokenBudget,
}

pub(crate) type ValidatedToken = (SampledToken, TokenValidation);

/// The matcher state that is cloned into a background job.
#[derive(Clone)]
struct GrammarState {
    matcher: Matcher,
    forced_completion: Option<ForcedCompletion>,
    stop_checker: Arc<StopChecker>,
    returns_mask_diagnostics: bool,
    /// How many more tokens the output may have.
    remaining_tokens: usize,
}

impl GrammarState {
    fn fill_mask(&mut self, mask: &mut [u32], deadline: &dyn Deadline) -> Result<(), MatchError> {
        self.stop_checker.fill_mask(&mut self.matcher, mask, deadline)?;
        match self.forced_completion.as_ref().filter(|forced| forced.needs_restricted_mask()) {
            Some(forced) => forced.restrict_mask(
                &mut self.matcher,
                mask,
                self.remaining_tokens.saturating_sub(1),
                deadline,
            ),
            None => Ok(()),
        }
    }

    /// Changes nothing if `deadline` is exceeded.
    fn accept_token(
        &mut self,
        token_id: TokenId,
        deadline: &dyn Deadline,
    ) -> Result<TokenValidation, MatchError> {
        if self.stop_checker.is_stop_token(token_id, Some(&self.matcher)) {
            return Ok(TokenValidation::Accepted { is_stop: true, is_forced: false });
        }
        if let Some(forced) = &mut self.forced_completion {
            let completion =
                forced.find_completion_after(&self.matcher, token_id, self.remaining_tokens - 1, deadline)?;
            if !forced.update_completion(completion, self.remaining_tokens - 1) {
                return Ok(TokenValidation::ExceedsTokenBudget);
            }
        }
        let is_forced = self.returns_mask_diagnostics && self.matcher.is_token_forced(token_id);
        self.matcher.accept(token_id)?;
        self.remaining_tokens -= 1;
        Ok(TokenValidation::Accepted { is_stop: false, is_forced })
    }
}

struct BackgroundJobOutput {
    grammar: GrammarState,
    validated_token: Option<ValidatedToken>,
    next_mask: Vec<u32>,
    elapsed_time: Duration,
}

pub(crate) struct StructuredOutputState {
    grammar: GrammarState,
    /// For the next token, and then for the token after each draft.
    masks: Vec<Vec<u32>>,
    /// Whether a background job has filled the first of `masks`.
    has_next_mask: bool,
    pending_job: Option<oneshot::Receiver<Result<BackgroundJobOutput, MatchError>>>,
    /// Whether the last background job was slow enough that the next token goes straight to another.
    is_slow: bool,
    worker_pool: WorkerPool,
    step_timeout: Duration,
    remaining_time_budget: Duration,
}

impl StructuredOutputState {
    /// `None` if the request has no constraint.
    pub fn from_request(
        request: &Request,
        stop_checker: &Arc<StopChecker>,
        remaining_tokens: usize,
        admission: &AdmissionController,
    ) -> Result<Option<Self>, RequestError> {
        let Some(matcher) = request.constraint.clone() else { return Ok(None) };
        let forced_completion = request
            .shortest_completion
            .clone()
            .map(|completion| ForcedCompletion::new(completion, remaining_tokens));
        Ok(Some(Self {
            grammar: GrammarState {
                matcher,
                forced_completion: forced_completion.transpose()?,
                stop_checker: stop_checker.clone(),
                returns_mask_diagnostics: request.returns_mask_diagnostics,
                remaining_tokens,
            },
            masks: Vec::new(),
            has_next_mask: false,
            pending_job: None,
            is_slow: false,
            worker_pool: admission.worker_pool.clone(),
            step_timeout: admission.grammar_step_timeout,
            remaining_time_budget: admission.grammar_step_timeout,
        }))
    }

    pub fn get_matcher(&self) -> &Matcher {
        &self.grammar.matcher
    }

    /// The caller must roll back any tokens that it accepts.
    pub fn get_matcher_mut(&mut self) -> &mut Matcher {
        &mut self.grammar.matcher
    }

    /// The mask for the token after `draft_count` drafts.
    pub fn get_mask(&self, draft_count: usize) -> &[u32] {
        &self.masks[draft_count]
    }

    pub fn is_length_limited(&self) -> bool {
        self.grammar.forced_completion.as_ref().is_some_and(ForcedCompletion::is_length_limited)
    }

    pub fn allows_drafts(&self) -> bool {
        !self.is_slow && !self.is_length_limited()
    }

    pub fn has_pending_job(&self) -> bool {
        self.pending_job.is_some()
    }

    /// Fills the next token's mask, and one after each draft while `has_time_left`. Returns how many it filled.
    pub fn fill_masks(
        &mut self,
        drafts: &[TokenId],
        has_time_left: impl Fn() -> bool,
    ) -> Result<usize, GenerationError> {
        let word_count = self.get_matcher().vocabulary().mask_words();
        self.masks.resize_with(self.masks.len().max(drafts.len() + 1), || vec![0; word_count]);
        if !self.has_next_mask
            && self
                .run_within_budget(|state, deadline| state.grammar.fill_mask(&mut state.masks[0], deadline))?
                .is_none()
        {
            // The row is still sampled, which shows whether the model has failed.
            self.masks[0].fill(u32::MAX);
            return self.submit_background_job(None).map(|()| 0);
        }
        if drafts.is_empty() {
            return Ok(1);
        }
        // An error here may be on a draft that is rejected, so it only ends the drafts.
        let (GrammarState { matcher, stop_checker, .. }, draft_count) = (&mut self.grammar, drafts.len());
        let deadline = CpuDeadline::from_timeout(self.remaining_time_budget);
        let drafts = drafts.iter().zip(&mut self.masks[1..]).take_while(|_| has_time_left());
        let filled_masks = drafts.map_while(|(&token_id, mask)| {
            matcher
                .accept_tentatively(token_id)
                .and_then(|()| stop_checker.fill_mask(matcher, mask, &deadline))
                .ok()
        });
        let filled_count = catch_matcher_panic(|| filled_masks.count())?;
        matcher.rollback(draft_count);
        Ok(1 + filled_count)
    }

    /// `None` if the result has to come from [`Self::poll_background_job`].
    pub fn validate_token(
        &mut self,
        sampled: SampledToken,
    ) -> Result<Option<ValidatedToken>, GenerationError> {
        self.has_next_mask = false;
        self.remaining_time_budget =
            self.step_timeout.min(self.remaining_time_budget + self.step_timeout / TOKENS_TO_REFILL_BUDGET);
        let validation = if self.is_slow {
            None
        } else {
            self.run_within_budget(|state, deadline| state.grammar.accept_token(sampled.token_id, deadline))?
        };
        match validation {
            Some(validation) => Ok(Some((sampled, validation))),
            None => self.submit_background_job(Some(sampled)).map(|()| None),
        }
    }

    /// `None` if `work` exceeds the remaining time budget.
    fn run_within_budget<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &CpuDeadline) -> Result<T, MatchError>,
    ) -> Result<Option<T>, GenerationError> {
        let deadline = CpuDeadline::from_timeout(self.remaining_time_budget);
        let result = catch_matcher_panic(|| work(self, &deadline));
        self.remaining_time_budget =
            self.remaining_time_budget.saturating_sub(deadline.measure_elapsed_time());
        match result? {
            Err(MatchError::DeadlineExceeded) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    /// Takes the output of a job that has finished. Returns the token that it validated, if it had one.
    pub fn poll_background_job(&mut self) -> Result<Option<ValidatedToken>, GenerationError> {
        let output = match self.pending_job.as_mut().map(oneshot::Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return Ok(None),
            Some(Err(TryRecvError::Closed)) => return Err(GenerationError::Panic),
            Some(Ok(Err(MatchError::DeadlineExceeded))) => return Err(GenerationError::GrammarTimeout),
            Some(Ok(output)) => output?,
        };
        (self.pending_job, self.has_next_mask) = (None, true);
        self.is_slow = output.elapsed_time >= self.step_timeout / TOKENS_TO_REFILL_BUDGET;
        (self.grammar, self.masks[0]) = (output.grammar, output.next_mask);
        Ok(output.validated_token)
    }

    /// The job validates `sampled`, if there is one, and then fills the next mask.
    fn submit_background_job(&mut self, sampled: Option<SampledToken>) -> Result<(), GenerationError> {
        let mut grammar = self.grammar.clone();
        let job = self.worker_pool.submit_job(move || {
            let mut next_mask = vec![0; grammar.matcher.vocabulary().mask_words()];
            let deadline = CpuDeadline::from_timeout(BACKGROUND_MASK_TIMEOUT);
            let validated_token = sampled
                .map(|sampled| {
                    grammar.accept_token(sampled.token_id, &deadline).map(|validation| (sampled, validation))
                })
                .transpose()?;
            grammar.fill_mask(&mut next_mask, &deadline)?;
            Ok(BackgroundJobOutput {
                grammar,
                validated_token,
                next_mask,
                elapsed_time: deadline.measure_elapsed_time(),
            })
        });
        self.pending_job = Some(job.map_err(|_| GenerationError::Overloaded)?);
        Ok(())
    }
}

/// Runs a matcher so that even a panic fails only one request.
pub(crate) fn catch_matcher_panic<T>(work: impl FnOnce() -> T) -> Result<T, GenerationError> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| GenerationError::Panic)
}
