//! The GEMM of a linear layer, for any row count from one token to a whole prompt.

use std::ops::Range;

use super::CpuContext;
use super::activations::Activations;
use super::block::Block;
use super::tile::{self, MAX_TILE_ROWS, Operands, Sums};
use super::weights::{Blocks, LinearLayer};
use crate::compute::simd::{Kernel, LANES, Line, Simd};
use crate::compute::thread_pool::DisjointSlice;

/// A band is the input tiles that a thread multiplies by all its strips. This size keeps it in the L2 cache.
const BAND_BYTES: usize = 384 << 10;
/// With fewer tiles in a band, the GEMM would be bound by the memory bandwidth of the weights.
const MIN_BAND_TILES: usize = 4;
/// How far ahead each panel is prefetched when a single tile streams through it.
const PREFETCH_DISTANCE_BYTES: usize = 4096;

impl CpuContext {
    pub fn apply_linear(&self, input: &Activations, layer: &LinearLayer) -> Activations {
        self.apply_linear_to_rows(input, 0..input.row_count, layer, None)
    }

    /// Multiplies only `rows`. If `strips` are listed, the outputs of the others are left arbitrary.
    pub fn apply_linear_to_rows(
        &self,
        input: &Activations,
        rows: Range<usize>,
        layer: &LinearLayer,
        strips: Option<&[usize]>,
    ) -> Activations {
        assert_eq!(input.width, layer.shape.input_width);
        let tiles = Tiles::new(self, input, rows);
        let mut output =
            self.buffer_pool.allocate_activations(tiles.rows.row_count, layer.shape.output_width);
        match &layer.blocks {
            Blocks::Bf16(blocks) => self.run_gemm(&tiles, layer, blocks, strips, &mut output),
            Blocks::F32(blocks) => self.run_gemm(&tiles, layer, blocks, strips, &mut output),
        }
        output
    }

    fn run_gemm<B: Block>(
        &self,
        tiles: &Tiles,
        layer: &LinearLayer,
        blocks: &[B],
        strips: Option<&[usize]>,
        output: &mut Activations,
    ) {
        let (isa, shape, stride) = (self.isa, layer.shape, output.stride);
        let (depth, locate) = (shape.count_panel_blocks(), shape.build_block_locator());
        let strip_count = strips.map_or(shape.count_strips(), <[usize]>::len);
        let get_strip = |index: usize| strips.map_or(index, |strips| strips[index]);
        let tile_bytes = tiles.height * depth * size_of::<Line>();
        let band_count = tiles.count_tiles().div_ceil((BAND_BYTES / tile_bytes).max(MIN_BAND_TILES));
        let output = DisjointSlice::new(output.as_lines_mut());

        self.pool.for_each(band_count * strip_count, |task| {
            let (band, index) = (task / strip_count, task % strip_count);
            let band = tiles.count_tiles() * band / band_count..tiles.count_tiles() * (band + 1) / band_count;
            let strip = get_strip(index);
            let (first, next_first) = (strip * depth, get_strip((index + 1) % strip_count) * depth);
            let mut sums = [Sums::default(); MAX_TILE_ROWS];
            for tile in band.clone() {
                let prefetcher = Prefetcher::new::<B>(tile - band.start, band.len(), depth);
                let inputs = tiles.get_tile(tile);
                let sums = &mut sums[..inputs.len() / depth];
                tile::multiply_tile(isa, inputs, sums, move |block| {
                    let prefetch_index = match prefetcher.get_prefetch_index(block) {
                        prefetch_index if prefetch_index < depth => first + prefetch_index,
                        prefetch_index => next_first + prefetch_index - depth,
                    };
                    let (current, prefetch) = (locate(first + block), locate(prefetch_index));
                    Operands {
                        blocks: [&blocks[current[0]], &blocks[current[1]]],
                        prefetch_targets: [
                            blocks.as_ptr().wrapping_add(prefetch[0]),
                            blocks.as_ptr().wrapping_add(prefetch[1]),
                        ],
                    }
                });
                let lines =
                    if shape.is_gated { strip..strip + 1 } else { 2 * strip..stride.min(2 * strip + 2) };
                let bias = layer.bias.as_ref().map(|bias| &bias[lines.clone()]);
                isa.run_kernel(Epilogue { sums, is_gated: shape.is_gated, bias });
                for (row, sums) in (tile * tiles.height..).zip(sums) {
                    // SAFETY: these lines belong to this band and this strip, and so to this task.
                    let output =
                        unsafe { output.get_slice_mut(row * stride + lines.start..row * stride + lines.end) };
                    output.iter_mut().zip(sums).for_each(|(line, sum)| *line = *sum);
                }
            }
        });
    }
}

