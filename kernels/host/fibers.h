// Runs a block's threads as fibers, which yield only at synchronization points.
//
// Each warp runs until it blocks before the next one starts, in ascending order in some blocks and descending order in
// others, so that a missing barrier gives a wrong result deterministically.
#pragma once

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <sanitizer/common_interface_defs.h>
// The sanitizer's `_longjmp` clears stack frames that a fiber later resumes, and makes a system call to do it.
static const auto long_jump = reinterpret_cast<void (*)(jmp_buf, int)>(dlsym(dlopen(LIBC_SO, RTLD_LAZY), "_longjmp"));
#else
constexpr auto long_jump = _longjmp;
inline void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
inline void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

struct dim3 {
    uint32_t x, y, z;
};

static dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace fibers {

constexpr uint32_t MAX_THREADS = 1024, WARP_SIZE = 32;
constexpr size_t STACK_BYTES = 128 << 10;

enum class FiberState { Ready, WaitingForWarp, WaitingForBlock, WaitingForPreviousKernel, Finished };

struct Fiber {
    // `_longjmp` is many times faster than `swapcontext`, which makes a system call.
    jmp_buf registers;
    const void* stack;
    size_t stack_bytes;
    FiberState state;
};

// A `cp.async` that has read its source, and has not been waited for.
struct PendingCopy {
    void* destination;
    std::array<uint8_t, 16> bytes;
    uint64_t group;
};

// The threads and memory of one block. Several are alive while dependent launches wait for earlier kernels.
struct Block {
    struct Thread : Fiber {
        std::vector<PendingCopy> pending_copies;
        uint64_t copy_group_count;
    } threads[MAX_THREADS];
    std::function<void()> kernel;
    // Exactly the launch's `shared_bytes`, so that the sanitizer detects an overrun.
    std::vector<unsigned __int128> dynamic_shared_memory;
    bool is_previous_kernel_running;
};

static Fiber scheduler;
static Block* current_block;

inline Block::Thread& get_current_thread() { return current_block->threads[threadIdx.x]; }

[[noreturn]] inline void abort_with_error(const char* message) {
    fprintf(stderr, "kernel error in block (%u, %u), thread %u: %s\n", blockIdx.x, blockIdx.y, threadIdx.x, message);
    abort();
}

__attribute__((noinline)) inline void switch_fiber(Fiber& to, Fiber& from) {
    void* fake_stack = nullptr;
    if (_setjmp(from.registers) == 0) {
        __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
        long_jump(to.registers, 1);
    }
    __sanitizer_finish_switch_fiber(fake_stack, &from == &scheduler ? nullptr : &scheduler.stack,
                                    &from == &scheduler ? nullptr : &scheduler.stack_bytes);
}

inline void suspend_thread(FiberState reason) {
    get_current_thread().state = reason;
    switch_fiber(scheduler, get_current_thread());
}

inline void run_kernels() {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
    for (;;) {
        current_block->kernel();
        suspend_thread(FiberState::Finished);
    }
}

// A fiber is created on first use, and reused for every launch.
__attribute__((noinline)) inline void resume_fiber(Fiber& fiber) {
    if (fiber.stack) return switch_fiber(fiber, scheduler);
    ucontext_t context;
    getcontext(&context);
    fiber.stack = context.uc_stack.ss_sp = malloc(STACK_BYTES);
    fiber.stack_bytes = context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_kernels, 0);
    void* fake_stack = nullptr;
    if (_setjmp(scheduler.registers) == 0) {
        __sanitizer_start_switch_fiber(&fake_stack, fiber.stack, fiber.stack_bytes);
        setcontext(&context);
    }
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Runs a warp until each of its threads has finished or waits for something outside the warp.
inline void run_warp(uint32_t warp) {
    for (uint32_t waiting_count = WARP_SIZE; waiting_count > 0;) {
        waiting_count = 0;
        for (threadIdx.x = warp * WARP_SIZE; threadIdx.x < (warp + 1) * WARP_SIZE; ++threadIdx.x) {
            Fiber& fiber = get_current_thread();
            if (fiber.state == FiberState::Ready || fiber.state == FiberState::WaitingForWarp) resume_fiber(fiber);
            waiting_count += fiber.state == FiberState::WaitingForWarp;
        }
        if (waiting_count % WARP_SIZE != 0) abort_with_error("only part of a warp reached a warp-wide instruction");
    }
}

// Makes the current block's threads that stopped for `reason` ready, and returns whether there were any.
inline bool wake_threads(FiberState reason) {
    bool has_woken = false;
    for (Fiber& fiber : std::span(current_block->threads, blockDim.x))
        if (fiber.state == reason) fiber.state = FiberState::Ready, has_woken = true;
    return has_woken;
}

inline void reset_block() {
    for (Block::Thread& thread : std::span(current_block->threads, blockDim.x)) {
        thread.state = FiberState::Ready;
        thread.pending_copies.clear();
    }
    std::ranges::fill(current_block->dynamic_shared_memory, ~static_cast<unsigned __int128>(0));
}

// Runs the current block until it ends, or until a thread waits for the previous kernel. A second call continues.
inline void run_block(bool is_reversed) {
    const uint32_t warp_count = blockDim.x / WARP_SIZE;
    do {
        for (uint32_t index = 0; index < warp_count; ++index) run_warp(is_reversed ? warp_count - 1 - index : index);
    } while (!wake_threads(FiberState::WaitingForPreviousKernel) && wake_threads(FiberState::WaitingForBlock));
}

// Synchronizes the warp, and returns each lane's `value`.
template <typename T>
const T* exchange_in_warp(const T& value) {
    // Double-buffered, because a lane may be one exchange ahead of the last reader.
    static T buffers[2][MAX_THREADS];
    static uint8_t buffer_indices[MAX_THREADS];
    T* buffer = buffers[buffer_indices[threadIdx.x] ^= 1];
    buffer[threadIdx.x] = value;
    suspend_thread(FiberState::WaitingForWarp);
    return buffer + threadIdx.x / WARP_SIZE * WARP_SIZE;
}

}  // namespace fibers
