//! The GEMM microkernel: a few rows times two panels of blocks.
//!
//! Linear layers, attention scores and weighted values all run through it. Each output is summed in f32, in
//! the order of its inputs, however many rows there are: a row's result never depends on the other rows.

use super::block::Block;
use crate::compute::simd::{Isa, Kernel, LANES, Line, Simd, prefetch};

/// The largest `Simd::TILE_ROWS`.
pub(crate) const MAX_TILE_ROWS: usize = 12;

/// One row's outputs from the two panels.
pub(crate) type Sums = [Line; 2];

/// The two panels' blocks for 16 inputs.
pub(crate) struct Operands<'a, B> {
    pub blocks: [&'a B; 2],
    /// Blocks to prefetch. They are never read through these pointers.
    pub prefetch_targets: [*const B; 2],
}

/// Multiplies `sums.len()` rows. `inputs` holds the first line of each row, then the second of each, and so
/// on, and `operands` gives the blocks for each such group.
#[inline]
pub(crate) fn multiply_tile<'a, B: Block>(
    isa: Isa,
    inputs: &[Line],
    sums: &mut [Sums],
    operands: impl Fn(usize) -> Operands<'a, B>,
) {
    isa.run_kernel(TileGemm { inputs, sums, operands });
}

struct TileGemm<'a, F> {
    inputs: &'a [Line],
    sums: &'a mut [Sums],
    operands: F,
}

impl<'a, B: Block, F: Fn(usize) -> Operands<'a, B>> Kernel for TileGemm<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run_with_simd<S: Simd>(mut self, simd: S) {
        macro_rules! dispatch_row_count {
            ($($rows:literal)+) => {$(
                if const { $rows <= S::TILE_ROWS } && self.sums.len() == $rows {
                    if const { 2 * $rows <= S::ACCUMULATOR_COUNT } {
                        self.multiply_panels::<S, $rows, 2>(simd, 0);
                    } else {
                        self.multiply_panels::<S, $rows, 1>(simd, 0);
                        self.multiply_panels::<S, $rows, 1>(simd, 1);
                    }
                    return;
                }
            )+};
        }
        dispatch_row_count!(1 2 3 4 5 6 7 8 9 10 11 12);
        unreachable!("a tile has from 1 to {} rows", S::TILE_ROWS);
    }
}

// Indexed loops over constant bounds are what the compiler unrolls into registers.
#[allow(clippy::needless_range_loop)]
impl<'a, B: Block, F: Fn(usize) -> Operands<'a, B>> TileGemm<'_, F> {
    #[inline(always)]
    fn multiply_panels<S: Simd, const ROWS: usize, const PANELS: usize>(
        &mut self,
        simd: S,
        first_panel: usize,
    ) {
        let lines_per_pair = size_of::<B>() / size_of::<Line>() / (LANES / 2);
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        for (index, inputs) in self.inputs.as_chunks::<ROWS>().0.iter().enumerate() {
            let Operands { blocks, prefetch_targets } = (self.operands)(index);
            for pair in 0..LANES / 2 {
                for panel in first_panel..first_panel + PANELS {
                    for line in 0..lines_per_pair {
                        prefetch(
                            prefetch_targets[panel].cast::<Line>().wrapping_add(pair * lines_per_pair + line),
                        );
                    }
                }
                Self::add_input(simd, &mut sums, inputs, &blocks[first_panel..], pair, false);
                Self::add_input(simd, &mut sums, inputs, &blocks[first_panel..], pair, true);
            }
        }
        let outputs = &mut self.sums[..ROWS];
        for row in 0..ROWS {
            for panel in 0..PANELS {
                outputs[row][first_panel + panel] = simd.store(sums[row][panel]);
            }
        }
    }

    #[inline(always)]
    fn add_input<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        sums: &mut [[S::Vector; PANELS]; ROWS],
        inputs: &[Line; ROWS],
        blocks: &[&B],
        pair: usize,
        is_odd: bool,
    ) {
        let mut weights = [simd.splat(0.0); PANELS];
        for panel in 0..PANELS {
            weights[panel] = blocks[panel].load_weights(simd, pair, is_odd);
        }
        for row in 0..ROWS {
            let input = simd.splat(inputs[row].0[2 * pair + usize::from(is_odd)]);
            for panel in 0..PANELS {
                sums[row][panel] = simd.mul_add(input, weights[panel], sums[row][panel]);
            }
        }
    }
}
