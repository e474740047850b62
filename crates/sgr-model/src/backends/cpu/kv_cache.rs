//! One layer's keys and values, stored as operands of the GEMM microkernel.

use super::CpuContext;
use super::activations::Activations;
use super::arena::{Arena, Buffer};
use super::block::{Bf16Block, Block, F32Block};
use crate::LoadError;
use crate::checkpoint::config::HeadConfig;
use crate::compute::simd::{LANES, as_floats, as_floats_mut};
use crate::model::input_batch::PAGE_SIZE;

const _: () = assert!(PAGE_SIZE == LANES, "a page's positions are one side of a block");

pub(crate) enum LayerKvCache {
    Bf16(Vec<HeadKvCache<Bf16Block>>),
    F32(Vec<HeadKvCache<F32Block>>),
}

/// One KV head. A page is `depth` blocks of keys and as many of values, one for each 16 dimensions.
pub(crate) struct HeadKvCache<B> {
    /// Blocks whose inputs are dimensions and whose outputs are positions, which gives attention scores.
    pub keys: Buffer<B>,
    /// Blocks whose inputs are positions and whose outputs are dimensions. Always finite, so that a weight of
    /// zero cancels stale values in a reused page.
    pub values: Buffer<B>,
    pub depth: usize,
}

impl<B: Block> HeadKvCache<B> {
    pub fn allocate_for_layer(
        arena: &mut Arena,
        heads: HeadConfig,
        page_count: usize,
    ) -> Result<Vec<Self>, LoadError> {
        let depth = heads.head_dim.div_ceil(LANES);
        (0..heads.kv_head_count)
            .map(|_| {
                Ok(Self {
                    keys: arena.allocate_buffer(page_count * depth)?,
                    values: arena.allocate_buffer(page_count * depth)?,
                    depth,
                })
            })
            .collect()
    }

    fn store_key_value(&mut self, slot: usize, key: &[f32], value: &[f32]) {
        let (first, position) = (slot / PAGE_SIZE * self.depth, slot % PAGE_SIZE);
        for (block, key) in self.keys[first..].iter_mut().zip(key.chunks(LANES)) {
            key.iter().enumerate().for_each(|(dim, &key)| block.set_value(dim, position, key));
        }
        if value.iter().fold(true, |all, value| all & (value.abs() <= half::bf16::MAX.to_f32())) {
            for (block, value) in self.values[first..].iter_mut().zip(value.chunks(LANES)) {
                value.iter().enumerate().for_each(|(dim, &value)| block.set_value(position, dim, value));
            }
        } else {
            // Stores a NaN in the key instead, which fails exactly the rows that attend to this position.
            self.keys[first].set_value(0, position, f32::NAN);
        }
    }
}

impl CpuContext {
    /// Rotates the queries and keys in `qkv`, and stores the keys and values.
    pub fn rope_and_store<B: Block>(
        &self,
        qkv: &mut Activations,
        heads: HeadConfig,
        slots: &[usize],
        cos_sin: &[f32],
        kv: &mut [HeadKvCache<B>],
    ) {
        let (half, rotated_width) = (heads.head_dim / 2, heads.get_query_width() + heads.get_kv_width());
        self.for_each_row(qkv, |row, lines| {
            let (cos, sin) = cos_sin[row * heads.head_dim..][..heads.head_dim].split_at(half);
            for head in as_floats_mut(lines)[..rotated_width].chunks_exact_mut(heads.head_dim) {
                let (first, second) = head.split_at_mut(half);
                for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                    (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                }
            }
        });
        self.pool.for_each_chunk(kv, 1, |head, pages| {
            for (row, &slot) in slots.iter().enumerate() {
                let key_and_value =
                    &as_floats(qkv.get_row(row))[heads.get_query_width() + head * heads.head_dim..];
                pages[0].store_key_value(
                    slot,
                    &key_and_value[..heads.head_dim],
                    &key_and_value[heads.get_kv_width()..][..heads.head_dim],
                );
            }
        });
    }
}
