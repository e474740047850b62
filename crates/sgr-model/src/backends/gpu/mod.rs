//! The GPU backend: our CUDA kernels and cuBLAS, on a GPU or on the emulator.
//!
//! An operation only records a command. A pass is submitted when it is complete, as a graph if it has few rows, and
//! the host waits once, for the sampled tokens. Nothing is allocated after startup.
//!
//! A pass that samples only some of its rows has two segments: the body, and the tail that follows the selection
//! of those rows in the last layer. Each has its own row count, tables and graph.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(any(test, feature = "host-kernels"))]
pub(crate) mod emulator;
mod fast_paths;
mod inspect;
mod linear;
mod masks;
mod ops;
mod queue;
pub(crate) mod runtime;
mod sampler;
mod staging;
mod support;
mod workspace;

use candle_core::Result;
use sgr_kernels::{
    AttentionShape, DevicePointer, DeviceProperties, PAGE_SIZE, SplitKvMerge, Tile, TilePlanner, TileRow,
};

pub(crate) use self::fast_paths::FastPath;
use self::linear::upload_floats;
use self::queue::CommandQueue;
use self::runtime::{Buffer, Runtime};
use self::sampler::Sampler;
use self::staging::MetadataBuffer;
pub(crate) use self::support::check_kernel_support;
use self::support::get_attention_shape;
pub(crate) use self::workspace::Activations;
use self::workspace::{MAX_GRAPH_ROWS, Workspace, pad_to_graph_size};
use crate::checkpoint::config::HeadConfig;
use crate::model::ops::Fence;
use crate::model::rope::Rope;
use crate::options::Precision;
use crate::{LoadError, LoadOptions, ModelConfig};

type LoadResult<T> = std::result::Result<T, LoadError>;

/// Bounds the memory of logits. More rows than this are sampled in several rounds.
const MAX_LOGIT_ROWS: usize = 1024;
const STEPS_IN_FLIGHT: usize = 2;

pub(crate) struct GpuOps {
    /// The first field, so that the device is idle by the time any buffer is dropped.
    queue: CommandQueue,
    workspace: Workspace,
    /// For the body and the tail.
    tables: [MetadataBuffer; 2],
    sampler: Sampler,
    cos_sin_cache: Buffer,
    device: DeviceProperties,
    heads: HeadConfig,
    tile_planner: TilePlanner,
    epsilon: f32,
    fast_paths: Vec<FastPath>,
    /// The most rows, before padding, in a segment that may be a graph.
    max_graph_rows: usize,
    segment: Segment,
    pass_start: Option<Fence>,
    /// How many of the step's commands came before sampling.
    pass_command_count: usize,
}

/// The part of a pass that is being recorded.
#[derive(Clone, Copy, Default)]
struct Segment {
    is_tail: bool,
    /// The rows that it is padded to, if it may be a graph.
    graph_row_count: Option<usize>,
}

impl GpuOps {
    /// It starts with no fast path.
    pub fn new(
        mut runtime: Box<dyn Runtime>,
        config: &ModelConfig,
        options: &LoadOptions,
    ) -> LoadResult<Self> {
        if let Some(reason) = check_kernel_support(config, Precision::Bf16) {
            return Err(LoadError::KernelsUnsupported(reason));
        }
        let (device, shape) = (runtime.get_properties(), get_attention_shape(config.heads));
        let blocks_per_sm = runtime.get_occupancy(shape.get_kernel_name(), AttentionShape::BLOCK_THREADS)?;
        let tile_planner = TilePlanner::new(shape, blocks_per_sm.max(1) * device.sm_count);

        let row_count = pad_to_graph_size(options.max_batch_tokens);
        let table_sizes = tile_planner.get_max_sizes(row_count);
        let page_count = options.max_sequences.min(options.max_batch_tokens)
            * options.max_sequence_len.div_ceil(PAGE_SIZE);
        // Three tables have an index for each row, and attention has four.
        let table_bytes = (3 * row_count + page_count) * size_of::<u32>()
            + table_sizes.tile_count * size_of::<Tile>()
            + table_sizes.tile_row_count * size_of::<TileRow>()
            + row_count * size_of::<SplitKvMerge>();
        let mut allocate_tables = || MetadataBuffer::new(&mut *runtime, 7, table_bytes, STEPS_IN_FLIGHT);
        let tables = [allocate_tables()?, allocate_tables()?];
        let workspace = Workspace::new(&mut *runtime, config, row_count, table_sizes)?;
        let logit_row_count = pad_to_graph_size(options.get_max_logit_rows()).min(MAX_LOGIT_ROWS);
        let sampler = Sampler::new(&mut *runtime, config.vocab_size, logit_row_count)?;
        let mut queue = CommandQueue::new(runtime);
        Ok(Self {
            cos_sin_cache: upload_floats(
                &mut queue,
                &Rope::new(config).build_cos_sin_cache(0..options.max_sequence_len as u32),
            )?,
            queue,
            workspace,
            tables,
            sampler,
            device,
            heads: config.heads,
            tile_planner,
            epsilon: config.rms_norm_eps,
            fast_paths: Vec::new(),
            max_graph_rows: options.max_batch_tokens.min(MAX_GRAPH_ROWS),
            segment: Segment::default(),
            pass_start: None,
            pass_command_count: 0,
        })
    }

    pub fn get_fast_paths(&self) -> &[FastPath] {
        &self.fast_paths
    }

    pub fn set_fast_paths(&mut self, fast_paths: &[FastPath]) {
        self.fast_paths = fast_paths.to_vec();
        self.queue.uses_dependent_launch = fast_paths.contains(&FastPath::DependentLaunch);
        self.tile_planner.shares_prefixes = fast_paths.contains(&FastPath::SharedPrefixAttention);
    }

    /// Plans launches as if the GPU had one SM, so that each block loops over much work. This resets the fast paths.
    pub fn use_one_sm(&mut self) {
        self.device.sm_count = 1;
        self.tile_planner = TilePlanner::new(get_attention_shape(self.heads), 1);
        self.set_fast_paths(&[]);
    }

    fn get_tables(&mut self) -> &mut MetadataBuffer {
        &mut self.tables[usize::from(self.segment.is_tail)]
    }

    fn begin_segment(&mut self, is_tail: bool, row_count: usize) {
        let graph_row_count = (row_count <= self.max_graph_rows).then(|| pad_to_graph_size(row_count));
        self.segment = Segment { is_tail, graph_row_count };
        self.get_tables().clear();
    }

    /// Uploads a table with an entry for each row of the segment, padding included. Also returns that row count.
    fn push_row_table(&mut self, values: &[u32], padding: u32) -> Result<(DevicePointer, usize)> {
        let row_count = self.segment.graph_row_count.unwrap_or(values.len());
        Ok((self.get_tables().push_padded_table(values, row_count, padding)?, row_count))
    }

    /// Submits what has been recorded of the segment, after its tables.
    fn submit_segment(&mut self) -> Result<()> {
        if self.pass_start.is_none() {
            self.pass_start = Some(self.queue.record_fence()?);
        }
        self.tables[usize::from(self.segment.is_tail)].enqueue_upload(&mut self.queue)?;
        let uses_graphs = self.fast_paths.contains(&FastPath::Graphs);
        self.queue.submit_commands(self.segment.graph_row_count.filter(|_| uses_graphs))
    }
}
