//! Times passes on dummy weights, sampling included.

use crate::backends::device::Accelerator;
use crate::backends::gpu::FastPath;
use crate::checkpoint::Checkpoint;
use crate::loading::load_with_kernels;
pub use crate::model::synthetic_pass::{Pass, PassTime};
use crate::{LoadError, LoadOptions, ModelConfig};

#[derive(Clone, Debug, serde::Serialize)]
pub struct GpuPassTime {
    #[serde(flatten)]
    pub time: PassTime,
    /// Each kind of command of the forward pass, run by itself.
    pub operations_s: Vec<(String, f64)>,
    /// For each fast path in use, the pass's `device_s` without it.
    pub without_fast_path_s: Vec<(String, f64)>,
}

/// Times each pass and its operations: on a GPU, or for [`crate::DeviceChoice::Cpu`] on the emulator.
pub fn time_on_gpu(
    config: &ModelConfig,
    options: &LoadOptions,
    passes: &[Pass],
) -> Result<Vec<GpuPassTime>, LoadError> {
    let accelerator = Accelerator::select_gpu_or_emulator(options.device)?;
    let candidates = FastPath::list_available(accelerator.create_runtime()?.get_properties(), options);
    let mut runner = load_with_kernels(&accelerator, config, Checkpoint::Dummy, options, &candidates)?;
    let fast_paths = runner.ops.get_fast_paths().to_vec();
    let time_pass = |pass: &Pass| {
        pass.fill_contexts(&mut runner)?;
        let time = pass.time_repeats(&mut runner)?;
        let short_pass = Pass { repeat_count: pass.repeat_count.clamp(1, 5), ..*pass };
        // SAFETY: the runner still has the weights and the pages that the pass ran on.
        let operations_s = unsafe { runner.ops.time_last_pass(short_pass.repeat_count as u32) }?;
        // That corrupted the KV slots of the new tokens only, which each repeat overwrites.
        let mut without_fast_path_s = Vec::new();
        for &path in &fast_paths {
            runner.ops.set_fast_paths(&path.remove_from(&fast_paths));
            without_fast_path_s.push((path.to_string(), short_pass.time_repeats(&mut runner)?.device_s));
        }
        runner.ops.set_fast_paths(&fast_paths);
        Ok(GpuPassTime { time, operations_s, without_fast_path_s })
    };
    passes.iter().map(time_pass).collect()
}
