//! A linear layer on the device, and the choice between cuBLAS and the skinny GEMM for it.

use std::borrow::Cow;

use candle_core::Result;
use half::bf16;
use rayon::prelude::*;
use sgr_kernels::{DevicePointer, Epilogue, SkinnyGemm, SkinnyGemmConfig};

use super::queue::CommandQueue;
use super::runtime::{Buffer, Command, Gemm, Transfer};
use crate::checkpoint::host_tensor::{DType, HostTensor};

/// The values that one thread rounds at a time.
const CONVERSION_CHUNK: usize = 1 << 16;

/// Row-major bfloat16 weights, stored once for both kinds of GEMM.
pub(crate) struct LinearLayer {
    pub(super) weights: Buffer,
    pub(super) output_width: usize,
    pub(super) input_width: usize,
    /// Float32.
    pub(super) bias: Option<Buffer>,
}

/// One application of a [`LinearLayer`].
pub(super) struct LinearCall {
    pub input: DevicePointer,
    pub output: DevicePointer,
    pub row_count: usize,
    pub output_stride: usize,
    /// `None` for cuBLAS.
    pub skinny_config: Option<SkinnyGemmConfig>,
    /// Whether cuBLAS writes float32 instead of bfloat16.
    pub is_output_f32: bool,
}

impl LinearLayer {
    pub(super) fn from_host_tensors(
        queue: &mut CommandQueue,
        parts: &[HostTensor],
        bias: Option<Vec<f32>>,
    ) -> Result<Self> {
        let (output_width, input_width) =
            (parts.iter().map(HostTensor::count_rows).sum(), parts[0].column_count);
        Ok(Self {
            weights: upload_parts(
                queue,
                output_width * input_width * size_of::<bf16>(),
                parts.iter().map(to_bf16_bytes),
            )?,
            output_width,
            input_width,
            bias: bias.map(|bias| upload_floats(queue, &bias)).transpose()?,
        })
    }

    pub(super) fn count_features(&self, epilogue: Epilogue) -> usize {
        if epilogue == Epilogue::SwiGlu { self.output_width / 2 } else { self.output_width }
    }

    /// # Safety
    /// As for [`CommandQueue::push_command`], with an input and an output of the sizes that `call` implies.
    pub(super) unsafe fn push_gemm(&self, queue: &mut CommandQueue, call: LinearCall) {
        let LinearCall { input, output, row_count, output_stride, skinny_config, is_output_f32 } = call;
        let (weights, input_width) = (self.weights.address, self.input_width);
        if let Some(config) = skinny_config {
            let feature_count = self.count_features(config.epilogue);
            let gemm = SkinnyGemm {
                output,
                input,
                weights,
                row_count,
                feature_count,
                input_width,
                output_stride,
                config,
            };
            // SAFETY: the caller guarantees the memory.
            return unsafe { queue.push_launch(gemm.build_launch()) };
        }
        // A row-major matrix is its own transpose to cuBLAS, so rows times `Wᵀ` is `W` times columns.
        let (m, n, k) = (self.output_width, row_count, input_width);
        let gemm = Gemm { m, n, k, a: weights, b: input, c: output, ldc: output_stride, is_output_f32 };
        // SAFETY: the caller guarantees the memory.
        unsafe { queue.push_command(Command::Gemm(gemm)) }
    }
}

fn to_bf16_bytes(tensor: &HostTensor) -> Cow<'_, [u8]> {
    if tensor.dtype == DType::Bf16 {
        return Cow::Borrowed(&tensor.bytes);
    }
    let mut rounded = vec![[0; 2]; tensor.count_rows() * tensor.column_count];
    let chunks = tensor.bytes.par_chunks(CONVERSION_CHUNK * tensor.dtype.size_in_bytes());
    rounded.par_chunks_mut(CONVERSION_CHUNK).zip(chunks).for_each(|(rounded, bytes)| {
        for (rounded, value) in rounded.iter_mut().zip(tensor.dtype.decode_values(bytes)) {
            *rounded = bf16::from_f32(value).to_le_bytes();
        }
    });
    Cow::Owned(rounded.into_flattened())
}

/// Copies the parts, one after another, into new memory on the device.
fn upload_parts<'a>(
    queue: &mut CommandQueue,
    bytes: usize,
    parts: impl IntoIterator<Item = Cow<'a, [u8]>>,
) -> Result<Buffer> {
    let (buffer, mut offset) = (queue.runtime.allocate_buffer(bytes)?, 0);
    for part in parts {
        assert!(offset + part.len() <= bytes);
        let transfer = Transfer {
            destination: buffer.address + offset as DevicePointer,
            source: part.as_ptr() as DevicePointer,
            bytes: part.len(),
        };
        // SAFETY: the part fits, and is only read.
        unsafe { queue.copy_blocking(Command::Upload, transfer) }?;
        offset += part.len();
    }
    Ok(buffer)
}

pub(super) fn upload_floats(queue: &mut CommandQueue, values: &[f32]) -> Result<Buffer> {
    upload_parts(queue, size_of_val(values), [bytemuck::cast_slice(values).into()])
}
