// The tables that src/attention builds for attention's two kernels. The Rust types describe their fields.
#pragma once

#include "common.cuh"

// A query is one head of one row. A tile's queries are its rows times the heads that share a KV head.
constexpr uint32_t TILE_QUERIES = 64;

struct alignas(16) Tile {
    uint32_t first_tile_row, row_count, page_table_offset, first_key, end_key, cached_key_count, partial_offset,
        unmasked_end_key;
};

struct alignas(16) TileRow {
    uint32_t row, position, first_partial, padding;
};

struct alignas(8) SplitKvMerge {
    uint32_t first_partial, partial_count;
};
