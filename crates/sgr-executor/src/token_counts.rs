//! What penalties need to know of a context, kept up to date as a sequence grows.

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use crate::{SamplingMetadata, TokenId};

/// A token of the context, and how often the output has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TokenCount {
    pub token_id: TokenId,
    pub output_count: u32,
}

/// The distinct tokens of a prefix of a context.
#[derive(Clone, Debug, Default)]
pub struct TokenCounts {
    counts: Vec<TokenCount>,
    /// Into `counts`.
    indices: HashMap<TokenId, u32>,
    counted_len: usize,
    max_token_id: Option<TokenId>,
}

impl TokenCounts {
    /// How many tokens of the context have been counted.
    pub fn counted_len(&self) -> usize {
        self.counted_len
    }

    pub fn max_token_id(&self) -> Option<TokenId> {
        self.max_token_id
    }

    /// Counts the tokens that `context` has gained since the last call.
    pub fn update_from_context(&mut self, context: &[TokenId], prompt_len: usize) {
        for (position, &token_id) in context.iter().enumerate().skip(self.counted_len) {
            let index = *self.indices.entry(token_id).or_insert_with(|| {
                self.counts.push(TokenCount { token_id, output_count: 0 });
                self.counts.len() as u32 - 1
            });
            self.counts[index as usize].output_count += u32::from(position >= prompt_len);
            self.max_token_id = self.max_token_id.max(Some(token_id));
        }
        self.counted_len = context.len();
    }
}

impl SamplingMetadata<'_> {
    /// Appends one entry for each distinct token of the context.
    pub fn append_token_counts(&self, list: &mut Vec<TokenCount>) {
        let no_counts = TokenCounts::default();
        let (known, first_index) = (self.token_counts.unwrap_or(&no_counts), list.len());
        list.extend_from_slice(&known.counts);
        let mut new_indices = HashMap::default();
        for (position, &token_id) in self.context.iter().enumerate().skip(known.counted_len) {
            let index = match known.indices.get(&token_id) {
                Some(&index) => first_index + index as usize,
                None => *new_indices.entry(token_id).or_insert_with(|| {
                    list.push(TokenCount { token_id, output_count: 0 });
                    list.len() - 1
                }),
            };
            list[index].output_count += u32::from(position >= self.prompt_len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_the_same_for_every_counted_prefix() {
        let (context, prompt_len) = ([7, 3, 7, 9, 3, 5, 5, 3], 4);
        let expected = [(0, 1), (7, 0), (3, 2), (9, 0), (5, 2)]
            .map(|(token_id, output_count)| TokenCount { token_id, output_count });
        let mut counts = TokenCounts::default();
        for counted_len in 0..=context.len() {
            counts.update_from_context(&context[..counted_len], prompt_len);
            let row = SamplingMetadata {
                context: &context,
                prompt_len,
                token_counts: Some(&counts),
                ..SamplingMetadata::GREEDY
            };
            // The list already holds another row's entry.
            let mut actual = expected[..1].to_vec();
            row.append_token_counts(&mut actual);
            assert_eq!(actual, expected, "{counted_len}");
        }
        assert_eq!(counts.max_token_id(), Some(9));
    }
}
