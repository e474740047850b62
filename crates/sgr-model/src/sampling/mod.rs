//! Samples a token from one row of masked logits, in a few passes and with no full sort.
//!
//! It uses the Gumbel-max trick: the sample is the argmax of scaled logit plus Gumbel noise. The noise is a
//! hash of (seed, position, token), so it does not depend on the batch, and is skipped for tokens that cannot
//! be the argmax.

pub(crate) mod adjustments;

use std::cmp::Ordering;

use sgr_executor::{Logprobs, RowError, SampledToken, SamplingMetadata, SamplingParams, TokenId};

use self::adjustments::adjust_logits;
use crate::compute::random::splitmix64;
use crate::compute::simd::{Isa, Kernel, LANES, Line, Simd, as_floats, as_floats_mut};
use crate::compute::thread_pool::ThreadPool;
use crate::model::ops::RowResult;

/// Above the largest noise that 32 random bits give, 33 ln 2.
const MAX_NOISE: f64 = 22.9;

type Candidate = (TokenId, f32);

/// Masks and samples `rows` in parallel. `logits` has equally many lines for each row, padded past `vocab_size`.
pub(crate) fn sample_rows(
    pool: &ThreadPool,
    isa: Isa,
    logits: &mut [Line],
    vocab_size: usize,
    rows: &[SamplingMetadata<'_>],
) -> impl Iterator<Item = RowResult> {
    let lines_per_row = logits.len() / rows.len();
    let mut tasks: Vec<_> = logits.chunks_exact_mut(lines_per_row).map(|logits| (logits, None)).collect();
    pool.for_each_chunk(&mut tasks, 1, |index, tasks| {
        let (logits, row_result) = &mut tasks[0];
        as_floats_mut(logits)[vocab_size..].fill(f32::NEG_INFINITY);
        *row_result = Some(sample_row(isa, logits, &rows[index]));
    });
    tasks.into_iter().filter_map(|(_, row_result)| row_result)
}

fn apply_mask(logits: &mut [f32], mask: &[u32]) {
    for (logits, &word) in logits.chunks_mut(32).zip(mask) {
        if word == 0 {
            logits.fill(f32::NEG_INFINITY);
            continue;
        }
        let mut masked_bits = !word;
        while let Some(logit) = logits.get_mut(masked_bits.trailing_zeros() as usize) {
            *logit = f32::NEG_INFINITY;
            masked_bits &= masked_bits - 1;
        }
    }
}

/// The error for a row whose maximum logit is not finite.
pub(crate) fn get_row_error(row: &SamplingMetadata<'_>) -> RowError {
    let allows_any = row.mask.is_none_or(|mask| mask.iter().any(|&word| word != 0));
    if allows_any { RowError::NotFinite } else { RowError::EmptyMask }
}

/// The constants that every backend's sampler derives from a row's parameters.
pub(crate) struct SamplerConstants {
    pub noise_key: u64,
    /// The reciprocal of the temperature. Zero means greedy sampling.
    pub scale: f32,
    /// Min-p drops the tokens whose logit minus the maximum logit is below this.
    pub min_p_offset: f32,
}

impl SamplerConstants {
    pub fn from_row(row: &SamplingMetadata<'_>) -> Self {
        let SamplingParams { temperature, min_p, seed, .. } = row.params;
        let scale = temperature.recip().clamp(f32::MIN_POSITIVE, f32::MAX);
        Self {
            noise_key: splitmix64(splitmix64(0, seed), row.context.len() as u64),
            scale: if temperature == 0.0 { 0.0 } else { scale },
            min_p_offset: min_p.ln() / scale,
        }
    }
}

pub(crate) fn sample_row(isa: Isa, logits: &mut [Line], row: &SamplingMetadata<'_>) -> RowResult {
    let unmasked = row.returns_masked_mass.then(|| {
        let max_logit = isa.run_kernel(MaxLogit(logits));
        (max_logit, isa.run_kernel(SumExp { logits, max_logit, scale: 1.0 }))
    });
    apply_mask(as_floats_mut(logits), row.mask.unwrap_or_default());
    let max_logit = isa.run_kernel(MaxLogit(logits));
    if !max_logit.is_finite() {
        return Err(get_row_error(row));
    }
    let token_id = row.target_token_id.unwrap_or_else(|| {
        let original_logits = adjust_logits(as_floats_mut(logits), row);
        let token_id = sample_token(
            isa,
            logits,
            if original_logits.is_empty() { max_logit } else { isa.run_kernel(MaxLogit(logits)) },
            row,
        );
        // Log-probabilities are those before the bias and the penalties.
        for &(token_id, logit) in original_logits.iter().rev() {
            as_floats_mut(logits)[token_id as usize] = logit;
        }
        token_id
    });
    let logprobs = row.top_logprobs.map(|count| {
        let sum_exp = isa.run_kernel(SumExp { logits, max_logit, scale: 1.0 });
        let compute_logprob =
            |token_id: TokenId| as_floats(logits)[token_id as usize] - max_logit - sum_exp.ln() as f32;
        let top = if row.logprob_token_ids.is_empty() {
            let mut top = select_top_k(logits, count);
            top.sort_unstable_by(compare_by_descending_logit);
            top.into_iter().map(|(token_id, _)| (token_id, compute_logprob(token_id))).collect()
        } else {
            row.logprob_token_ids.iter().map(|&token_id| (token_id, compute_logprob(token_id))).collect()
        };
        let allowed_mass = unmasked.map(|(unmasked_max_logit, total_sum_exp)| {
            sum_exp / total_sum_exp * f64::from(max_logit - unmasked_max_logit).exp()
        });
        Logprobs {
            sampled_logprob: compute_logprob(token_id),
            top_logprobs: top,
            masked_mass: allowed_mass.map(|allowed_mass| (1.0 - allowed_mass).max(0.0) as f32),
        }
    });
    Ok(SampledToken { token_id, logprobs })
}

fn sample_token(isa: Isa, logits: &[Line], max_logit: f32, row: &SamplingMetadata<'_>) -> TokenId {
    let (SamplingParams { top_k, top_p, .. }, SamplerConstants { noise_key, scale, min_p_offset }) =
        (row.params, SamplerConstants::from_row(row));
    let mut argmax_token_id = 0;
    scan_logits(logits, max_logit, |token_id, _| {
        argmax_token_id = token_id;
        f32::INFINITY
    });
    if scale == 0.0 {
        return argmax_token_id;
    }
    let mut sampler = GumbelMaxSampler::new(noise_key, max_logit, scale, argmax_token_id);
    // As in transformers, tokens that tie with the last of the top k stay.
    let top_k_threshold = (1..as_floats(logits).len()).contains(&top_k).then(|| {
        select_top_k(logits, top_k).into_iter().fold(max_logit, |threshold, (_, logit)| threshold.min(logit))
    });
    let min_p_threshold = Some(max_logit + min_p_offset).filter(|threshold| threshold.is_finite());
    let threshold = top_k_threshold.into_iter().chain(min_p_threshold).reduce(f32::max);
    if top_p < 1.0 {
        for (token_id, logit) in select_nucleus(isa, SumExp { logits, max_logit, scale }, threshold, top_p) {
            sampler.add_candidate(token_id, logit);
        }
    } else {
        let threshold = threshold.unwrap_or(f32::MIN);
        scan_logits(logits, sampler.threshold.max(threshold), |token_id, logit| {
            sampler.add_candidate(token_id, logit);
            sampler.threshold.max(threshold)
        });
    }
    sampler.best_token_id
}

/// The smallest set of most likely tokens that has `top_p` of the probability at or above `threshold`.
fn select_nucleus(
    isa: Isa,
    sum_exp_kernel: SumExp<'_>,
    threshold: Option<f32>,
    top_p: f32,
) -> Vec<Candidate> {
    let SumExp { logits, max_logit, scale } = sum_exp_kernel;
    let compute_mass = |candidates: &[Candidate]| -> f64 {
        candidates.iter().map(|(_, logit)| f64::from(((logit - max_logit) * scale).exp())).sum()
    };
    let collect_at_least = |threshold: f32| {
        let mut candidates = Vec::new();
        scan_logits(logits, threshold, |token_id, logit| {
            candidates.push((token_id, logit));
            threshold
        });
        candidates
    };
    let (mut candidates, total) = match threshold {
        Some(threshold) => {
            let candidates = collect_at_least(threshold);
            let total = compute_mass(&candidates);
            (candidates, total)
        }
        None => {
            // Dropping all tokens below this weight still leaves `top_p` of the total.
            let total = isa.run_kernel(sum_exp_kernel);
            let min_weight = (1.0 - f64::from(top_p)) * total / as_floats(logits).len() as f64;
            (collect_at_least(round_down(f64::from(max_logit) + min_weight.ln() / f64::from(scale))), total)
        }
    };
    // Bisect by rank: those before `kept_count` are in the nucleus, and the last one needed is before `end`.
    let (mut kept_count, mut end, mut remaining_mass) = (0, candidates.len(), f64::from(top_p) * total);
    while end - kept_count > 1 {
        let half = (end - kept_count) / 2;
        let upper_mass = compute_mass(
            candidates[kept_count..end].select_nth_unstable_by(half, compare_by_descending_logit).0,
        );
        if upper_mass >= remaining_mass {
            end = kept_count + half;
        } else {
            (kept_count, remaining_mass) = (kept_count + half, remaining_mass - upper_mass);
        }
    }
    candidates.truncate(end);
    candidates
}

/// The `count` most likely tokens that are not masked, in no order.
fn select_top_k(logits: &[Line], count: usize) -> Vec<Candidate> {
    let Some(last_index) = count.checked_sub(1) else { return Vec::new() };
    let truncate_to_count = |top_candidates: &mut Vec<Candidate>| {
        let min_logit = top_candidates.select_nth_unstable_by(last_index, compare_by_descending_logit).1.1;
        top_candidates.truncate(count);
        min_logit
    };
    let (mut top_candidates, mut threshold) = (Vec::new(), f32::MIN);
    scan_logits(logits, threshold, |token_id, logit| {
        top_candidates.push((token_id, logit));
        if top_candidates.len() / 2 >= count {
            threshold = truncate_to_count(&mut top_candidates).next_up();
        }
        threshold
    });
    if top_candidates.len() > count {
        truncate_to_count(&mut top_candidates);
    }
    top_candidates
}

fn compare_by_descending_logit(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Visits, in order, the logits of at least `threshold`. `visit` returns the next threshold.
fn scan_logits(logits: &[Line], mut threshold: f32, mut visit: impl FnMut(TokenId, f32) -> f32) {
    for (index, Line(line)) in logits.iter().enumerate() {
        // With no early exit, this test compiles to a few vector instructions.
        if line.iter().fold(false, |any, &logit| any | (logit >= threshold)) {
            for (lane, &logit) in line.iter().enumerate() {
                if logit >= threshold {
                    threshold = visit((index * LANES + lane) as TokenId, logit);
                }
            }
        }
    }
}

/// Rounds a threshold so that it excludes no token by rounding, and admits no masked one.
fn round_down(threshold: f64) -> f32 {
    (threshold as f32).next_down().max(f32::MIN)
}

/// Keeps the token with the largest sum of scaled logit and noise.
struct GumbelMaxSampler {
    key: u64,
    max_logit: f64,
    scale: f64,
    best_token_id: TokenId,
    best_score: f64,
    /// A logit below this cannot exceed `best_score` with any noise.
    threshold: f32,
}

impl GumbelMaxSampler {
    fn new(key: u64, max_logit: f32, scale: f32, argmax_token_id: TokenId) -> Self {
        let (best_token_id, best_score, threshold) = (argmax_token_id, f64::NEG_INFINITY, f32::MIN);
        let mut sampler = Self {
            key,
            max_logit: max_logit.into(),
            scale: scale.into(),
            best_token_id,
            best_score,
            threshold,
        };
        sampler.add_candidate(argmax_token_id, max_logit);
        sampler
    }

    #[inline]
    fn add_candidate(&mut self, token_id: TokenId, logit: f32) {
        let scaled = (f64::from(logit) - self.max_logit) * self.scale;
        let bits = (splitmix64(self.key, token_id.into()) >> 32) as u32;
        // The noise is below -ln(uniform), which the leading zeros bound with no logarithm.
        if scaled + f64::from(bits.leading_zeros() + 1) * std::f64::consts::LN_2 < self.best_score {
            return;
        }
        let uniform = (f64::from(bits) + 0.5) / 2f64.powi(32);
        let score = scaled - (-(-uniform).ln_1p()).ln();
        if score > self.best_score {
            (self.best_token_id, self.best_score) = (token_id, score);
            self.threshold = round_down(self.max_logit + (score - MAX_NOISE) / self.scale);
        }
    }
}

/// The largest logit, or NaN if there is one.
struct MaxLogit<'a>(&'a [Line]);

impl Kernel for MaxLogit<'_> {
    type Output = f32;

    #[inline(always)]
    fn run_with_simd<S: Simd>(self, simd: S) -> f32 {
        let zero = simd.splat(0.0);
        let (mut max_logit, mut positives) = (simd.splat(f32::NEG_INFINITY), zero);
        for line in self.0 {
            max_logit = simd.max(max_logit, simd.load(line));
            // `max` drops a NaN, but a sum propagates it.
            positives = simd.add(positives, simd.max(zero, simd.load(line)));
        }
        if simd.reduce_sum(positives).is_nan() { f32::NAN } else { simd.reduce_max(max_logit) }
    }
}

/// The sum of `exp((logit - max_logit) * scale)`.
#[derive(Clone, Copy)]
struct SumExp<'a> {
    logits: &'a [Line],
    max_logit: f32,
    scale: f32,
}

impl Kernel for SumExp<'_> {
    type Output = f64;

    #[inline(always)]
    fn run_with_simd<S: Simd>(self, simd: S) -> f64 {
        let mut total = 0.0;
        // Sums short chunks in f32, so that small terms are not lost to rounding next to the largest.
        for chunk in self.logits.chunks(64) {
            let mut sum = simd.splat(0.0);
            for line in chunk {
                let shifted_logit = simd.add(simd.load(line), simd.splat(-self.max_logit));
                sum = simd.add(sum, simd.exp(simd.mul(shifted_logit, simd.splat(self.scale))));
            }
            total += f64::from(simd.reduce_sum(sum));
        }
        total
    }
}
