//! Reads intermediate values and timings of a pass, for checks and benchmarks. Serving uses none of this.

use candle_core::{Device, Result, Tensor};
use sgr_kernels::DevicePointer;

use super::ops::LayerKvCache;
use super::runtime::{Command, Transfer};
use super::workspace::Format;
use super::{Activations, GpuOps};
use crate::checkpoint::host_tensor::DType;

impl GpuOps {
    /// Runs the recorded commands, and copies the first `row_count` rows to the host as a float32 tensor.
    pub fn read_activations(&mut self, activations: &Activations, row_count: usize) -> Result<Tensor> {
        let (dtype, split_count, bias) = match activations.format {
            Format::Bf16 | Format::GateUp => (DType::Bf16, 1, 0),
            Format::F32 => (DType::F32, 1, 0),
            Format::Linear { bias, split_count: 0 } => (DType::Bf16, 1, bias),
            Format::Linear { bias, split_count } => (DType::F32, split_count, bias),
        };
        // SAFETY: activations have this size, and their buffer belongs to the workspace.
        let splits = unsafe {
            self.download_tensor(
                activations.get_address(activations.format),
                dtype,
                split_count * activations.row_count,
                activations.width,
            )
        }?;
        let values = splits.reshape((split_count, (), activations.width))?.sum(0)?.narrow(0, 0, row_count)?;
        if bias == 0 {
            return Ok(values);
        }
        // SAFETY: a layer's bias has a value for each of its outputs, and lives as long as the runner.
        values.broadcast_add(&unsafe { self.download_tensor(bias, DType::F32, 1, activations.width) }?)
    }

    /// The keys and the values of every slot.
    pub fn read_pages(&mut self, kv: &LayerKvCache) -> Result<[Tensor; 2]> {
        let width = self.heads.get_kv_width();
        let [keys, values] = [&kv.keys, &kv.values].map(|buffer| {
            let slot_count = buffer.bytes / (width * DType::Bf16.size_in_bytes());
            // SAFETY: the slots lie within the borrowed buffer.
            unsafe { self.download_tensor(buffer.address, DType::Bf16, slot_count, width) }
        });
        Ok([keys?, values?])
    }

    /// # Safety
    /// `source` must be live device memory of this type and shape.
    unsafe fn download_tensor(
        &mut self,
        source: DevicePointer,
        dtype: DType,
        row_count: usize,
        width: usize,
    ) -> Result<Tensor> {
        self.submit_segment()?;
        let mut bytes = vec![0; row_count * width * dtype.size_in_bytes()];
        let transfer =
            Transfer { destination: bytes.as_mut_ptr() as DevicePointer, source, bytes: bytes.len() };
        // SAFETY: the caller guarantees the source, and nothing else has the destination.
        unsafe { self.queue.copy_blocking(Command::Download, transfer) }?;
        Tensor::from_iter(dtype.decode_values(&bytes), &Device::Cpu)?.reshape((row_count, width))
    }

    /// The seconds that each kind of command took in the last forward pass, as a graph of that kind alone.
    /// This corrupts the step's pages.
    ///
    /// # Safety
    /// The weights and the pages of the last step must still be alive.
    pub unsafe fn time_last_pass(&mut self, repeat_count: u32) -> Result<Vec<(String, f64)>> {
        let mut command_groups: Vec<(String, Vec<Command>)> = Vec::new();
        for command in &self.queue.get_step_commands()[..self.pass_command_count] {
            let name = match command {
                Command::Launch(launch) => format!("{} {:?}", launch.kernel, launch.grid),
                Command::Gemm(gemm) => format!("cublas {} by {}", gemm.m, gemm.k),
                Command::Upload(_) | Command::Download(_) => continue,
            };
            match command_groups.iter_mut().find(|(group_name, _)| *group_name == name) {
                Some((_, commands)) => commands.push(command.clone()),
                None => command_groups.push((name, vec![command.clone()])),
            }
        }
        let mut time_commands = |commands: &[Command]| {
            let graph = self.queue.runtime.capture_graph(commands)?;
            let mut time_replays = |count: u32| {
                let start = self.queue.record_fence()?;
                // SAFETY: the caller guarantees the weights and pages, and the tables are still those of the pass.
                // Every index comes from the tables or from the sampler's tokens, none of which a pass writes.
                (0..count).try_for_each(|_| unsafe { self.queue.runtime.replay_graph(graph) })?;
                let end = self.queue.record_fence()?;
                Result::Ok(self.queue.measure_interval(start..end)?.as_secs_f64() / f64::from(count))
            };
            time_replays(1).and_then(|_| time_replays(repeat_count))
        };
        command_groups.into_iter().map(|(name, commands)| Ok((name, time_commands(&commands)?))).collect()
    }
}
