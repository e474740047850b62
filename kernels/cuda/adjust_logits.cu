// Applies each row's logit bias and then its penalties, in place. A block takes one row.

#include "sample.cuh"

template <typename Adjust>
__device__ void apply_adjustments(float* logits, LogitAdjustment* adjustments, uint32_t count, Adjust adjust) {
    for (uint32_t index = threadIdx.x; index < count; index += blockDim.x) {
        const LogitAdjustment adjustment = adjustments[index];
        const float logit = logits[adjustment.token_id];
        adjustments[index].bits = __float_as_uint(logit);
        if (fabsf(logit) <= FLT_MAX)
            logits[adjustment.token_id] = fminf(fmaxf(adjust(logit, adjustment.bits), -FLT_MAX), FLT_MAX);
    }
}

extern "C" __global__ void __launch_bounds__(1024)
    adjust_logits(float* all_logits, LogitAdjustment* adjustments, const SampleRow* rows, uint32_t logit_stride) {
    allow_dependent_launch();
    const SampleRow row = rows[blockIdx.x];
    float* logits = all_logits + uint64_t{blockIdx.x} * logit_stride;
    wait_for_previous_kernel();
    apply_adjustments(logits, adjustments + row.first_bias, row.bias_count,
                      [](float logit, uint32_t bias) { return logit + __uint_as_float(bias); });
    __syncthreads();
    apply_adjustments(
        logits, adjustments + row.first_penalty, row.penalty_count, [&](float logit, uint32_t output_count) {
            const float scaled = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
            return output_count == 0 ? scaled
                                     : scaled - (row.presence_penalty + float(output_count) * row.frequency_penalty);
        });
}
