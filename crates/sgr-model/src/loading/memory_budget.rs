//! Divides a GPU's memory between the weights, a step's workspace and the KV cache.

use crate::backends::device::Accelerator;
use crate::backends::gpu::runtime::MemoryInfo;
use crate::{LoadError, LoadOptions};

pub(crate) const DEFAULT_UTILIZATION: f64 = 0.9;
/// Left free for what the driver and cuBLAS load lazily.
const MAX_HEADROOM_BYTES: usize = 512 << 20;

pub(crate) struct MemoryBudget<'a> {
    device: &'a Accelerator,
    initial_free_bytes: usize,
    /// The most that this process may allocate.
    limit_bytes: usize,
    /// Temporary memory of a step, which a measurement between steps does not include.
    pub reserved_workspace_bytes: usize,
    /// The largest KV cache that the operations can index.
    pub max_kv_bytes: usize,
}

impl<'a> MemoryBudget<'a> {
    pub fn new(device: &'a Accelerator, options: &LoadOptions) -> Result<Self, LoadError> {
        let MemoryInfo { free_bytes, total_bytes } = device.get_memory_info()?;
        // As in vLLM, an explicit `kv_cache_bytes` overrides `gpu_memory_utilization`.
        let utilization = match options.kv_cache_bytes {
            Some(_) => 1.0,
            None => options.gpu_memory_utilization.unwrap_or(DEFAULT_UTILIZATION),
        };
        let limit_bytes = ((total_bytes as f64 * utilization) as usize)
            .min(free_bytes.saturating_sub(MAX_HEADROOM_BYTES.min(total_bytes / 50)));
        Ok(Self {
            device,
            initial_free_bytes: free_bytes,
            limit_bytes,
            reserved_workspace_bytes: 0,
            max_kv_bytes: usize::MAX,
        })
    }

    fn get_used_bytes(&self) -> Result<usize, LoadError> {
        Ok(self
            .initial_free_bytes
            .saturating_sub(self.device.get_memory_info()?.free_bytes)
            .saturating_add(self.reserved_workspace_bytes))
    }

    /// Rejects weights that do not fit together with the workspace.
    pub fn check_weights_fit(&self, weight_bytes: usize) -> Result<(), LoadError> {
        let workspace_bytes = self.get_used_bytes()?;
        if weight_bytes.saturating_add(workspace_bytes) > self.limit_bytes {
            return Err(LoadError::ModelTooLarge {
                weight_bytes,
                workspace_bytes,
                limit_bytes: self.limit_bytes,
                free_bytes: self.initial_free_bytes,
            });
        }
        Ok(())
    }

    /// The bytes available to a KV cache that replaces one of `current_kv_bytes`.
    pub fn get_available_kv_bytes(&self, current_kv_bytes: usize) -> Result<usize, LoadError> {
        Ok((self.limit_bytes + current_kv_bytes)
            .saturating_sub(self.get_used_bytes()?)
            .min(self.max_kv_bytes))
    }
}
