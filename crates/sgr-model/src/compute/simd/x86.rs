//! AVX-512, where a vector is one register, and AVX2, where it is two.

use std::arch::x86_64::*;

use super::{Kernel, Line, Simd};

const HIGH_HALF: i32 = -1 << 16;

/// Defines an instruction set's token type, and the entry point that compiles a kernel with it enabled.
macro_rules! instruction_set {
    ($name:ident: $($feature:tt),+) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            pub fn detect_support() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }

            pub fn run_kernel<K: Kernel>(self, kernel: K) -> K::Output {
                $(#[target_feature(enable = $feature)])+
                fn run_with_features<K: Kernel>(simd: $name, kernel: K) -> K::Output {
                    kernel.run_with_simd(simd)
                }
                // SAFETY: `self` comes only from `detect_support`.
                unsafe { run_with_features(self, kernel) }
            }
        }
    };
}

/// Defines methods whose bodies use the instruction set on registers.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) => $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> Self::Vector {
            // SAFETY: `self` proves that the processor has these instructions, and none touches memory.
            unsafe { $body }
        }
    )+};
}

instruction_set!(Avx512: "avx512f");
instruction_set!(Avx2: "avx2", "fma");

impl Simd for Avx512 {
    type Vector = __m512;
    const ACCUMULATOR_COUNT: usize = 24;
    const TILE_ROWS: usize = 12;

    #[inline(always)]
    fn store(self, vector: __m512) -> Line {
        // SAFETY: both are 16 floats.
        unsafe { std::mem::transmute::<__m512, Line>(vector) }
    }

    methods! {
        fn splat(value: f32) => _mm512_set1_ps(value);
        fn load(line: &Line) => std::mem::transmute::<Line, __m512>(*line);
        fn add(a: __m512, b: __m512) => _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) => _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) => _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) => _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) => _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) => _mm512_min_ps(a, b);
        fn shift_left(vector: __m512, bits: u32) =>
            _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(vector), _mm512_set1_epi32(bits as i32)));
        fn clear_low_half(vector: __m512) =>
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(vector), _mm512_set1_epi32(HIGH_HALF)));
    }
}

type Halves = [__m256; 2];

impl Simd for Avx2 {
    type Vector = Halves;
    const ACCUMULATOR_COUNT: usize = 5;
    const TILE_ROWS: usize = 5;

    #[inline(always)]
    fn store(self, vector: Halves) -> Line {
        // SAFETY: both are 16 floats.
        unsafe { std::mem::transmute::<Halves, Line>(vector) }
    }

    methods! {
        fn splat(value: f32) => [_mm256_set1_ps(value); 2];
        fn load(line: &Line) => std::mem::transmute::<Line, Halves>(*line);
        fn add(a: Halves, b: Halves) => [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])];
        fn mul(a: Halves, b: Halves) => [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])];
        fn div(a: Halves, b: Halves) => [_mm256_div_ps(a[0], b[0]), _mm256_div_ps(a[1], b[1])];
        fn mul_add(a: Halves, b: Halves, c: Halves) =>
            [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])];
        fn max(a: Halves, b: Halves) => [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])];
        fn min(a: Halves, b: Halves) => [_mm256_min_ps(a[0], b[0]), _mm256_min_ps(a[1], b[1])];
        fn shift_left(vector: Halves, bits: u32) => {
            let bits = _mm256_set1_epi32(bits as i32);
            [
                _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(vector[0]), bits)),
                _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(vector[1]), bits)),
            ]
        };
        fn clear_low_half(vector: Halves) => {
            let mask = _mm256_castsi256_ps(_mm256_set1_epi32(HIGH_HALF));
            [_mm256_and_ps(vector[0], mask), _mm256_and_ps(vector[1], mask)]
        };
    }
}
