// Merges by log-sum-exp the partial outputs of rows whose keys were split between tiles. A warp merges one head of
// one row.

#include "attention.cuh"

// Without the bounds, the compiler saves registers by waiting for each partial output before it loads the next.
extern "C" __global__ void __launch_bounds__(4 * WARP_SIZE, 1)
    attention_merge(uint2* output, const F32x4* partial_outputs, const float* partial_lse, const SplitKvMerge* merges,
                    uint32_t head_count, uint32_t head_width) {
    constexpr uint32_t LOAD_BATCH_SIZE = 8;
    allow_dependent_launch();
    const SplitKvMerge merge = merges[blockIdx.x];
    const uint32_t head = get_thread_index_in_row() / WARP_SIZE, lane = threadIdx.x % WARP_SIZE,
                   lane_count = 2 * head_width;
    wait_for_previous_kernel();
    if (merge.partial_count == 0 || head >= head_count || lane >= lane_count) return;

    float max_lse = -FLT_MAX, weight_sum = 0, sums[4] = {};
    for (uint32_t first = 0; first < merge.partial_count; first += LOAD_BATCH_SIZE) {
        float lse[LOAD_BATCH_SIZE];
        F32x4 values[LOAD_BATCH_SIZE];
#pragma unroll
        for (uint32_t i = 0; i < LOAD_BATCH_SIZE; ++i) {
            const bool is_present = first + i < merge.partial_count;
            const uint64_t index = uint64_t{merge.first_partial + first + i} * head_count + head;
            lse[i] = is_present ? partial_lse[index] : -INFINITY;
            values[i] = is_present ? partial_outputs[index * lane_count + lane] : F32x4{};
        }
#pragma unroll
        for (uint32_t i = 0; i < LOAD_BATCH_SIZE; ++i) {
            const float new_max = fmaxf(max_lse, lse[i]);
            const float rescale = fast_exp2(max_lse - new_max), weight = fast_exp2(lse[i] - new_max);
            max_lse = new_max;
            weight_sum = weight_sum * rescale + weight;
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[j] = sums[j] * rescale + weight * values[i].at[j];
        }
    }
    const float scale = __fdividef(1, weight_sum);
    output[(uint64_t{blockIdx.x} * head_count + head) * lane_count + lane] = {
        pack_bf16(sums[0] * scale, sums[1] * scale), pack_bf16(sums[2] * scale, sums[3] * scale)};
}
