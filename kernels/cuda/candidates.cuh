// The tokens that one row may still sample, and block-wide searches over them.
#pragma once

#include "sample.cuh"

// Bisects for the largest value that satisfies `predicate`, which must be true for all smaller values too.
template <typename Predicate>
__device__ uint32_t find_max_ordered_bits(Predicate predicate) {
    uint32_t ordered_bits = 0;
#pragma unroll 1
    for (uint32_t bit = 1u << 31; bit > 0; bit /= 2)
        if (predicate(ordered_bits | bit)) ordered_bits |= bit;
    return ordered_bits;
}

// The segment of a lane of this warp. Adjacent segments go to different warps, which read them in parallel.
__device__ inline uint32_t get_segment(uint32_t lane) {
    return lane * (blockDim.x / WARP_SIZE) + threadIdx.x / WARP_SIZE;
}

// The tokens that the mask allows and whose logits are at least `threshold`. Each thread owns one segment.
struct Candidates {
    MaskedLogits row;
    // The largest key in this thread's segment. A segment whose maximum is below `threshold` is not read.
    SortKey thread_max_key = 0;
    float threshold = -FLT_MAX;
    // Whether `thread_max_key` is this thread's only candidate, instead of the maximum of a segment.
    bool is_compacted = false;

    // Every lane of a warp calls this, and visits some of the warp's candidates.
    template <typename Visit>
    __device__ void visit_candidates(Visit visit) const {
        const bool reaches_threshold = thread_max_key >> 32 >= to_ordered_bits(threshold);
        if (is_compacted) {
            if (reaches_threshold) visit(get_key_value(thread_max_key), get_key_token_id(thread_max_key));
            return;
        }
        for (uint32_t lanes = __ballot_sync(ALL_LANES, reaches_threshold); lanes != 0; lanes &= lanes - 1)
            row.visit_segment(get_segment(__ffs(lanes) - 1), [&](float logit, uint32_t token_id) {
                if (logit >= threshold) visit(logit, token_id);
            });
    }

    // Does the work of `find_segment_maxima` within this block, and returns the largest key.
    __device__ SortKey find_max_key() {
#pragma unroll 1
        for (uint32_t lane = 0; lane < WARP_SIZE; ++lane) {
            const SortKey max_key = row.find_segment_max(get_segment(lane));
            if (lane == threadIdx.x % WARP_SIZE) thread_max_key = max_key;
        }
        return reduce_block(thread_max_key, Max{});
    }

    // Gives each thread at most one candidate, if they are few enough, so that later searches read no memory.
    __device__ void compact_candidates() {
        __shared__ SortKey compacted_keys[MAX_SAMPLING_THREADS];
        __shared__ uint32_t count;
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        bool is_full = false;
        visit_candidates([&](float logit, uint32_t token_id) {
            if (is_full) return;
            const uint32_t index = atomicAdd(&count, 1u);
            is_full = index >= blockDim.x;
            if (!is_full) compacted_keys[index] = make_sort_key(logit, token_id);
        });
        if (__syncthreads_count(is_full) > 0) return;
        thread_max_key = threadIdx.x < count ? compacted_keys[threadIdx.x] : 0;
        is_compacted = true;
    }

    // Raises `threshold` to the `k`th largest logit, by bisection.
    __device__ void apply_top_k(uint32_t k) {
        const auto raise_threshold = [&](auto count_at_least) {
            const uint32_t ordered_bits =
                find_max_ordered_bits([&](uint32_t ordered_bits) { return count_at_least(ordered_bits) >= k; });
            if (ordered_bits > to_ordered_bits(threshold)) threshold = from_ordered_bits(ordered_bits);
        };
        const auto count_threads_at_least = [&](uint32_t ordered_bits) {
            return uint32_t(__syncthreads_count(thread_max_key >> 32 >= ordered_bits));
        };
        // The segment maxima give a lower bound that rarely admits many more than `k` tokens.
        raise_threshold(count_threads_at_least);
        compact_candidates();
        if (is_compacted) return raise_threshold(count_threads_at_least);
        raise_threshold([&](uint32_t ordered_bits) {
            uint32_t count = 0;
            visit_candidates([&](float logit, uint32_t) { count += to_ordered_bits(logit) >= ordered_bits; });
            return reduce_block(count, Sum{});
        });
    }

    // The sum of exp((logit - max_logit) * scale) over the keys above `lower_bound`. It is accumulated in fixed point,
    // so the order of compaction cannot change it.
    __device__ float sum_exp_above(SortKey lower_bound, float max_logit, float scale) const {
        constexpr float FIXED_POINT_ONE = 1ull << 39;
        uint64_t sum_exp = 0;
        visit_candidates([&](float logit, uint32_t token_id) {
            if (make_sort_key(logit, token_id) > lower_bound)
                sum_exp += uint64_t(FIXED_POINT_ONE * fast_exp2((logit - max_logit) * scale * LOG2_E));
        });
        return float(reduce_block(sum_exp, Sum{})) / FIXED_POINT_ONE;
    }

    // Removes `max_key` from the candidates, and returns the next largest key, or zero if there is none.
    __device__ SortKey find_next_max_key(SortKey max_key) {
        if (const uint32_t owner_lanes = __ballot_sync(ALL_LANES, thread_max_key == max_key)) {
            SortKey next_key = 0;
            row.visit_segment(get_segment(__ffs(owner_lanes) - 1), [&](float logit, uint32_t token_id) {
                if (make_sort_key(logit, token_id) < max_key)
                    next_key = Max{}(next_key, make_sort_key(logit, token_id));
            });
            next_key = reduce_lanes(next_key, Max{});
            if (thread_max_key == max_key) thread_max_key = next_key;
        }
        return reduce_block(thread_max_key >> 32 < to_ordered_bits(threshold) ? 0 : thread_max_key, Max{});
    }
};
