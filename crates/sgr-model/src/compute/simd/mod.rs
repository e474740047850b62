//! Vectors of 16 floats, on whatever instructions the processor has.
//!
//! Every implementation has the same width, so that data has one layout and a [`Kernel`] is written once.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;

pub(crate) const LANES: usize = 16;

/// One vector in memory, filling one cache line.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; LANES]);

pub(crate) fn as_floats(lines: &[Line]) -> &[f32] {
    bytemuck::cast_slice(lines)
}

pub(crate) fn as_floats_mut(lines: &mut [Line]) -> &mut [f32] {
    bytemuck::cast_slice_mut(lines)
}

/// An instruction set. Holding a value of the type proves that the processor has it.
pub(crate) trait Simd: Copy {
    type Vector: Copy;
    /// How many accumulator vectors the GEMM microkernel can keep in registers.
    const ACCUMULATOR_COUNT: usize;
    /// The most rows that the GEMM microkernel takes at once.
    const TILE_ROWS: usize;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, line: &Line) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> Line;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts the bits of each lane.
    fn shift_left(self, vector: Self::Vector, bits: u32) -> Self::Vector;
    /// Clears the low 16 bits of each lane.
    fn clear_low_half(self, vector: Self::Vector) -> Self::Vector;

    /// Within two units in the last place. Exactly 0 from -88 down, finite above 88, and NaN for NaN.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
        const ROUNDING_CONSTANT: f32 = 12_582_912.0 + 127.0;
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        const TAYLOR_COEFFICIENTS: [f32; 7] =
            [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

        let mut x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let rounded = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDING_CONSTANT));
        let exponent = self.add(rounded, self.splat(-ROUNDING_CONSTANT));
        for part in LN_2_PARTS {
            x = self.mul_add(exponent, self.splat(-part), x);
        }
        let mut series = self.splat(1.0 / 5040.0);
        for coefficient in TAYLOR_COEFFICIENTS {
            series = self.mul_add(series, x, self.splat(coefficient));
        }
        self.mul(series, self.shift_left(rounded, 23))
    }

    #[inline(always)]
    fn reduce_sum(self, vector: Self::Vector) -> f32 {
        self.store(vector).0.iter().sum()
    }

    #[inline(always)]
    fn reduce_max(self, vector: Self::Vector) -> f32 {
        self.store(vector).0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}

/// Work that is compiled once for each instruction set.
///
/// `run_with_simd` and all that it calls with vectors must be `#[inline(always)]`, and no closure may touch a
/// vector: only inlined code is compiled with the instruction set enabled.
pub(crate) trait Kernel {
    type Output;
    fn run_with_simd<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    Portable,
}

impl Isa {
    /// Fastest first.
    pub fn list_available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect_support().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect_support().map(Self::Avx2),
            Some(Self::Portable),
        ]
        .into_iter()
        .flatten()
    }

    pub fn detect_best() -> Self {
        Self::list_available().next().unwrap_or(Self::Portable)
    }

    #[inline]
    pub fn run_kernel<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.run_kernel(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.run_kernel(kernel),
            Self::Portable => portable::Portable.run_kernel(kernel),
        }
    }

    /// How many memory streams the GEMM reads concurrently. Ice Lake does best with 8, and Zen 3 with 4.
    pub fn get_stream_count(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => 8,
            _ => 4,
        }
    }

    pub fn get_max_tile_rows(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => x86::Avx512::TILE_ROWS,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => x86::Avx2::TILE_ROWS,
            Self::Portable => portable::Portable::TILE_ROWS,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            Self::Portable => "portable vectors",
        })
    }
}

/// Prefetches a cache line. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch(_address: *const Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Exp(f32);

    impl Kernel for Exp {
        type Output = f32;

        #[inline(always)]
        fn run_with_simd<S: Simd>(self, simd: S) -> f32 {
            simd.store(simd.exp(simd.splat(self.0))).0[LANES - 1]
        }
    }

    #[test]
    fn exp_is_accurate_and_handles_edge_cases() {
        for isa in Isa::list_available() {
            for x in (-8700..8800).map(|hundredths| hundredths as f32 / 100.0) {
                let error = f64::from(isa.run_kernel(Exp(x))) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{isa}: exp({x}) is off by {error}");
            }
            assert_eq!(isa.run_kernel(Exp(f32::NEG_INFINITY)), 0.0);
            assert_eq!(isa.run_kernel(Exp(0.0)), 1.0);
            assert!(isa.run_kernel(Exp(f32::INFINITY)).is_finite());
            assert!(isa.run_kernel(Exp(f32::NAN)).is_nan());
        }
    }
}
