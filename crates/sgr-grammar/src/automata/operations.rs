//! Set operations on automata, and facts about the size of their languages.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;

use super::{Alphabet, Dfa, StateId};
use crate::budget::Budget;
use crate::error::CompileErrorKind;

impl Dfa {
    /// The DFA that matches every string.
    pub fn get_universal() -> Arc<Self> {
        static UNIVERSAL: LazyLock<Arc<Dfa>> = LazyLock::new(|| {
            Arc::new(super::compile_unanchored("", &Budget::new()).expect("the empty pattern is valid"))
        });
        UNIVERSAL.clone()
    }

    /// [`Self::from_reachable_states`] with a transition function over single characters.
    pub fn from_transition_fn<K: std::hash::Hash + Eq + Clone>(
        alphabet: Alphabet,
        start: K,
        budget: &Budget,
        step: impl Fn(&K, char) -> Option<K>,
        is_match: impl Fn(&K) -> bool,
    ) -> Result<(Self, Vec<K>), CompileErrorKind> {
        Self::from_reachable_states(alphabet, start, budget, |key, representatives, row| {
            row.extend(representatives.iter().map(|&c| step(key, c)));
            Ok(is_match(key))
        })
    }

    pub fn from_literals<'a>(
        literals: impl Iterator<Item = &'a str>,
        budget: &Budget,
    ) -> Result<Self, CompileErrorKind> {
        let mut literals: Vec<&str> = literals.collect();
        literals.sort_unstable();
        let alphabet = Alphabet::from_chars(literals.iter().flat_map(|literal| literal.chars()));
        // A state is the range of literals that share their first `depth` bytes.
        let get_next_state = |&(start, end, depth): &(usize, usize, usize), c: char| {
            let get_next_char = |literal: &str| literal[depth..].chars().next();
            let first =
                start + literals[start..end].partition_point(|literal| get_next_char(literal) < Some(c));
            let count = literals[first..end].partition_point(|literal| get_next_char(literal) == Some(c));
            (count > 0).then_some((first, first + count, depth + c.len_utf8()))
        };
        let is_match =
            |&(start, end, depth): &(usize, usize, usize)| start < end && literals[start].len() == depth;
        Ok(Self::from_transition_fn(alphabet, (0, literals.len(), 0), budget, get_next_state, is_match)?.0)
    }

    pub fn intersect_language(
        self: &Arc<Self>,
        other: &Arc<Self>,
        budget: &Budget,
    ) -> Result<Arc<Self>, CompileErrorKind> {
        if self == other || other.is_universal_state(Self::START) {
            return Ok(self.clone());
        }
        if self.is_universal_state(Self::START) {
            return Ok(other.clone());
        }
        let get_next_state =
            |&(a, b): &(StateId, StateId), c| Some((self.next_state(a, c)?, other.next_state(b, c)?));
        let is_match = |&(a, b): &(StateId, StateId)| self.is_match_state(a) && other.is_match_state(b);
        let alphabet = self.alphabet().refine_with(other.alphabet());
        Ok(Arc::new(
            Self::from_transition_fn(alphabet, (Self::START, Self::START), budget, get_next_state, is_match)?
                .0,
        ))
    }

    pub fn subtract_language(&self, other: &Self, budget: &Budget) -> Result<Arc<Self>, CompileErrorKind> {
        type Pair = (StateId, Option<StateId>);
        let get_next_state =
            |&(a, b): &Pair, c| Some((self.next_state(a, c)?, b.and_then(|b| other.next_state(b, c))));
        let is_match = |&(a, b): &Pair| self.is_match_state(a) && !b.is_some_and(|b| other.is_match_state(b));
        let alphabet = self.alphabet().refine_with(other.alphabet());
        Ok(Arc::new(
            Self::from_transition_fn(
                alphabet,
                (Self::START, Some(Self::START)),
                budget,
                get_next_state,
                is_match,
            )?
            .0,
        ))
    }

    pub fn compute_complement(&self, budget: &Budget) -> Result<Arc<Self>, CompileErrorKind> {
        Self::get_universal().subtract_language(self, budget)
    }

    /// The strings of `min` to `max` characters. The count becomes part of the state.
    pub fn restrict_lengths(
        self: &Arc<Self>,
        min: u32,
        max: Option<u32>,
        budget: &Budget,
    ) -> Result<Arc<Self>, CompileErrorKind> {
        if min <= self.get_distance(Self::START) && max.is_none() {
            return Ok(self.clone());
        }
        let get_next_state = |&(state, count): &(StateId, u32), c| match max {
            Some(max) if count >= max => None,
            Some(_) => Some((self.next_state(state, c)?, count + 1)),
            None => Some((self.next_state(state, c)?, min.min(count + 1))),
        };
        let is_match = |&(state, count): &(StateId, u32)| count >= min && self.is_match_state(state);
        Ok(Arc::new(
            Self::from_transition_fn(
                self.alphabet().clone(),
                (Self::START, 0),
                budget,
                get_next_state,
                is_match,
            )?
            .0,
        ))
    }

    fn list_states(&self) -> std::ops::Range<StateId> {
        0..self.state_count() as StateId
    }

    /// Whether every match can be lengthened by exactly one character, and so to any length.
    pub fn can_pad(&self) -> bool {
        let mut match_states = self.list_states().filter(|&state| self.is_match_state(state));
        match_states.all(|state| self.list_transitions(state).any(|(_, target)| self.is_match_state(target)))
    }

    /// Whether every prefix has infinitely many completions.
    pub fn is_unbounded(&self) -> bool {
        self.list_states().all(|state| self.list_transitions(state).next().is_some())
    }

    /// Whether no match is longer than `max` characters.
    pub fn has_max_length(&self, max: u32) -> bool {
        let mut in_degrees = vec![0u32; self.state_count()];
        self.list_states()
            .flat_map(|state| self.list_transitions(state))
            .for_each(|(_, target)| in_degrees[target as usize] += 1);
        // In topological order, which never reaches a state on a cycle.
        let mut longest = vec![0; self.state_count()];
        let mut ready = Vec::from_iter((in_degrees[0] == 0).then_some(Self::START));
        while let Some(state) = ready.pop() {
            for (_, target) in self.list_transitions(state) {
                longest[target as usize] = longest[target as usize].max(longest[state as usize] + 1);
                in_degrees[target as usize] -= 1;
                ready.extend((in_degrees[target as usize] == 0).then_some(target));
            }
        }
        in_degrees.iter().all(|&in_degree| in_degree == 0) && longest.iter().all(|&length| length <= max)
    }

    /// The number of matching strings of `min` to `max` characters, capped at `limit`.
    pub fn count_matches(
        &self,
        min: u32,
        max: u32,
        limit: u32,
        budget: &Budget,
    ) -> Result<u32, CompileErrorKind> {
        let mut class_sizes = vec![0u32; self.alphabet().len()];
        for (range, class) in self.alphabet().list_ranges() {
            let surrogate_count = if range.contains(&0xd800) { 0x800 } else { 0 };
            class_sizes[class] += range.len() as u32 - surrogate_count;
        }
        let mut paths = HashMap::from_iter([(Self::START, 1u32)]);
        let mut total = 0u32;
        for length in 0..=max {
            budget.consume_steps(paths.len() * class_sizes.len())?;
            let mut next_paths = HashMap::<StateId, u32>::default();
            for (&state, &count) in &paths {
                if length >= min && self.is_match_state(state) {
                    total = total.saturating_add(count);
                }
                for (class, target) in self.list_transitions(state) {
                    let sum = next_paths.entry(target).or_default();
                    *sum = sum.saturating_add(count.saturating_mul(class_sizes[class]));
                }
            }
            if total >= limit || next_paths.is_empty() {
                break;
            }
            paths = next_paths;
        }
        Ok(total.min(limit))
    }

    /// One of the shortest matches of a non-empty language, preferring lowercase letters.
    pub fn find_shortest_match(&self) -> String {
        let (mut text, mut state) = (String::new(), Self::START);
        while let Some((c, next)) = ('a'..='z')
            .chain(self.alphabet().representatives().iter().copied())
            .filter_map(|c| Some((c, self.next_state(state, c)?)))
            .find(|&(_, next)| self.get_distance(next) < self.get_distance(state))
        {
            text.push(c);
            state = next;
        }
        text
    }
}
