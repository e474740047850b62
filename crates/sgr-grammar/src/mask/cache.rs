//! The cache of adaptive token masks, bounded in bytes.

use std::sync::Arc;

use foldhash::fast::RandomState;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

use super::adaptive_mask::{AdaptiveTokenMask, MaskQuery};
use super::vocabulary::CharClass;
use super::{TrieNode, Vocabulary, mask_builder};
use crate::automata::StateId;
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Encoding};

/// The approximate size in bytes of a cache entry, excluding its value.
const ENTRY_OVERHEAD: usize = 256;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    dfa_fingerprint: u128,
    state: StateId,
    node: TrieNode,
    decoder: CharDecoder,
    encoding: Encoding,
    follow_bytes: ByteSet,
    grammar_lead_bytes: ByteSet,
    max_chars: u32,
}

#[derive(Clone)]
struct ByteWeighter;

impl Weighter<Key, Arc<AdaptiveTokenMask>> for ByteWeighter {
    fn weight(&self, _: &Key, adaptive_mask: &Arc<AdaptiveTokenMask>) -> u64 {
        (ENTRY_OVERHEAD + adaptive_mask.count_heap_bytes()) as u64
    }
}

impl Weighter<CharClass, Arc<[u32]>> for ByteWeighter {
    fn weight(&self, class: &CharClass, mask: &Arc<[u32]>) -> u64 {
        (ENTRY_OVERHEAD + size_of_val(&class.excluded_ranges[..]) + size_of_val(&**mask)) as u64
    }
}

/// The cached masks of one vocabulary. Share one between all grammars and threads.
///
/// Entries are computed on demand. Evicting one costs time and never changes a mask.
pub struct MaskCache {
    vocabulary: Arc<Vocabulary>,
    adaptive_masks: Cache<Key, Arc<AdaptiveTokenMask>, ByteWeighter, RandomState>,
    class_masks: Cache<CharClass, Arc<[u32]>, ByteWeighter, RandomState>,
}

impl MaskCache {
    /// An empty cache, which grows to at most `max_bytes`.
    pub fn new(vocabulary: Arc<Vocabulary>, max_bytes: usize) -> Self {
        Self {
            vocabulary,
            adaptive_masks: create_bounded_cache(max_bytes - max_bytes / 8),
            class_masks: create_bounded_cache(max_bytes / 8),
        }
    }

    /// The vocabulary of the cached masks.
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// The current size of its entries, in bytes.
    pub fn get_memory_usage(&self) -> usize {
        (self.adaptive_masks.weight() + self.class_masks.weight()) as usize
    }

    /// The mask has only the interior tokens that can reach a match within `max_chars` characters, their own
    /// included.
    pub(super) fn get_adaptive_mask(
        &self,
        node: TrieNode,
        query: &MaskQuery,
        max_chars: u32,
    ) -> Arc<AdaptiveTokenMask> {
        let &MaskQuery { dfa, state, decoder, encoding, follow_bytes, grammar_lead_bytes } = query;
        let key = Key {
            dfa_fingerprint: dfa.fingerprint(),
            state,
            node,
            decoder,
            encoding,
            follow_bytes,
            grammar_lead_bytes,
            max_chars,
        };
        self.adaptive_masks.get(&key).unwrap_or_else(|| {
            let adaptive_mask = Arc::new(mask_builder::build_adaptive_mask(self, node, query, max_chars));
            self.adaptive_masks.insert(key, adaptive_mask.clone());
            adaptive_mask
        })
    }

    pub(super) fn get_class_mask(&self, class: &CharClass) -> Arc<[u32]> {
        self.class_masks.get(class).unwrap_or_else(|| {
            let mask: Arc<[u32]> = self.vocabulary.build_class_mask(class).into();
            self.class_masks.insert(class.clone(), mask.clone());
            mask
        })
    }
}

fn create_bounded_cache<K: std::hash::Hash + Eq, V: Clone>(
    capacity_bytes: usize,
) -> Cache<K, V, ByteWeighter, RandomState>
where
    ByteWeighter: Weighter<K, V>,
{
    let mut options = OptionsBuilder::new();
    // Few shards, so that each is large enough for the largest entries.
    options
        .shards(4)
        .weight_capacity(capacity_bytes as u64)
        .estimated_items_capacity((capacity_bytes >> 13).clamp(16, 1 << 16));
    let options = options.build().expect("both capacities are set");
    Cache::with_options(options, ByteWeighter, RandomState::default(), DefaultLifecycle::default())
}
