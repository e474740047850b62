// Causal attention over paged keys and values, on tensor cores, with an online softmax.
//
// A block processes one tile and one KV head, which it reads once for all query heads of the group. Each warp owns 16
// queries. Keys are loaded 64 at a time, one page per warp, and each copy overlaps the matrix multiplication that does
// not depend on it.

#include "attention.cuh"

constexpr uint32_t PAGE_SIZE = 16;
constexpr uint32_t ATTENTION_WARPS = TILE_QUERIES / 16;
constexpr uint32_t BLOCK_KEYS = ATTENTION_WARPS * PAGE_SIZE;

// Keys or values in shared memory, `WIDTH` chunks to a key.
template <uint32_t WIDTH>
struct KeyBlock {
    // Padded, so that one chunk of eight neighbouring keys covers all the banks.
    Bf16x8 chunks[BLOCK_KEYS][WIDTH + 1];

    // Copies this warp's page. Keys past `key_count` become zeros: a reused page may contain a stale NaN.
    __device__ void start_loading(const Bf16x8* page, uint32_t stride, int32_t key_count) {
        const uint32_t key = threadIdx.x % WARP_SIZE / WIDTH, chunk = threadIdx.x % WIDTH;
        const Bf16x8* source = page + key * stride + chunk;
#pragma unroll
        for (int32_t step = 0; step < int32_t{PAGE_SIZE};
             step += WARP_SIZE / WIDTH, source += WARP_SIZE / WIDTH * stride)
            start_copy(&chunks[threadIdx.x / WARP_SIZE * PAGE_SIZE + key + step][chunk], source,
                       step < key_count - int32_t(key));
        end_copy_group();
    }
};

// A lane's fragment of its warp's 16 queries: part of rows `lane / 4` and `lane / 4 + 8`, laid out as
// `multiply_add` expects.
template <uint32_t WIDTH>
struct QueryState {
    uint32_t fragments[WIDTH / 2][4];
    float scores[BLOCK_KEYS / 8][4];
    float sums[WIDTH][4] = {};
    // In base-2 log space. They start finite, since all of a tile's keys may be masked for a query.
    float row_maxima[2] = {-FLT_MAX, -FLT_MAX};
    float row_sums[2] = {};

    __device__ void compute_scores(KeyBlock<WIDTH>& keys) {
        const uint32_t lane = threadIdx.x % WARP_SIZE;
#pragma unroll
        for (uint32_t n = 0; n < BLOCK_KEYS / 8; ++n) scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0;
#pragma unroll
        for (uint32_t k = 0; k < WIDTH / 2; ++k) {
#pragma unroll
            for (uint32_t n = 0; n < BLOCK_KEYS / 8; n += 2) {
                uint32_t b[4];
                load_matrices(b, &keys.chunks[8 * n + lane / 16 * 8 + lane % 8][2 * k + lane / 8 % 2]);
                multiply_add(scores[n], fragments[k], b[0], b[1]);
                multiply_add(scores[n + 1], fragments[k], b[2], b[3]);
            }
        }
    }

    // Each argument is the last key that a row attends to, counted from the block's first key.
    __device__ void apply_causal_mask(int32_t upper_last_key, int32_t lower_last_key) {
#pragma unroll
        for (uint32_t n = 0; n < BLOCK_KEYS / 8; ++n) {
#pragma unroll
            for (uint32_t i = 0; i < 4; ++i) {
                const int32_t key = 8 * n + threadIdx.x % 4 * 2 + i % 2;
                if (key > (i < 2 ? upper_last_key : lower_last_key)) scores[n][i] = -INFINITY;
            }
        }
    }

