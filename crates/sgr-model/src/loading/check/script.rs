//! The steps that a check runs: every kind of batch, and every sampling setting.

use sgr_executor::{
    Executor, InputTokens, PageId, SamplingMetadata, SamplingParams, ScheduledSequence, TokenId,
};

use crate::compute::random::splitmix64;
use crate::model::input_batch::PAGE_SIZE;
use crate::model::ops::RowResult;
use crate::{LoadError, LoadOptions};

pub(super) const OPTIONS: LoadOptions = LoadOptions::new(304, 3, 96);
/// For log-probabilities from the same hidden states, which differ only in summation order.
const TOLERANCE: f32 = 0.01;

pub(super) struct Script<'a> {
    /// The second sequence starts after this many of the first one's tokens, whose pages it shares.
    pub shared_len: usize,
    /// For each of two sequences, its new tokens and how many of them are sampled.
    pub steps: &'a [[(usize, usize); 2]],
}

pub(super) const EVERY_BATCH_KIND: Script<'_> = Script {
    shared_len: 0,
    steps: &[
        // A chunk of a prompt, and then the rest of it in a batch with a short prompt.
        [(70, 0), (0, 0)],
        [(81, 1), (15, 2)],
        // Drafts, which are padded, and then single rows.
        [(4, 4), (1, 1)],
        [(1, 1), (6, 6)],
        [(1, 1), (0, 0)],
        [(0, 0), (1, 1)],
    ],
};

/// Each second step replays the graphs of the one before it.
pub(super) const REPEATED_SIZES: Script<'_> = Script {
    shared_len: 0,
    steps: &[[(70, 1), (2, 2)], [(3, 3), (66, 1)], [(4, 4), (1, 1)], [(1, 1), (6, 6)]],
};

pub(super) const SHARED_PREFIX: Script<'_> = Script {
    shared_len: 17 * PAGE_SIZE,
    steps: &[[(96, 0), (0, 0)], [(96, 0), (0, 0)], [(90, 0), (0, 0)], [(1, 1), (2, 1)], [(2, 2), (1, 1)]],
};

pub(super) const ALL_ROW_COUNTS: Script<'_> = Script {
    shared_len: 0,
    steps: &[[(70, 70), (0, 0)], [(1, 1), (60, 60)], [(30, 30), (1, 1)], [(8, 8), (8, 8)], [(1, 1), (0, 0)]],
};

const RANDOM_SAMPLING: SamplingParams = SamplingParams { temperature: 0.9, ..SamplingParams::GREEDY };
const SAMPLING_CASES: [SamplingParams; 7] = [
    SamplingParams::GREEDY,
    RANDOM_SAMPLING,
    SamplingParams { top_k: 20, top_p: 0.8, repetition_penalty: 1.05, ..RANDOM_SAMPLING },
    SamplingParams { top_p: 0.5, ..RANDOM_SAMPLING },
    SamplingParams { top_k: 700, ..RANDOM_SAMPLING },
    SamplingParams { min_p: 0.2, ..RANDOM_SAMPLING },
    SamplingParams {
        presence_penalty: -2.0,
        frequency_penalty: -1.0,
        repetition_penalty: 0.7,
        ..RANDOM_SAMPLING
    },
];

impl Script<'_> {
    pub fn run_steps(&self, executor: &mut dyn Executor) -> Result<Vec<RowResult>, LoadError> {
        let limits = executor.get_limits();
        let generate_random_words = |seed: usize, count: usize| {
            (0..count as u64).map(move |index| splitmix64(seed as u64, index) as u32)
        };
        let tokens = [0, 1].map(|seed| {
            Vec::from_iter(
                generate_random_words(seed, limits.max_sequence_len)
                    .map(|bits| bits % limits.vocab_size as TokenId),
            )
        });
        // Interleaved, in descending order.
        let mut pages =
            [0, 1].map(|first| Vec::from_iter((first..limits.page_count as PageId).step_by(2).rev()));
        let [first_pages, second_pages] =
            pages.each_mut().map(|pages| &mut pages[..self.shared_len / PAGE_SIZE]);
        second_pages.copy_from_slice(first_pages);
        let word_count = limits.vocab_size.div_ceil(32);
        let (dense_mask, sparse_mask) = (
            Vec::from_iter(generate_random_words(2, word_count)),
            Vec::from_iter((0..word_count).map(|word| u32::from(word < 3))),
        );
        let (masks, logit_bias) =
            ([None, Some(&dense_mask[..]), Some(&sparse_mask[..])], [(tokens[0][0], 4.0), (0, -1.0)]);

        let (mut lengths, mut row_results) = ([0, self.shared_len], Vec::new());
        for &step in self.steps {
            let (mut batch, mut rows) = (Vec::new(), Vec::new());
            for (sequence, (token_count, logit_row_count)) in
                step.into_iter().enumerate().filter(|(_, (token_count, _))| *token_count > 0)
            {
                let (start, tokens) =
                    (lengths[sequence], &tokens[sequence][..lengths[sequence] + token_count]);
                lengths[sequence] = tokens.len();
                batch.push(ScheduledSequence {
                    input: InputTokens::Known(&tokens[start..]),
                    start_position: start,
                    pages: &pages[sequence],
                    logit_row_count,
                });
                for len in tokens.len() + 1 - logit_row_count..=tokens.len() {
                    let index = row_results.len() + rows.len();
                    rows.push(SamplingMetadata {
                        params: SamplingParams {
                            seed: index as u64,
                            ..SAMPLING_CASES[index % SAMPLING_CASES.len()]
                        },
                        context: &tokens[..len],
                        prompt_len: len / 2,
                        token_counts: None,
                        logit_bias: &logit_bias[..index % 2 * 2],
                        mask: masks[index % masks.len()],
                        target_token_id: (index == 9).then_some(tokens[0]),
                        top_logprobs: (index % 4 != 3).then_some(5),
                        logprob_token_ids: if index % 5 == 1 { &[32, 0] } else { &[] },
                        returns_masked_mass: index % 2 == 0,
                    });
                }
            }
            executor.execute_model(&batch)?;
            row_results.extend(executor.sample_and_wait(&rows)?.rows);
        }
        Ok(row_results)
    }
}

