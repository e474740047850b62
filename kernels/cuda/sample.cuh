// What the sampler's three kernels share. The types mirror those in src/sample.rs, which describes their fields.
#pragma once

#include "common.cuh"

constexpr uint32_t MAX_SAMPLING_THREADS = 512;

struct alignas(8) SampleRow {
    uint64_t noise_key;
    float scale, top_p, min_p_offset, repetition_penalty, presence_penalty, frequency_penalty;
    uint32_t top_k, mask_index, target_token_id, first_bias, bias_count, first_penalty, penalty_count,
        first_top_logprob, top_logprob_count, first_logprob_token, returns_masked_mass, padding;
};

// A token's bias, or its count in the output. `adjust_logits` replaces either with the original logit.
struct alignas(8) LogitAdjustment {
    uint32_t token_id, bits;
};

// Maps a float to an integer with the same sort order.
__device__ inline uint32_t to_ordered_bits(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float from_ordered_bits(uint32_t ordered_bits) {
    return __uint_as_float(ordered_bits >> 31 ? ordered_bits ^ 0x80000000u : ~ordered_bits);
}

// Orders by value, and breaks ties in favor of the lower token id. Zero is below every token's key.
using SortKey = uint64_t;

__device__ inline SortKey make_sort_key(float value, uint32_t token_id) {
    return SortKey{to_ordered_bits(value)} << 32 | ~token_id;
}
__device__ inline float get_key_value(SortKey key) { return from_ordered_bits(key >> 32); }
__device__ inline uint32_t get_key_token_id(SortKey key) { return ~uint32_t(key); }

// One row of logits, in segments. Segment `s` is the tokens of mask words `s`, `s + segment_count` and so on, which
// spreads the frequent tokens at the start of a vocabulary over all the segments.
struct MaskedLogits {
    // Padded to a multiple of 32.
    const float* logits;
    // Null allows every token.
    const uint32_t* mask;
    uint32_t vocab_size, segment_count;

    __device__ static MaskedLogits from_row(const float* all_logits, const uint32_t* masks, const SampleRow& row,
                                            uint32_t vocab_size, uint32_t segment_count) {
        const uint64_t mask_word_count = (vocab_size + 31) / 32;
        return {all_logits + blockIdx.x * mask_word_count * 32,
                row.mask_index == NONE ? nullptr : masks + row.mask_index * mask_word_count, vocab_size, segment_count};
    }

    // The lanes of a warp together visit the allowed tokens of a segment.
    template <typename Visit>
    __device__ void visit_segment(uint32_t segment, Visit visit) const {
        constexpr uint32_t LOAD_BATCH_SIZE = 3;
        const uint32_t lane = threadIdx.x % WARP_SIZE, stride = 4 * 32 * segment_count;
#pragma unroll 1
        for (uint32_t start = 32 * (segment + lane / 8 * segment_count) + lane % 8 * 4; start < vocab_size;
             start += LOAD_BATCH_SIZE * stride) {
            F32x4 values[LOAD_BATCH_SIZE];
            uint32_t bits[LOAD_BATCH_SIZE];
#pragma unroll
            for (uint32_t i = 0; i < LOAD_BATCH_SIZE; ++i) {
                const uint32_t first = start + i * stride < vocab_size ? start + i * stride : start;
                values[i] = *reinterpret_cast<const F32x4*>(logits + first);
                bits[i] = mask ? mask[first / 32] >> first % 32 : 15;
            }
#pragma unroll
            for (uint32_t i = 0; i < 4 * LOAD_BATCH_SIZE; ++i) {
                const uint32_t token_id = start + i / 4 * stride + i % 4;
                if (token_id < vocab_size && bits[i / 4] >> i % 4 & 1) visit(values[i / 4].at[i % 4], token_id);
            }
        }
    }

    // For a whole warp. The value is not finite if a logit is NaN or overflows, or if none is allowed.
    __device__ SortKey find_segment_max(uint32_t segment) const {
        float max_logit = -INFINITY;
        uint32_t argmax_token_id = 0;
        visit_segment(segment, [&](float logit, uint32_t token_id) {
            if (!(logit <= max_logit)) {
                max_logit = logit == logit ? logit : INFINITY;
                argmax_token_id = token_id;
            }
        });
        return reduce_lanes(make_sort_key(max_logit, argmax_token_id), Max{});
    }
};
