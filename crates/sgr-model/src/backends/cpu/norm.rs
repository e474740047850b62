//! Residual addition and RMS norm.

use super::CpuContext;
use super::activations::Activations;
use crate::compute::simd::{Kernel, Line, Simd, as_floats_mut};
use crate::compute::thread_pool::DisjointSlice;

impl CpuContext {
    pub fn add_rms_norm(
        &self,
        residual: &mut Activations,
        update: Option<&Activations>,
        weight: &[Line],
        epsilon: f32,
    ) -> Activations {
        let (isa, width, stride) = (self.isa, residual.width, residual.stride);
        let mut output = self.buffer_pool.allocate_activations(residual.row_count, width);
        let residuals = DisjointSlice::new(residual.as_lines_mut());
        self.for_each_row(&mut output, |row, output| {
            // SAFETY: each row is visited once.
            let residual = unsafe { residuals.get_slice_mut(row * stride..(row + 1) * stride) };
            let update = update.map_or(&[][..], |update| update.get_row(row));
            isa.run_kernel(AddRmsNorm { residual, update, weight, output, width, epsilon });
        });
        output
    }
}

struct AddRmsNorm<'a> {
    residual: &'a mut [Line],
    update: &'a [Line],
    weight: &'a [Line],
    output: &'a mut [Line],
    width: usize,
    epsilon: f32,
}

impl Kernel for AddRmsNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run_with_simd<S: Simd>(self, simd: S) {
        for (line, update) in self.residual.iter_mut().zip(self.update) {
            *line = simd.store(simd.add(simd.load(line), simd.load(update)));
        }
        as_floats_mut(self.residual)[self.width..].fill(0.0);
        let mut sum_of_squares = simd.splat(0.0);
        for line in &*self.residual {
            sum_of_squares = simd.mul_add(simd.load(line), simd.load(line), sum_of_squares);
        }
        let scale =
            simd.splat((simd.reduce_sum(sum_of_squares) / self.width as f32 + self.epsilon).sqrt().recip());
        for ((output, line), weight) in self.output.iter_mut().zip(&*self.residual).zip(self.weight) {
            *output = simd.store(simd.mul(simd.mul(simd.load(line), scale), simd.load(weight)));
        }
    }
}