/// Decodes three sequences, each from its neighbor's last token, to detect a wrong row index. With
/// `is_overlap_enabled`, that token stays on the device and two steps are in flight.
pub(super) fn run_decoding(
    executor: &mut dyn Executor,
    is_overlap_enabled: bool,
) -> Result<Vec<RowResult>, LoadError> {
    const SEQUENCE_COUNT: usize = 3;
    let (mut row_results, mut last_tokens) = (Vec::new(), [5, 6, 7]);
    let pages = [[0], [1], [2]];
    let word_count = executor.get_limits().vocab_size.div_ceil(32);
    for start in 0..4 {
        let is_overlapped = is_overlap_enabled && start > 0;
        let batch: [_; SEQUENCE_COUNT] = std::array::from_fn(|index| {
            let row = (index + 1) % SEQUENCE_COUNT;
            let input = if is_overlapped {
                InputTokens::LastSampled { row }
            } else {
                InputTokens::Known(&last_tokens[row..=row])
            };
            ScheduledSequence { input, start_position: start, pages: &pages[index], logit_row_count: 1 }
        });
        executor.execute_model(&batch)?;
        if is_overlapped {
            row_results.extend(executor.wait_for_output()?.rows);
        }
        let mask = Vec::from_iter((0..word_count).map(|word| splitmix64(start as u64, word as u64) as u32));
        let row = SamplingMetadata { mask: Some(&mask), top_logprobs: Some(1), ..SamplingMetadata::GREEDY };
        executor.sample_tokens(&[row; SEQUENCE_COUNT])?;
        if !is_overlap_enabled {
            let rows = executor.wait_for_output()?.rows;
            last_tokens = std::array::from_fn(|row| rows[row].as_ref().map_or(0, |sampled| sampled.token_id));
            row_results.extend(rows);
        }
    }
    if is_overlap_enabled {
        row_results.extend(executor.wait_for_output()?.rows);
    }
    Ok(row_results)
}

/// The first row that differs. A failed row never matches.
pub(super) fn find_row_mismatch(actual: &[RowResult], expected: &[RowResult]) -> Option<String> {
    let is_match = |actual: &RowResult, expected: &RowResult| {
        let (Ok(actual), Ok(expected)) = (actual, expected) else { return false };
        // The order of tokens that nearly tie may differ, so only their log-probabilities are compared.
        let [actual_values, expected_values] = [actual, expected].map(|sampled| {
            let logprobs = sampled.logprobs.iter();
            Vec::from_iter(logprobs.flat_map(|logprobs| {
                logprobs
                    .top_logprobs
                    .iter()
                    .map(|top| top.1)
                    .chain([logprobs.sampled_logprob])
                    .chain(logprobs.masked_mass)
            }))
        });
        actual.token_id == expected.token_id
            && actual_values.len() == expected_values.len()
            && actual_values
                .iter()
                .zip(expected_values)
                .all(|(actual, expected)| *actual == expected || (actual - expected).abs() <= TOLERANCE)
    };
    let (row, (actual, expected)) = actual
        .iter()
        .zip(expected)
        .enumerate()
        .find(|(_, (actual, expected))| !is_match(actual, expected))?;
    Some(format!("row {row} is {actual:?}, not {expected:?}"))
}
