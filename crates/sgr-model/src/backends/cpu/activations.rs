//! Activations, in memory that is reused from one operation to the next.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::compute::simd::{LANES, Line};

/// The buffers that no [`Activations`] holds at present. Reusing them avoids page faults in a step.
#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Vec<Line>>>>);

impl BufferPool {
    /// Returns rows with arbitrary contents.
    pub fn allocate_activations(&self, row_count: usize, width: usize) -> Activations {
        let stride = width.div_ceil(LANES);
        let len = row_count * stride;
        let mut free_buffers = self.lock_buffers();
        // The smallest that fits, or else the largest, which is replaced.
        let best_index = (0..free_buffers.len())
            .min_by_key(|&index| (free_buffers[index].len() < len, free_buffers[index].len().abs_diff(len)));
        let buffer = (best_index.map(|index| free_buffers.swap_remove(index)))
            .filter(|buffer| buffer.len() >= len)
            .unwrap_or_else(|| vec![Line::default(); len]);
        Activations { buffer, row_count, width, stride, pool: self.clone() }
    }

    fn lock_buffers(&self) -> MutexGuard<'_, Vec<Vec<Line>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A matrix whose rows are padded to whole lines with arbitrary values.
pub(crate) struct Activations {
    buffer: Vec<Line>,
    pub row_count: usize,
    pub width: usize,
    /// Lines in a row.
    pub stride: usize,
    pool: BufferPool,
}

impl Activations {
    pub fn as_lines(&self) -> &[Line] {
        &self.buffer[..self.row_count * self.stride]
    }

    pub fn as_lines_mut(&mut self) -> &mut [Line] {
        &mut self.buffer[..self.row_count * self.stride]
    }

    pub fn get_row(&self, index: usize) -> &[Line] {
        &self.as_lines()[index * self.stride..][..self.stride]
    }
}

impl Drop for Activations {
    fn drop(&mut self) {
        self.pool.lock_buffers().push(std::mem::take(&mut self.buffer));
    }
}
