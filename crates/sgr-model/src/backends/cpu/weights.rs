//! Weights, repacked for the GEMM microkernel.
//!
//! A *panel* is the blocks of 16 outputs, in input order. A *strip* is the two panels that the kernel takes
//! together: 32 adjacent outputs, or 16 gates and the 16 values that they gate.
//!
//! Blocks are numbered strip by strip and distributed round-robin over several *streams* for each side of a
//! strip. A thread that iterates over strips then reads each stream sequentially, and a core gets more memory
//! bandwidth from several streams than from one.

use super::CpuContext;
use super::arena::{Arena, Buffer};
use super::block::{Bf16Block, Block, F32Block};
use crate::LoadError;
use crate::checkpoint::host_tensor::{DType, HostTensor};
use crate::compute::simd::{LANES, Line, as_floats_mut};
use crate::compute::thread_pool::{DisjointSlice, ThreadPool};
use crate::options::Precision;

pub(crate) struct LinearLayer {
    pub blocks: Blocks,
    pub shape: Shape,
    /// A line for each panel.
    pub bias: Option<Vec<Line>>,
}

pub(crate) enum Blocks {
    Bf16(Buffer<Bf16Block>),
    F32(Buffer<F32Block>),
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub input_width: usize,
    pub output_width: usize,
    pub is_gated: bool,
    /// A power of two.
    streams_per_side: usize,
}

impl Shape {
    /// Blocks in a panel.
    pub fn count_panel_blocks(self) -> usize {
        self.input_width.div_ceil(LANES)
    }

    pub fn count_strips(self) -> usize {
        self.output_width.div_ceil(if self.is_gated { LANES } else { 2 * LANES })
    }

    /// Maps `strip * depth + index in the panel` to where each of the strip's two panels stores that block.
    #[inline(always)]
    pub fn build_block_locator(self) -> impl Fn(usize) -> [usize; 2] + Copy {
        let (len, stream_count) = (self.get_stream_len(), self.streams_per_side);
        move |number| {
            let first = (number & (stream_count - 1)) * len + (number >> stream_count.trailing_zeros());
            [first, first + stream_count * len]
        }
    }

    /// Odd, so that the streams fall in different cache sets.
    fn get_stream_len(self) -> usize {
        (self.count_strips() * self.count_panel_blocks()).div_ceil(self.streams_per_side) | 1
    }
}

impl LinearLayer {
    /// A gated matrix has two `parts`. Otherwise the rows of `parts` are concatenated.
    pub(super) fn new(
        CpuContext { isa, pool, .. }: &CpuContext,
        arena: &mut Arena,
        parts: &[HostTensor],
        is_gated: bool,
        bias: Option<Vec<f32>>,
        precision: Precision,
    ) -> Result<Self, LoadError> {
        let output_width =
            if is_gated { parts[0].count_rows() } else { parts.iter().map(HostTensor::count_rows).sum() };
        let shape = Shape {
            input_width: parts[0].column_count,
            output_width,
            is_gated,
            streams_per_side: isa.get_stream_count() / 2,
        };
        // The GEMM computes in f32 either way, so storing bf16 weights as f32 would only be slower.
        let blocks = if precision == Precision::Bf16 || parts.iter().all(|part| part.dtype == DType::Bf16) {
            Blocks::Bf16(pack_weights(pool, arena, parts, shape)?)
        } else {
            Blocks::F32(pack_weights(pool, arena, parts, shape)?)
        };
        Ok(Self { blocks, shape, bias: bias.map(|bias| pad_to_lines(&bias)) })
    }

    /// Copies out the weights of one output, so that the LM head serves as the embedding too.
    pub fn read_output_weights(&self, output: usize, weights: &mut [Line]) {
        fn read_lane(block: &impl Block, lane: usize) -> Line {
            Line(std::array::from_fn(|input| block.get_value(input, lane)))
        }
        let (strip, side, lane) = (output / (2 * LANES), output / LANES % 2, output % LANES);
        let locate = self.shape.build_block_locator();
        for (number, line) in (strip * self.shape.count_panel_blocks()..).zip(weights) {
            *line = match &self.blocks {
                Blocks::Bf16(blocks) => read_lane(&blocks[locate(number)[side]], lane),
                Blocks::F32(blocks) => read_lane(&blocks[locate(number)[side]], lane),
            };
        }
    }
}

/// Pads values with zeros to whole lines.
pub(crate) fn pad_to_lines(values: &[f32]) -> Vec<Line> {
    let mut lines = vec![Line::default(); values.len().div_ceil(LANES)];
    as_floats_mut(&mut lines)[..values.len()].copy_from_slice(values);
    lines
}

fn pack_weights<B: Block>(
    pool: &ThreadPool,
    arena: &mut Arena,
    parts: &[HostTensor],
    shape: Shape,
) -> Result<Buffer<B>, LoadError> {
    let mut blocks = arena.allocate_buffer::<B>(2 * shape.streams_per_side * shape.get_stream_len())?;
    let (shared, locate) = (DisjointSlice::new(&mut blocks), shape.build_block_locator());
    pool.for_each(2 * shape.count_strips(), |index| {
        let (side, strip) = (index / shape.count_strips(), index % shape.count_strips());
        let (parts, first) =
            if shape.is_gated { (&parts[side..=side], strip) } else { (parts, 2 * strip + side) };
        let rows: Vec<_> =
            (0..LANES).map_while(|lane| get_stacked_row(parts, first * LANES + lane)).collect();
        for index in 0..shape.count_panel_blocks() {
            let block_index = locate(strip * shape.count_panel_blocks() + index)[side];
            // SAFETY: each panel is one task, and no two blocks share an index.
            let block = unsafe { &mut shared.get_slice_mut(block_index..block_index + 1)[0] };
            for (lane, &(dtype, row)) in rows.iter().enumerate() {
                let (start, len) = (index * LANES * dtype.size_in_bytes(), LANES * dtype.size_in_bytes());
                block.set_output_weights(lane, dtype, &row[start..row.len().min(start + len)]);
            }
        }
    });
    Ok(blocks)
}

fn get_stacked_row(parts: &[HostTensor], mut index: usize) -> Option<(DType, &[u8])> {
    for part in parts {
        match part.get_row(index) {
            Some(row) => return Some((part.dtype, row)),
            None => index -= part.count_rows(),
        }
    }
    None
}
