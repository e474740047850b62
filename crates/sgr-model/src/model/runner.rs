//! The Qwen2 decoder. Llama is the same without the query, key and value biases.

use std::ops::Range;
use std::time::{Duration, Instant};

use sgr_executor::{
    Executor, ExecutorLimits, InputTokens, PageId, SamplingMetadata, ScheduledSequence, StepError, StepOutput,
};

use super::input_batch::{BatchError, InputBatch, InputBatchBuilder, LastSampled, PAGE_SIZE};
use super::ops::{Fence, Ops, RowResult};
use crate::checkpoint::Checkpoint;
use crate::{LoadError, ModelConfig};

/// A model's weights on its device.
pub(crate) struct ModelWeights<O: Ops> {
    embedding: O::LinearLayer,
    layers: Vec<DecoderLayer<O>>,
    final_norm: O::NormWeight,
    /// `None` if it is tied to the embedding.
    lm_head: Option<O::LinearLayer>,
}

struct DecoderLayer<O: Ops> {
    input_layernorm: O::NormWeight,
    qkv_proj: O::LinearLayer,
    o_proj: O::LinearLayer,
    post_attention_layernorm: O::NormWeight,
    gate_up_proj: O::LinearLayer,
    down_proj: O::LinearLayer,
}

impl<O: Ops> ModelWeights<O> {
    pub fn from_checkpoint(
        ops: &mut O,
        config: &ModelConfig,
        mut checkpoint: Checkpoint,
    ) -> Result<Self, LoadError> {
        let table_shape = [config.vocab_size, config.hidden_size];
        let embedding = checkpoint.take_tensor("model.embed_tokens.weight", &table_shape)?;
        // A tied model may still have an `lm_head.weight`. Like transformers, use it only if it differs.
        let lm_head = (!config.has_tied_embeddings || checkpoint.contains_tensor("lm_head.weight"))
            .then(|| checkpoint.take_tensor("lm_head.weight", &table_shape))
            .transpose()?
            .filter(|lm_head| *lm_head.bytes != *embedding.bytes);
        let lm_head = lm_head.map(|lm_head| ops.load_linear(&[lm_head], None)).transpose()?;
        let embedding = ops.load_linear(&[embedding], None)?;
        let layers = (0..config.layer_count)
            .map(|index| DecoderLayer::from_checkpoint(ops, config, &mut checkpoint, index))
            .collect::<Result<_, _>>()?;
        let final_norm = ops.load_norm_weight(
            checkpoint.take_tensor("model.norm.weight", &[config.hidden_size])?.iter_values().collect(),
        )?;
        checkpoint.check_no_tensors_remain()?;
        Ok(Self { embedding, layers, final_norm, lm_head })
    }

    fn get_lm_head(&self) -> &O::LinearLayer {
        self.lm_head.as_ref().unwrap_or(&self.embedding)
    }
}

impl<O: Ops> DecoderLayer<O> {
    fn from_checkpoint(
        ops: &mut O,
        config: &ModelConfig,
        checkpoint: &mut Checkpoint,
        index: usize,
    ) -> Result<Self, LoadError> {
        let &ModelConfig { hidden_size, intermediate_size, heads, .. } = config;
        let mut take_tensor = |name: &str, shape: &[usize]| {
            checkpoint.take_tensor(&format!("model.layers.{index}.{name}"), shape)
        };

        let (mut qkv_proj, mut qkv_bias) = (Vec::new(), config.has_qkv_bias.then(Vec::new));
        for (name, width) in
            [("q", heads.get_query_width()), ("k", heads.get_kv_width()), ("v", heads.get_kv_width())]
        {
            qkv_proj.push(take_tensor(&format!("self_attn.{name}_proj.weight"), &[width, hidden_size])?);
            if let Some(bias) = &mut qkv_bias {
                bias.extend(take_tensor(&format!("self_attn.{name}_proj.bias"), &[width])?.iter_values());
            }
        }
        let gate_up_proj = [
            take_tensor("mlp.gate_proj.weight", &[intermediate_size, hidden_size])?,
            take_tensor("mlp.up_proj.weight", &[intermediate_size, hidden_size])?,
        ];
        Ok(Self {
            input_layernorm: ops.load_norm_weight(
                take_tensor("input_layernorm.weight", &[hidden_size])?.iter_values().collect(),
            )?,
            qkv_proj: ops.load_linear(&qkv_proj, qkv_bias)?,
            o_proj: ops.load_linear(
                &[take_tensor("self_attn.o_proj.weight", &[hidden_size, heads.get_query_width()])?],
                None,
            )?,
            post_attention_layernorm: ops.load_norm_weight(
                take_tensor("post_attention_layernorm.weight", &[hidden_size])?.iter_values().collect(),
            )?,
            gate_up_proj: ops.load_gate_up(&gate_up_proj)?,
            down_proj: ops.load_linear(
                &[take_tensor("mlp.down_proj.weight", &[hidden_size, intermediate_size])?],
                None,
            )?,
        })
    }
}

