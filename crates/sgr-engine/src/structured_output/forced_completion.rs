//! Forces a constrained output to complete within its token budget.
//!
//! There is always a completion: tokens that satisfy the constraint and fit the budget. A sampled token is accepted
//! only if one fits after it too. Otherwise that position is sampled again, from a mask restricted to such tokens.

use sgr_executor::TokenId;
use sgr_grammar::{Deadline, MatchError, Matcher, TokenBitmask};

use crate::request::RequestError;

/// A completion may have to be found after every token, in time that grows with its length.
pub const MAX_COMPLETION_BYTES: usize = 8192;
/// A mask with more tokens than this is inside free text, where only the known completion is allowed.
const MAX_RANKED_TOKENS: usize = 4096;
/// A restricted mask tries the tokens with the smallest distance to the end, within both of these limits.
const MAX_TRIED_TOKENS: usize = 256;
const MAX_TRIED_COMPLETION_TOKENS: usize = 4096;

#[derive(Clone)]
pub(crate) struct ForcedCompletion {
    completion_token_ids: Vec<TokenId>,
    /// Whether any token has been rejected.
    is_length_limited: bool,
    /// Whether the next token has to come from a restricted mask.
    needs_restricted_mask: bool,
}

impl ForcedCompletion {
    pub fn new(completion: Vec<TokenId>, remaining_tokens: usize) -> Result<Self, RequestError> {
        if completion.len() > remaining_tokens {
            return Err(RequestError::CompletionExceedsTokenBudget {
                required_tokens: completion.len(),
                remaining_tokens,
            });
        }
        Ok(Self { completion_token_ids: completion, is_length_limited: false, needs_restricted_mask: false })
    }

    pub fn is_length_limited(&self) -> bool {
        self.is_length_limited
    }

    pub fn needs_restricted_mask(&self) -> bool {
        self.needs_restricted_mask
    }

    /// Takes the completion after a sampled token. Returns whether there is one, so that the token is accepted.
    pub fn update_completion(&mut self, completion: Option<Vec<TokenId>>, remaining_tokens: usize) -> bool {
        let is_accepted = completion.map(|completion| self.completion_token_ids = completion).is_some();
        self.is_length_limited |= !is_accepted;
        // With no token to spare, an unrestricted sample would most often waste a step.
        self.needs_restricted_mask =
            !is_accepted || (self.is_length_limited && self.completion_token_ids.len() == remaining_tokens);
        is_accepted
    }

    /// Leaves only tokens that have a completion after them, and always at least one.
    pub fn restrict_mask(
        &self,
        matcher: &mut Matcher,
        mask: &mut [u32],
        remaining_tokens: usize,
        deadline: &dyn Deadline,
    ) -> Result<(), MatchError> {
        let (mut mask, mut candidates) = (TokenBitmask(mask), Vec::new());
        if mask.count_tokens() <= MAX_RANKED_TOKENS {
            for token_id in mask.iter() {
                if deadline.is_exceeded() {
                    return Err(MatchError::DeadlineExceeded);
                }
                candidates
                    .extend(matcher.compute_distance_after(token_id).map(|distance| (distance, token_id)));
            }
        }
        candidates.sort_unstable();
        candidates.truncate(
            MAX_TRIED_TOKENS.min(MAX_TRIED_COMPLETION_TOKENS / self.completion_token_ids.len().max(1)),
        );
        mask.0.fill(0);
        for (_, token_id) in candidates {
            mask.insert_if(
                token_id,
                self.find_completion_after(matcher, token_id, remaining_tokens, deadline)?.is_some(),
            );
        }
        self.completion_token_ids.first().into_iter().for_each(|&token_id| mask.insert(token_id));
        Ok(())
    }

    /// A completion of at most `remaining_tokens` after `token_id`, if there is one.
    pub fn find_completion_after(
        &self,
        matcher: &Matcher,
        token_id: TokenId,
        remaining_tokens: usize,
        deadline: &dyn Deadline,
    ) -> Result<Option<Vec<TokenId>>, MatchError> {
        if let Some(rest) = self.completion_token_ids.strip_prefix(&[token_id]) {
            return Ok(Some(rest.to_vec()));
        }
        let mut next_matcher = matcher.clone();
        if next_matcher.accept(token_id).is_err() {
            return Ok(None);
        }
        // Inside a string the same completion holds for token after token.
        if self.completion_token_ids.len() <= remaining_tokens
            && next_matcher.is_completed_by(&self.completion_token_ids)
        {
            return Ok(Some(self.completion_token_ids.clone()));
        }
        match next_matcher.find_completion_tokens(MAX_COMPLETION_BYTES, deadline) {
            // The token is rejected, and the request continues with the completion that it has.
            Err(MatchError::WorkLimitExceeded(_)) => Ok(None),
            completion => Ok(completion?.filter(|completion| completion.len() <= remaining_tokens)),
        }
    }
}
