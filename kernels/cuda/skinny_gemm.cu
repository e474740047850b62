// output = input * weightsᵀ for few rows, at the speed at which the weights can be read.
//
// The weights are row-major, as cuBLAS takes them. A block streams its share through a ring of stages in shared
// memory. Each warp but the last copies and multiplies 32 output features, and the last warp copies the input.
// Only that warp depends on the previous kernel, so the ring fills with weights while that kernel still runs.
// The grid's y splits the input features, and the kernel that reads the output sums the splits.

#include "common.cuh"

// These mirror src/skinny_gemm.rs.
constexpr uint32_t STAGE_WIDTH = 8;
constexpr uint32_t WARP_FEATURES = 32;
constexpr uint32_t MAX_GEMM_WARPS = 12;
constexpr uint32_t MAX_STAGES = 9;

constexpr uint32_t ROWS_PER_COPY = WARP_SIZE / STAGE_WIDTH;

// One row's chunks in one stage. They are swizzled, so that one chunk of eight adjacent rows covers all the banks.
using StageRow = Bf16x8[STAGE_WIDTH];

__device__ inline Bf16x8* get_stage_chunk(StageRow* rows, uint32_t row, uint32_t chunk) { return &rows[row][chunk ^ row % 8]; }

// `wait_for_copies` for a count from `MIN` to `MAX` that is not a constant.
template <uint32_t MIN, uint32_t MAX>
__device__ void wait_for_copy_groups(uint32_t pending_count) {
    if constexpr (MIN == MAX)
        wait_for_copies<MIN>();
    else if (pending_count <= (MIN + MAX) / 2)
        wait_for_copy_groups<MIN, (MIN + MAX) / 2>(pending_count);
    else
        wait_for_copy_groups<(MIN + MAX) / 2 + 1, MAX>(pending_count);
}

// A warp's weights: two tiles of 16 features. Another weight format replaces this type and nothing else.
struct Bf16Weights {
    const Bf16x8* matrix;
    // Where each row that this lane copies starts in `matrix`.
    uint32_t row_offsets[WARP_FEATURES / ROWS_PER_COPY];

    // A feature past the end repeats the last one, and its sums are never stored.
    __device__ Bf16Weights(const Bf16x8* matrix, uint32_t matrix_row_count, uint32_t width, uint32_t first_feature,
                           uint32_t tile_distance)
        : matrix(matrix) {
#pragma unroll
        for (uint32_t row = 0; row < WARP_FEATURES; row += ROWS_PER_COPY) {
            const uint32_t feature = first_feature + row / 16 * tile_distance + row % 16 + threadIdx.x % WARP_SIZE / STAGE_WIDTH;
            row_offsets[row / ROWS_PER_COPY] = min(feature, matrix_row_count - 1) * width;
        }
    }

    __device__ void start_loading(StageRow* rows, uint32_t column, bool is_in_bounds) const {
#pragma unroll
        for (uint32_t row = 0; row < WARP_FEATURES; row += ROWS_PER_COPY)
            start_streaming_copy(get_stage_chunk(rows, row + threadIdx.x % WARP_SIZE / STAGE_WIDTH, threadIdx.x % STAGE_WIDTH),
                                 matrix + (row_offsets[row / ROWS_PER_COPY] + column), is_in_bounds);
    }

