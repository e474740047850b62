//! Runs each operation on the GPU and on the reference backend, and records mismatches.
//!
//! The reference always gets the GPU's own inputs, so errors do not accumulate, and a mismatch is attributed
//! to the kernel that caused it.

use std::ops::Range;

use candle_core::{Device, Error, Result, Tensor};
use sgr_executor::{SamplingMetadata, TokenId};

use super::{KernelCheck, script};
use crate::LoadError;
use crate::backends::gpu::{self, GpuOps};
use crate::backends::reference::ReferenceOps;
use crate::checkpoint::host_tensor::HostTensor;
use crate::model::input_batch::{InputBatch, QuerySpan};
use crate::model::ops::{Fence, Ops, RowResult};

type LoadResult<T> = std::result::Result<T, LoadError>;

/// Relative to a value's magnitude plus its row's RMS. Each rounding to bfloat16 adds up to 0.4%.
const TOLERANCE: f32 = 0.02;

pub(super) struct LockstepOps {
    pub gpu: GpuOps,
    pub reference: ReferenceOps,
    pub checks: Vec<KernelCheck>,
}

type ActivationPair = (gpu::Activations, Tensor);

impl LockstepOps {
    /// Keeps each kernel's first error.
    fn record_check(&mut self, kernel: &'static str, error: Option<String>) {
        match self.checks.iter_mut().find(|check| check.kernel == kernel) {
            Some(check) => check.error = check.error.take().or(error),
            None => self.checks.push(KernelCheck { kernel: kernel.into(), error }),
        }
    }

    fn compare_tensors(&mut self, kernel: &'static str, actual: &Tensor, expected: &Tensor) -> Result<()> {
        let rows = actual.to_vec2::<f32>()?.into_iter().zip(expected.to_vec2::<f32>()?);
        let error = rows.enumerate().find_map(|(row, (actual, expected))| {
            let rms =
                (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
            let is_close = |column: usize| {
                (actual[column] - expected[column]).abs() <= TOLERANCE * (expected[column].abs() + rms)
            };
            // A NaN in the input comes from an earlier kernel.
            let column = (0..expected.len()).find(|&column| !is_close(column)).filter(|_| rms.is_finite())?;
            Some(format!(
                "value {column} of {} in row {row} is {}, not {}",
                expected.len(),
                actual[column],
                expected[column]
            ))
        });
        self.record_check(kernel, error);
        Ok(())
    }

    fn check_output(
        &mut self,
        kernel: &'static str,
        output: gpu::Activations,
        expected: Tensor,
    ) -> Result<ActivationPair> {
        let actual = self.gpu.read_activations(&output, expected.dim(0)?)?;
        self.compare_tensors(kernel, &actual, &expected)?;
        Ok((output, actual))
    }
}

impl Ops for LockstepOps {
    type Activations = ActivationPair;
    type LinearLayer = (<GpuOps as Ops>::LinearLayer, <ReferenceOps as Ops>::LinearLayer);
    type NormWeight = (<GpuOps as Ops>::NormWeight, Tensor);
    type LayerKvCache = (<GpuOps as Ops>::LayerKvCache, <ReferenceOps as Ops>::LayerKvCache);
    /// With the slots that are written.
    type SlotMapping<'a> = (<GpuOps as Ops>::SlotMapping<'a>, <ReferenceOps as Ops>::SlotMapping<'a>, Tensor);
    type AttentionMetadata<'a> =
        (<GpuOps as Ops>::AttentionMetadata<'a>, <ReferenceOps as Ops>::AttentionMetadata<'a>);
    type Error = Error;

    fn load_linear(&mut self, parts: &[HostTensor], bias: Option<Vec<f32>>) -> LoadResult<Self::LinearLayer> {
        Ok((self.gpu.load_linear(parts, bias.clone())?, self.reference.load_linear(parts, bias)?))
    }

    fn load_gate_up(&mut self, gate_up: &[HostTensor; 2]) -> LoadResult<Self::LinearLayer> {
        Ok((self.gpu.load_gate_up(gate_up)?, self.reference.load_gate_up(gate_up)?))
    }

    fn load_norm_weight(&mut self, values: Vec<f32>) -> LoadResult<Self::NormWeight> {
        Ok((self.gpu.load_norm_weight(values.clone())?, self.reference.load_norm_weight(values)?))
    }

    fn get_kv_page_bytes(&self) -> usize {
        self.gpu.get_kv_page_bytes()
    }

    fn allocate_kv_cache(&mut self, page_count: usize) -> LoadResult<Self::LayerKvCache> {
        Ok((self.gpu.allocate_kv_cache(page_count)?, self.reference.allocate_kv_cache(page_count)?))
    }

    fn release_kv_cache(&mut self) -> LoadResult<()> {
        self.gpu.release_kv_cache()
    }

