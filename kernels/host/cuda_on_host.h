// As much of CUDA C++ as the kernels use, for a host compiler. One block runs at a time.
#pragma once

#include <math.h>
#include <string.h>

#include "fibers.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) float2 {
    float x, y;
};

struct alignas(8) uint2 {
    uint32_t x, y;
};

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline uint32_t atomicAdd(uint32_t* sum, uint32_t value) { return (*sum += value) - value; }

inline void __syncthreads() { fibers::suspend_thread(fibers::FiberState::WaitingForBlock); }

inline int __syncthreads_count(bool predicate) {
    // The first thread to resume latches the total, before any thread can add to the next count.
    static int running_count, total;
    static uint64_t generation;
    const uint64_t entry_generation = generation;
    running_count += predicate;
    __syncthreads();
    if (generation == entry_generation) total = running_count, running_count = 0, ++generation;
    return total;
}

template <typename T>
T __shfl_xor_sync(uint32_t lanes, T value, uint32_t distance) {
    if (lanes != 0xFFFFFFFFu) fibers::abort_with_error("a shuffle of part of a warp is not implemented");
    return fibers::exchange_in_warp(value)[threadIdx.x % fibers::WARP_SIZE ^ distance];
}

inline uint32_t __ballot_sync(uint32_t lanes, bool predicate) {
    if (lanes != 0xFFFFFFFFu) fibers::abort_with_error("a ballot of part of a warp is not implemented");
    const bool* predicates = fibers::exchange_in_warp(predicate);
    uint32_t bits = 0;
    for (uint32_t lane = 0; lane < fibers::WARP_SIZE; ++lane) bits |= uint32_t{predicates[lane]} << lane;
    return bits;
}
