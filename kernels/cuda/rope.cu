// Rotates queries and keys, and stores the keys and the values in their pages. A thread takes one chunk of one
// head, and gets the chunk from the other half of the head by a shuffle.

#include "linear_output.cuh"

// `cos_sin_cache` holds, for each position, half a head of cosines and then of sines.
extern "C" __global__ void __launch_bounds__(4 * WARP_SIZE, 1)
    rope_and_store(Bf16x8* queries, Bf16x8* keys, Bf16x8* values, const F32x8* cos_sin_cache, const uint32_t* positions,
                   const uint32_t* slots, const void* qkv, const F32x8* qkv_bias, uint32_t qkv_split_count,
                   uint32_t query_head_count, uint32_t kv_head_count, uint32_t head_width) {
    allow_dependent_launch();
    const uint32_t half_width = head_width / 2, query_width = query_head_count * head_width,
                   kv_width = kv_head_count * head_width;
    const uint32_t column = get_thread_index_in_row(), width = query_width + 2 * kv_width, slot = slots[blockIdx.x];
    const F32x8* cos_sin = cos_sin_cache + uint64_t{positions[blockIdx.x]} * head_width + column % half_width;
    const F32x8 cosine = cos_sin[0], sine = cos_sin[half_width];
    wait_for_previous_kernel();
    // A row that only pads the batch has no slot.
    if (slot == NONE) return;

    F32x8 chunk = LinearOutput{qkv, qkv_bias, qkv_split_count}.load_chunk(column < width ? column : 0, width);
    const bool is_value = column >= query_width + kv_width;
    const float sign = column % head_width < half_width ? -1 : 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float paired_value = __shfl_xor_sync(ALL_LANES, chunk.at[i], half_width);
        if (!is_value) chunk.at[i] = chunk.at[i] * cosine.at[i] + sign * paired_value * sine.at[i];
    }

    if (column < query_width)
        queries[uint64_t{blockIdx.x} * query_width + column] = to_bf16x8(chunk);
    else if (column < width)
        (is_value ? values : keys)[uint64_t{slot} * kv_width + (column - query_width) % kv_width] = to_bf16x8(chunk);
}
