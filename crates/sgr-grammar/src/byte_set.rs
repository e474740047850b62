//! A set of bytes as a 256-bit bitmask.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ByteSet([u64; 4]);

impl ByteSet {
    pub const EMPTY: Self = Self([0; 4]);
    pub const ALL: Self = Self([u64::MAX; 4]);

    pub const fn from_bytes(bytes: &[u8]) -> Self {
        let mut set = Self::EMPTY;
        let mut index = 0;
        while index < bytes.len() {
            set.insert(bytes[index]);
            index += 1;
        }
        set
    }

    pub const fn from_range(mut first: u8, last: u8) -> Self {
        let mut set = Self::from_bytes(&[last]);
        while first < last {
            set.insert(first);
            first += 1;
        }
        set
    }

    pub const fn insert(&mut self, byte: u8) {
        self.0[byte as usize / 64] |= 1 << (byte % 64);
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |union, word| union | word) == 0
    }

    pub fn is_subset(self, other: Self) -> bool {
        (self - other).is_empty()
    }

    /// The number of members less than `byte`.
    #[inline]
    pub fn get_rank(&self, byte: u8) -> u32 {
        let (word, bit) = (usize::from(byte / 64), byte % 64);
        let lower_count: u32 = self.0[..word].iter().map(|word| word.count_ones()).sum();
        lower_count + (self.0[word] & ((1 << bit) - 1)).count_ones()
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<u8> {
        let index = self.0.iter().position(|&word| word != 0)?;
        let bit = self.0[index].trailing_zeros() as usize;
        self.0[index] &= self.0[index] - 1;
        Some((index * 64 + bit) as u8)
    }

    pub fn iter(mut self) -> impl Iterator<Item = u8> {
        std::iter::from_fn(move || self.pop_first())
    }

    fn combine_words(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|index| combine(self.0[index], other.0[index])))
    }
}

impl FromIterator<u8> for ByteSet {
    fn from_iter<I: IntoIterator<Item = u8>>(bytes: I) -> Self {
        let mut set = Self::EMPTY;
        bytes.into_iter().for_each(|byte| set.insert(byte));
        set
    }
}

impl BitOr for ByteSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        self.combine_words(other, |a, b| a | b)
    }
}

impl BitOrAssign for ByteSet {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl BitAnd for ByteSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        self.combine_words(other, |a, b| a & b)
    }
}

impl Sub for ByteSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.combine_words(other, |a, b| a & !b)
    }
}
