//! Launches the sampler's kernels. The types mirror those in `cuda/sample.cuh` and `cuda/sample.cu`.

use bytemuck::{Pod, Zeroable};

use crate::{DevicePointer, Launch, WARP_SIZE};

/// More would leave each thread too few registers.
const MAX_THREADS: usize = 512;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SampleRow {
    /// A token's noise is a hash of this and its id.
    pub noise_key: u64,
    /// The reciprocal of the temperature. Zero means greedy sampling.
    pub scale: f32,
    pub top_p: f32,
    /// Min-p drops the tokens whose logit minus the maximum logit is below this.
    pub min_p_offset: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Zero keeps all.
    pub top_k: u32,
    /// An index into the masks, or [`crate::NONE`].
    pub mask_index: u32,
    /// The token to report instead of sampling one, or [`crate::NONE`].
    pub target_token_id: u32,
    /// The adjustments that hold the bits of a token's bias.
    pub first_bias: u32,
    pub bias_count: u32,
    /// The adjustments that hold a penalized token's count in the output.
    pub first_penalty: u32,
    pub penalty_count: u32,
    /// The index in the results of the row's first top log-probability.
    pub first_top_logprob: u32,
    /// How many top log-probabilities to return, or [`crate::NONE`] for no log-probabilities at all.
    pub top_logprob_count: u32,
    /// The row's offset in `logprob_token_ids`, or [`crate::NONE`] to return the most likely tokens.
    pub first_logprob_token: u32,
    /// If nonzero, the probability mass that the mask removed follows the top log-probabilities in the results.
    pub returns_masked_mass: u32,
    pub padding: u32,
}

/// An entry of a row's biases or of its penalties. Neither list has a token twice.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LogitAdjustment {
    pub token_id: u32,
    pub bits: u32,
}

/// The token is [`crate::NONE`] in a row that has no finite maximum logit, and past the last of a row's allowed tokens.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TokenLogprob {
    pub token_id: u32,
    pub logprob: f32,
}

pub struct Sample {
    /// A [`TokenLogprob`] for each row, and then the top log-probabilities.
    pub results: DevicePointer,
    /// A token of the vocabulary for each row, even one that fails.
    pub sampled_token_ids: DevicePointer,
    /// Float32, in rows of [`Self::get_logit_stride`]. The kernels change these and the adjustments.
    pub logits: DevicePointer,
    /// Scratch memory of [`Self::SEGMENT_MAXIMA_BYTES`] for each row.
    pub segment_maxima: DevicePointer,
    /// Null if no row has any.
    pub adjustments: DevicePointer,
    pub rows: DevicePointer,
    /// Token `t` is bit `t % 32` of word `t / 32`.
    pub masks: DevicePointer,
    pub logprob_token_ids: DevicePointer,
    pub row_count: usize,
    pub vocab_size: usize,
}

impl Sample {
    pub const SEGMENT_MAXIMA_BYTES: usize = MAX_THREADS * size_of::<u64>();

    pub fn get_logit_stride(vocab_size: usize) -> usize {
        vocab_size.next_multiple_of(32)
    }

    pub fn build_launches(self) -> impl Iterator<Item = Launch> {
        let Self {
            results,
            sampled_token_ids,
            logits,
            segment_maxima,
            adjustments,
            rows,
            masks,
            logprob_token_ids,
            ..
        } = self;
        // A warp reads 12 words of a mask at once.
        let segment_count =
            self.vocab_size.div_ceil(12 * 32).next_power_of_two().clamp(WARP_SIZE, MAX_THREADS);
        let (grid, stride) = ([self.row_count, 1], Self::get_logit_stride(self.vocab_size));
        let adjust = (adjustments != 0).then(|| {
            Launch::new("adjust_logits", grid, MAX_THREADS, &[logits, adjustments, rows], &[stride])
        });
        let find_maxima = Launch::new_row_launch(
            "find_segment_maxima",
            self.row_count,
            segment_count * WARP_SIZE,
            &[segment_maxima, logits, rows, masks],
            &[self.vocab_size, segment_count],
        );
        let pointers =
            [results, sampled_token_ids, logits, segment_maxima, adjustments, rows, masks, logprob_token_ids];
        adjust.into_iter().chain([
            find_maxima,
            Launch::new("sample_tokens", grid, segment_count, &pointers, &[self.vocab_size]),
        ])
    }
}
