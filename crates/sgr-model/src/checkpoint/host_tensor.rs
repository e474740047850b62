//! One tensor of a checkpoint in host memory, before a backend loads it.

use half::{bf16, f16};
use memmap2::Mmap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DType {
    Bf16,
    F16,
    F32,
}

impl DType {
    pub fn size_in_bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Converts little-endian values to f32, losslessly.
    pub fn decode_values(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.size_in_bytes()).map(move |value| match self {
            Self::Bf16 => bf16::from_le_bytes([value[0], value[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([value[0], value[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([value[0], value[1], value[2], value[3]]),
        })
    }
}

/// A row-major tensor with a mapping of its own, so that dropping it releases its memory.
pub(crate) struct HostTensor {
    pub dtype: DType,
    /// The last dimension.
    pub column_count: usize,
    pub bytes: Mmap,
}

impl HostTensor {
    pub fn count_rows(&self) -> usize {
        self.bytes.len() / self.get_row_bytes()
    }

    pub fn get_row(&self, index: usize) -> Option<&[u8]> {
        self.bytes.chunks_exact(self.get_row_bytes()).nth(index)
    }

    pub fn iter_values(&self) -> impl Iterator<Item = f32> {
        self.dtype.decode_values(&self.bytes)
    }

    fn get_row_bytes(&self) -> usize {
        self.column_count * self.dtype.size_in_bytes()
    }
}
