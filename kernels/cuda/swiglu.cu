// silu(gate) * up, from rows that hold all the gates and then all the ups.

#include "common.cuh"

extern "C" __global__ void swiglu(Bf16x8* output, const Bf16x8* gate_up, uint32_t width) {
    allow_dependent_launch();
    wait_for_previous_kernel();
    const uint32_t chunk = get_thread_index_in_row();
    if (chunk >= width) return;
    const Bf16x8* row = gate_up + uint64_t{blockIdx.x} * 2 * width;
    const F32x8 gate = to_f32x8(row[chunk]);
    F32x8 up = to_f32x8(row[width + chunk]);
#pragma unroll
    for (int i = 0; i < 8; ++i) up.at[i] = apply_swiglu(gate.at[i], up.at[i]);
    output[uint64_t{blockIdx.x} * width + chunk] = to_bf16x8(up);
}
