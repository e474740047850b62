//! The fixed buffers of a forward pass, and the sizes to which small passes are padded.

use std::sync::Arc;

use candle_core::Result;
use sgr_kernels::{DevicePointer, LinearOutput, SkinnyGemmConfig, TableSizes};

use super::runtime::{Buffer, Runtime};
use crate::ModelConfig;

/// Larger passes keep a GPU busy for far longer than their launches take.
pub(super) const MAX_GRAPH_ROWS: usize = 512;

/// The rows to which a pass is padded, so that few graphs serve every size.
pub(super) fn pad_to_graph_size(row_count: usize) -> usize {
    match row_count {
        ..=8 => row_count.next_power_of_two(),
        9..=128 => row_count.next_multiple_of(8),
        _ => row_count.next_multiple_of(16),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Bf16,
    /// Bfloat16 gates and then ups, which only cuBLAS writes.
    GateUp,
    /// Only the residual has this format.
    F32,
    /// Only a kernel that takes a [`LinearOutput`] can read it.
    Linear {
        bias: DevicePointer,
        split_count: usize,
    },
}

impl Format {
    /// The bytes of one value, summed over all splits.
    pub fn count_value_bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::GateUp | Self::Linear { split_count: 0, .. } => 2,
            Self::F32 => 4,
            Self::Linear { split_count, .. } => 4 * split_count,
        }
    }
}

/// Rows in one of the workspace's buffers, which is free for other rows once this is dropped.
pub(crate) struct Activations {
    buffer: Arc<DevicePointer>,
    /// Padding included.
    pub(super) row_count: usize,
    pub(super) width: usize,
    pub(super) format: Format,
}

impl Activations {
    /// Panics unless they have this format, since a kernel would misread them.
    pub(super) fn get_address(&self, expected: Format) -> DevicePointer {
        assert_eq!(self.format, expected);
        *self.buffer
    }

    pub(super) fn as_linear_output(&self) -> LinearOutput {
        let Format::Linear { bias, split_count } = self.format else {
            panic!("{:?} is not a linear output", self.format)
        };
        LinearOutput { values: *self.buffer, bias, split_count }
    }
}

/// A buffer, and the handle that its activations share.
type PooledBuffer = (Buffer, Arc<DevicePointer>);

pub(super) struct Workspace {
    /// One of each pair is an operation's input, and the other its output.
    activations: [PooledBuffer; 2],
    residuals: [PooledBuffer; 2],
    /// Separate from the pairs, so that the choice of GEMM changes no later address, and so needs no other graphs.
    gate_up: PooledBuffer,
    pub partial_outputs: Buffer,
    pub partial_lse: Buffer,
}

impl Workspace {
    pub fn new(
        runtime: &mut dyn Runtime,
        config: &ModelConfig,
        row_count: usize,
        sizes: TableSizes,
    ) -> Result<Self> {
        let heads = config.heads;
        let linear_width = (heads.get_query_width() + 2 * heads.get_kv_width()).max(config.hidden_size);
        let split_bytes =
            SkinnyGemmConfig::MAX_SPLITS * row_count.min(SkinnyGemmConfig::MAX_ROWS) * linear_width * 4;
        let activation_bytes = split_bytes.max(row_count * linear_width.max(config.intermediate_size) * 2);
        let mut allocate_buffer = |bytes| {
            let buffer = runtime.allocate_buffer(bytes)?;
            let handle = Arc::new(buffer.address);
            Result::Ok((buffer, handle))
        };
        let residual_bytes = row_count * config.hidden_size * 4;
        Ok(Self {
            activations: [allocate_buffer(activation_bytes)?, allocate_buffer(activation_bytes)?],
            residuals: [allocate_buffer(residual_bytes)?, allocate_buffer(residual_bytes)?],
            gate_up: allocate_buffer(row_count * 2 * config.intermediate_size * 2)?,
            partial_outputs: runtime.allocate_buffer(sizes.partial_count * heads.get_query_width() * 4)?,
            partial_lse: runtime.allocate_buffer(sizes.partial_count * heads.query_head_count * 4)?,
        })
    }

    /// Takes a buffer that no live activations have. The stream orders its new use after its last.
    pub fn allocate_activations(&self, row_count: usize, width: usize, format: Format) -> Activations {
        let pool = match format {
            Format::F32 => &self.residuals,
            Format::GateUp => std::slice::from_ref(&self.gate_up),
            Format::Bf16 | Format::Linear { .. } => &self.activations,
        };
        let (buffer, handle) = (pool.iter().find(|(_, handle)| Arc::strong_count(handle) == 1))
            .expect("the runner has at most two activations and two residuals at once");
        let bytes = row_count * width * format.count_value_bytes();
        assert!(
            bytes <= buffer.bytes,
            "activations of {bytes} bytes exceed their buffer of {}",
            buffer.bytes
        );
        Activations { buffer: handle.clone(), row_count, width, format }
    }
}
