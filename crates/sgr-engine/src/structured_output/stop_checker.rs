//! Which tokens end an output, and when they may be sampled.

use sgr_executor::{MIN_LOGIT_BIAS, TokenId};
use sgr_grammar::{Deadline, MatchError, Matcher, TokenBitmask};

use crate::request::Request;

pub(crate) struct StopChecker {
    /// Sorted.
    stop_token_ids: Vec<TokenId>,
    min_tokens: usize,
    logit_bias: Vec<(TokenId, f32)>,
    /// Replaces `logit_bias` while the output is shorter than `min_tokens`.
    min_tokens_bias: Vec<(TokenId, f32)>,
}

impl StopChecker {
    pub fn new(request: &Request, eos_token_ids: &[TokenId]) -> Self {
        let conditions = &request.stop_conditions;
        // A constrained text cannot continue after an EOS token, so there `ignore_eos` can only suppress it.
        let suppresses_eos = conditions.ignore_eos && request.constraint.is_some();
        let active_eos_token_ids = if conditions.ignore_eos && !suppresses_eos { &[] } else { eos_token_ids };
        let mut stop_token_ids = [active_eos_token_ids, &conditions.stop_token_ids].concat();
        stop_token_ids.sort_unstable();
        stop_token_ids.dedup();

        let build_bias = |suppressed_token_ids: &[TokenId]| {
            let suppressed = suppressed_token_ids.iter().map(|&token_id| (token_id, MIN_LOGIT_BIAS));
            let mut bias = Vec::from_iter(request.logit_bias.iter().copied().chain(suppressed));
            // The sampler sorts each row's bias, which is quick if it is in order already.
            bias.sort_by_key(|&(token_id, _)| token_id);
            bias
        };
        Self {
            logit_bias: build_bias(if suppresses_eos { eos_token_ids } else { &[] }),
            min_tokens_bias: if conditions.min_tokens > 0 { build_bias(&stop_token_ids) } else { Vec::new() },
            min_tokens: conditions.min_tokens,
            stop_token_ids,
        }
    }

    /// The bias for the token after `output_len` tokens of output.
    pub fn get_logit_bias(&self, output_len: usize) -> &[(TokenId, f32)] {
        if output_len < self.min_tokens { &self.min_tokens_bias } else { &self.logit_bias }
    }

    pub fn is_stop_token(&self, token_id: TokenId, matcher: Option<&Matcher>) -> bool {
        self.stop_token_ids.binary_search(&token_id).is_ok() && matcher.is_none_or(Matcher::is_accepting)
    }

    /// The matcher's mask, with the stop tokens too if the text may end here.
    pub fn fill_mask(
        &self,
        matcher: &mut Matcher,
        mask: &mut [u32],
        deadline: &dyn Deadline,
    ) -> Result<(), MatchError> {
        matcher.fill_mask_with_deadline(mask, deadline)?;
        if matcher.is_accepting() {
            self.stop_token_ids.iter().for_each(|&token_id| TokenBitmask(&mut *mask).insert(token_id));
        }
        Ok(())
    }
}
