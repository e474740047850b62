//! Compares each sampler with a naive one that sorts.

use half::bf16;
use sgr_executor::RowError;

use super::*;
use crate::checkpoint::host_tensor::{self, HostTensor};
use crate::compute::simd::{LANES, Line, as_floats_mut};
use crate::model::input_batch::InputBatch;
use crate::model::ops::{Ops, RowResult};

#[derive(Clone, Copy, Debug)]
enum Sampler {
    Cpu(Isa),
    Kernel,
}

impl Sampler {
    fn list_all() -> impl Iterator<Item = Self> {
        Isa::list_available().map(Self::Cpu).chain([Self::Kernel])
    }

    fn list_cpu_and_kernel() -> [Self; 2] {
        [Self::Cpu(Isa::detect_best()), Self::Kernel]
    }

    /// Minus infinity is masked.
    fn sample_rows(self, logits: &[f32], rows: &[SamplingMetadata<'_>]) -> Vec<RowResult> {
        let Self::Cpu(isa) = self else { return sample_with_kernel(logits, rows) };
        let mut lines = vec![Line([f32::NEG_INFINITY; LANES]); logits.len().div_ceil(LANES)];
        as_floats_mut(&mut lines)[..logits.len()].copy_from_slice(logits);
        rows.iter().map(|row| crate::sampling::sample_row(isa, &mut lines.clone(), row)).collect()
    }

    fn sample_token(self, logits: &[f32], params: SamplingParams, context: &[TokenId]) -> usize {
        self.sample_rows(logits, &[SamplingMetadata { params, context, ..SamplingMetadata::GREEDY }])
            .remove(0)
            .unwrap()
            .token_id as usize
    }
}

/// The hidden states are all ones, and three bfloat16 weights add up to each logit exactly.
fn sample_with_kernel(logits: &[f32], rows: &[SamplingMetadata<'_>]) -> Vec<RowResult> {
    let config = build_config(json!({"vocab_size": logits.len(), "hidden_size": 8, "intermediate_size": 8, "head_dim": 64, "num_attention_heads": 2})).unwrap();
    let options = LoadOptions::new(1, rows.len().min(8), rows.len());
    let mut ops = GpuOps::new(Box::new(Emulator::new(1 << 30)), &config, &options).unwrap();
    let mut load_linear = |values: Vec<f32>| {
        let mut bytes = memmap2::MmapMut::map_anon(4 * values.len()).unwrap();
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        ops.load_linear(
            &[HostTensor {
                dtype: host_tensor::DType::F32,
                column_count: 8,
                bytes: bytes.make_read_only().unwrap(),
            }],
            None,
        )
        .unwrap()
    };
    let split_into_bf16 = |&logit: &f32| {
        let mut rest = logit;
        [0; 8].map(|_| {
            let part = bf16::from_f32(rest).to_f32();
            rest = if part.is_finite() { rest - part } else { 0.0 };
            part
        })
    };
    let (ones, lm_head) =
        (load_linear(vec![1.0; 8]), load_linear(logits.iter().flat_map(split_into_bf16).collect()));
    let norm_weight = ops.load_norm_weight(vec![1.0; 8]).unwrap();
    let input_batch = InputBatch { tokens: vec![0; rows.len()], ..InputBatch::default() };
    ops.begin_pass(&input_batch).unwrap();
    let mut residual = ops.embed_tokens(&ones, &input_batch.tokens).unwrap();
    let hidden = ops.add_rms_norm(&mut residual, None, &norm_weight).unwrap();
    ops.end_pass(Some(&hidden), &lm_head).unwrap();
    let mut row_results = ops.sample_tokens(hidden, &lm_head, rows).unwrap();
    ops.wait_for_step(None, &mut row_results).unwrap();
    row_results
}

/// Each token's probability, by the steps that vLLM takes.
fn compute_distribution(logits: &[f32], row: &SamplingMetadata<'_>) -> Vec<f64> {
    let params = row.params;
    let compute_weight = |(token, &logit): (usize, &f32)| {
        let token = token as TokenId;
        let logit = logit + row.logit_bias.iter().find(|bias| bias.0 == token).map_or(0.0, |bias| bias.1);
        let penalty = if row.context.contains(&token) { params.repetition_penalty } else { 1.0 };
        let logit = if logit > 0.0 { logit / penalty } else { logit * penalty };
        let count = row.context[row.prompt_len..].iter().filter(|&&seen| seen == token).count() as f32;
        let logit = logit - count * params.frequency_penalty - count.min(1.0) * params.presence_penalty;
        (f64::from(logit) / f64::from(params.temperature)).exp()
    };
    let mut weights: Vec<f64> = logits.iter().enumerate().map(compute_weight).collect();
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    let top_k_threshold = order.get(params.top_k.wrapping_sub(1)).map_or(0.0, |&last| weights[last]);
    let threshold = top_k_threshold.max(f64::from(params.min_p) * weights[order[0]]);
    weights.iter_mut().filter(|weight| **weight < threshold).for_each(|weight| *weight = 0.0);
    let mut remaining_mass = f64::from(params.top_p) * weights.iter().sum::<f64>();
    for token in order {
        if remaining_mass <= 0.0 {
            weights[token] = 0.0;
        }
        remaining_mass -= weights[token];
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

#[test]
fn samples_follow_expected_distribution() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut logits: Vec<f32> = (0..70).map(|_| 6.0 * rng.f32() - 3.0).collect();
    (logits[3], logits[40], logits[41], logits[69]) = (f32::NEG_INFINITY, 3.5, 3.5, 4.0);
    let with_temperature = |temperature| SamplingParams { temperature, ..SamplingParams::GREEDY };
    let settings = [
        with_temperature(1.0),
        SamplingParams { top_p: 0.7, ..with_temperature(0.5) },
        SamplingParams { top_k: 2, ..with_temperature(2.0) },
        SamplingParams { repetition_penalty: 1.3, top_k: 20, top_p: 0.8, ..with_temperature(0.7) },
        SamplingParams { repetition_penalty: 2.0, top_k: 500, top_p: 0.99, ..with_temperature(3.0) },
        SamplingParams { min_p: 0.1, top_p: 0.9, ..with_temperature(1.5) },
        SamplingParams {
            repetition_penalty: 1.1,
            presence_penalty: 0.5,
            frequency_penalty: 0.4,
            ..with_temperature(1.0)
        },
    ];
    for (sampler, params) in Sampler::list_cpu_and_kernel()
        .into_iter()
        .flat_map(|sampler| settings.map(|params| (sampler, params)))
    {
        let (context, logit_bias) = (&[40, 5, 69, 3, 69, 17, 41], &[(3, 9.0), (17, 2.5), (60, -4.0)]);
        let row = SamplingMetadata { params, context, prompt_len: 2, logit_bias, ..SamplingMetadata::GREEDY };
        let sample_count = if matches!(sampler, Sampler::Kernel) { 4000 } else { 20_000 };
        let rows = Vec::from_iter(
            (0..sample_count)
                .map(|seed| SamplingMetadata { params: SamplingParams { seed, ..params }, ..row }),
        );
        let mut counts = vec![0.0; logits.len()];
        sampler
            .sample_rows(&logits, &rows)
            .into_iter()
            .for_each(|result| counts[result.unwrap().token_id as usize] += 1.0);
        for (token, (count, probability)) in
            counts.into_iter().zip(compute_distribution(&logits, &row)).enumerate()
        {
            let expected = probability * sample_count as f64;
            let allowed = if probability == 0.0 { 0.0 } else { 4.5 * expected.sqrt() + 1.0 };
            assert!(
                (count - expected).abs() <= allowed,
                "{sampler:?}, {params:?}: token {token} was sampled {count} times, expected {expected}"
            );
        }
    }
}

#[test]
fn filtering_equals_masking_dropped_tokens() {
    let mut rng = fastrand::Rng::with_seed(2);
    for seed in 0..400 {
        let spread = [1.0, 10.0, 60.0][rng.usize(..3)];
        // Coarse logits tie often.
        let granularity = [1e-4, 0.25][rng.usize(..2)];
        let logits: Vec<f32> = (0..rng.usize(1..3000))
            .map(|_| (spread * (rng.f32() - 0.5) / granularity).round() * granularity + 0.0)
            .collect();
        let unfiltered_params =
            SamplingParams { temperature: 0.2 + 2.0 * rng.f32(), seed, ..SamplingParams::GREEDY };
        let (top_k, min_p) = (rng.usize(..2) * rng.usize(..200), f32::from(rng.bool()) * rng.f32().powi(4));
        let params = SamplingParams { top_k, min_p, top_p: rng.f32(), ..unfiltered_params };
        let mask_if_dropped =
            |(&logit, probability)| if probability > 0.0 { logit } else { f32::NEG_INFINITY };
        let masked: Vec<f32> = logits
            .iter()
            .zip(compute_distribution(&logits, &SamplingMetadata { params, ..SamplingMetadata::GREEDY }))
            .map(mask_if_dropped)
            .collect();
        let expected = Sampler::Cpu(Isa::detect_best()).sample_token(&masked, unfiltered_params, &[]);
        assert_eq!(
            Sampler::list_cpu_and_kernel().map(|sampler| sampler.sample_token(&logits, params, &[])),
            [expected; 2],
            "{params:?}"
        );
    }
}

#[test]
fn noise_is_independent_between_positions() {
    let params = SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY };
    let context = [0; 4000];
    let mut pairs = [0; 4];
    for position in (0..4000).step_by(2) {
        let [first, second] = [position, position + 1]
            .map(|len| Sampler::Cpu(Isa::detect_best()).sample_token(&[0.0; 2], params, &context[..len]));
        pairs[2 * first + second] += 1;
    }
    assert!(pairs.iter().all(|count| (420..580).contains(count)), "{pairs:?}");
}

#[test]
fn greedy_selects_first_argmax_and_applies_penalty_once() {
    let logits = [1.0, 3.0, 3.0, 4.0];
    let with_penalty = |repetition_penalty| SamplingParams { repetition_penalty, ..SamplingParams::GREEDY };
    for sampler in Sampler::list_cpu_and_kernel() {
        assert_eq!(sampler.sample_token(&logits, with_penalty(1.25), &[3, 3, 3]), 3);
        assert_eq!(sampler.sample_token(&logits, with_penalty(1.5), &[3]), 1);
        assert_eq!(sampler.sample_token(&[-1.0, -1.4], with_penalty(1.5), &[0]), 1);
    }
}

#[test]
fn rows_that_overflow_a_round_are_sampled_in_the_next() {
    let logits = Vec::from_iter((0..20_000).map(|token| token as f32 / 1024.0));
    let context = Vec::from_iter(0..20_000);
    let params = SamplingParams { repetition_penalty: 100.0, ..SamplingParams::GREEDY };
    let rows = [0, 1, 2, 3].map(|row| SamplingMetadata {
        params,
        context: &context[row + 1..],
        ..SamplingMetadata::GREEDY
    });
    let rows = rows.map(|row| SamplingMetadata {
        logit_bias: &[(0, -1.0)],
        params: SamplingParams { presence_penalty: 2.0, ..params },
        ..row
    });
    let tokens =
        Sampler::Kernel.sample_rows(&logits, &rows).into_iter().map(|result| result.unwrap().token_id);
    assert_eq!(Vec::from_iter(tokens), [0, 1, 2, 3]);
}

#[test]
fn extreme_params_sample_allowed_token() {
    let logits = [f32::NEG_INFINITY, 0.0, -2.0, 30.0, f32::NEG_INFINITY];
    let extremes = [0.0, 1e-44, 1e-30, 1.0, 1e30, f32::INFINITY];
    let mut rows = Vec::new();
    for (temperature, repetition_penalty) in extremes.into_iter().flat_map(|a| extremes.map(|b| (a, b))) {
        for (top_k, top_p) in [(0, 1.0), (0, 0.0), (0, 1e-30), (4, 0.5), (usize::MAX, 1.0f32.next_down())] {
            rows.extend([0.0, 1e-44, 1.0].map(|min_p| {
                let params = SamplingParams {
                    repetition_penalty,
                    temperature,
                    min_p,
                    top_k,
                    top_p,
                    seed: u64::MAX,
                    ..SamplingParams::GREEDY
                };
                SamplingMetadata {
                    params,
                    context: &[0, 1, 2, 3],
                    logit_bias: &[(4, 100.0)],
                    ..SamplingMetadata::GREEDY
                }
            }));
        }
    }
    for sampler in Sampler::list_cpu_and_kernel() {
        for (result, row) in sampler.sample_rows(&logits, &rows).into_iter().zip(&rows) {
            std::assert_matches!(result, Ok(sampled) if (1..4).contains(&sampled.token_id), "{sampler:?}: {row:?}");
        }
    }
}

#[test]
fn logprobs_ignore_penalty_and_temperature() {
    let logits = [0.1f32, 0.0, 0.6, 0.3].map(|probability| probability.ln() + 5.0);
    let params = SamplingParams { repetition_penalty: 9.0, temperature: 0.01, ..SamplingParams::GREEDY };
    for sampler in Sampler::list_all() {
        for (target_token_id, token, probability) in [(None, 3, 0.3), (Some(0), 0, 0.1)] {
            let row = SamplingMetadata {
                params,
                context: &[2],
                target_token_id,
                top_logprobs: Some(2),
                ..SamplingMetadata::GREEDY
            };
            let sampled = sampler.sample_rows(&logits, &[row]).remove(0).unwrap();
            let logprobs = sampled.logprobs.unwrap();
            let (top_tokens, top): (Vec<_>, Vec<_>) = logprobs.top_logprobs.into_iter().unzip();
            assert_eq!((sampled.token_id, top_tokens), (token, vec![2, 3]));
            let expected = [vec![f32::ln(probability)], vec![0.6f32.ln(), 0.3f32.ln()]];
            assert_close(&[vec![logprobs.sampled_logprob], top], &expected, 1e-5, sampler);
        }
    }
}

#[test]
fn non_finite_logit_fails_row() {
    for sampler in Sampler::list_all() {
        for (index, non_finite) in (0..40).flat_map(|index| [(index, f32::NAN), (index, f32::INFINITY)]) {
            let mut logits = [1.0; 40];
            logits[index] = non_finite;
            assert_eq!(
                sampler.sample_rows(&logits, &[SamplingMetadata::GREEDY]),
                [Err(RowError::NotFinite)],
                "{sampler:?}: {non_finite} at {index}"
            );
        }
    }
}

#[test]
fn row_returns_masked_mass_and_requested_logprobs() {
    // Tokens 0 to 3 have 0.1, 0.2, 0.3 and 0.4 of the probability.
    let mut logits = [-80.0; 40];
    logits[..4].copy_from_slice(&[1.0, 2.0, 3.0, 4.0].map(f32::ln));
    let row = SamplingMetadata {
        top_logprobs: Some(1),
        returns_masked_mass: true,
        logit_bias: &[(0, 9.0)],
        ..SamplingMetadata::GREEDY
    };
    let rows = [
        SamplingMetadata { mask: Some(&[0b0101, 0]), logprob_token_ids: &[2, 3, 0], ..row },
        row,
        SamplingMetadata { mask: Some(&[0, 1]), ..row },
    ];
    let expected =
        [(0.6, vec![(2, 0.75), (3, 0.0), (0, 0.25)]), (0.0, vec![(3, 0.4)]), (1.0, vec![(32, 1.0)])];
    let round_probability = |probability: f32| (probability * 1e4).round() / 1e4;
    for sampler in Sampler::list_all() {
        let actual = sampler.sample_rows(&logits, &rows).into_iter().map(|result| {
            let logprobs = result.unwrap().logprobs.unwrap();
            let probabilities = logprobs
                .top_logprobs
                .iter()
                .map(|&(token, logprob)| (token, round_probability(logprob.exp())));
            (round_probability(logprobs.masked_mass.unwrap()), probabilities.collect())
        });
        assert_eq!(Vec::from_iter(actual), expected, "{sampler:?}");
    }
}
