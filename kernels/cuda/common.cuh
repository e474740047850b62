// Sixteen-byte accesses, and reductions.
#pragma once

#include <float.h>
#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#include "ptx.cuh"
#endif

// The sentinel for a missing index.
constexpr uint32_t NONE = 0xFFFFFFFFu;
constexpr uint32_t WARP_SIZE = 32;
constexpr uint32_t ALL_LANES = 0xFFFFFFFFu;
constexpr float LOG2_E = 1.442695041f;

// Widths and strides are counted in these chunks of eight values.
struct alignas(16) Bf16x8 {
    uint32_t pairs[4];
};

struct alignas(16) F32x8 {
    float at[8];
};

struct alignas(16) F32x4 {
    float at[4];
};

__device__ inline F32x8 to_f32x8(Bf16x8 packed) {
    F32x8 values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        values.at[2 * i] = __uint_as_float(packed.pairs[i] << 16);
        values.at[2 * i + 1] = __uint_as_float(packed.pairs[i] & 0xFFFF0000u);
    }
    return values;
}

__device__ inline Bf16x8 to_bf16x8(F32x8 values) {
    Bf16x8 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) packed.pairs[i] = pack_bf16(values.at[2 * i], values.at[2 * i + 1]);
    return packed;
}

__device__ inline F32x8 operator+(F32x8 a, F32x8 b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) a.at[i] += b.at[i];
    return a;
}

__device__ inline float apply_swiglu(float gate, float up) {
    return up * __fdividef(gate, 1 + fast_exp2(-LOG2_E * gate));
}

// In a grid with a row for each x, and the row's threads along y.
__device__ inline uint32_t get_thread_index_in_row() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
    __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Reduces each group of `LANES` adjacent lanes, all of which get the result.
template <uint32_t LANES = WARP_SIZE, typename T, typename Combine>
__device__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
    for (uint32_t distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Reduces a block of whole warps. Zero must be the identity of `combine`.
template <typename T, typename Combine>
__device__ T reduce_block(T value, Combine combine) {
    __shared__ T warp_results[WARP_SIZE];
    const uint32_t lane = threadIdx.x % WARP_SIZE;
    value = reduce_lanes(value, combine);
    if (lane == 0) warp_results[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    value = lane < blockDim.x / WARP_SIZE ? warp_results[lane] : T{0};
    // The next reduction writes the same memory.
    __syncthreads();
    return reduce_lanes(value, combine);
}
