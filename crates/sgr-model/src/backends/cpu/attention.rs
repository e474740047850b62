//! Causal attention over pages.
//!
//! A task is a tile of queries that share a KV head, so keys and values are read once for a whole group of
//! query heads. It holds the scores of that tile only.

use std::ops::Range;

use sgr_executor::PageId;

use super::CpuContext;
use super::activations::Activations;
use super::block::Block;
use super::kv_cache::HeadKvCache;
use super::tile::{self, MAX_TILE_ROWS, Operands, Sums};
use crate::checkpoint::config::HeadConfig;
use crate::compute::simd::{Isa, Kernel, LANES, Line, Simd, as_floats, as_floats_mut};
use crate::compute::thread_pool::DisjointSlice;
use crate::model::input_batch::{PAGE_SIZE, QuerySpan};

/// How many pages ahead keys and values are prefetched.
const PREFETCH_PAGE_DISTANCE: usize = 4;

/// Queries of one sequence, numbered by row and then by head within a KV head's group.
pub(crate) struct QueryTile<'a> {
    span: QuerySpan<'a>,
    /// The input row of the span's first query.
    first_row: usize,
    queries: Range<usize>,
}

impl CpuContext {
    pub fn build_query_tiles<'a>(&self, spans: &[QuerySpan<'a>], heads: HeadConfig) -> Vec<QueryTile<'a>> {
        // Tiles shrink when there would be too few for the threads.
        let query_count = spans.iter().map(|span| span.row_count).sum::<usize>() * heads.query_head_count;
        let max_height = query_count.div_ceil(self.pool.get_thread_count()).min(self.isa.get_max_tile_rows());
        let (mut tiles, mut first_row) = (Vec::new(), 0);
        for &span in spans {
            let query_count = span.row_count * heads.get_group_size();
            let tile_count = query_count.div_ceil(max_height);
            let get_query_range =
                |index| query_count * index / tile_count..query_count * (index + 1) / tile_count;
            tiles.extend((0..tile_count).map(|index| QueryTile {
                span,
                first_row,
                queries: get_query_range(index),
            }));
            first_row += span.row_count;
        }
        tiles
    }

    pub fn compute_attention<B: Block>(
        &self,
        input: &Activations,
        heads: HeadConfig,
        tiles: &[QueryTile<'_>],
        kv: &[HeadKvCache<B>],
    ) -> Activations {
        let (isa, group_size) = (self.isa, heads.get_group_size());
        let mut output = self.buffer_pool.allocate_activations(input.row_count, heads.get_query_width());
        let output_stride = output.stride * LANES;
        let outputs = DisjointSlice::new(as_floats_mut(output.as_lines_mut()));

        self.pool.for_each(kv.len() * tiles.len(), |task| {
            let (kv_head, tile) = (task / tiles.len(), &tiles[task % tiles.len()]);
            let (head, height) = (&kv[kv_head], tile.queries.len());
            let locate_query = |query: usize| {
                (
                    tile.first_row + query / group_size,
                    (kv_head * group_size + query % group_size) * heads.head_dim,
                )
            };

            let mut queries = vec![Line::default(); head.depth * height];
            let mut visible_key_counts = [0; MAX_TILE_ROWS];
            for (index, query) in tile.queries.clone().enumerate() {
                let (row, column) = locate_query(query);
                for (block, part) in
                    as_floats(input.get_row(row))[column..][..heads.head_dim].chunks(LANES).enumerate()
                {
                    queries[block * height + index].0[..part.len()].copy_from_slice(part);
                }
                visible_key_counts[index] = tile.span.first_position + query / group_size + 1;
            }
            let pages = &tile.span.pages[..visible_key_counts[height - 1].div_ceil(PAGE_SIZE)];
            let mut weights = compute_scores(isa, &queries, head, pages);
            let totals = isa.run_kernel(Softmax {
                scores: &mut weights,
                visible_key_counts: &visible_key_counts[..height],
                scale: heads.get_score_scale(),
            });

            let mut sums = [Sums::default(); MAX_TILE_ROWS];
            for block in (0..head.depth).step_by(2) {
                accumulate_values(isa, &weights, head, pages, block, &mut sums[..height]);
                let dims = block * LANES..heads.head_dim.min((block + 2) * LANES);
                for (index, query) in tile.queries.clone().enumerate() {
                    let (row, column) = locate_query(query);
                    let start = row * output_stride + column;
                    // SAFETY: these are the dimensions of one query head in one row, which is in one task.
                    let output = unsafe { outputs.get_slice_mut(start + dims.start..start + dims.end) };
                    output
                        .iter_mut()
                        .zip(as_floats(&sums[index]))
                        .for_each(|(output, sum)| *output = sum / totals[index]);
                }
            }
        });
        output
    }
}

