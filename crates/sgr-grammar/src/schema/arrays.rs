//! Sets of arrays.

use std::rc::Rc;

use super::term::{TermArena, TermId};
use super::value_set::{CountRange, remove_duplicates};
use crate::error::CompileErrorKind;

/// Bounds the number of items from index `from` on that satisfy a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Contains {
    pub from: usize,
    /// The term for the items that count towards the minimum.
    pub min_matching: TermId,
    /// The term for the items that count towards the maximum. It differs from `min_matching` only in its
    /// approximation.
    pub max_matching: TermId,
    pub counts: CountRange,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArraySet {
    pub prefix: Vec<TermId>,
    pub rest: TermId,
    pub lengths: CountRange,
    pub is_unique: bool,
    pub contains: Vec<Contains>,
    pub excluded: Vec<Rc<ArraySet>>,
}

impl Default for ArraySet {
    fn default() -> Self {
        let (prefix, contains, excluded) = Default::default();
        Self { prefix, rest: TermId::TRUE, lengths: CountRange::ANY, is_unique: false, contains, excluded }
    }
}

impl ArraySet {
    pub fn get_item(&self, index: usize) -> TermId {
        self.prefix.get(index).copied().unwrap_or(self.rest)
    }

    /// `None` if the set is trivially empty.
    pub fn add_exclusions(&self, others: &[Rc<Self>]) -> Option<Self> {
        let may_be_non_empty = others.iter().all(|other| **other != Self::default() && **other != *self);
        may_be_non_empty.then(|| Self { excluded: [&self.excluded, others].concat(), ..self.clone() })
    }
}

impl TermArena<'_> {
    /// Whether the sets are provably disjoint.
    pub fn are_disjoint_arrays(&mut self, a: &ArraySet, b: &ArraySet) -> bool {
        let lengths = a.lengths.intersect_set(b.lengths);
        let required_count = (a.prefix.len().max(b.prefix.len()) + 1).min(lengths.min as usize);
        lengths.is_empty()
            || (0..required_count).any(|index| self.are_disjoint(a.get_item(index), b.get_item(index)))
    }

    /// `None` if the set is trivially empty.
    pub fn intersect_arrays(
        &mut self,
        a: &ArraySet,
        b: &ArraySet,
    ) -> Result<Option<ArraySet>, CompileErrorKind> {
        if self.are_disjoint_arrays(a, b) {
            return Ok(None);
        }
        let prefix = 0..a.prefix.len().max(b.prefix.len());
        self.budget.consume_steps(8 + prefix.len() + a.excluded.len() + b.excluded.len())?;
        let mut intersection = ArraySet {
            prefix: prefix.map(|index| self.intersect_terms(a.get_item(index), b.get_item(index))).collect(),
            rest: self.intersect_terms(a.rest, b.rest),
            lengths: a.lengths.intersect_set(b.lengths),
            is_unique: a.is_unique || b.is_unique,
            contains: [&a.contains[..], &b.contains].concat(),
            excluded: [&a.excluded[..], &b.excluded].concat(),
        };
        remove_duplicates(&mut intersection.contains);
        Ok(Some(intersection))
    }
}