    // Converts scores to softmax weights, and rescales the accumulated sums to the new row maximum.
    __device__ void update_softmax(float scale) {
#pragma unroll
        for (uint32_t row = 0; row < 2; ++row) {
            float row_max = -INFINITY;
#pragma unroll
            for (auto& score : scores) row_max = fmaxf(row_max, fmaxf(score[2 * row], score[2 * row + 1]));
            row_max = fmaxf(row_maxima[row], reduce_lanes<4>(row_max, Max{}) * scale);
            const float rescale = fast_exp2(row_maxima[row] - row_max);
            row_maxima[row] = row_max;
            row_sums[row] *= rescale;
#pragma unroll
            for (uint32_t i = 2 * row; i < 2 * row + 2; ++i) {
#pragma unroll
                for (auto& sum : sums) sum[i] *= rescale;
#pragma unroll
                for (auto& score : scores) row_sums[row] += score[i] = fast_exp2(score[i] * scale - row_max);
            }
        }
    }

    __device__ void accumulate_values(KeyBlock<WIDTH>& values) {
        const uint32_t lane = threadIdx.x % WARP_SIZE;
#pragma unroll
        for (uint32_t k = 0; k < BLOCK_KEYS / 8; k += 2) {
            const float (&left)[4] = scores[k], (&right)[4] = scores[k + 1];
            const uint32_t a[4] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                                   pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
#pragma unroll
            for (uint32_t n = 0; n < WIDTH; n += 2) {
                uint32_t b[4];
                load_matrices_transposed(b, &values.chunks[8 * k + lane % 16][n + lane / 16]);
                multiply_add(sums[n], a, b[0], b[1]);
                multiply_add(sums[n + 1], a, b[2], b[3]);
            }
        }
    }
};

// Mirrors the arguments in src/attention/mod.rs. `scale` includes log2(e).
#define ATTENTION_PARAMETERS                                                                                           \
    Bf16x8 *output, float2 *partial_outputs, float *partial_lse, const Bf16x8 *input, const Bf16x8 *key_pages,         \
        const Bf16x8 *value_pages, const Tile *tiles, const TileRow *tile_rows, const uint32_t *page_table,            \
        uint32_t kv_head_count, uint32_t group_size, float scale

