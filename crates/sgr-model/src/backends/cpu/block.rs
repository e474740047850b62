//! The unit in which weights, keys and values are stored: 16 inputs by 16 outputs.

use bytemuck::{Pod, Zeroable};
use half::bf16;

use crate::checkpoint::host_tensor::DType;
use crate::compute::simd::{LANES, Line, Simd};

/// The weights from 16 inputs to 16 outputs. The outputs lie along a vector's lanes.
pub(crate) trait Block: Pod + Send + Sync {
    /// The weights of input `2 * pair + usize::from(is_odd)`.
    fn load_weights<S: Simd>(&self, simd: S, pair: usize, is_odd: bool) -> S::Vector;
    fn get_value(&self, input: usize, output: usize) -> f32;
    fn set_value(&mut self, input: usize, output: usize, value: f32);

    /// Sets one output's weights from up to 16 stored values.
    #[inline]
    fn set_output_weights(&mut self, output: usize, dtype: DType, bytes: &[u8]) {
        convert_output(self, output, dtype, bytes);
    }
}

fn convert_output(block: &mut impl Block, output: usize, dtype: DType, bytes: &[u8]) {
    for (input, value) in dtype.decode_values(bytes).enumerate() {
        block.set_value(input, output, value);
    }
}

/// Each 32-bit lane holds the weights of two adjacent inputs. A shift converts one to f32 and a mask the other,
/// and it is the layout that AVX512-BF16's dot product takes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16Block([Line; LANES / 2]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct F32Block([Line; LANES]);

impl Block for Bf16Block {
    #[inline(always)]
    fn load_weights<S: Simd>(&self, simd: S, pair: usize, is_odd: bool) -> S::Vector {
        let packed_pair = simd.load(&self.0[pair]);
        if is_odd { simd.clear_low_half(packed_pair) } else { simd.shift_left(packed_pair, 16) }
    }

    #[inline]
    fn get_value(&self, input: usize, output: usize) -> f32 {
        let packed_pair = self.0[input / 2].0[output].to_bits();
        f32::from_bits(packed_pair >> (input % 2 * 16) << 16)
    }

    #[inline]
    fn set_value(&mut self, input: usize, output: usize, value: f32) {
        let halves: &mut [u16; 2] = bytemuck::cast_mut(&mut self.0[input / 2].0[output]);
        halves[(input % 2) ^ usize::from(cfg!(target_endian = "big"))] = bf16::from_f32(value).to_bits();
    }

    #[inline]
    fn set_output_weights(&mut self, output: usize, dtype: DType, bytes: &[u8]) {
        match (dtype, <&[u8; 2 * LANES]>::try_from(bytes)) {
            // A checkpoint's row is already in pairs.
            (DType::Bf16, Ok(full_row)) => {
                for (line, pair) in self.0.iter_mut().zip(full_row.as_chunks().0) {
                    line.0[output] = f32::from_le_bytes(*pair);
                }
            }
            _ => convert_output(self, output, dtype, bytes),
        }
    }
}

impl Block for F32Block {
    #[inline(always)]
    fn load_weights<S: Simd>(&self, simd: S, pair: usize, is_odd: bool) -> S::Vector {
        simd.load(&self.0[2 * pair + usize::from(is_odd)])
    }

    #[inline]
    fn get_value(&self, input: usize, output: usize) -> f32 {
        self.0[input].0[output]
    }

    #[inline]
    fn set_value(&mut self, input: usize, output: usize, value: f32) {
        self.0[input].0[output] = value;
    }
}
