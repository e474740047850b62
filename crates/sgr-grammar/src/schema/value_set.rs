//! A set of JSON values, as a union of simple sets for each type.

use std::rc::Rc;

use indexmap::IndexSet;

use super::arrays::ArraySet;
use super::numbers::NumberSet;
use super::objects::ObjectSet;
use super::strings::{Language, StringSet};
use super::term::TermArena;
use crate::error::CompileErrorKind;

/// Each alternative is a parallel parse of the text, so this also bounds the work of one mask.
const MAX_ALTERNATIVES: usize = 4096;

/// An inclusive range of lengths or counts. A `max` of `u32::MAX` means unbounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CountRange {
    pub min: u32,
    pub max: u32,
}

impl CountRange {
    pub const ANY: Self = Self::at_least(0);

    pub const fn at_least(min: u32) -> Self {
        Self { min, max: u32::MAX }
    }

    pub fn is_empty(self) -> bool {
        self.min > self.max
    }

    pub fn contains(self, count: u32) -> bool {
        (self.min..=self.max).contains(&count)
    }

    pub fn get_upper_bound(self) -> Option<u32> {
        Some(self.max).filter(|&max| max != u32::MAX)
    }

    pub fn intersect_set(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.min(other.max) }
    }

    pub fn subtract_set(self, other: Self) -> impl Iterator<Item = Self> {
        let below = other.min.checked_sub(1).map(|max| Self { min: 0, max });
        let above = other.max.checked_add(1).map(Self::at_least);
        below
            .into_iter()
            .chain(above)
            .map(move |part| self.intersect_set(part))
            .filter(|part| !part.is_empty())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ValueSet {
    /// Whether it has each of [`json::KEYWORDS`](crate::json::KEYWORDS).
    pub keywords: [bool; 3],
    pub numbers: Vec<NumberSet>,
    pub strings: StringSet,
    pub arrays: Vec<Rc<ArraySet>>,
    pub objects: Vec<Rc<ObjectSet>>,
}

impl ValueSet {
    pub fn new_universal() -> Self {
        Self::from_object_constraint(ObjectSet::default())
    }

    /// These objects, and all values of other types.
    pub fn from_object_constraint(objects: ObjectSet) -> Self {
        Self {
            keywords: [true; 3],
            numbers: vec![NumberSet::new_universal()],
            strings: StringSet { literals: Vec::new(), languages: vec![Language::new_universal()] },
            arrays: vec![Rc::default()],
            objects: vec![Rc::new(objects)],
        }
    }

    /// `false` does not imply that the set has a value: that depends on its children.
    pub fn is_trivially_empty(&self) -> bool {
        self.keywords == [false; 3] && self.estimate_size() == 0
    }

    fn count_alternatives(&self) -> usize {
        self.numbers.len() + self.strings.languages.len() + self.arrays.len() + self.objects.len()
    }

    pub fn estimate_size(&self) -> usize {
        self.count_alternatives()
            + self.strings.literals.len()
            + self
                .numbers
                .iter()
                .map(|set| 4 * set.ranges.len() + 8 * set.divisibility.not_multiple_of.len())
                .sum::<usize>()
    }

    /// Adds the values of `other`. Call [`Self::normalize_set`] after the last.
    pub fn extend(&mut self, other: &Self) {
        self.keywords = std::array::from_fn(|index| self.keywords[index] || other.keywords[index]);
        self.numbers.extend_from_slice(&other.numbers);
        self.strings.literals.extend_from_slice(&other.strings.literals);
        self.strings.languages.extend_from_slice(&other.strings.languages);
        self.arrays.extend_from_slice(&other.arrays);
        self.objects.extend_from_slice(&other.objects);
    }

    pub fn normalize_set(mut self) -> Result<Self, CompileErrorKind> {
        NumberSet::merge_sets(&mut self.numbers);
        self.numbers.iter().try_for_each(|set| set.divisibility.check_size())?;
        self.strings.normalize_set();
        remove_duplicates(&mut self.strings.languages);
        remove_duplicates(&mut self.arrays);
        remove_duplicates(&mut self.objects);
        if self.count_alternatives() > MAX_ALTERNATIVES {
            return Err(CompileErrorKind::TooLarge {
                subject: "the number of alternatives for one value",
                limit: MAX_ALTERNATIVES,
                suggestion: "independent unions, conditions and dependencies multiply, so nest them in separate objects",
            });
        }
        Ok(self)
    }
}

pub fn remove_duplicates<T: std::hash::Hash + Eq>(items: &mut Vec<T>) {
    if items.len() > 1 {
        *items = items.drain(..).collect::<IndexSet<T, foldhash::fast::RandomState>>().into_iter().collect();
    }
}

fn list_pairs<'a, T>(a: &'a [T], b: &'a [T]) -> impl Iterator<Item = (&'a T, &'a T)> {
    a.iter().flat_map(move |first| b.iter().map(move |second| (first, second)))
}