template <uint32_t WIDTH>
__device__ void compute_attention(ATTENTION_PARAMETERS) {
    __shared__ KeyBlock<WIDTH> keys, values;
    allow_dependent_launch();
    const Tile tile = tiles[blockIdx.x / kv_head_count];
    // The first tile is never padding, so this kernel cannot finish before the previous one.
    if (tile.row_count == 0) return;
    const uint32_t kv_head = blockIdx.x % kv_head_count, warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
    const uint32_t stride = kv_head_count * WIDTH, upper_query = 16 * warp + lane / 4;
    // When decoding, most warps have no queries and only copy.
    const bool has_queries = 16 * warp < tile.row_count * group_size;

    const auto count_keys = [&](uint32_t first_key) { return int32_t(tile.end_key - first_key - warp * PAGE_SIZE); };
    const auto find_page = [&](uint32_t first_key) {
        return count_keys(first_key) > 0 ? page_table[tile.page_table_offset + first_key / PAGE_SIZE + warp] : 0;
    };
    const auto start_loading = [&](KeyBlock<WIDTH>& block, const Bf16x8* pages, uint32_t page, uint32_t first_key) {
        block.start_loading(pages + uint64_t{page} * PAGE_SIZE * stride + kv_head * WIDTH, stride,
                            count_keys(first_key));
    };
    const auto get_tile_row = [&](uint32_t query) {
        return tile_rows[tile.first_tile_row + min(query / group_size, tile.row_count - 1)];
    };
    // The index of a query's head among all the heads of all rows.
    const auto get_head_index = [&](uint32_t row, uint32_t query) {
        return (row * kv_head_count + kv_head) * group_size + query % group_size;
    };

    uint32_t page = find_page(tile.first_key);
    const TileRow thread_rows[2] = {get_tile_row(upper_query), get_tile_row(upper_query + 8)};
    // Stored in shared memory, since the main loop has no free register.
    __shared__ uint32_t last_keys[TILE_QUERIES], output_indices[TILE_QUERIES];
    if (const uint32_t query = threadIdx.x; query < TILE_QUERIES) {
        const TileRow tile_row = get_tile_row(query);
        const uint32_t output_row =
            tile.partial_offset == NONE ? tile_row.row : tile_row.first_partial + tile.partial_offset;
        last_keys[query] = min(tile_row.position, tile.end_key - 1);
        output_indices[query] = query < tile.row_count * group_size ? get_head_index(output_row, query) : NONE;
    }
    // Keys that earlier steps wrote do not depend on the previous kernel.
    const bool is_cached = tile.first_key + BLOCK_KEYS <= tile.cached_key_count;
    if (!is_cached) wait_for_previous_kernel();
    start_loading(keys, key_pages, page, tile.first_key);
    start_loading(values, value_pages, page, tile.first_key);
    if (is_cached) wait_for_previous_kernel();

    QueryState<WIDTH> queries;
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
        const Bf16x8* source = input + uint64_t{get_head_index(thread_rows[half].row, upper_query + 8 * half)} * WIDTH;
#pragma unroll
        for (uint32_t chunk = 0; chunk < WIDTH; ++chunk)
            queries.fragments[chunk / 2][chunk % 2 * 2 + half] = source[chunk].pairs[lane % 4];
    }

    // This barrier stops the compiler from moving the query loads below the wait for the keys.
    __syncthreads();
    wait_for_copies<1>();
    __syncthreads();
    for (uint32_t first_key = tile.first_key;;) {
        const uint32_t next_key = first_key + BLOCK_KEYS;
        const bool is_last = next_key >= tile.end_key;
        page = find_page(next_key);
        if (has_queries) queries.compute_scores(keys);

        wait_for_copies<0>();
        __syncthreads();
        if (!is_last) start_loading(keys, key_pages, page, next_key);
        if (has_queries) {
            if (next_key > tile.unmasked_end_key)
                queries.apply_causal_mask(last_keys[upper_query] - first_key, last_keys[upper_query + 8] - first_key);
            queries.update_softmax(scale);
            queries.accumulate_values(values);
        }
        if (is_last) break;

        wait_for_copies<0>();
        __syncthreads();
        start_loading(values, value_pages, page, next_key);
        first_key = next_key;
    }

#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
        const uint64_t index = output_indices[upper_query + 8 * half];
        const float row_sum = reduce_lanes<4>(queries.row_sums[half], Sum{}),
                    inverse_sum = row_sum == 0 ? 0 : __fdividef(1, row_sum);
        if (index == NONE) continue;
        if (tile.partial_offset == NONE) {
#pragma unroll
            for (uint32_t n = 0; n < WIDTH; ++n)
                output[index * WIDTH + n].pairs[lane % 4] =
                    pack_bf16(queries.sums[n][2 * half] * inverse_sum, queries.sums[n][2 * half + 1] * inverse_sum);
        } else {
            if (lane % 4 == 0) partial_lse[index] = queries.row_maxima[half] + log2f(row_sum);
#pragma unroll
            for (uint32_t n = 0; n < WIDTH; ++n)
                partial_outputs[(index * WIDTH + n) * 4 + lane % 4] = {queries.sums[n][2 * half] * inverse_sum,
                                                                       queries.sums[n][2 * half + 1] * inverse_sum};
        }
    }
}

#define ATTENTION_KERNEL(HEAD_SIZE)                                                                                    \
    extern "C" __global__ void __launch_bounds__(ATTENTION_WARPS * WARP_SIZE, 3)                                       \
        attention_##HEAD_SIZE(ATTENTION_PARAMETERS) {                                                                  \
        compute_attention<HEAD_SIZE / 8>(output, partial_outputs, partial_lse, input, key_pages, value_pages, tiles,   \
                                         tile_rows, page_table, kv_head_count, group_size, scale);                     \
    }

ATTENTION_KERNEL(64)
ATTENTION_KERNEL(128)
