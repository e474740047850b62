//! A tokenizer's tokens as bytes, and the grammar-independent tables derived from them.

use std::ops::Range;

use super::TokenBitmask;
use super::trie::{Trie, TrieNode};
use super::vocab_scan::PlainTokens;
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, CodePointRange, Decoded, Encoding, is_continuation};

/// Smaller subtrees are as fast to traverse as to classify from a summary.
const MIN_SUMMARIZED_TOKENS: usize = 4;
/// A sentinel lead byte for a token that is not a prefix of any valid UTF-8 text.
const INVALID_UTF8: u8 = 0xff;

/// An error from building a [`Vocabulary`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum VocabularyError {
    #[error("eos_token_ids is empty, so no output could end")]
    NoEosToken,
    #[error("token {token} is out of range: vocab_size is {vocab_size}")]
    OutOfRange { token: u32, vocab_size: usize },
    #[error("token {token} has {length} bytes, and the limit is {limit}")]
    TokenTooLong { token: u32, length: usize, limit: usize },
    #[error("the tokenizer's {0}, and only byte-level BPE is supported")]
    UnsupportedKind(&'static str),
}

/// The characters in a trie subtree, including the byte of its root.
#[derive(Clone, Copy, Default)]
pub(super) struct SubtreeSummary {
    pub lead_bytes: ByteSet,
    /// The maximum for any one token.
    pub char_count: u32,
}

/// The bytes of every token. Build it once for each tokenizer.
pub struct Vocabulary {
    text: Vec<u8>,
    /// Where each token starts in `text`, and where the last one ends.
    offsets: Vec<u32>,
    eos_token_ids: Vec<u32>,
    pub(super) trie: Trie<u32>,
    /// The tokens of `trie`, partitioned for vocabulary scans.
    pub(super) plain_tokens: PlainTokens,
    pub(super) non_plain_trie: Trie<u32>,
    /// For each node, an index into `summaries`, which is out of bounds if it has no summary.
    summary_indices: Vec<u32>,
    summaries: Vec<SubtreeSummary>,
    /// For each byte, the bitmask of the tokens that contain it as a lead byte. Empty if there are none.
    lead_byte_masks: Vec<Vec<u32>>,
    /// Every pair of a non-ASCII character and a token that contains it, sorted.
    non_ascii_chars: Vec<(char, u32)>,
    /// The tokens that end inside a character.
    partial_char_tokens: Vec<(CharDecoder, u32)>,
    /// For each count, the bitmask of the tokens that start at most that many characters.
    length_masks: Vec<Vec<u32>>,
}

