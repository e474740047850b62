//! Plain loops, which the compiler turns into the target's baseline vectors (NEON, SSE2).

use super::{Kernel, LANES, Line, Simd};

type Lanes = [f32; LANES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Portable {
    #[inline(never)]
    pub fn run_kernel<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run_with_simd(self)
    }
}

#[inline(always)]
fn map_lanes(lane: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (index, value) in lanes.iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

impl Simd for Portable {
    type Vector = Lanes;
    const ACCUMULATOR_COUNT: usize = 4;
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Lanes {
        line.0
    }

    #[inline(always)]
    fn store(self, vector: Lanes) -> Line {
        Line(vector)
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        map_lanes(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        map_lanes(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        map_lanes(|i| a[i] / b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        // Where the baseline has no fused instruction, `mul_add` is a library call.
        map_lanes(
            |i| if cfg!(target_arch = "aarch64") { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] },
        )
    }

    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        map_lanes(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        map_lanes(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn shift_left(self, vector: Lanes, bits: u32) -> Lanes {
        map_lanes(|i| f32::from_bits(vector[i].to_bits() << bits))
    }

    #[inline(always)]
    fn clear_low_half(self, vector: Lanes) -> Lanes {
        map_lanes(|i| f32::from_bits(vector[i].to_bits() & 0xFFFF_0000))
    }
}
