// The last part of a linear layer's epilogue, which runs in the kernel that reads its output.
#pragma once

#include "common.cuh"

// Mirrors `LinearOutput` in src/rows.rs, which describes its fields.
struct LinearOutput {
    const void* values;
    const F32x8* bias;
    uint32_t split_count;

    // Sums the splits of the chunk at `column` of this block's row, and adds the bias. Rows have `width` chunks.
    __device__ F32x8 load_chunk(uint32_t column, uint32_t width) const {
        constexpr uint32_t LOAD_BATCH_SIZE = 4;
        const uint64_t index = uint64_t{blockIdx.x} * width + column, split_stride = uint64_t{gridDim.x} * width;
        F32x8 sum = bias ? bias[column] : F32x8{};
        if (split_count == 0) return sum + to_f32x8(static_cast<const Bf16x8*>(values)[index]);
#pragma unroll 1
        for (uint32_t first = 0; first < split_count; first += LOAD_BATCH_SIZE) {
            F32x8 splits[LOAD_BATCH_SIZE];
#pragma unroll
            for (uint32_t i = 0; i < LOAD_BATCH_SIZE; ++i)
                splits[i] = first + i < split_count
                                ? static_cast<const F32x8*>(values)[(first + i) * split_stride + index]
                                : F32x8{};
#pragma unroll
            for (uint32_t i = 0; i < LOAD_BATCH_SIZE; ++i) sum = sum + splits[i];
        }
        return sum;
    }
};