/// A step between `execute_model` and `sample_tokens`.
struct ExecutedStep<O: Ops> {
    /// The final hidden states of the sampled rows, if there are any.
    hidden: Option<O::Activations>,
    row_count: usize,
    fences: Option<Range<Fence>>,
    host_time: Duration,
}

/// A step between `sample_tokens` and `wait_for_output`.
struct SampledStep {
    row_results: Vec<RowResult>,
    fences: Option<Range<Fence>>,
    host_time: Duration,
}

pub(crate) struct ModelRunner<O: Ops> {
    /// The first field, so that a device has stopped before its weights and pages are dropped.
    pub ops: O,
    weights: ModelWeights<O>,
    kv: Vec<O::LayerKvCache>,
    batch_builder: InputBatchBuilder,
    executed_step: Option<ExecutedStep<O>>,
    sampled_step: Option<SampledStep>,
    last_sampled: LastSampled,
}

impl<O: Ops> ModelRunner<O> {
    /// The KV cache is empty until [`Self::allocate_pages`] is called.
    pub fn new(ops: O, weights: ModelWeights<O>, batch_builder: InputBatchBuilder) -> Self {
        let last_sampled = LastSampled::default();
        Self {
            ops,
            weights,
            kv: Vec::new(),
            batch_builder,
            executed_step: None,
            sampled_step: None,
            last_sampled,
        }
    }

    /// Replaces the KV cache, once the steps in flight have finished with it.
    pub fn allocate_pages(&mut self, page_count: usize) -> Result<(), LoadError> {
        self.ops.release_kv_cache()?;
        self.batch_builder.limits.page_count = 0;
        self.kv.clear();
        self.kv = self
            .weights
            .layers
            .iter()
            .map(|_| self.ops.allocate_kv_cache(page_count))
            .collect::<Result<_, _>>()?;
        self.batch_builder.limits.page_count = page_count;
        Ok(())
    }

    /// Runs a prompt of `max_token_count` tokens and each graph size, so that all lazy initialization is done.
    pub fn warm_up(&mut self, max_token_count: usize) -> Result<(), StepError> {
        let (tokens, pages) =
            (vec![0; max_token_count], Vec::from_iter(0..max_token_count.div_ceil(PAGE_SIZE) as PageId));
        let mut sizes = vec![(max_token_count, 1)];
        let mut graph_sizes = self.ops.list_graph_row_counts().into_iter().peekable();
        while let Some(graph_size) = graph_sizes.next() {
            // The fewest rows that are padded to this size.
            let row_count = graph_sizes.peek().map_or(1, |smaller_size| smaller_size + 1);
            let is_all_sampled = row_count <= self.batch_builder.limits.max_logit_rows;
            sizes.extend(is_all_sampled.then_some((row_count, row_count)));
            // A mixed step, whose body has the next size and whose tail has this one.
            sizes.push(((graph_size + 1).min(max_token_count), if is_all_sampled { row_count } else { 1 }));
        }
        for (token_count, logit_row_count) in sizes
            .into_iter()
            .filter(|&(token_count, logit_row_count)| token_count.max(logit_row_count) <= max_token_count)
        {
            let input = InputTokens::Known(&tokens[..token_count]);
            self.execute_model(&[ScheduledSequence {
                input,
                start_position: 0,
                pages: &pages,
                logit_row_count,
            }])?;
            self.sample_and_wait(&vec![SamplingMetadata::GREEDY; logit_row_count])?;
        }
        Ok(())
    }