    // The B operands of `multiply_add` for both halves of a tile, over two chunks.
    __device__ void load_fragments(uint32_t (&fragments)[4], StageRow* rows, uint32_t tile, uint32_t chunk) const {
        const uint32_t lane = threadIdx.x % WARP_SIZE;
        load_matrices(fragments, get_stage_chunk(rows, 16 * tile + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
    }
};

// Mirrors the arguments in src/skinny_gemm.rs. If `is_gated`, the matrix has `feature_count` gates and then as many
// ups, and the output is their SwiGLU in bfloat16. Otherwise it is float32, with `row_count` rows for each split.
#define SKINNY_GEMM_PARAMETERS                                                                                  \
    void *output, const Bf16x8 *input, const Bf16x8 *matrix, uint32_t row_count, uint32_t feature_count,        \
        uint32_t width, uint32_t output_stride, uint32_t stage_count, uint32_t is_gated

template <uint32_t MAX_ROWS>
__device__ void run_skinny_gemm(SKINNY_GEMM_PARAMETERS) {
    const uint32_t warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, weight_warp_count = blockDim.x / WARP_SIZE - 1;
    const uint32_t step_count = (width + STAGE_WIDTH - 1) / STAGE_WIDTH;
    const uint32_t first_step = blockIdx.y * step_count / gridDim.y, end_step = (blockIdx.y + 1) * step_count / gridDim.y;
    // A stage is the input's rows, and then each warp's weights.
    StageRow* const ring = static_cast<StageRow*>(get_dynamic_shared_memory());
    const uint32_t stage_rows = MAX_ROWS + weight_warp_count * WARP_FEATURES, ring_rows = stage_count * stage_rows;

    // Every warp runs this loop, with its own work on the stage that starts at a given row of the ring.
    const auto run_pipeline = [&](auto load_stage, auto multiply_stage) {
        const auto start_step = [&](uint32_t stage, uint32_t step) {
            const uint32_t column = step * STAGE_WIDTH + lane % STAGE_WIDTH;
            if (step < end_step) load_stage(stage, column, column < width);
            end_copy_group();
        };
#pragma unroll 1
        for (uint32_t stage = 0; stage < stage_count; ++stage) start_step(stage * stage_rows, first_step + stage);
        wait_for_previous_kernel();
#pragma unroll 1
        for (uint32_t step = first_step, stage = 0, consumed_stage = NONE; step < end_step; ++step) {
            wait_for_copy_groups<0, MAX_STAGES - 2>(stage_count - 2);
            synchronize_warp_roles();
            if (consumed_stage != NONE) start_step(consumed_stage, step + stage_count - 1);
            multiply_stage(stage);
            consumed_stage = stage;
            stage = stage + stage_rows == ring_rows ? 0 : stage + stage_rows;
        }
    };

    allow_dependent_launch();
    if (warp == weight_warp_count) {
        wait_for_previous_kernel();
        // Rows past `row_count` stay uninitialized. They only reach sums that are never stored.
        const auto load_input = [&](uint32_t stage, uint32_t column, bool is_in_bounds) {
#pragma unroll
            for (uint32_t first_row = 0; first_row < MAX_ROWS; first_row += ROWS_PER_COPY)
                if (const uint32_t row = first_row + lane / STAGE_WIDTH; row < row_count)
                    start_copy(get_stage_chunk(ring + stage, row, lane % STAGE_WIDTH), input + (row * width + column), is_in_bounds);
        };
        return run_pipeline(load_input, [](uint32_t) {});
    }

    const uint32_t first_feature = (blockIdx.x * weight_warp_count + warp) * (is_gated ? 16 : WARP_FEATURES);
    const Bf16Weights weights(matrix, is_gated ? 2 * feature_count : feature_count, width, first_feature,
                              is_gated ? feature_count : 16);
    StageRow* const weight_rows = ring + MAX_ROWS + warp * WARP_FEATURES;
    // By tile of 16 rows, and by 8 features.
    float sums[MAX_ROWS / 16][4][4] = {};
    const auto load_weights = [&](uint32_t stage, uint32_t column, bool is_in_bounds) {
        weights.start_loading(weight_rows + stage, column, is_in_bounds);
    };
    run_pipeline(load_weights, [&](uint32_t stage) {
#pragma unroll
        for (uint32_t chunk = 0; chunk < STAGE_WIDTH; chunk += 2) {
            uint32_t a[MAX_ROWS / 16][4], b[2][4];
            weights.load_fragments(b[0], weight_rows + stage, 0, chunk);
            weights.load_fragments(b[1], weight_rows + stage, 1, chunk);
#pragma unroll
            for (uint32_t m = 0; m < MAX_ROWS / 16; ++m) {
                load_matrices(a[m], get_stage_chunk(ring + stage, 16 * m + lane % 16, chunk + lane / 16));
#pragma unroll
                for (uint32_t n = 0; n < 4; ++n) multiply_add(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
    });

#pragma unroll
    for (uint32_t m = 0; m < MAX_ROWS / 8; ++m) {
        const uint32_t row = 8 * m + lane / 4, i = m % 2 * 2;
#pragma unroll
        for (uint32_t n = 0; n < 4; ++n) {
            const uint32_t feature = first_feature + 8 * n + lane % 4 * 2;
            if (row >= row_count || feature >= feature_count) continue;
            const uint64_t pair_index = (uint64_t{blockIdx.y * row_count + row} * output_stride + feature) / 2;
            const float(&sum)[4] = sums[m / 2][n], (&up)[4] = sums[m / 2][n % 2 + 2];
            if (!is_gated)
                static_cast<float2*>(output)[pair_index] = {sum[i], sum[i + 1]};
            else if (n < 2)
                static_cast<uint32_t*>(output)[pair_index] =
                    pack_bf16(apply_swiglu(sum[i], up[i]), apply_swiglu(sum[i + 1], up[i + 1]));
        }
    }
}

#define SKINNY_GEMM_KERNEL(MAX_ROWS)                                                                            \
    extern "C" __global__ void __launch_bounds__(MAX_GEMM_WARPS * WARP_SIZE, 1)                                      \
        skinny_gemm_##MAX_ROWS(SKINNY_GEMM_PARAMETERS) {                                                        \
        run_skinny_gemm<MAX_ROWS>(output, input, matrix, row_count, feature_count, width, output_stride,        \
                                  stage_count, is_gated);                                                       \
    }

SKINNY_GEMM_KERNEL(16)
SKINNY_GEMM_KERNEL(32)
SKINNY_GEMM_KERNEL(64)
