//! The optimized CPU backend.
//!
//! Weights and the KV cache stay in bf16 and are converted to f32 in registers. Activations and sums are f32.

mod activations;
mod arena;
mod attention;
mod block;
mod kv_cache;
mod linear;
mod norm;
mod tile;
mod weights;

use sgr_executor::{SamplingMetadata, TokenId};

use self::activations::{Activations, BufferPool};
use self::arena::Arena;
use self::attention::QueryTile;
use self::kv_cache::{HeadKvCache, LayerKvCache};
use self::weights::LinearLayer;
use crate::checkpoint::config::HeadConfig;
use crate::checkpoint::host_tensor::HostTensor;
use crate::compute::simd::{Isa, LANES, Line};
use crate::compute::thread_pool::ThreadPool;
use crate::model::input_batch::{InputBatch, PAGE_SIZE, QuerySpan};
use crate::model::ops::{Ops, RowResult};
use crate::model::rope::Rope;
use crate::options::Precision;
use crate::sampling::sample_rows;
use crate::{LoadError, ModelConfig};

/// Elementwise work on fewer rows than this is not worth dispatching to another thread.
const ROWS_PER_TASK: usize = 16;
/// Bounds the memory of logits when a whole prompt is scored.
const MAX_LOGIT_ROWS: usize = 48;

/// The instruction set, threads and buffers that every operation uses.
struct CpuContext {
    isa: Isa,
    pool: ThreadPool,
    buffer_pool: BufferPool,
}

impl CpuContext {
    fn for_each_row(&self, rows: &mut Activations, body: impl Fn(usize, &mut [Line]) + Sync) {
        let stride = rows.stride;
        self.pool.for_each_chunk(rows.as_lines_mut(), ROWS_PER_TASK * stride, |task, lines| {
            for (row, lines) in (task * ROWS_PER_TASK..).zip(lines.chunks_exact_mut(stride)) {
                body(row, lines);
            }
        });
    }
}

pub(crate) struct CpuOps {
    context: CpuContext,
    weight_arena: Arena,
    kv_arena: Arena,
    precision: Precision,
    heads: HeadConfig,
    rope: Rope,
    epsilon: f32,
}

impl CpuOps {
    pub fn new(config: &ModelConfig, precision: Precision, isa: Isa, pool: ThreadPool) -> Self {
        Self {
            context: CpuContext { isa, pool, buffer_pool: BufferPool::default() },
            weight_arena: Arena::new_dense(),
            kv_arena: Arena::new_sparse(),
            precision,
            heads: config.heads,
            rope: Rope::new(config),
            epsilon: config.rms_norm_eps,
        }
    }
}

