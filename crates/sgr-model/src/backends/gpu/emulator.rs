//! A GPU emulated in host memory: the kernels' host build, and a plain loop instead of cuBLAS.
//!
//! It has the worst-case behavior that a GPU is allowed. New memory holds NaNs, commands run only when they
//! are waited for, and copy-stream uploads and dependent launches run as early as they may.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use candle_core::{Error, Result, bail};
use half::bf16;
use sgr_kernels::{DevicePointer, DeviceProperties, Launch};

use super::runtime::{Buffer, Command, EVENT_COUNT, Gemm, MemoryInfo, Runtime, Transfer};
use crate::error::ByteSize;

const H100: DeviceProperties =
    DeviceProperties { sm_count: 132, max_shared_bytes: 227 << 10, supports_dependent_launch: true };

/// Counts the calls to all emulators of one device.
#[derive(Default)]
pub(crate) struct UsageCounters {
    pub bytes_in_use: AtomicUsize,
    pub allocation_count: AtomicUsize,
    pub enqueued_count: AtomicUsize,
    pub copy_stream_bytes: AtomicUsize,
    pub capture_count: AtomicUsize,
    pub replay_count: AtomicUsize,
    pub wait_count: AtomicUsize,
}

#[derive(Clone)]
pub(crate) struct Emulator {
    total_bytes: usize,
    pub usage: Arc<UsageCounters>,
    /// Called on each command before it runs, so that a test can corrupt it.
    pub inject_fault: fn(&mut Command) -> Result<()>,
    /// For tests: this kernel runs as if its wait for the previous kernel came last.
    pub kernel_without_wait: Option<&'static str>,
    /// What a command adds to the clock that events read.
    pub get_cost: fn(&Command) -> Duration,
    pub properties: DeviceProperties,
    pending: VecDeque<StreamEntry>,
    graphs: Vec<Vec<Command>>,
    clock: Duration,
    event_times: [Duration; EVENT_COUNT],
}

#[derive(Clone, PartialEq)]
enum StreamEntry {
    Command(Command),
    Event(usize),
}

/// Tensor-core instructions are slow to emulate, so startup should measure the fallback GEMM as faster.
fn get_default_cost(command: &Command) -> Duration {
    let is_skinny_gemm =
        matches!(command, Command::Launch(launch) if launch.kernel.starts_with("skinny_gemm"));
    Duration::from_micros(if is_skinny_gemm { 10 } else { 1 })
}

/// Counts as in use until it is dropped.
struct Allocation(Vec<u128>, Arc<UsageCounters>);

impl Drop for Allocation {
    fn drop(&mut self) {
        self.1.bytes_in_use.fetch_sub(size_of_val(&self.0[..]), Relaxed);
    }
}

impl Emulator {
    pub fn new(total_bytes: usize) -> Self {
        Self {
            total_bytes,
            usage: Arc::default(),
            inject_fault: |_| Ok(()),
            kernel_without_wait: None,
            get_cost: get_default_cost,
            properties: H100,
            pending: VecDeque::new(),
            graphs: Vec::new(),
            clock: Duration::ZERO,
            event_times: [Duration::ZERO; EVENT_COUNT],
        }
    }

    pub fn get_memory_info(&self) -> MemoryInfo {
        MemoryInfo {
            free_bytes: self.total_bytes.saturating_sub(self.usage.bytes_in_use.load(Relaxed)),
            total_bytes: self.total_bytes,
        }
    }

    fn new_buffer(bytes: usize, usage: Arc<UsageCounters>) -> Buffer {
        let mut words = vec![u128::MAX; bytes.div_ceil(size_of::<u128>())];
        usage.bytes_in_use.fetch_add(size_of_val(&words[..]), Relaxed);
        Buffer {
            address: words.as_mut_ptr() as DevicePointer,
            bytes,
            _owner: Box::new(Allocation(words, usage)),
        }
    }
}

impl Runtime for Emulator {
    fn get_properties(&self) -> DeviceProperties {
        self.properties
    }

    fn get_occupancy(&mut self, _kernel: &'static str, _thread_count: usize) -> Result<usize> {
        // Attention has registers for three blocks, and takes 35 KiB for each.
        Ok((self.properties.max_shared_bytes / (35 << 10)).min(3))
    }

    fn allocate_buffer(&mut self, bytes: usize) -> Result<Buffer> {
        if bytes > self.get_memory_info().free_bytes {
            bail!("cannot allocate {} on the emulated GPU", ByteSize(bytes));
        }
        self.usage.allocation_count.fetch_add(1, Relaxed);
        Ok(Self::new_buffer(bytes, self.usage.clone()))
    }

