//! The CUDA kernels of sgr-serve.
//!
//! Each operation is a `.cu` file, and a type here that computes its grid and arguments. The result is a
//! [`Launch`], which is plain data, so that a GPU (feature `cuda`) and the host build of the same source
//! (feature `host`) share the launch code.
//!
//! Activations are bfloat16 unless documented as float32. Every address is a multiple of 16, and every
//! width a multiple of [`CHUNK`].

mod attention;
#[cfg(feature = "host")]
mod host;
mod rows;
mod sample;
mod skinny_gemm;

pub use attention::{
    Attention, AttentionShape, AttentionTables, PAGE_SIZE, QuerySpan, SplitKvMerge, TableSizes, Tile,
    TilePlanner, TileRow,
};
#[cfg(feature = "host")]
pub use host::{HostLaunchError, launch_on_host};
pub use rows::{AddRmsNorm, Embed, LinearOutput, RopeAndStore, SelectRows, SwiGlu};
pub use sample::{LogitAdjustment, Sample, SampleRow, TokenLogprob};
pub use skinny_gemm::{Epilogue, SkinnyGemm, SkinnyGemmConfig};

/// Every kernel, for `cuModuleLoadData`.
#[cfg(feature = "cuda")]
pub const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/module.fatbin"));

/// An address in the memory that kernels see. Zero is null.
pub type DevicePointer = u64;

/// The sentinel for a missing index in a table.
pub const NONE: u32 = u32::MAX;

/// The bfloat16 values in one access of 16 bytes.
pub const CHUNK: usize = 8;

const WARP_SIZE: usize = 32;
const MAX_THREADS: usize = 1024;

/// The device limits that launch configurations depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceProperties {
    pub sm_count: usize,
    /// The most shared memory that one block may opt in to.
    pub max_shared_bytes: usize,
    /// True from sm_90 on.
    pub supports_dependent_launch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Argument {
    Pointer(DevicePointer),
    U32(u32),
    F32(f32),
}

/// One run of one kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub kernel: &'static str,
    pub grid: [u32; 2],
    pub thread_count: u32,
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// Whether it may start before the previous kernel ends, by programmatic dependent launch.
    pub is_dependent: bool,
    pub arguments: Vec<Argument>,
}

impl Launch {
    /// Every kernel takes its pointers first, and then its counts.
    fn new(
        kernel: &'static str,
        grid: [usize; 2],
        thread_count: usize,
        pointers: &[DevicePointer],
        counts: &[usize],
    ) -> Self {
        let mut arguments = Vec::with_capacity(pointers.len() + counts.len() + 1);
        arguments.extend(pointers.iter().copied().map(Argument::Pointer));
        arguments.extend(counts.iter().copied().map(to_u32).map(Argument::U32));
        Self {
            kernel,
            grid: grid.map(to_u32),
            thread_count: to_u32(thread_count),
            shared_bytes: 0,
            is_dependent: false,
            arguments,
        }
    }

    /// With a row for each x of the grid, and at least `threads_per_row` threads along y.
    fn new_row_launch(
        kernel: &'static str,
        row_count: usize,
        threads_per_row: usize,
        pointers: &[DevicePointer],
        counts: &[usize],
    ) -> Self {
        let thread_count = threads_per_row.next_multiple_of(WARP_SIZE).min(4 * WARP_SIZE);
        Self::new(kernel, [row_count, threads_per_row.div_ceil(thread_count)], thread_count, pointers, counts)
    }

    fn with_f32_argument(mut self, value: f32) -> Self {
        self.arguments.push(Argument::F32(value));
        self
    }
}

fn to_u32(count: usize) -> u32 {
    count.try_into().expect("counts of rows, heads and pages fit 32 bits")
}
