//! Keeps recent token masks on the device, so that each is uploaded once. Most steps repeat a few of them.

use std::hash::BuildHasher;
use std::ops::Range;

use candle_core::Result;
use foldhash::HashMap;
use sgr_kernels::{DevicePointer, NONE};

use super::queue::CommandQueue;
use super::runtime::Runtime;
use super::staging::StagedBuffer;

#[derive(Clone, Copy, Default)]
struct Slot {
    hash: u64,
    last_round: u64,
}

pub(super) struct MaskPool {
    buffer: StagedBuffer,
    word_count: usize,
    slots: Vec<Slot>,
    slots_by_hash: HashMap<u64, usize>,
    /// The slot at which the search for an eviction victim resumes.
    next_victim: usize,
    round: u64,
}

impl MaskPool {
    /// For rounds of at most `max_row_count` masks.
    pub fn new(runtime: &mut dyn Runtime, vocab_size: usize, max_row_count: usize) -> Result<Self> {
        let (word_count, slot_count) = (vocab_size.div_ceil(32), 4 * max_row_count);
        Ok(Self {
            buffer: StagedBuffer::new(runtime, slot_count * word_count * size_of::<u32>(), 1)?,
            word_count,
            slots: vec![Slot::default(); slot_count],
            slots_by_hash: HashMap::default(),
            next_victim: 0,
            round: 1,
        })
    }

    pub fn get_device_address(&self) -> DevicePointer {
        self.buffer.get_device_address()
    }

    /// Uploads those of a round's masks that the device lacks. Returns each one's index there, or [`NONE`].
    ///
    /// # Safety
    /// The kernels that read the masks of earlier rounds must have been waited for.
    pub unsafe fn upload_masks<'a>(
        &mut self,
        queue: &mut CommandQueue,
        masks: impl Iterator<Item = Option<&'a [u32]>>,
    ) -> Result<Vec<u32>> {
        self.round += 1;
        let (words, mut uploads) =
            (self.buffer.acquire_pinned_buffer::<u32>(queue)?, Vec::<Range<usize>>::new());
        let get_words = |slot: usize| slot * self.word_count..(slot + 1) * self.word_count;
        let mut get_or_insert_mask = |mask: &[u32]| {
            let hash = self.slots_by_hash.hasher().hash_one(mask);
            let known_slot =
                self.slots_by_hash.get(&hash).copied().filter(|&slot| words[get_words(slot)] == *mask);
            let slot = known_slot.unwrap_or_else(|| {
                // This round and the last hold at most half of the slots.
                while self.slots[self.next_victim].last_round + 1 >= self.round {
                    self.next_victim = (self.next_victim + 1) % self.slots.len();
                }
                self.slots_by_hash.remove(&self.slots[self.next_victim].hash);
                self.slots_by_hash.insert(hash, self.next_victim);
                let Range { start, end } = get_words(self.next_victim);
                words[start..end].copy_from_slice(mask);
                let bytes = start * size_of::<u32>()..end * size_of::<u32>();
                match uploads.last_mut() {
                    Some(previous) if previous.end == bytes.start => previous.end = bytes.end,
                    _ => uploads.push(bytes),
                }
                self.next_victim
            });
            self.slots[slot] = Slot { hash, last_round: self.round };
            slot as u32
        };
        let indices = masks.map(|mask| mask.map_or(NONE, &mut get_or_insert_mask)).collect();
        if !uploads.is_empty() {
            // SAFETY: the caller guarantees it.
            unsafe { self.buffer.upload_on_copy_stream(queue, &uploads) }?;
        }
        Ok(indices)
    }
}