    /// Returns the final hidden states of the sampled rows, if there are any.
    fn run_forward_pass(&mut self, input_batch: &InputBatch<'_>) -> Result<Option<O::Activations>, O::Error> {
        let Self { ops, weights, kv, .. } = self;
        let slot_mapping = ops.begin_pass(input_batch)?;
        let mut residual = ops.embed_tokens(&weights.embedding, &input_batch.tokens)?;
        let mut attention_metadata = ops.build_attention_metadata(&input_batch.spans)?;
        let mut update = None;
        for (index, (layer, kv)) in weights.layers.iter().zip(kv).enumerate() {
            let mut x = ops.add_rms_norm(&mut residual, update, &layer.input_layernorm)?;
            x = ops.apply_linear(x, &layer.qkv_proj)?;
            x = ops.rope_and_store(x, &slot_mapping, kv)?;
            // Once its last keys and values are stored, the last layer needs only the sampled rows.
            if index + 1 == weights.layers.len() && input_batch.sampled_rows.len() < input_batch.tokens.len()
            {
                if input_batch.sampled_rows.is_empty() {
                    return Ok(None);
                }
                x = ops.gather_rows(x, &input_batch.sampled_rows)?;
                residual = ops.gather_rows(residual, &input_batch.sampled_rows)?;
                attention_metadata = ops.build_attention_metadata(&input_batch.sampled_spans)?;
            }
            x = ops.compute_attention(x, &attention_metadata, kv)?;
            x = ops.apply_linear(x, &layer.o_proj)?;
            x = ops.add_rms_norm(&mut residual, Some(x), &layer.post_attention_layernorm)?;
            x = ops.apply_swiglu(x, &layer.gate_up_proj)?;
            update = Some(ops.apply_linear(x, &layer.down_proj)?);
        }
        ops.add_rms_norm(&mut residual, update, &weights.final_norm).map(Some)
    }
}

impl<O: Ops> Executor for ModelRunner<O> {
    fn get_limits(&self) -> ExecutorLimits {
        self.batch_builder.limits
    }

    fn execute_model(&mut self, batch: &[ScheduledSequence<'_>]) -> Result<(), StepError> {
        let start_time = Instant::now();
        self.executed_step = None;
        let input_batch =
            self.batch_builder.build_input_batch(batch, &self.last_sampled).map_err(to_step_error)?;
        let hidden = self.run_forward_pass(&input_batch).map_err(to_step_error)?;
        let fences = self.ops.end_pass(hidden.as_ref(), self.weights.get_lm_head()).map_err(to_step_error)?;
        let row_count = input_batch.sampled_rows.len();
        self.executed_step =
            Some(ExecutedStep { hidden, row_count, fences, host_time: start_time.elapsed() });
        Ok(())
    }

    fn sample_tokens(&mut self, rows: &[SamplingMetadata<'_>]) -> Result<(), StepError> {
        if self.sampled_step.is_some() {
            return Err(to_step_error(BatchError::OutputNotTaken));
        }
        let (start_time, step) = (Instant::now(), self.executed_step.take());
        self.batch_builder
            .check_rows(rows, step.as_ref().map_or(0, |step| step.row_count))
            .map_err(to_step_error)?;
        let (hidden, fences, forward_time) =
            step.map(|step| (step.hidden, step.fences, step.host_time)).unwrap_or_default();
        // After an error, no later step may read tokens that the device has overwritten or never written.
        self.last_sampled = LastSampled::default();
        let row_results =
            hidden.map(|hidden| self.ops.sample_tokens(hidden, self.weights.get_lm_head(), rows));
        let row_results = row_results.transpose().map_err(to_step_error)?.unwrap_or_default();
        let token_ids = row_results
            .iter()
            .map(|row_result| row_result.as_ref().map_or(0, |sampled| sampled.token_id))
            .collect();
        self.last_sampled = LastSampled { token_ids, row_count: rows.len() };
        self.sampled_step =
            Some(SampledStep { row_results, fences, host_time: forward_time + start_time.elapsed() });
        Ok(())
    }

    fn wait_for_output(&mut self) -> Result<StepOutput, StepError> {
        let SampledStep { mut row_results, fences, host_time } =
            self.sampled_step.take().ok_or_else(|| to_step_error(BatchError::NoStepSampled))?;
        let device_time = self.ops.wait_for_step(fences, &mut row_results).map_err(to_step_error)?;
        // Synchronous operations run within the calls that record them.
        Ok(StepOutput { rows: row_results, device_time: device_time.unwrap_or(host_time) })
    }
}

fn to_step_error(error: impl std::error::Error + Send + Sync + 'static) -> StepError {
    StepError(Box::new(error))
}
