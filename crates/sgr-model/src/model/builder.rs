//! Builds a model runner on a backend, and computes the page count of its KV cache.

use super::input_batch::{InputBatchBuilder, PAGE_SIZE};
use super::ops::Ops;
use super::runner::{ModelRunner, ModelWeights};
use crate::checkpoint::Checkpoint;
use crate::{LoadError, LoadOptions, ModelConfig};

/// The default size of a lazily committed KV cache, in which only the pages in use take memory.
const DEFAULT_LAZY_KV_BYTES: usize = 4 << 30;

/// Rows and slots are counted in 32 bits.
pub(crate) const MAX_COUNT: usize = 1 << 24;

/// Also returns the bytes of one KV page over all layers.
pub(crate) fn build_runner_without_cache<O: Ops>(
    mut ops: O,
    config: &ModelConfig,
    checkpoint: Checkpoint,
    options: &LoadOptions,
) -> Result<(ModelRunner<O>, usize), LoadError> {
    let weights = ModelWeights::from_checkpoint(&mut ops, config, checkpoint)?;
    let page_bytes = ops.get_kv_page_bytes() * config.layer_count;
    Ok((
        ModelRunner::new(ops, weights, InputBatchBuilder::new(config, options, O::IS_ASYNCHRONOUS)),
        page_bytes,
    ))
}

/// Builds a runner with a lazily committed KV cache, in which only the pages in use take memory.
pub(crate) fn build_runner<O: Ops>(
    ops: O,
    config: &ModelConfig,
    checkpoint: Checkpoint,
    options: &LoadOptions,
) -> Result<ModelRunner<O>, LoadError> {
    let (mut runner, page_bytes) = build_runner_without_cache(ops, config, checkpoint, options)?;
    runner.allocate_pages(compute_kv_page_count(options, page_bytes, None)?)?;
    Ok(runner)
}

/// `device_available_bytes` is `None` if the KV cache is lazily committed.
pub(crate) fn compute_kv_page_count(
    options: &LoadOptions,
    page_bytes: usize,
    device_available_bytes: Option<usize>,
) -> Result<usize, LoadError> {
    let pages_per_sequence = options.max_sequence_len.div_ceil(PAGE_SIZE);
    let required_bytes = pages_per_sequence.saturating_mul(page_bytes);
    let available_bytes = match (options.kv_cache_bytes, device_available_bytes) {
        (Some(requested_bytes), Some(device_available_bytes)) if requested_bytes > device_available_bytes => {
            return Err(LoadError::KvCacheTooLarge {
                requested_bytes,
                available_bytes: device_available_bytes,
            });
        }
        (Some(requested_bytes), _) => requested_bytes,
        (None, device_available_bytes) => device_available_bytes
            .unwrap_or(DEFAULT_LAZY_KV_BYTES.max(required_bytes))
            .min(required_bytes.saturating_mul(options.max_sequences)),
    };
    let page_count = (available_bytes / page_bytes).min(MAX_COUNT);
    if page_count < pages_per_sequence {
        let (max_sequence_len, max_fitting_len) = (options.max_sequence_len, page_count * PAGE_SIZE);
        return Err(LoadError::KvCacheTooSmall {
            max_sequence_len,
            required_bytes,
            available_bytes,
            max_fitting_len,
        });
    }
    Ok(page_count)
}
