//! The reference backend, in plain candle calls, for any device. The optimized backends are tested against it.
//!
//! GEMMs and the KV cache are in the model's precision. Everything between them is f32.

mod attention;

use candle_core::{DType, Device, Error, Result, Tensor};
use sgr_executor::{SamplingMetadata, TokenId};

use self::attention::QueryGroup;

use crate::checkpoint::config::HeadConfig;
use crate::checkpoint::host_tensor::{self, HostTensor};
use crate::compute::simd::{Isa, LANES, Line, as_floats_mut};
use crate::compute::thread_pool::ThreadPool;
use crate::model::input_batch::{InputBatch, PAGE_SIZE, QuerySpan};
use crate::model::ops::{Ops, RowResult};
use crate::model::rope::Rope;
use crate::options::Precision;
use crate::sampling::sample_rows;
use crate::{LoadError, ModelConfig};

type LoadResult<T> = std::result::Result<T, LoadError>;

/// Bounds the memory of logits when a whole prompt is scored.
const MAX_LOGIT_ROWS: usize = 128;
/// Some of candle's kernels index a tensor with 32 bits.
pub(crate) const MAX_TENSOR_VALUES: usize = i32::MAX as usize;
/// The most values in one of attention's temporary tensors.
const MAX_ATTENTION_VALUES: usize = 64 << 20;

pub(crate) struct ReferenceOps {
    device: Device,
    dtype: DType,
    heads: HeadConfig,
    rope: Rope,
    epsilon: f32,
    /// Logits are masked and sampled on the host, by these threads.
    pool: ThreadPool,
    logits: Vec<Line>,
    pub max_attention_values: usize,
}

pub(crate) struct LinearLayer {
    /// Shaped `[output_width, input_width]`.
    weight: Tensor,
    bias: Option<Tensor>,
}

/// Each is shaped `[slot_count, kv_width]`.
pub(crate) struct LayerKvCache {
    pub keys: Tensor,
    pub values: Tensor,
}

pub(crate) struct SlotMapping {
    cos: Tensor,
    sin: Tensor,
    /// Each row's slot, repeated across the width of the cache.
    slots: Tensor,
}

impl ReferenceOps {
    pub fn new(config: &ModelConfig, precision: Precision, device: Device, pool: ThreadPool) -> Self {
        Self {
            device,
            dtype: match precision {
                Precision::Bf16 => DType::BF16,
                Precision::F32 => DType::F32,
            },
            heads: config.heads,
            rope: Rope::new(config),
            epsilon: config.rms_norm_eps,
            pool,
            logits: Vec::new(),
            max_attention_values: MAX_ATTENTION_VALUES,
        }
    }

    /// An upper estimate of the temporary tensors that are alive at once in a step.
    pub fn estimate_workspace_bytes(config: &ModelConfig, max_batch_tokens: usize) -> usize {
        let values_per_token =
            6 * config.intermediate_size + 10 * config.hidden_size.max(config.heads.get_query_width());
        size_of::<f32>()
            * (max_batch_tokens * values_per_token
                + 6 * MAX_ATTENTION_VALUES
                + 2 * MAX_LOGIT_ROWS * config.vocab_size)
    }

    fn upload_tensor(&self, tensor: &HostTensor) -> Result<Tensor> {
        let dtype = match tensor.dtype {
            host_tensor::DType::Bf16 => DType::BF16,
            host_tensor::DType::F16 => DType::F16,
            host_tensor::DType::F32 => DType::F32,
        };
        Tensor::from_raw_buffer(
            &tensor.bytes,
            dtype,
            &[tensor.count_rows(), tensor.column_count],
            &self.device,
        )?
        .to_dtype(self.dtype)
    }

    fn run_gemm(&self, input: &Tensor, layer: &LinearLayer) -> Result<Tensor> {
        input.to_dtype(self.dtype)?.matmul(&layer.weight.t()?)
    }
}

impl Ops for ReferenceOps {
    type Activations = Tensor;
    type LinearLayer = LinearLayer;
    type NormWeight = Tensor;
    type LayerKvCache = LayerKvCache;
    type SlotMapping<'a> = SlotMapping;
    type AttentionMetadata<'a> = Vec<QueryGroup>;
    type Error = Error;

    fn load_linear(&mut self, parts: &[HostTensor], bias: Option<Vec<f32>>) -> LoadResult<LinearLayer> {
        let parts = parts.iter().map(|part| self.upload_tensor(part)).collect::<Result<Vec<_>>>()?;
        let weight = Tensor::cat(&parts, 0)?;
        // The caller unmaps the parts next, so the copies from them must have finished.
        self.device.synchronize()?;
        Ok(LinearLayer { weight, bias: bias.map(|bias| self.load_norm_weight(bias)).transpose()? })
    }

    fn load_gate_up(&mut self, gate_up: &[HostTensor; 2]) -> LoadResult<LinearLayer> {
        self.load_linear(gate_up, None)
    }

    fn load_norm_weight(&mut self, values: Vec<f32>) -> LoadResult<Tensor> {
        Ok(Tensor::new(values, &self.device)?)
    }

    fn get_kv_page_bytes(&self) -> usize {
        2 * PAGE_SIZE * self.heads.get_kv_width() * self.dtype.size_in_bytes()
    }

