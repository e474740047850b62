//! Sets of strings: literals, and regular languages with bounded lengths.

use std::sync::Arc;

use super::value_set::CountRange;
use crate::automata::Dfa;
use crate::budget::Budget;
use crate::error::CompileErrorKind;
use crate::json::StringShape;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct StringSet {
    /// Sorted, without duplicates.
    pub literals: Vec<Arc<str>>,
    pub languages: Vec<Language>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Language {
    pub dfa: Arc<Dfa>,
    pub lengths: CountRange,
}

impl Language {
    pub fn new_universal() -> Self {
        Self { dfa: Dfa::get_universal(), lengths: CountRange::ANY }
    }

    /// `None` if the set is trivially empty.
    pub fn into_non_empty(self) -> Option<Self> {
        let has_no_match = self.dfa.is_empty() || self.dfa.get_distance(Dfa::START) > self.lengths.max;
        (!has_no_match && !self.lengths.is_empty()).then_some(self)
    }

    fn contains(&self, literal: &str) -> bool {
        self.lengths.contains(literal.chars().count() as u32) && self.dfa.is_match(literal)
    }

    fn intersect_set(&self, other: &Self, budget: &Budget) -> Result<Option<Self>, CompileErrorKind> {
        let dfa = self.dfa.intersect_language(&other.dfa, budget)?;
        Ok(Self { dfa, lengths: self.lengths.intersect_set(other.lengths) }.into_non_empty())
    }

    fn subtract_set(&self, other: &Self, budget: &Budget) -> Result<Vec<Self>, CompileErrorKind> {
        if self.intersect_set(other, budget)?.is_none() {
            return Ok(vec![self.clone()]);
        }
        let other_text = Self { dfa: self.dfa.subtract_language(&other.dfa, budget)?, lengths: self.lengths };
        let other_lengths =
            self.lengths.subtract_set(other.lengths).map(|lengths| Self { dfa: self.dfa.clone(), lengths });
        Ok(other_lengths.chain([other_text]).filter_map(Self::into_non_empty).collect())
    }

    /// `None` if it is empty.
    pub fn to_shape(&self, budget: &Budget) -> Result<Option<StringShape>, CompileErrorKind> {
        let CountRange { min, max } = self.lengths;
        // Counting the length outside the DFA is sufficient only if a short match can always be padded.
        let dfa = if self.dfa.can_pad() {
            self.dfa.clone()
        } else {
            self.dfa.restrict_lengths(min, None, budget)?
        };
        Ok(Self { dfa, ..*self }.into_non_empty().map(|language| StringShape::new(language.dfa, min, max)))
    }
}

impl StringSet {
    pub fn is_empty(&self) -> bool {
        self.literals.is_empty() && self.languages.is_empty()
    }

    fn contains(&self, literal: &Arc<str>) -> bool {
        self.literals.binary_search(literal).is_ok()
            || self.languages.iter().any(|language| language.contains(literal))
    }

    pub fn normalize_set(&mut self) {
        self.literals.sort();
        self.literals.dedup();
    }

    pub fn intersect_set(&self, other: &Self, budget: &Budget) -> Result<Self, CompileErrorKind> {
        let left = self.literals.iter().filter(|literal| other.contains(literal));
        let right = other.literals.iter().filter(|literal| self.contains(literal));
        let mut intersection = Self { literals: left.chain(right).cloned().collect(), languages: Vec::new() };
        intersection.normalize_set();
        for left in &self.languages {
            for right in &other.languages {
                intersection.languages.extend(left.intersect_set(right, budget)?);
            }
        }
        Ok(intersection)
    }

    pub fn subtract_set(&self, other: &Self, budget: &Budget) -> Result<Self, CompileErrorKind> {
        let mut languages = Vec::new();
        for language in &self.languages {
            let mut shared = other
                .literals
                .iter()
                .filter(|literal| language.contains(literal))
                .map(|literal| &**literal)
                .peekable();
            let dfa = match shared.peek() {
                Some(_) => language.dfa.subtract_language(&Dfa::from_literals(shared, budget)?, budget)?,
                None => language.dfa.clone(),
            };
            languages.extend(Language { dfa, ..*language }.into_non_empty());
        }
        for right in &other.languages {
            budget.consume_steps(8 * languages.len())?;
            let parts = languages.iter().map(|left| left.subtract_set(right, budget));
            languages = parts.collect::<Result<Vec<_>, _>>()?.concat();
        }
        Ok(Self {
            literals: self.literals.iter().filter(|literal| !other.contains(literal)).cloned().collect(),
            languages,
        })
    }

    /// The automaton of every string that is not in the set.
    pub fn compute_complement(&self, budget: &Budget) -> Result<Arc<Dfa>, CompileErrorKind> {
        let mut complement = Dfa::from_literals(self.literals.iter().map(|literal| &**literal), budget)?
            .compute_complement(budget)?;
        for Language { dfa, lengths } in &self.languages {
            complement = complement.subtract_language(
                &*dfa.restrict_lengths(lengths.min, lengths.get_upper_bound(), budget)?,
                budget,
            )?;
        }
        Ok(complement)
    }
}