impl Vocabulary {
    /// `tokens` has the bytes of each token id, one for each logit. A token with no bytes is never allowed,
    /// which suits special tokens and padding. `eos_token_ids` are allowed only in an accepting state.
    pub fn new(tokens: Vec<Vec<u8>>, eos_token_ids: &[u32]) -> Result<Self, VocabularyError> {
        if eos_token_ids.is_empty() {
            return Err(VocabularyError::NoEosToken);
        }
        if let Some(&token) = eos_token_ids.iter().find(|&&token| token as usize >= tokens.len()) {
            return Err(VocabularyError::OutOfRange { token, vocab_size: tokens.len() });
        }
        let limit = Trie::<u32>::MAX_KEY_LENGTH;
        if let Some((bytes, token)) = tokens.iter().zip(0..).find(|(bytes, _)| bytes.len() > limit) {
            return Err(VocabularyError::TokenTooLong { token, length: bytes.len(), limit });
        }
        let texts = tokens.iter().map(Vec::as_slice).zip(0..);
        let texts: Vec<(&[u8], u32)> =
            texts.filter(|(bytes, token)| !bytes.is_empty() && !eos_token_ids.contains(token)).collect();

        let empty_mask = vec![0; tokens.len().div_ceil(32)];
        let (mut lead_byte_masks, mut length_masks) = (vec![empty_mask.clone(); 256], Vec::new());
        let (mut is_valid, mut non_ascii_chars, mut partial_char_tokens) =
            (vec![false; tokens.len()], Vec::new(), Vec::new());
        for &(bytes, token) in &texts {
            let last = bytes.iter().try_fold(CharDecoder::default(), |decoder, &byte| {
                match decoder.push_byte(byte, Encoding::Utf8)? {
                    Decoded::Partial(decoder) => Some(decoder),
                    Decoded::Character(c) => {
                        non_ascii_chars.extend((!c.is_ascii()).then_some((c, token)));
                        Some(CharDecoder::default())
                    }
                }
            });
            is_valid[token as usize] = last.is_some();
            partial_char_tokens
                .extend(last.filter(|last| !last.is_between_characters()).map(|last| (last, token)));
            let lead_bytes = bytes.iter().copied().filter(|&byte| !is_continuation(byte));
            let count = lead_bytes.clone().count();
            length_masks.resize_with(length_masks.len().max(count + 1), || empty_mask.clone());
            TokenBitmask(&mut length_masks[count]).insert(token);
            for lead in lead_bytes.chain((!is_valid[token as usize]).then_some(INVALID_UTF8)) {
                TokenBitmask(&mut lead_byte_masks[usize::from(lead)]).insert(token);
            }
        }
        length_masks.resize(length_masks.len().max(1), empty_mask);
        for count in 1..length_masks.len() {
            let (shorter, longer) = length_masks.split_at_mut(count);
            TokenBitmask(&mut longer[0]).combine_words(&shorter[count - 1], |a, b| a | b);
        }
        lead_byte_masks
            .iter_mut()
            .filter(|mask| mask.iter().all(|&word| word == 0))
            .for_each(|mask| *mask = Vec::new());

        non_ascii_chars.sort_unstable();
        let trie = Trie::new(texts);
        let (plain_tokens, non_plain_trie) = PlainTokens::split_from(&trie);
        let non_plain_trie =
            Trie::new(non_plain_trie.into_iter().map(|token| (&tokens[token as usize][..], token)).collect());
        let ends = tokens.iter().scan(0, |end, bytes| {
            *end += bytes.len() as u32;
            Some(*end)
        });
        let mut vocabulary = Self {
            text: tokens.concat(),
            offsets: [0].into_iter().chain(ends).collect(),
            eos_token_ids: eos_token_ids.to_vec(),
            summary_indices: vec![u32::MAX; trie.node_count()],
            summaries: Vec::new(),
            trie,
            plain_tokens,
            non_plain_trie,
            lead_byte_masks,
            non_ascii_chars,
            partial_char_tokens,
            length_masks,
        };
        vocabulary.summarize_subtree(TrieNode::ROOT, None, &is_valid);
        Ok(vocabulary)
    }

    fn summarize_subtree(&mut self, node: TrieNode, byte: Option<u8>, is_valid: &[bool]) -> SubtreeSummary {
        let mut summary = SubtreeSummary::default();
        for (byte, child) in self.trie.list_children(node).collect::<Vec<_>>() {
            let child_summary = self.summarize_subtree(child, Some(byte), is_valid);
            summary.lead_bytes |= child_summary.lead_bytes;
            summary.char_count = summary.char_count.max(child_summary.char_count);
        }
        if let Some(lead) = byte.filter(|&byte| !is_continuation(byte)) {
            summary.lead_bytes.insert(lead);
            summary.char_count += 1;
        }
        if self.trie.get_values(node).iter().any(|&token| !is_valid[token as usize]) {
            summary.lead_bytes.insert(INVALID_UTF8);
        }
        if self.trie.get_subtree_values(node).len() >= MIN_SUMMARIZED_TOKENS {
            self.summary_indices[node.index()] = self.summaries.len() as u32;
            self.summaries.push(summary);
        }
        summary
    }

    /// The vocabulary size, which is the number of logits.
    #[expect(clippy::len_without_is_empty, reason = "there is always an EOS token")]
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The number of `u32` words in a mask.
    pub fn mask_words(&self) -> usize {
        self.len().div_ceil(32)
    }

    /// The tokens that may end an accepted output.
    pub fn eos_token_ids(&self) -> &[u32] {
        &self.eos_token_ids
    }