/// Rows in tiles of nearly equal height, each ordered as the kernel reads it and padded with zeros.
struct Tiles {
    rows: Activations,
    height: usize,
}

impl Tiles {
    fn new(context: &CpuContext, input: &Activations, rows: Range<usize>) -> Self {
        let height = rows.len().div_ceil(rows.len().div_ceil(context.isa.get_max_tile_rows()));
        let mut tiled = context.buffer_pool.allocate_activations(rows.len(), input.width);
        let depth = tiled.stride;
        let used_lane_count = input.width - (depth - 1) * LANES;
        context.pool.for_each_chunk(tiled.as_lines_mut(), height * depth, |index, tile| {
            let tile_row_count = tile.len() / depth;
            for row in 0..tile_row_count {
                for (block, line) in
                    input.get_row(rows.start + index * height + row)[..depth].iter().enumerate()
                {
                    tile[block * tile_row_count + row] = *line;
                }
                tile[(depth - 1) * tile_row_count + row].0[used_lane_count..].fill(0.0);
            }
        });
        Self { rows: tiled, height }
    }

    fn count_tiles(&self) -> usize {
        self.rows.row_count.div_ceil(self.height)
    }

    fn get_tile(&self, index: usize) -> &[Line] {
        let (lines, len) = (self.rows.as_lines(), self.height * self.rows.stride);
        &lines[index * len..lines.len().min((index + 1) * len)]
    }
}

/// Selects the block to prefetch while each block is multiplied. Indices past a strip's end are in the next strip.
#[derive(Clone, Copy)]
struct Prefetcher {
    start: usize,
    step: usize,
}

impl Prefetcher {
    const FRACTION_BITS: u32 = 8;

    fn new<B>(tile: usize, tile_count: usize, depth: usize) -> Self {
        let one = 1 << Self::FRACTION_BITS;
        if tile_count == 1 {
            return Self { start: PREFETCH_DISTANCE_BYTES / size_of::<B>() * one, step: one };
        }
        // Each tile prefetches an equal part of the next strip, which spreads the memory traffic evenly.
        Self { start: depth * one + depth * one * tile / tile_count, step: one.div_ceil(tile_count) }
    }

    #[inline(always)]
    fn get_prefetch_index(self, index: usize) -> usize {
        (self.start + index * self.step) >> Self::FRACTION_BITS
    }
}

/// Adds any bias, and for a gated strip leaves `silu(first) * second` in the first panel.
struct Epilogue<'a> {
    sums: &'a mut [Sums],
    is_gated: bool,
    bias: Option<&'a [Line]>,
}

impl Kernel for Epilogue<'_> {
    type Output = ();

    #[inline(always)]
    fn run_with_simd<S: Simd>(self, simd: S) {
        for sums in self.sums {
            for (sum, bias) in sums.iter_mut().zip(self.bias.unwrap_or_default()) {
                *sum = simd.store(simd.add(simd.load(sum), simd.load(bias)));
            }
            if self.is_gated {
                let gate = simd.load(&sums[0]);
                let divisor = simd.add(simd.splat(1.0), simd.exp(simd.mul(gate, simd.splat(-1.0))));
                sums[0] = simd.store(simd.mul(simd.div(gate, divisor), simd.load(&sums[1])));
            }
        }
    }
}
