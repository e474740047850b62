// Host implementations of cuda/ptx.cuh, written from the PTX manual's description of each instruction.
#pragma once

#include <array>
#include <vector>

#include "cuda_on_host.h"

inline uint32_t pack_bf16(float low, float high) {
    const auto round_to_bf16 = [](float value) -> uint32_t {
        const uint32_t bits = __float_as_uint(value);
        return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
    };
    return round_to_bf16(low) | round_to_bf16(high) << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline void wait_for_previous_kernel() {
    if (fibers::current_block->is_previous_kernel_running)
        fibers::suspend_thread(fibers::FiberState::WaitingForPreviousKernel);
}

// Dependent launches start early here whether or not they are allowed to.
inline void allow_dependent_launch() {}

inline void synchronize_warp_roles() { __syncthreads(); }

inline void* get_dynamic_shared_memory() { return fibers::current_block->dynamic_shared_memory.data(); }

namespace ptx {

inline void require_alignment(const void* pointer) {
    if (reinterpret_cast<uintptr_t>(pointer) % 16) fibers::abort_with_error("a 16-byte access is misaligned");
}

inline float unpack_bf16(uint32_t pair, uint32_t index) { return __uint_as_float(pair >> 16 * index << 16); }

}  // namespace ptx

// The source is read at once, and the destination holds NaNs until the copy is waited for.
inline void start_copy(void* shared, const void* global, bool is_read) {
    ptx::require_alignment(shared);
    ptx::require_alignment(global);
    memset(shared, 0xFF, 16);
    auto& thread = fibers::get_current_thread();
    thread.pending_copies.push_back({shared, {}, thread.copy_group_count});
    if (is_read) memcpy(&thread.pending_copies.back().bytes, global, 16);
}

inline void start_streaming_copy(void* shared, const void* global, bool is_read) {
    start_copy(shared, global, is_read);
}

inline void end_copy_group() { ++fibers::get_current_thread().copy_group_count; }

template <int PENDING>
void wait_for_copies() {
    auto& thread = fibers::get_current_thread();
    std::erase_if(thread.pending_copies, [&](const fibers::PendingCopy& copy) {
        return copy.group + PENDING < thread.copy_group_count && memcpy(copy.destination, &copy.bytes, 16);
    });
}

template <bool IS_TRANSPOSED>
void load_matrices_on_host(uint32_t (&to)[4], const void* shared_row) {
    ptx::require_alignment(shared_row);
    std::array<uint16_t, 8> lane_row;
    memcpy(&lane_row, shared_row, 16);
    const auto* rows = fibers::exchange_in_warp(lane_row);
    const uint32_t g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (uint32_t matrix = 0; matrix < 4; ++matrix, rows += 8) {
        const auto get_element = [&](uint32_t column) -> uint32_t {
            return IS_TRANSPOSED ? rows[column][g] : rows[g][column];
        };
        to[matrix] = get_element(2 * t) | get_element(2 * t + 1) << 16;
    }
}

inline void load_matrices(uint32_t (&to)[4], const void* row) { load_matrices_on_host<false>(to, row); }
inline void load_matrices_transposed(uint32_t (&to)[4], const void* row) { load_matrices_on_host<true>(to, row); }

inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Fragments {
        uint32_t a[4], b[2];
    };
    const Fragments* lanes = fibers::exchange_in_warp(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
#pragma GCC unroll 16
        for (uint32_t k = 0; k < 16; ++k)
            c[i] += ptx::unpack_bf16(lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k % 2) *
                    ptx::unpack_bf16(lanes[column * 4 + k % 8 / 2].b[k / 8], k % 2);
    }
}