    fn allocate_kv_cache(&mut self, page_count: usize) -> LoadResult<LayerKvCache> {
        let allocate_zeros =
            || Tensor::zeros((page_count * PAGE_SIZE, self.heads.get_kv_width()), self.dtype, &self.device);
        Ok(LayerKvCache { keys: allocate_zeros()?, values: allocate_zeros()? })
    }

    fn begin_pass(&mut self, input_batch: &InputBatch<'_>) -> Result<SlotMapping> {
        let row_count = input_batch.tokens.len();
        let cos_sin = Tensor::from_vec(
            self.rope.build_cos_sin_cache(input_batch.positions.iter().copied()),
            (row_count, 2, ()),
            &self.device,
        )?;
        let get_table = |index| cos_sin.get_on_dim(1, index)?.contiguous();
        let slots = Tensor::from_iter(input_batch.slots.iter().map(|&slot| slot as u32), &self.device)?;
        let slots = slots.unsqueeze(1)?.broadcast_as((row_count, self.heads.get_kv_width()))?.contiguous()?;
        Ok(SlotMapping { cos: get_table(0)?, sin: get_table(1)?, slots })
    }

    fn build_attention_metadata(&mut self, spans: &[QuerySpan<'_>]) -> Result<Vec<QueryGroup>> {
        QueryGroup::build_groups(spans, self.heads, self.max_attention_values, &self.device)
    }

    fn embed_tokens(&mut self, table: &LinearLayer, tokens: &[TokenId]) -> Result<Tensor> {
        self.gather_rows(table.weight.clone(), tokens)?.to_dtype(DType::F32)
    }

    fn gather_rows(&mut self, input: Tensor, rows: &[u32]) -> Result<Tensor> {
        input.contiguous()?.index_select(&Tensor::new(rows, &self.device)?, 0)
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut Tensor,
        update: Option<Tensor>,
        weight: &Tensor,
    ) -> Result<Tensor> {
        if let Some(update) = update {
            *residual = residual.add(&update)?;
        }
        candle_nn::ops::rms_norm(residual, weight, self.epsilon)
    }

    fn apply_linear(&mut self, input: Tensor, layer: &LinearLayer) -> Result<Tensor> {
        let output = self.run_gemm(&input, layer)?.to_dtype(DType::F32)?;
        match &layer.bias {
            Some(bias) => output.broadcast_add(bias),
            None => Ok(output),
        }
    }

    fn apply_swiglu(&mut self, input: Tensor, gate_up: &LinearLayer) -> Result<Tensor> {
        let gate_up_output = self.apply_linear(input, gate_up)?;
        let width = gate_up_output.dim(1)? / 2;
        gate_up_output.narrow(1, 0, width)?.silu()?.mul(&gate_up_output.narrow(1, width, width)?)
    }

    fn rope_and_store(
        &mut self,
        qkv: Tensor,
        slot_mapping: &SlotMapping,
        kv: &mut LayerKvCache,
    ) -> Result<Tensor> {
        let (row_count, query_width, kv_width) =
            (qkv.dim(0)?, self.heads.get_query_width(), self.heads.get_kv_width());
        let rotated_width = query_width + kv_width;
        let heads = qkv.narrow(1, 0, rotated_width)?.contiguous()?.reshape((
            1,
            row_count,
            (),
            self.heads.head_dim,
        ))?;
        let rotated = candle_nn::rotary_emb::rope_thd(&heads, &slot_mapping.cos, &slot_mapping.sin)?;
        let rotated = rotated.reshape((row_count, rotated_width))?;
        for (cache, new_entries) in [
            (&kv.keys, rotated.narrow(1, query_width, kv_width)?),
            (&kv.values, qkv.narrow(1, rotated_width, kv_width)?),
        ] {
            cache.scatter_set(&slot_mapping.slots, &new_entries.to_dtype(self.dtype)?.contiguous()?, 0)?;
        }
        rotated.narrow(1, 0, query_width)
    }

    fn compute_attention(
        &mut self,
        input: Tensor,
        groups: &Vec<QueryGroup>,
        kv: &LayerKvCache,
    ) -> Result<Tensor> {
        let outputs = groups.iter().map(|group| group.compute_attention(&input, self.heads, kv));
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }

    fn sample_tokens(
        &mut self,
        hidden: Tensor,
        lm_head: &LinearLayer,
        rows: &[SamplingMetadata<'_>],
    ) -> Result<Vec<RowResult>> {
        let vocab_size = lm_head.weight.dim(0)?;
        let mut row_results = Vec::with_capacity(rows.len());
        for rows in rows.chunks(MAX_LOGIT_ROWS) {
            let logits = self.run_gemm(&hidden.narrow(0, row_results.len(), rows.len())?, lm_head)?;
            let logits = logits.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
            let line_count = vocab_size.div_ceil(LANES);
            self.logits.resize(rows.len() * line_count, Line::default());
            for (padded, row) in self.logits.chunks_exact_mut(line_count).zip(logits.chunks_exact(vocab_size))
            {
                as_floats_mut(padded)[..vocab_size].copy_from_slice(row);
            }
            row_results.extend(sample_rows(
                &self.pool,
                Isa::detect_best(),
                &mut self.logits,
                vocab_size,
                rows,
            ));
        }
        Ok(row_results)
    }
}