impl TermArena<'_> {
    pub fn intersect_set(&mut self, a: &ValueSet, b: &ValueSet) -> Result<ValueSet, CompileErrorKind> {
        self.budget.consume_steps(
            a.estimate_size() + b.estimate_size() + 8 * a.count_alternatives() * b.count_alternatives(),
        )?;
        let mut intersection = ValueSet {
            keywords: std::array::from_fn(|index| a.keywords[index] && b.keywords[index]),
            numbers: list_pairs(&a.numbers, &b.numbers).filter_map(|(a, b)| a.intersect_set(b)).collect(),
            strings: a.strings.intersect_set(&b.strings, self.budget)?,
            ..ValueSet::default()
        };
        for (a, b) in list_pairs(&a.arrays, &b.arrays) {
            intersection.arrays.extend(self.intersect_arrays(a, b)?.map(Rc::new));
        }
        for (a, b) in list_pairs(&a.objects, &b.objects) {
            intersection.objects.extend(self.intersect_objects(a, b)?.map(Rc::new));
        }
        intersection.normalize_set()
    }

    /// Scalars are subtracted immediately. Arrays and objects only record their exclusions, because most
    /// exclusions are vacuous once the rest of the schema has been applied.
    pub fn subtract_set(&mut self, a: &ValueSet, b: &ValueSet) -> Result<ValueSet, CompileErrorKind> {
        self.budget.consume_steps(
            a.estimate_size() + b.estimate_size() + a.count_alternatives() * b.count_alternatives(),
        )?;
        let mut remainder = ValueSet {
            keywords: std::array::from_fn(|index| a.keywords[index] && !b.keywords[index]),
            numbers: a.numbers.clone(),
            strings: a.strings.subtract_set(&b.strings, self.budget)?,
            arrays: a
                .arrays
                .iter()
                .filter_map(|array| array.add_exclusions(&b.arrays))
                .map(Rc::new)
                .collect(),
            objects: Vec::new(),
        };
        for excluded in &b.numbers {
            self.budget.consume_steps(remainder.estimate_size() * remainder.numbers.len().max(32))?;
            remainder.numbers = remainder.numbers.iter().flat_map(|set| set.subtract_set(excluded)).collect();
        }
        for object in &a.objects {
            remainder.objects.extend(self.exclude_objects(object, &b.objects)?.map(Rc::new));
        }
        remainder.normalize_set()
    }

    /// Whether the sets are provably disjoint.
    pub fn are_disjoint_sets(&mut self, a: &ValueSet, b: &ValueSet) -> bool {
        self.budget
            .consume_steps(
                a.estimate_size() + b.estimate_size() + a.count_alternatives() * b.count_alternatives(),
            )
            .is_ok()
            && (0..3).all(|index| !(a.keywords[index] && b.keywords[index]))
            && list_pairs(&a.numbers, &b.numbers).all(|(a, b)| a.intersect_set(b).is_none())
            && a.strings
                .intersect_set(&b.strings, self.budget)
                .is_ok_and(|intersection| intersection.is_empty())
            && list_pairs(&a.arrays, &b.arrays).all(|(a, b)| self.are_disjoint_arrays(a, b))
            && list_pairs(&a.objects, &b.objects).all(|(a, b)| self.are_disjoint_objects(a, b))
    }
}
