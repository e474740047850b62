//! Zeroed anonymous mappings, which use no physical memory until they are accessed.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::LoadError;

/// Large enough that few huge pages are partially used.
const CHUNK_BYTES: usize = 256 << 20;

/// Allocates buffers from large mappings.
pub(crate) struct Arena {
    uses_huge_pages: bool,
    chunk: Option<Arc<MmapRaw>>,
    used_bytes: usize,
}

impl Arena {
    /// For memory that is filled at once and streamed often, where huge pages save address translations.
    pub fn new_dense() -> Self {
        Self { uses_huge_pages: true, chunk: None, used_bytes: 0 }
    }

    /// For memory that is accessed sparsely, where huge pages would make much of it resident.
    pub fn new_sparse() -> Self {
        Self { uses_huge_pages: false, ..Self::new_dense() }
    }

    pub fn allocate_buffer<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>, LoadError> {
        let bytes = len.saturating_mul(size_of::<T>());
        let start = self.used_bytes.next_multiple_of(align_of::<T>());
        let (chunk, start) = match &self.chunk {
            Some(chunk) if start.saturating_add(bytes) <= chunk.len() => (Arc::clone(chunk), start),
            _ => (Arc::new(self.map_chunk(bytes.max(CHUNK_BYTES))?), 0),
        };
        (self.chunk, self.used_bytes) = (Some(Arc::clone(&chunk)), start + bytes);
        Ok(Buffer { chunk, start, len, _items: PhantomData })
    }

    fn map_chunk(&self, bytes: usize) -> Result<MmapRaw, LoadError> {
        let mut options = MmapOptions::new();
        // Memory that will all be used is reserved, so that a model far too large is an error here.
        if !self.uses_huge_pages {
            options.no_reserve_swap();
        }
        let map = options.len(bytes).map_anon().map_err(|cause| LoadError::Allocation { bytes, cause })?;
        // Only advice: a kernel without huge pages rejects it.
        #[cfg(target_os = "linux")]
        let _ = map.advise(if self.uses_huge_pages {
            memmap2::Advice::HugePage
        } else {
            memmap2::Advice::NoHugePage
        });
        Ok(map.into())
    }
}

pub(crate) struct Buffer<T> {
    chunk: Arc<MmapRaw>,
    start: usize,
    len: usize,
    _items: PhantomData<T>,
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the arena gave this aligned range of a live mapping to this buffer alone, and any bytes are
        // a valid `T`.
        unsafe { std::slice::from_raw_parts(self.chunk.as_ptr().add(self.start).cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.start).cast(), self.len) }
    }
}
