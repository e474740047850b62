//! Lists the tokens whose logits a row's bias and penalties change, for the samplers of every device.

use sgr_executor::{SamplingMetadata, SamplingParams, TokenCount, TokenId};

/// The row's bias with one entry for each token. It is empty if the row has a `target_token_id`.
pub(crate) fn list_biases(row: &SamplingMetadata<'_>) -> Vec<(TokenId, f32)> {
    let mut biases = if row.target_token_id.is_none() { row.logit_bias.to_vec() } else { Vec::new() };
    biases.sort_by_key(|&(token_id, _)| token_id);
    biases.dedup_by(|(token_id, bias), (previous_id, sum)| {
        let is_repeated = token_id == previous_id;
        *sum += if is_repeated { *bias } else { 0.0 };
        is_repeated
    });
    biases
}

/// Appends the tokens that the row penalizes.
pub(crate) fn append_penalized_tokens(row: &SamplingMetadata<'_>, token_counts: &mut Vec<TokenCount>) {
    if row.target_token_id.is_none() && row.params.has_penalties() {
        row.append_token_counts(token_counts);
    }
}

/// The repetition penalty as a finite divisor.
pub(crate) fn clamp_repetition_penalty(params: &SamplingParams) -> f32 {
    params.repetition_penalty.clamp(f32::MIN_POSITIVE, f32::MAX)
}

/// Applies the bias and then the penalties as `adjust_logits.cu` does. Returns each logit that it replaced, in order.
pub(crate) fn adjust_logits(logits: &mut [f32], row: &SamplingMetadata<'_>) -> Vec<(TokenId, f32)> {
    let (mut original_logits, mut penalized_tokens) = (Vec::new(), Vec::new());
    append_penalized_tokens(row, &mut penalized_tokens);
    let mut adjust_logit = |token_id: TokenId, adjust: &dyn Fn(f32) -> f32| {
        let logit = &mut logits[token_id as usize];
        if logit.is_finite() {
            original_logits.push((token_id, *logit));
            *logit = adjust(*logit).clamp(f32::MIN, f32::MAX);
        }
    };
    for (token_id, bias) in list_biases(row) {
        adjust_logit(token_id, &|logit| logit + bias);
    }
    let (SamplingParams { presence_penalty, frequency_penalty, .. }, divisor) =
        (row.params, clamp_repetition_penalty(&row.params));
    for TokenCount { token_id, output_count } in penalized_tokens {
        let offset =
            if output_count == 0 { 0.0 } else { presence_penalty + output_count as f32 * frequency_penalty };
        adjust_logit(token_id, &|logit| {
            (if logit > 0.0 { logit / divisor } else { logit * divisor }) - offset
        });
    }
    original_logits
}
