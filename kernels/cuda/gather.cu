// Gathers rows of a table by index.

#include "common.cuh"

// Mirrors the constant in src/rows.rs.
constexpr uint32_t SAMPLED_TOKEN_FLAG = 1u << 31;

// An entry of `tokens` with the flag is an index into `sampled_token_ids`, which the previous step wrote.
extern "C" __global__ void embed_tokens(F32x8* output, const Bf16x8* table, const uint32_t* tokens,
                                        const uint32_t* sampled_token_ids, uint32_t width) {
    allow_dependent_launch();
    wait_for_previous_kernel();
    const uint32_t chunk = get_thread_index_in_row(), entry = tokens[blockIdx.x];
    if (chunk >= width) return;
    const uint32_t token = entry & SAMPLED_TOKEN_FLAG ? sampled_token_ids[entry - SAMPLED_TOKEN_FLAG] : entry;
    output[uint64_t{blockIdx.x} * width + chunk] = to_f32x8(table[uint64_t{token} * width + chunk]);
}

// The rows may be of any type: `width` counts 16 bytes.
extern "C" __global__ void select_rows(F32x4* output, const F32x4* input, const uint32_t* row_indices, uint32_t width) {
    allow_dependent_launch();
    wait_for_previous_kernel();
    const uint32_t chunk = get_thread_index_in_row();
    if (chunk >= width) return;
    output[uint64_t{blockIdx.x} * width + chunk] = input[uint64_t{row_indices[blockIdx.x]} * width + chunk];
}