/// Returns a line for each page and query, in that order.
fn compute_scores<B: Block>(
    isa: Isa,
    queries: &[Line],
    head: &HeadKvCache<B>,
    pages: &[PageId],
) -> Vec<Line> {
    let (height, keys) = (queries.len() / head.depth, &*head.keys);
    let get_page =
        |index: usize| &keys[pages[index.min(pages.len() - 1)] as usize * head.depth..][..head.depth];
    let mut scores = Vec::with_capacity(pages.len() * height);
    let sums = &mut [Sums::default(); MAX_TILE_ROWS][..height];
    for index in (0..pages.len()).step_by(2) {
        let [first, second, third, fourth] =
            [0, 1, PREFETCH_PAGE_DISTANCE, PREFETCH_PAGE_DISTANCE + 1].map(|offset| get_page(index + offset));
        tile::multiply_tile(isa, queries, sums, |block| Operands {
            blocks: [&first[block], &second[block]],
            prefetch_targets: [third.as_ptr().wrapping_add(block), fourth.as_ptr().wrapping_add(block)],
        });
        for side in 0..(pages.len() - index).min(2) {
            scores.extend(sums.iter().map(|sums| sums[side]));
        }
    }
    scores
}

/// Sums the dimensions in `block` and the next one over all positions.
fn accumulate_values<B: Block>(
    isa: Isa,
    weights: &[Line],
    head: &HeadKvCache<B>,
    pages: &[PageId],
    block: usize,
    sums: &mut [Sums],
) {
    let (values, depth) = (&*head.values, head.depth);
    let next_block = (block + 1).min(depth - 1);
    tile::multiply_tile(isa, weights, sums, |index| {
        let page = pages[index] as usize * depth;
        let prefetch_page = values
            .as_ptr()
            .wrapping_add(pages[(index + PREFETCH_PAGE_DISTANCE).min(pages.len() - 1)] as usize * depth);
        Operands {
            blocks: [&values[page + block], &values[page + next_block]],
            prefetch_targets: [prefetch_page.wrapping_add(block), prefetch_page.wrapping_add(next_block)],
        }
    });
}

/// Converts scores to softmax weights, which are zero past `visible_key_counts`, and returns each query's sum.
struct Softmax<'a> {
    scores: &'a mut [Line],
    visible_key_counts: &'a [usize],
    scale: f32,
}

impl Kernel for Softmax<'_> {
    type Output = [f32; MAX_TILE_ROWS];

    #[inline(always)]
    fn run_with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let height = self.visible_key_counts.len();
        let mut totals = [0.0; MAX_TILE_ROWS];
        for (query, &key_count) in self.visible_key_counts.iter().enumerate() {
            let mut first_masked_lane = key_count % PAGE_SIZE;
            for line in self.scores.iter_mut().skip(key_count / PAGE_SIZE * height + query).step_by(height) {
                line.0[std::mem::take(&mut first_masked_lane)..].fill(f32::NEG_INFINITY);
            }
            let mut max_score = simd.splat(f32::NEG_INFINITY);
            for page in self.scores.chunks_exact(height) {
                max_score = simd.max(max_score, simd.load(&page[query]));
            }
            let negated_max = simd.splat(-simd.reduce_max(max_score));
            let mut total = simd.splat(0.0);
            for page in self.scores.chunks_exact_mut(height) {
                let shifted_score = simd.add(simd.load(&page[query]), negated_max);
                let weight = simd.exp(simd.mul(shifted_score, simd.splat(self.scale)));
                page[query] = simd.store(weight);
                total = simd.add(total, weight);
            }
            totals[query] = simd.reduce_sum(total);
        }
        totals
    }
}
