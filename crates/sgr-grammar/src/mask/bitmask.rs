//! Dense sets of tokens.

/// A set of token ids over any storage of words: token `t` is bit `t % 32` of word `t / 32`.
///
/// ```
/// use sgr_grammar::TokenBitmask;
///
/// let mut words = [0; 2];
/// TokenBitmask(&mut words).insert(33);
/// assert_eq!((words, Vec::from_iter(TokenBitmask(&words).iter())), ([0, 2], vec![33]));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBitmask<Words>(pub Words);

impl<Words: AsRef<[u32]>> TokenBitmask<Words> {
    /// Panics if `token_id` is past the last word.
    #[inline]
    pub fn contains(&self, token_id: u32) -> bool {
        self.0.as_ref()[token_id as usize / 32] >> (token_id % 32) & 1 != 0
    }

    /// The token ids in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        list_token_ids(self.0.as_ref().iter().copied())
    }

    /// The number of token ids in the set.
    pub fn count_tokens(&self) -> usize {
        self.0.as_ref().iter().map(|word| word.count_ones() as usize).sum()
    }
}

impl<Words: AsMut<[u32]>> TokenBitmask<Words> {
    /// Panics if `token_id` is past the last word.
    #[inline]
    pub fn insert(&mut self, token_id: u32) {
        self.insert_if(token_id, true);
    }

    /// [`Self::insert`] under a condition, with no branch.
    #[inline]
    pub fn insert_if(&mut self, token_id: u32, condition: bool) {
        self.0.as_mut()[token_id as usize / 32] |= u32::from(condition) << (token_id % 32);
    }

    /// Panics if `token_id` is past the last word.
    #[inline]
    pub fn remove(&mut self, token_id: u32) {
        self.0.as_mut()[token_id as usize / 32] &= !(1 << (token_id % 32));
    }

    /// Replaces each word with `operation` of it and the word of `other` at the same index.
    #[inline]
    pub fn combine_words(&mut self, other: &[u32], operation: impl Fn(u32, u32) -> u32) {
        self.0.as_mut().iter_mut().zip(other).for_each(|(word, &other)| *word = operation(*word, other));
    }
}

/// The token ids of a bitmask whose words are computed on the fly.
pub fn list_token_ids(words: impl Iterator<Item = u32>) -> impl Iterator<Item = u32> {
    words.enumerate().flat_map(|(index, mut word)| {
        std::iter::from_fn(move || {
            let bit = (word != 0).then(|| word.trailing_zeros())?;
            word &= word - 1;
            Some(index as u32 * 32 + bit)
        })
    })
}
