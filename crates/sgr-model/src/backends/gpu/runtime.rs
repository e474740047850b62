//! The device interface of the GPU backend: memory, and a stream of commands that are plain data.

use std::time::Duration;

use candle_core::Result;
use sgr_kernels::{DevicePointer, DeviceProperties, Launch};

#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryInfo {
    pub free_bytes: usize,
    pub total_bytes: usize,
}

/// An allocation, which is freed when this is dropped. It starts uninitialized.
pub(crate) struct Buffer {
    pub address: DevicePointer,
    pub bytes: usize,
    pub _owner: Box<dyn Send>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Transfer {
    pub destination: DevicePointer,
    pub source: DevicePointer,
    pub bytes: usize,
}

/// `C = Aᵀ B` in cuBLAS's own terms: matrices are column-major, `A` is `k` by `m`, and `B` is `k` by `n`.
/// Both are bfloat16 with no gap between columns, and sums are float32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: DevicePointer,
    pub b: DevicePointer,
    pub c: DevicePointer,
    pub ldc: usize,
    /// Otherwise `C` is bfloat16.
    pub is_output_f32: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    Launch(Launch),
    Gemm(Gemm),
    Upload(Transfer),
    Download(Transfer),
}

/// How many events a runtime has. Recording one again replaces its earlier record.
pub(crate) const EVENT_COUNT: usize = 64;

/// A device. Commands run in order, at any time before the wait for a later event returns.
pub(crate) trait Runtime: Send {
    fn get_properties(&self) -> DeviceProperties;

    /// How many blocks of a kernel with no dynamic shared memory one multiprocessor runs at once.
    fn get_occupancy(&mut self, kernel: &'static str, thread_count: usize) -> Result<usize>;

    fn allocate_buffer(&mut self, bytes: usize) -> Result<Buffer>;

    /// Host memory that the device can copy asynchronously.
    fn allocate_pinned(&mut self, bytes: usize) -> Result<Buffer>;

    /// # Safety
    /// The command's memory must have the expected size and type, and must be neither freed nor accessed by
    /// the host until a later event has been waited for.
    unsafe fn enqueue_command(&mut self, command: &Command) -> Result<()>;

    /// Uploads while earlier commands may still be running. Later commands wait for the uploads.
    ///
    /// # Safety
    /// As for [`Runtime::enqueue_command`], and no earlier command that has not been waited for may use the memory.
    unsafe fn upload_on_copy_stream(&mut self, transfers: &[Transfer]) -> Result<()>;

    /// Captures a graph of launches and GEMMs without running them, and returns its index.
    fn capture_graph(&mut self, commands: &[Command]) -> Result<usize>;

    /// # Safety
    /// As for [`Runtime::enqueue_command`], for each of the graph's commands.
    unsafe fn replay_graph(&mut self, index: usize) -> Result<()>;

    fn clear_graphs(&mut self);

    fn record_event(&mut self, index: usize) -> Result<()>;

    fn wait_for_event(&mut self, index: usize) -> Result<()>;

    /// The device's time between two events that have been waited for.
    fn get_elapsed_time(&mut self, start_index: usize, end_index: usize) -> Result<Duration>;
}
