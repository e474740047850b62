//! The operations that a backend implements for the model runner.

use std::ops::Range;
use std::time::Duration;

use sgr_executor::{RowError, SampledToken, SamplingMetadata, TokenId};

use super::input_batch::{InputBatch, QuerySpan};
use crate::LoadError;
use crate::checkpoint::host_tensor::HostTensor;

pub(crate) type RowResult = Result<SampledToken, RowError>;

/// A point in a GPU's stream of commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Fence(pub u64);

/// One backend's implementation of the model's operations.
///
/// Activations are passed by value, so that a backend may reuse their memory.
pub(crate) trait Ops: Send + 'static {
    /// Activations, one row per token.
    type Activations: Send;
    /// A linear layer's weights, with any bias.
    type LinearLayer: Send;
    /// A norm's weights.
    type NormWeight: Send;
    /// One layer's keys and values, for every page.
    type LayerKvCache: Send;
    /// Each row's position and KV cache slot, shared by all layers of a step.
    type SlotMapping<'a>;
    /// The batch layout for attention, shared by all layers of a step.
    type AttentionMetadata<'a>;
    type Error: std::error::Error + Send + Sync + 'static;

    /// Whether the operations run after their calls have returned.
    const IS_ASYNCHRONOUS: bool = false;

    /// Loads the concatenated rows of `parts` as one linear layer.
    fn load_linear(
        &mut self,
        parts: &[HostTensor],
        bias: Option<Vec<f32>>,
    ) -> Result<Self::LinearLayer, LoadError>;
    /// Loads the gate and up projections for [`Ops::apply_swiglu`].
    fn load_gate_up(&mut self, gate_up: &[HostTensor; 2]) -> Result<Self::LinearLayer, LoadError>;
    fn load_norm_weight(&mut self, values: Vec<f32>) -> Result<Self::NormWeight, LoadError>;
    /// The size of one page of one layer.
    fn get_kv_page_bytes(&self) -> usize;
    fn allocate_kv_cache(&mut self, page_count: usize) -> Result<Self::LayerKvCache, LoadError>;

    /// Stops using the KV cache, which may then be dropped.
    fn release_kv_cache(&mut self) -> Result<(), LoadError> {
        Ok(())
    }

    /// The row counts of the graphs to capture during warm-up, largest first.
    fn list_graph_row_counts(&self) -> Vec<usize> {
        Vec::new()
    }

    fn begin_pass<'a>(
        &mut self,
        input_batch: &'a InputBatch<'a>,
    ) -> Result<Self::SlotMapping<'a>, Self::Error>;
    fn build_attention_metadata<'a>(
        &mut self,
        spans: &'a [QuerySpan<'a>],
    ) -> Result<Self::AttentionMetadata<'a>, Self::Error>;

    /// A token with [`sgr_kernels::Embed::SAMPLED_TOKEN_FLAG`] is the index of a row that
    /// [`Ops::sample_tokens`] left pending.
    fn embed_tokens(
        &mut self,
        table: &Self::LinearLayer,
        tokens: &[TokenId],
    ) -> Result<Self::Activations, Self::Error>;
    fn gather_rows(
        &mut self,
        input: Self::Activations,
        rows: &[u32],
    ) -> Result<Self::Activations, Self::Error>;
    /// Adds `update` to `residual`, and returns the sum normalized.
    fn add_rms_norm(
        &mut self,
        residual: &mut Self::Activations,
        update: Option<Self::Activations>,
        weight: &Self::NormWeight,
    ) -> Result<Self::Activations, Self::Error>;
    fn apply_linear(
        &mut self,
        input: Self::Activations,
        layer: &Self::LinearLayer,
    ) -> Result<Self::Activations, Self::Error>;
    /// `silu(gate(input)) * up(input)`.
    fn apply_swiglu(
        &mut self,
        input: Self::Activations,
        gate_up: &Self::LinearLayer,
    ) -> Result<Self::Activations, Self::Error>;
    /// Rotates queries and keys, writes keys and values to their pages, and returns the queries.
    fn rope_and_store(
        &mut self,
        qkv: Self::Activations,
        slot_mapping: &Self::SlotMapping<'_>,
        kv: &mut Self::LayerKvCache,
    ) -> Result<Self::Activations, Self::Error>;
    /// Causal attention of each row over its own sequence's pages.
    fn compute_attention(
        &mut self,
        input: Self::Activations,
        metadata: &Self::AttentionMetadata<'_>,
        kv: &Self::LayerKvCache,
    ) -> Result<Self::Activations, Self::Error>;
    /// Submits whatever the operations since [`Ops::begin_pass`] have only recorded, and returns its fences.
    /// It may already project the sampled rows' `hidden` states onto the vocabulary.
    fn end_pass(
        &mut self,
        _hidden: Option<&Self::Activations>,
        _lm_head: &Self::LinearLayer,
    ) -> Result<Option<Range<Fence>>, Self::Error> {
        Ok(None)
    }
    /// Applies the LM head, masks and samples. These are one operation, so that a backend may skip masked
    /// logits. It may return the results of only the first rows, and leave the rest pending.
    fn sample_tokens(
        &mut self,
        hidden: Self::Activations,
        lm_head: &Self::LinearLayer,
        rows: &[SamplingMetadata<'_>],
    ) -> Result<Vec<RowResult>, Self::Error>;
    /// Appends the results of the pending rows. Given a pass's fences, returns the device's time for the step.
    fn wait_for_step(
        &mut self,
        _pass: Option<Range<Fence>>,
        _row_results: &mut Vec<RowResult>,
    ) -> Result<Option<Duration>, Self::Error> {
        Ok(None)
    }
}