    fn allocate_pinned(&mut self, bytes: usize) -> Result<Buffer> {
        self.usage.allocation_count.fetch_add(1, Relaxed);
        Ok(Self::new_buffer(bytes, Arc::default()))
    }

    unsafe fn enqueue_command(&mut self, command: &Command) -> Result<()> {
        self.usage.enqueued_count.fetch_add(1, Relaxed);
        self.pending.push_back(StreamEntry::Command(command.clone()));
        Ok(())
    }

    unsafe fn upload_on_copy_stream(&mut self, transfers: &[Transfer]) -> Result<()> {
        for &transfer in transfers {
            self.usage.copy_stream_bytes.fetch_add(transfer.bytes, Relaxed);
            // SAFETY: the caller guarantees the memory.
            unsafe { copy_memory(transfer) };
        }
        Ok(())
    }

    fn capture_graph(&mut self, commands: &[Command]) -> Result<usize> {
        self.usage.capture_count.fetch_add(1, Relaxed);
        self.graphs.push(commands.to_vec());
        Ok(self.graphs.len() - 1)
    }

    unsafe fn replay_graph(&mut self, index: usize) -> Result<()> {
        self.usage.replay_count.fetch_add(1, Relaxed);
        self.pending.extend(self.graphs[index].iter().cloned().map(StreamEntry::Command));
        Ok(())
    }

    fn clear_graphs(&mut self) {
        self.graphs.clear();
    }

    fn record_event(&mut self, index: usize) -> Result<()> {
        self.pending.push_back(StreamEntry::Event(index));
        Ok(())
    }

    fn wait_for_event(&mut self, index: usize) -> Result<()> {
        self.usage.wait_count.fetch_add(1, Relaxed);
        let entry_count = self
            .pending
            .iter()
            .rposition(|entry| *entry == StreamEntry::Event(index))
            .map_or(0, |last| last + 1);
        // Consecutive launches run together, so that the dependent ones can start early.
        let mut launches: Vec<Launch> = Vec::new();
        for mut entry in self.pending.drain(..entry_count) {
            if let StreamEntry::Command(command) = &mut entry {
                (self.inject_fault)(command)?;
                self.clock += (self.get_cost)(command);
            }
            if !matches!(entry, StreamEntry::Command(Command::Launch(_))) {
                // SAFETY: whoever enqueued a command guarantees its memory until this function returns.
                unsafe { sgr_kernels::launch_on_host(&launches, self.kernel_without_wait) }
                    .map_err(Error::wrap)?;
                launches.clear();
            }
            match entry {
                StreamEntry::Event(index) => self.event_times[index] = self.clock,
                StreamEntry::Command(Command::Launch(launch)) => launches.push(launch),
                // SAFETY: as above.
                StreamEntry::Command(Command::Gemm(gemm)) => unsafe { run_gemm(gemm) },
                // SAFETY: as above.
                StreamEntry::Command(Command::Upload(transfer) | Command::Download(transfer)) => unsafe {
                    copy_memory(transfer)
                },
            }
        }
        Ok(())
    }

    fn get_elapsed_time(&mut self, start_index: usize, end_index: usize) -> Result<Duration> {
        Ok(self.event_times[end_index].saturating_sub(self.event_times[start_index]))
    }
}

/// # Safety
/// The transfer's memory must be valid.
unsafe fn copy_memory(Transfer { destination, source, bytes }: Transfer) {
    // SAFETY: the caller guarantees the memory.
    unsafe { std::ptr::copy_nonoverlapping(source as *const u8, destination as *mut u8, bytes) }
}

/// # Safety
/// The GEMM's memory must match its dimensions.
unsafe fn run_gemm(Gemm { m, n, k, a, b, c, ldc, is_output_f32 }: Gemm) {
    // SAFETY: the caller guarantees the sizes.
    let [a, b] = [(a, m), (b, n)].map(|(address, column_count)| unsafe {
        std::slice::from_raw_parts(address as *const u16, k * column_count)
    });
    let to_f32 = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    for (row, a) in a.chunks_exact(k).enumerate() {
        for (column, b) in b.chunks_exact(k).enumerate() {
            let mut sums = [0.0; sgr_kernels::CHUNK];
            for (a, b) in a.chunks_exact(sums.len()).zip(b.chunks_exact(sums.len())) {
                (0..sums.len()).for_each(|lane| sums[lane] += to_f32(a[lane]) * to_f32(b[lane]));
            }
            let (sum, index) = (sums.iter().sum(), column * ldc + row);
            // SAFETY: the caller guarantees that `c` has `n` columns of `ldc`.
            unsafe {
                if is_output_f32 {
                    *(c as *mut f32).add(index) = sum
                } else {
                    *(c as *mut bf16).add(index) = bf16::from_f32(sum)
                }
            }
        }
    }
}