impl Ops for CpuOps {
    type Activations = Activations;
    type LinearLayer = LinearLayer;
    type NormWeight = Vec<Line>;
    type LayerKvCache = LayerKvCache;
    /// The slots, and the RoPE cosines and sines.
    type SlotMapping<'a> = (&'a [usize], Vec<f32>);
    type AttentionMetadata<'a> = Vec<QueryTile<'a>>;
    type Error = !;

    fn load_linear(
        &mut self,
        parts: &[HostTensor],
        bias: Option<Vec<f32>>,
    ) -> Result<LinearLayer, LoadError> {
        LinearLayer::new(&self.context, &mut self.weight_arena, parts, false, bias, self.precision)
    }

    fn load_gate_up(&mut self, gate_up: &[HostTensor; 2]) -> Result<LinearLayer, LoadError> {
        LinearLayer::new(&self.context, &mut self.weight_arena, gate_up, true, None, self.precision)
    }

    fn load_norm_weight(&mut self, values: Vec<f32>) -> Result<Vec<Line>, LoadError> {
        Ok(weights::pad_to_lines(&values))
    }

    fn get_kv_page_bytes(&self) -> usize {
        2 * PAGE_SIZE
            * self.heads.kv_head_count
            * self.heads.head_dim.next_multiple_of(LANES)
            * self.precision.size_in_bytes()
    }

    fn allocate_kv_cache(&mut self, page_count: usize) -> Result<LayerKvCache, LoadError> {
        Ok(match self.precision {
            Precision::Bf16 => LayerKvCache::Bf16(HeadKvCache::allocate_for_layer(
                &mut self.kv_arena,
                self.heads,
                page_count,
            )?),
            Precision::F32 => LayerKvCache::F32(HeadKvCache::allocate_for_layer(
                &mut self.kv_arena,
                self.heads,
                page_count,
            )?),
        })
    }

    fn begin_pass<'a>(&mut self, input_batch: &'a InputBatch<'a>) -> Result<Self::SlotMapping<'a>, !> {
        Ok((&input_batch.slots, self.rope.build_cos_sin_cache(input_batch.positions.iter().copied())))
    }

    fn build_attention_metadata<'a>(&mut self, spans: &'a [QuerySpan<'a>]) -> Result<Vec<QueryTile<'a>>, !> {
        Ok(self.context.build_query_tiles(spans, self.heads))
    }

    fn embed_tokens(&mut self, table: &LinearLayer, tokens: &[TokenId]) -> Result<Activations, !> {
        let mut output = self.context.buffer_pool.allocate_activations(tokens.len(), table.shape.input_width);
        self.context
            .for_each_row(&mut output, |row, lines| table.read_output_weights(tokens[row] as usize, lines));
        Ok(output)
    }

    fn gather_rows(&mut self, input: Activations, rows: &[u32]) -> Result<Activations, !> {
        let mut output = self.context.buffer_pool.allocate_activations(rows.len(), input.width);
        self.context
            .for_each_row(&mut output, |row, lines| lines.copy_from_slice(input.get_row(rows[row] as usize)));
        Ok(output)
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut Activations,
        update: Option<Activations>,
        weight: &Vec<Line>,
    ) -> Result<Activations, !> {
        Ok(self.context.add_rms_norm(residual, update.as_ref(), weight, self.epsilon))
    }

    fn apply_linear(&mut self, input: Activations, layer: &LinearLayer) -> Result<Activations, !> {
        Ok(self.context.apply_linear(&input, layer))
    }

    fn apply_swiglu(&mut self, input: Activations, gate_up: &LinearLayer) -> Result<Activations, !> {
        Ok(self.context.apply_linear(&input, gate_up))
    }

    /// The queries are returned in place, at the start of each row.
    fn rope_and_store(
        &mut self,
        mut qkv: Activations,
        (slots, cos_sin): &Self::SlotMapping<'_>,
        kv: &mut LayerKvCache,
    ) -> Result<Activations, !> {
        match kv {
            LayerKvCache::Bf16(kv) => self.context.rope_and_store(&mut qkv, self.heads, slots, cos_sin, kv),
            LayerKvCache::F32(kv) => self.context.rope_and_store(&mut qkv, self.heads, slots, cos_sin, kv),
        }
        Ok(qkv)
    }

    fn compute_attention(
        &mut self,
        input: Activations,
        tiles: &Vec<QueryTile<'_>>,
        kv: &LayerKvCache,
    ) -> Result<Activations, !> {
        Ok(match kv {
            LayerKvCache::Bf16(kv) => self.context.compute_attention(&input, self.heads, tiles, kv),
            LayerKvCache::F32(kv) => self.context.compute_attention(&input, self.heads, tiles, kv),
        })
    }

    fn sample_tokens(
        &mut self,
        hidden: Activations,
        lm_head: &LinearLayer,
        rows: &[SamplingMetadata<'_>],
    ) -> Result<Vec<RowResult>, !> {
        let CpuContext { isa, pool, .. } = &self.context;
        let mut row_results = Vec::with_capacity(rows.len());
        for rows in rows.chunks(MAX_LOGIT_ROWS) {
            // A strip's 32 outputs are one word of a mask.
            let is_needed = |&strip: &usize| {
                rows.iter().any(|row| row.returns_masked_mass || row.mask.is_none_or(|mask| mask[strip] != 0))
            };
            let strips: Vec<usize> = (0..lm_head.shape.count_strips()).filter(is_needed).collect();
            let row_range = row_results.len()..row_results.len() + rows.len();
            let mut logits = self.context.apply_linear_to_rows(&hidden, row_range, lm_head, Some(&strips));
            row_results.extend(sample_rows(
                pool,
                *isa,
                logits.as_lines_mut(),
                lm_head.shape.output_width,
                rows,
            ));
        }
        Ok(row_results)
    }
}