    fn begin_pass<'a>(&mut self, input_batch: &'a InputBatch<'a>) -> Result<Self::SlotMapping<'a>> {
        let slots = Tensor::from_iter(input_batch.slots.iter().map(|&slot| slot as u32), &Device::Cpu)?;
        Ok((self.gpu.begin_pass(input_batch)?, self.reference.begin_pass(input_batch)?, slots))
    }

    fn build_attention_metadata<'a>(
        &mut self,
        spans: &'a [QuerySpan<'a>],
    ) -> Result<Self::AttentionMetadata<'a>> {
        Ok((self.gpu.build_attention_metadata(spans)?, self.reference.build_attention_metadata(spans)?))
    }

    fn embed_tokens(&mut self, table: &Self::LinearLayer, tokens: &[TokenId]) -> Result<ActivationPair> {
        let (output, expected) =
            (self.gpu.embed_tokens(&table.0, tokens)?, self.reference.embed_tokens(&table.1, tokens)?);
        self.check_output("embed_tokens", output, expected)
    }

    fn gather_rows(&mut self, input: ActivationPair, indices: &[u32]) -> Result<ActivationPair> {
        let (output, expected) =
            (self.gpu.gather_rows(input.0, indices)?, self.reference.gather_rows(input.1, indices)?);
        self.check_output("select_rows", output, expected)
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut ActivationPair,
        update: Option<ActivationPair>,
        weight: &Self::NormWeight,
    ) -> Result<ActivationPair> {
        let update = update.unzip();
        let output = self.gpu.add_rms_norm(&mut residual.0, update.0, &weight.0)?;
        let expected = self.reference.add_rms_norm(&mut residual.1, update.1, &weight.1)?;
        let actual_residual = self.gpu.read_activations(&residual.0, residual.1.dim(0)?)?;
        self.compare_tensors("add_rms_norm", &actual_residual, &residual.1)?;
        residual.1 = actual_residual;
        self.check_output("add_rms_norm", output, expected)
    }

    fn apply_linear(&mut self, input: ActivationPair, layer: &Self::LinearLayer) -> Result<ActivationPair> {
        let (output, expected) =
            (self.gpu.apply_linear(input.0, &layer.0)?, self.reference.apply_linear(input.1, &layer.1)?);
        self.check_output("gemm", output, expected)
    }

    fn apply_swiglu(&mut self, input: ActivationPair, layer: &Self::LinearLayer) -> Result<ActivationPair> {
        let (output, expected) =
            (self.gpu.apply_swiglu(input.0, &layer.0)?, self.reference.apply_swiglu(input.1, &layer.1)?);
        self.check_output("swiglu", output, expected)
    }

    fn rope_and_store(
        &mut self,
        qkv: ActivationPair,
        slot_mapping: &Self::SlotMapping<'_>,
        kv: &mut Self::LayerKvCache,
    ) -> Result<ActivationPair> {
        let output = self.gpu.rope_and_store(qkv.0, &slot_mapping.0, &mut kv.0)?;
        let expected = self.reference.rope_and_store(qkv.1, &slot_mapping.1, &mut kv.1)?;
        for (actual, expected) in
            self.gpu.read_pages(&kv.0)?.into_iter().zip([&mut kv.1.keys, &mut kv.1.values])
        {
            let slots = &slot_mapping.2;
            self.compare_tensors(
                "rope_and_store",
                &actual.index_select(slots, 0)?,
                &expected.index_select(slots, 0)?,
            )?;
            *expected = actual;
        }
        self.check_output("rope_and_store", output, expected)
    }

    fn compute_attention(
        &mut self,
        input: ActivationPair,
        metadata: &Self::AttentionMetadata<'_>,
        kv: &Self::LayerKvCache,
    ) -> Result<ActivationPair> {
        let output = self.gpu.compute_attention(input.0, &metadata.0, &kv.0)?;
        let expected = self.reference.compute_attention(input.1, &metadata.1, &kv.1)?;
        self.check_output("attention", output, expected)
    }

    fn end_pass(
        &mut self,
        hidden: Option<&ActivationPair>,
        lm_head: &Self::LinearLayer,
    ) -> Result<Option<Range<Fence>>> {
        self.gpu.end_pass(hidden.map(|hidden| &hidden.0), &lm_head.0).map(|_| None)
    }

    fn sample_tokens(
        &mut self,
        hidden: ActivationPair,
        lm_head: &Self::LinearLayer,
        rows: &[SamplingMetadata<'_>],
    ) -> Result<Vec<RowResult>> {
        let mut actual = self.gpu.sample_tokens(hidden.0, &lm_head.0, rows)?;
        self.gpu.wait_for_step(None, &mut actual)?;
        let expected = self.reference.sample_tokens(hidden.1, &lm_head.1, rows)?;
        self.record_check(
            "sample_tokens",
            script::find_row_mismatch(&actual, &expected).filter(|_| expected.iter().all(|row| row.is_ok())),
        );
        Ok(actual)
    }
}
