//! Attention's tables, and the launches of its two kernels.
//!
//! How the keys are split and shared is in the tables and not in the grid, so that one graph serves every batch
//! with the same row count.

mod planner;
mod shared_prefix;

use bytemuck::{Pod, Zeroable};

pub use self::planner::{AttentionTables, TableSizes, TilePlanner};
use crate::{CHUNK, DevicePointer, Launch, WARP_SIZE};

/// Positions in a KV page.
pub const PAGE_SIZE: usize = 16;
const TILE_QUERIES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    pub kv_head_count: usize,
    /// The query heads that share a KV head.
    pub group_size: usize,
    pub head_size: usize,
}

impl AttentionShape {
    pub const HEAD_SIZES: [usize; 2] = [64, 128];
    pub const MAX_GROUP_SIZE: usize = TILE_QUERIES;
    pub const BLOCK_THREADS: usize = TILE_QUERIES / 16 * WARP_SIZE;

    pub fn get_kernel_name(self) -> &'static str {
        match self.head_size {
            64 => "attention_64",
            128 => "attention_128",
            head_size => panic!("no attention kernel has a head_size of {head_size}"),
        }
    }
}

/// Consecutive query rows of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct QuerySpan<'a> {
    pub first_position: usize,
    pub row_count: usize,
    /// How many of its first keys earlier steps wrote.
    pub cached_key_count: usize,
    pub pages: &'a [u32],
}

/// Some rows, and a range of keys that they all read through the same pages. A zeroed entry is a no-op.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    first_tile_row: u32,
    row_count: u32,
    /// Where the pages of one of its sequences start in the page table.
    page_table_offset: u32,
    /// A multiple of [`PAGE_SIZE`].
    first_key: u32,
    end_key: u32,
    /// The keys before this may be read before the previous kernel has finished.
    cached_key_count: u32,
    /// Added to each row's `first_partial`, or [`crate::NONE`] if the tile has all of its rows' keys.
    partial_offset: u32,
    /// Every row attends to all of the tile's keys before this.
    unmasked_end_key: u32,
}

/// One row of the tiles that split a range of keys.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct TileRow {
    row: u32,
    position: u32,
    first_partial: u32,
    padding: u32,
}

/// The partial outputs that make up one row. A zeroed entry is a no-op.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SplitKvMerge {
    first_partial: u32,
    partial_count: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub output: DevicePointer,
    pub queries: DevicePointer,
    pub keys: DevicePointer,
    pub values: DevicePointer,
    pub tile_rows: DevicePointer,
    pub page_table: DevicePointer,
    /// Float32 scratch memory, with a row of heads for each of [`TableSizes::partial_count`].
    pub partial_outputs: DevicePointer,
    /// The same, with one value for each head.
    pub partial_lse: DevicePointer,
    pub shape: AttentionShape,
}

impl Attention {
    pub fn build_launch(&self, tiles: DevicePointer, tile_count: usize) -> Launch {
        let Self {
            output,
            queries,
            keys,
            values,
            tile_rows,
            page_table,
            partial_outputs,
            partial_lse,
            shape,
        } = *self;
        let pointers =
            [output, partial_outputs, partial_lse, queries, keys, values, tiles, tile_rows, page_table];
        let (grid, counts) = ([tile_count * shape.kv_head_count, 1], [shape.kv_head_count, shape.group_size]);
        Launch::new(shape.get_kernel_name(), grid, AttentionShape::BLOCK_THREADS, &pointers, &counts)
            .with_f32_argument(std::f32::consts::LOG2_E / (shape.head_size as f32).sqrt())
    }

    pub fn build_merge_launch(&self, merges: DevicePointer, row_count: usize) -> Launch {
        let head_count = self.shape.kv_head_count * self.shape.group_size;
        let pointers = [self.output, self.partial_outputs, self.partial_lse, merges];
        let counts = [head_count, self.shape.head_size / CHUNK];
        Launch::new_row_launch("attention_merge", row_count, head_count * WARP_SIZE, &pointers, &counts)
    }
}
