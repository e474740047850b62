// Runs kernels on the host, taking their arguments the way that cuLaunchKernel does.
//
// The first block of a dependent launch runs as far as its `wait_for_previous_kernel` before the kernels ahead of it
// start, so any access that precedes the wait by mistake gives a wrong result.

#include <algorithm>
#include <mutex>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ptx_on_host.h"

#include "../cuda/module.cu"

// Mirrors `RawLaunch` in src/host.rs.
struct Launch {
    const char* name;
    size_t name_len;
    dim3 grid, block;
    size_t shared_bytes;
    const void* const* arguments;
    // A letter for each argument: pointer, unsigned or float.
    const char* type_codes;
    size_t argument_count;
    bool is_dependent, skips_wait;
};

// How many kernels a dependent launch starts ahead of. Static shared memory has one copy, so no kernel that writes to
// it before its wait may be launched twice within this distance.
constexpr size_t MAX_EARLY_LAUNCHES = 3;

// The fibers and the shared memory are static.
static std::mutex device_mutex;
static fibers::Block blocks[MAX_EARLY_LAUNCHES + 1];

template <typename T>
constexpr char TYPE_CODE = std::is_pointer_v<T>          ? 'p'
                           : std::is_same_v<T, uint32_t> ? 'u'
                           : std::is_same_v<T, float>    ? 'f'
                                                         : '?';

template <typename... Parameters, size_t... I>
static void call_kernel(void (*kernel)(Parameters...), const Launch& launch, std::index_sequence<I...>) {
    kernel(*static_cast<const Parameters*>(launch.arguments[I])...);
}

template <typename... Parameters>
static std::function<void()> bind_arguments(void (*kernel)(Parameters...), const Launch& launch) {
    constexpr std::array type_codes{TYPE_CODE<Parameters>...};
    if (!std::equal(type_codes.begin(), type_codes.end(), launch.type_codes, launch.type_codes + launch.argument_count))
        return nullptr;
    return [kernel, &launch] { call_kernel(kernel, launch, std::index_sequence_for<Parameters...>{}); };
}

// Null if no kernel has the launch's name and parameters.
static std::function<void()> find_kernel(const Launch& launch) {
    const std::string_view name(launch.name, launch.name_len);
#define KERNEL(kernel)                                                                                                 \
    if (name == #kernel) return bind_arguments(kernel, launch);
    KERNEL(add_rms_norm)
    KERNEL(adjust_logits)
    KERNEL(attention_64)
    KERNEL(attention_128)
    KERNEL(attention_merge)
    KERNEL(embed_tokens)
    KERNEL(find_segment_maxima)
    KERNEL(rope_and_store)
    KERNEL(sample_tokens)
    KERNEL(select_rows)
    KERNEL(skinny_gemm_16)
    KERNEL(skinny_gemm_32)
    KERNEL(skinny_gemm_64)
    KERNEL(swiglu)
    return nullptr;
}

static void select_first_block(const Launch* launches, size_t index) {
    fibers::current_block = &blocks[index % std::size(blocks)];
    gridDim = launches[index].grid;
    blockDim = launches[index].block;
    blockIdx = {};
}

static void start_launch(const Launch* launches, size_t index, bool is_early) {
    select_first_block(launches, index);
    if (gridDim.x < 1 || gridDim.x > INT32_MAX || gridDim.y < 1 || gridDim.y > 65535)
        fibers::abort_with_error("the grid size is outside CUDA's limits");
    if (blockDim.x < 1 || blockDim.x > fibers::MAX_THREADS || blockDim.x % WARP_SIZE)
        fibers::abort_with_error("a block must be 1 to 32 warps");
    fibers::Block& block = *fibers::current_block;
    block.kernel = find_kernel(launches[index]);
    block.dynamic_shared_memory = std::vector<unsigned __int128>(launches[index].shared_bytes / 16);
    block.is_previous_kernel_running = !launches[index].skips_wait;
    fibers::reset_block();
    if (is_early) fibers::run_block(false);
}

static void finish_launch(const Launch* launches, size_t index) {
    select_first_block(launches, index);
    fibers::current_block->is_previous_kernel_running = false;
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
            if (blockIdx.x + blockIdx.y > 0) fibers::reset_block();
            fibers::run_block(blockIdx.x % 2);
        }
    }
}

// Returns the index of the first launch that matches no kernel, and then runs none. Otherwise returns `count`.
extern "C" size_t sgr_launch_on_host(const Launch* launches, size_t count) {
    const Launch* unknown = std::find_if_not(launches, launches + count, find_kernel);
    if (unknown != launches + count) return unknown - launches;

    const std::lock_guard lock(device_mutex);
    for (size_t index = 0, started_count = 0; index < count; ++index) {
        if (started_count == index) start_launch(launches, started_count++, false);
        while (started_count < std::min(count, index + MAX_EARLY_LAUNCHES + 1) && launches[started_count].is_dependent)
            start_launch(launches, started_count++, true);
        finish_launch(launches, index);
    }
    return count;
}
