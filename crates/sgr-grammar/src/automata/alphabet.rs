//! Partitions the code points into the equivalence classes of a DFA.

use std::hash::Hash;

use foldhash::HashMap;

use crate::decoder::CodePointRange;

#[derive(Clone, Debug, Hash)]
pub struct Alphabet {
    ascii: [u32; 128],
    /// The start of each range of code points, and its class.
    ranges: Vec<(char, u32)>,
    /// One character of each class.
    representatives: Vec<char>,
}

impl Alphabet {
    /// Characters with equal `signature` share a class. It may change only at the ends of `ranges`.
    pub fn new<S: Hash + Eq>(
        ranges: impl Iterator<Item = (char, char)>,
        signature: impl Fn(char) -> S,
    ) -> Self {
        let get_successor = |last: char| (last..=char::MAX).nth(1);
        let mut starts: Vec<char> =
            ranges.flat_map(|(first, last)| [Some(first), get_successor(last)]).flatten().collect();
        starts.push('\0');
        starts.sort_unstable();
        starts.dedup();

        let mut alphabet = Self { ascii: [0; 128], ranges: Vec::new(), representatives: Vec::new() };
        let mut classes = HashMap::default();
        for start in starts {
            let class = *classes.entry(signature(start)).or_insert_with(|| {
                alphabet.representatives.push(start);
                alphabet.representatives.len() as u32 - 1
            });
            if alphabet.ranges.last().is_none_or(|&(_, previous)| previous != class) {
                alphabet.ranges.push((start, class));
                alphabet.ascii[(start as usize).min(128)..].fill(class);
            }
        }
        alphabet
    }

    /// Puts each of `characters` in its own class, and all other characters in one.
    pub fn from_chars(characters: impl Iterator<Item = char>) -> Self {
        let mut characters: Vec<char> = characters.collect();
        characters.sort_unstable();
        characters.dedup();
        Self::new(characters.iter().map(|&c| (c, c)), |c| characters.binary_search(&c).ok())
    }

    /// The coarsest alphabet that distinguishes every pair of characters that either alphabet does.
    pub fn refine_with(&self, other: &Self) -> Self {
        let starts = self.ranges.iter().chain(&other.ranges).map(|&(start, _)| (start, char::MAX));
        Self::new(starts, |c| (self.get_class(c), other.get_class(c)))
    }

    pub fn representatives(&self) -> &[char] {
        &self.representatives
    }

    pub fn len(&self) -> usize {
        self.representatives.len()
    }

    #[inline]
    pub fn get_class(&self, c: char) -> usize {
        match self.ascii.get(c as usize) {
            Some(&class) => class as usize,
            None => self.ranges[self.find_range_index(c.into())].1 as usize,
        }
    }

    /// The classes that overlap the range, possibly with duplicates.
    pub fn list_classes_in(&self, (first, last): CodePointRange) -> impl Iterator<Item = usize> {
        let ranges = self.ranges[self.find_range_index(first)..].iter();
        ranges.take_while(move |&&(start, _)| u32::from(start) <= last).map(|&(_, class)| class as usize)
    }

    /// Every half-open range of code points, with its class.
    pub fn list_ranges(&self) -> impl Iterator<Item = (std::ops::Range<u32>, usize)> {
        let ends =
            self.ranges.iter().skip(1).map(|&(start, _)| start.into()).chain([u32::from(char::MAX) + 1]);
        self.ranges.iter().zip(ends).map(|(&(start, class), end)| (start.into()..end, class as usize))
    }

    fn find_range_index(&self, code: u32) -> usize {
        self.ranges.partition_point(|&(start, _)| u32::from(start) <= code) - 1
    }
}
