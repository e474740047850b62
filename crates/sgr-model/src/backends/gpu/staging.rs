//! Small inputs and results, which pass through pinned memory on their way to and from the device.

use std::ops::Range;

use bytemuck::Pod;
use candle_core::{Result, bail};
use sgr_kernels::DevicePointer;

use super::queue::CommandQueue;
use super::runtime::{Buffer, Command, Runtime, Transfer};
use crate::model::ops::Fence;

const ALIGNMENT: usize = 16;

/// Pinned memory that belongs to the device from the start of a copy until its fence has been waited for.
struct PinnedBuffer {
    buffer: Buffer,
    last_copy: Option<Fence>,
}

/// Device memory, and a ring of pinned buffers of the same size. It must be dropped after its queue.
///
/// The host reaches pinned memory only through [`Self::acquire_pinned_buffer`], so it cannot race with a copy.
pub(super) struct StagedBuffer {
    /// The first is the current one.
    pinned: Vec<PinnedBuffer>,
    device: Buffer,
}

impl StagedBuffer {
    pub fn new(runtime: &mut dyn Runtime, bytes: usize, pinned_count: usize) -> Result<Self> {
        let allocate_pinned = |_| {
            let buffer = runtime.allocate_pinned(bytes)?;
            // SAFETY: the memory is new, and has this size.
            unsafe { std::ptr::write_bytes(buffer.address as *mut u8, 0, bytes) };
            Ok(PinnedBuffer { buffer, last_copy: None })
        };
        Ok(Self {
            pinned: (0..pinned_count).map(allocate_pinned).collect::<Result<_>>()?,
            device: runtime.allocate_buffer(bytes)?,
        })
    }

    pub fn get_device_address(&self) -> DevicePointer {
        self.device.address
    }

    /// Waits for the last copy of the current pinned buffer, and borrows the buffer.
    pub fn acquire_pinned_buffer<T: Pod>(&mut self, queue: &mut CommandQueue) -> Result<&mut [T]> {
        let PinnedBuffer { buffer, last_copy } = &mut self.pinned[0];
        last_copy.map_or(Ok(()), |fence| queue.wait_for_fence(fence))?;
        // SAFETY: `new` initialized the memory, no copy is using it, and starting one needs `&mut self`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.address as *mut u8, buffer.bytes) };
        Ok(bytemuck::cast_slice_mut(bytes))
    }

    /// Marks the current pinned buffer as in use by the device, and returns the upload of `bytes` of it.
    fn begin_copy(&mut self, queue: &CommandQueue, bytes: Range<usize>) -> Transfer {
        assert!(bytes.start <= bytes.end && bytes.end <= self.device.bytes);
        self.pinned[0].last_copy = Some(queue.get_next_fence());
        let [destination, source] = [&self.device, &self.pinned[0].buffer]
            .map(|buffer| buffer.address + bytes.start as DevicePointer);
        Transfer { destination, source, bytes: bytes.len() }
    }

    /// Uploads after everything that has been submitted.
    pub fn enqueue_upload(&mut self, queue: &mut CommandQueue, bytes: Range<usize>) -> Result<()> {
        let transfer = self.begin_copy(queue, bytes);
        // SAFETY: `begin_copy` checked the range, and blocks host access until the copy's fence.
        unsafe { queue.runtime.enqueue_command(&Command::Upload(transfer)) }
    }

    /// Uploads concurrently with the commands that are running.
    ///
    /// # Safety
    /// Every command that uses these bytes on the device must have been waited for.
    pub unsafe fn upload_on_copy_stream(
        &mut self,
        queue: &mut CommandQueue,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        let transfers = Vec::from_iter(ranges.iter().map(|bytes| self.begin_copy(queue, bytes.clone())));
        // SAFETY: as in `upload`, and the caller guarantees the device's side.
        unsafe { queue.runtime.upload_on_copy_stream(&transfers) }
    }

    /// Downloads after everything that has been submitted.
    pub fn enqueue_download(&mut self, queue: &mut CommandQueue, bytes: Range<usize>) -> Result<()> {
        let Transfer { destination, source, bytes } = self.begin_copy(queue, bytes);
        // SAFETY: as in `upload`.
        unsafe {
            queue.runtime.enqueue_command(&Command::Download(Transfer {
                destination: source,
                source: destination,
                bytes,
            }))
        }
    }
}

/// Concatenated tables, which are uploaded in one copy.
pub(super) struct MetadataBuffer {
    staged: StagedBuffer,
    tables: Vec<u8>,
    staged_bytes: usize,
}

impl MetadataBuffer {
    /// For `table_count` tables that have `bytes` in all, of which `upload_count` uploads may be in flight.
    pub fn new(
        runtime: &mut dyn Runtime,
        table_count: usize,
        bytes: usize,
        upload_count: usize,
    ) -> Result<Self> {
        let staged = StagedBuffer::new(runtime, bytes + table_count * ALIGNMENT, upload_count)?;
        Ok(Self { staged, tables: Vec::new(), staged_bytes: 0 })
    }

    pub fn clear(&mut self) {
        self.tables.clear();
        self.staged_bytes = 0;
    }

    /// Returns where the table will be on the device.
    pub fn push_table<T: Pod>(&mut self, values: &[T]) -> Result<DevicePointer> {
        let start = self.tables.len().next_multiple_of(ALIGNMENT);
        self.tables.resize(start, 0);
        self.extend_table(values)?;
        Ok(self.staged.get_device_address() + start as DevicePointer)
    }

    /// Appends to the last table.
    pub fn extend_table<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        let (bytes, limit) = (self.tables.len() + size_of_val(values), self.staged.device.bytes);
        if bytes > limit {
            bail!(
                "a step's tables need {bytes} bytes, but --max-num-seqs and --max-model-len allow for {limit}"
            );
        }
        self.tables.extend_from_slice(bytemuck::cast_slice(values));
        Ok(())
    }

    /// Pushes a table of `padded_len` entries, so that the tables after it keep their addresses between steps.
    pub fn push_padded_table<T: Pod>(
        &mut self,
        values: &[T],
        padded_len: usize,
        padding: T,
    ) -> Result<DevicePointer> {
        assert!(values.len() <= padded_len, "table has more than `padded_len` = {padded_len} entries");
        let address = self.push_table(values)?;
        self.extend_table(&vec![padding; padded_len - values.len()])?;
        Ok(address)
    }

    /// Copies what was pushed since the last upload to the next pinned buffer, and returns its range.
    fn stage_tables(&mut self, queue: &mut CommandQueue) -> Result<Range<usize>> {
        let bytes = std::mem::replace(&mut self.staged_bytes, self.tables.len())..self.tables.len();
        self.staged.pinned.rotate_left(1);
        self.staged.acquire_pinned_buffer(queue)?[bytes.clone()].copy_from_slice(&self.tables[bytes.clone()]);
        Ok(bytes)
    }

    /// Uploads what was pushed since the last upload, after everything that has been submitted.
    pub fn enqueue_upload(&mut self, queue: &mut CommandQueue) -> Result<()> {
        if self.staged_bytes == self.tables.len() {
            return Ok(());
        }
        let bytes = self.stage_tables(queue)?;
        self.staged.enqueue_upload(queue, bytes)
    }

    /// # Safety
    /// As for [`StagedBuffer::upload_on_copy_stream`].
    pub unsafe fn upload_on_copy_stream(&mut self, queue: &mut CommandQueue) -> Result<()> {
        let bytes = self.stage_tables(queue)?;
        // SAFETY: the caller guarantees it.
        unsafe { self.staged.upload_on_copy_stream(queue, &[bytes]) }
    }
}