    /// Empty for a special token, and for an id out of range.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..token as usize + 2) {
            Some(&[start, end]) => &self.text[start as usize..end as usize],
            _ => &[],
        }
    }

    /// The tokens that are prefixes of `text`, shortest first.
    pub fn find_prefix_tokens(&self, text: &[u8]) -> Vec<u32> {
        let nodes = text.iter().scan(TrieNode::ROOT, |node, &byte| {
            (_, *node) = self.trie.list_children_in(*node, ByteSet::from_bytes(&[byte])).next()?;
            Some(*node)
        });
        nodes.flat_map(|node| self.trie.get_values(node)).copied().collect()
    }

    /// A tokenization of `text` with the fewest tokens, if one exists.
    pub fn tokenize_shortest(&self, text: &[u8]) -> Option<Vec<u32>> {
        // For each offset, the token count of the remaining text, and its first token.
        let mut best = vec![None; text.len() + 1];
        best[text.len()] = Some((0, 0));
        for start in (0..text.len()).rev() {
            let candidates = self.find_prefix_tokens(&text[start..]).into_iter().rev();
            let candidates = candidates.filter_map(|token| {
                best[start + self.bytes(token).len()].map(|(count, _)| (count + 1, token))
            });
            best[start] = candidates.min_by_key(|&(count, _)| count);
        }
        let (mut tokens, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let (_, token) = best[start]?;
            tokens.push(token);
            start += self.bytes(token).len();
        }
        Some(tokens)
    }

    #[inline]
    pub(super) fn get_summary(&self, node: TrieNode) -> Option<&SubtreeSummary> {
        self.summaries.get(self.summary_indices[node.index()] as usize)
    }

    pub(super) fn get_max_char_count(&self) -> u32 {
        self.length_masks.len() as u32 - 1
    }

    pub(super) fn get_length_mask(&self, char_count: u32) -> &[u32] {
        &self.length_masks[char_count.min(self.get_max_char_count()) as usize]
    }

    /// The bitmask of the tokens whose characters are all in `class`. A partial last character only needs a
    /// completion in it.
    pub(super) fn build_class_mask(&self, class: &CharClass) -> Vec<u32> {
        let mut mask = self.get_length_mask(u32::MAX).to_vec();
        for byte in (ByteSet::ALL - class.lead_bytes).iter() {
            TokenBitmask(&mut mask)
                .combine_words(&self.lead_byte_masks[usize::from(byte)], |kept, other| kept & !other);
        }
        for excluded_range in &class.excluded_ranges {
            let from = self.non_ascii_chars.partition_point(|&(c, _)| u32::from(c) < excluded_range.start);
            let excluded_chars =
                self.non_ascii_chars[from..].iter().take_while(|&&(c, _)| u32::from(c) < excluded_range.end);
            excluded_chars.for_each(|&(_, token)| TokenBitmask(&mut mask).remove(token));
        }
        if !class.excluded_ranges.is_empty() {
            let excluded_tokens =
                self.partial_char_tokens.iter().filter(|&&(decoder, _)| !class.may_contain_partial(decoder));
            excluded_tokens.for_each(|&(_, token)| TokenBitmask(&mut mask).remove(token));
        }
        mask
    }
}

/// The characters that start with one of `lead_bytes` and are not in `excluded_ranges`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct CharClass {
    pub lead_bytes: ByteSet,
    /// Ranges of non-ASCII code points, sorted and disjoint.
    pub excluded_ranges: Vec<Range<u32>>,
}

impl CharClass {
    fn overlaps_range(&self, (first, last): CodePointRange) -> bool {
        let excluded_range = self
            .excluded_ranges
            .get(self.excluded_ranges.partition_point(|excluded_range| excluded_range.end <= first));
        excluded_range.is_none_or(|excluded_range| first < excluded_range.start || excluded_range.end <= last)
    }

    /// Whether a complete or partial character that starts with one of `lead_bytes` may be a member.
    pub fn may_contain(&self, decoded: Decoded) -> bool {
        match decoded {
            Decoded::Character(c) => c.is_ascii() || self.overlaps_range((c.into(), c.into())),
            Decoded::Partial(decoder) => self.may_contain_partial(decoder),
        }
    }

    fn may_contain_partial(&self, decoder: CharDecoder) -> bool {
        decoder.list_candidate_ranges().any(|range| self.overlaps_range(range))
    }
}
