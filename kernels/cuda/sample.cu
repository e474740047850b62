// Samples one row of logits per block, without sorting. It gives the same token as the CPU sampler, by the Gumbel-max
// trick: the argmax of scaled logit plus noise, where the noise is a hash.

#include "candidates.cuh"

// Above the largest difference between two values of the noise.
constexpr float NOISE_RANGE = 26;

// Mirrors the type in src/sample.rs.
struct alignas(8) TokenLogprob {
    uint32_t token_id;
    float logprob;
};

// The `counter`th output of SplitMix64 started from `key`.
__device__ inline uint64_t splitmix64(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

// Samples among the candidates whose keys are above `lower_bound`, and returns the key of the sampled token's logit.
__device__ SortKey find_gumbel_max(Candidates candidates, const SampleRow& row, SortKey max_key, SortKey lower_bound) {
    candidates.threshold = fmaxf(candidates.threshold, get_key_value(max_key) - NOISE_RANGE / row.scale);
    SortKey max_score_key = make_sort_key(-INFINITY, NONE);
    const auto add_candidate = [&](float logit, uint32_t token_id) {
        const float scaled = (logit - get_key_value(max_key)) * row.scale;
        const uint32_t bits = splitmix64(row.noise_key, token_id) >> 32;
        // The noise is below -ln(uniform), which the leading zeros bound with no logarithm.
        if (scaled + float(__clz(bits) + 1) / LOG2_E < get_key_value(max_score_key) ||
            make_sort_key(logit, token_id) <= lower_bound)
            return;
        const float uniform = fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - FLT_EPSILON / 2);
        max_score_key = Max{}(max_score_key, make_sort_key(scaled - logf(-log1pf(-uniform)), token_id));
    };
    add_candidate(get_key_value(max_key), get_key_token_id(max_key));
    candidates.visit_candidates(add_candidate);
    const uint32_t sampled_token_id = get_key_token_id(reduce_block(max_score_key, Max{}));
    return make_sort_key(candidates.row.logits[sampled_token_id], sampled_token_id);
}

__device__ uint32_t sample_token(Candidates candidates, const SampleRow& row, SortKey max_key) {
    const float max_logit = get_key_value(max_key);
    candidates.threshold = fmaxf(candidates.threshold, max_logit + row.min_p_offset);
    if (row.top_k > 0) candidates.apply_top_k(row.top_k);
    const float nucleus_mass = row.top_p < 1 ? row.top_p * candidates.sum_exp_above(0, max_logit, row.scale) : 0;

    // Top-p by rejection sampling, without computing the nucleus. A Gumbel-max sample from a superset that lies in the
    // nucleus is also the nucleus's sample. Otherwise sampling repeats among the more likely tokens, which have half of
    // the mass on average.
    for (SortKey lower_bound = 0;;) {
        const SortKey sampled_key = find_gumbel_max(candidates, row, max_key, lower_bound);
        // A key outside this range ends the loop even if a faulty kernel gave the wrong `max_key`.
        const bool may_be_outside = row.top_p < 1 && lower_bound < sampled_key && sampled_key < max_key;
        if (!may_be_outside || candidates.sum_exp_above(sampled_key, max_logit, row.scale) < nucleus_mass)
            return get_key_token_id(sampled_key);
        lower_bound = sampled_key;
    }
}

// Undoes one list of `adjust_logits`.
__device__ void restore_logits(float* logits, const LogitAdjustment* adjustments, uint32_t count) {
    __syncthreads();
    for (uint32_t index = threadIdx.x; index < count; index += blockDim.x)
        logits[adjustments[index].token_id] = __uint_as_float(adjustments[index].bits);
    __syncthreads();
}

// `results` gets an entry for each row. From each row's `first_top_logprob` on, it gets the most likely tokens or those
// in `logprob_token_ids`, and then the masked mass. `sampled_token_ids` gets a valid token even for a failed row.
extern "C" __global__ void __launch_bounds__(MAX_SAMPLING_THREADS, 1)
    sample_tokens(TokenLogprob* results, uint32_t* sampled_token_ids, float* all_logits, const SortKey* segment_maxima,
                  const LogitAdjustment* adjustments, const SampleRow* rows, const uint32_t* masks,
                  const uint32_t* logprob_token_ids, uint32_t vocab_size) {
    const SampleRow& row = rows[blockIdx.x];
    Candidates candidates{MaskedLogits::from_row(all_logits, masks, row, vocab_size, blockDim.x)};
    float* logits = all_logits + (candidates.row.logits - all_logits);
    const uint32_t* mask = candidates.row.mask;
    const auto write_result = [&](uint32_t index, uint32_t token_id, float logprob) {
        if (threadIdx.x == 0) results[index] = {token_id, logprob};
    };
    wait_for_previous_kernel();

    candidates.thread_max_key = segment_maxima[blockIdx.x * blockDim.x + get_segment(threadIdx.x % WARP_SIZE)];
    SortKey max_key = reduce_block(candidates.thread_max_key, Max{});
    if (threadIdx.x == 0) sampled_token_ids[blockIdx.x] = 0;
    if (!(fabsf(get_key_value(max_key)) <= FLT_MAX)) return write_result(blockIdx.x, NONE, 0);
    const uint32_t token_id = row.target_token_id != NONE ? row.target_token_id
                              : row.scale == 0            ? get_key_token_id(max_key)
                                                          : sample_token(candidates, row, max_key);
    if (threadIdx.x == 0) sampled_token_ids[blockIdx.x] = token_id;
    if (row.top_logprob_count == NONE) return write_result(blockIdx.x, token_id, 0);

    if (row.bias_count + row.penalty_count > 0) {
        restore_logits(logits, adjustments + row.first_penalty, row.penalty_count);
        restore_logits(logits, adjustments + row.first_bias, row.bias_count);
        max_key = candidates.find_max_key();
    }
    const float max_logit = get_key_value(max_key), log_sum_exp = logf(candidates.sum_exp_above(0, max_logit, 1));
    const auto write_logprob = [&](uint32_t index, uint32_t token_id) {
        const bool is_allowed = !mask || mask[token_id / 32] >> token_id % 32 & 1;
        write_result(index, token_id, is_allowed ? logits[token_id] - max_logit - log_sum_exp : -INFINITY);
    };
    write_logprob(blockIdx.x, token_id);
    if (row.returns_masked_mass) {
        Candidates unmasked{{logits, nullptr, vocab_size, blockDim.x}};
        const float unmasked_max_logit = get_key_value(unmasked.find_max_key());
        const float allowed_mass = fast_exp2((max_logit - unmasked_max_logit + log_sum_exp) * LOG2_E) /
                                   unmasked.sum_exp_above(0, unmasked_max_logit, 1);
        write_result(row.first_top_logprob + row.top_logprob_count, NONE, fmaxf(1 - allowed_mass, 0));
    }
    if (row.first_logprob_token != NONE) {
        for (uint32_t index = 0; index < row.top_logprob_count; ++index)
            write_logprob(row.first_top_logprob + index, logprob_token_ids[row.first_logprob_token + index]);
        return;
    }
    for (uint32_t index = 0; index < row.top_logprob_count; ++index) {
        if (index > 0 && max_key > 0) max_key = candidates.find_next_max_key(max_key);
        // A key of zero has the token NONE.
        write_result(row.first_top_logprob + index, get_key_token_id(max_key),
                     get_key_value(max_key) - max_logit - log_sum_exp);
    }
}
