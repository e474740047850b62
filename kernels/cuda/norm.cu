// Adds an update, if there is one, to the residual, and normalizes the sum. A block holds a row in registers.

#include "linear_output.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    add_rms_norm(Bf16x8* output, F32x8* residual, const F32x8* weight, const void* update, const F32x8* update_bias,
                 uint32_t update_split_count, uint32_t width, float epsilon) {
    allow_dependent_launch();
    const bool is_in_bounds = threadIdx.x < width;
    const uint64_t index = uint64_t{blockIdx.x} * width + threadIdx.x;
    const F32x8 norm_weight = is_in_bounds ? weight[threadIdx.x] : F32x8{};
    wait_for_previous_kernel();

    F32x8 sum{};
    if (is_in_bounds) {
        sum = residual[index];
        if (update)
            residual[index] = sum =
                sum + LinearOutput{update, update_bias, update_split_count}.load_chunk(threadIdx.x, width);
    }

    float sum_of_squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum_of_squares += sum.at[i] * sum.at[i];
    const float scale = rsqrtf(reduce_block(sum_of_squares, Sum{}) / float(8 * width) + epsilon);

#pragma unroll
    for (int i = 0; i < 8; ++i) sum.at[i] *= scale * norm_weight.at[i];
    if (is_in_bounds) output[index] = to_bf16x8(sum);
}
