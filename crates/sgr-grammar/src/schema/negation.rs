//! Eliminates the exclusions of array and object sets, by enumerating the violations of each excluded set.
//!
//! The combinations grow exponentially, so only the `MAX_ALTERNATIVES` cheapest are kept. That generates less
//! than the schema allows, never more.

use std::rc::Rc;

use super::arrays::{ArraySet, Contains};
use super::objects::{KeyRule, ObjectSet, Property, PropertyOrigin};
use super::term::{NameId, TermArena, TermId};
use super::value_set::{CountRange, remove_duplicates};
use crate::automata::Dfa;
use crate::error::CompileErrorKind;

const MAX_ALTERNATIVES: usize = 24;
const MAX_SHARED_RULES: usize = 3;

/// The cost of a violation: a weighted count of the keys that it forces into the output.
type ViolationCost = u32;
const UNLISTED_KEY_COST: ViolationCost = 4;

pub trait SetWithExclusions: Clone + Eq + std::hash::Hash {
    fn excluded_mut(&mut self) -> &mut Vec<Rc<Self>>;
    fn are_disjoint(terms: &mut TermArena, a: &Self, b: &Self) -> bool;
    fn intersect_sets(terms: &mut TermArena, a: &Self, b: &Self) -> Result<Option<Self>, CompileErrorKind>;
    /// Sets that are disjoint from `other`, ignoring the exclusions of `other` itself.
    fn list_violations(
        &self,
        terms: &mut TermArena,
        other: &Self,
    ) -> Result<Vec<(ViolationCost, Self)>, CompileErrorKind>;
}

/// Subsets of `set` that have no exclusions.
pub fn eliminate_exclusions<S: SetWithExclusions>(
    terms: &mut TermArena,
    set: &S,
) -> Result<Vec<S>, CompileErrorKind> {
    let mut alternatives = vec![(0, set.clone())];
    while alternatives.iter_mut().any(|(_, alternative)| !alternative.excluded_mut().is_empty()) {
        let mut candidates = Vec::new();
        for (index, (cost, alternative)) in alternatives.iter_mut().enumerate() {
            let mut overlapping = None;
            while let Some(other) = overlapping.is_none().then(|| alternative.excluded_mut().pop()).flatten()
            {
                overlapping = Some(other).filter(|other| !S::are_disjoint(terms, alternative, other));
            }
            let Some(other) = overlapping else {
                candidates.push((*cost, index, None));
                continue;
            };
            let mut other = Rc::unwrap_or_clone(other);
            let readmitted =
                std::mem::take(other.excluded_mut()).into_iter().map(|set| (0, Rc::unwrap_or_clone(set)));
            let violations = alternative.list_violations(terms, &other)?.into_iter().chain(readmitted);
            candidates.extend(
                violations.map(|(extra_cost, violation)| (*cost + extra_cost, index, Some(violation))),
            );
        }
        terms.budget.consume_steps(8 * candidates.len())?;
        candidates.sort_by_key(|&(cost, ..)| cost);
        let mut next: Vec<(ViolationCost, S)> = Vec::new();
        for (cost, index, violation) in candidates {
            let alternative = match violation {
                Some(violation) => S::intersect_sets(terms, &alternatives[index].1, &violation)?,
                None => Some(alternatives[index].1.clone()),
            };
            let is_new = |alternative: &S| next.iter().all(|(_, earlier)| earlier != alternative);
            next.extend(alternative.filter(is_new).map(|alternative| (cost, alternative)));
            if next.len() == MAX_ALTERNATIVES {
                break;
            }
        }
        alternatives = next;
    }
    Ok(alternatives.into_iter().map(|(_, alternative)| alternative).collect())
}

/// The negation of `right`, unless its intersection with `left` is provably empty.
fn negate_if_satisfiable(terms: &mut TermArena, left: TermId, right: TermId) -> Option<TermId> {
    let negated_right = terms.negate_term(right);
    let difference = terms.intersect_terms(left, negated_right);
    (!terms.is_provably_empty(difference)).then_some(negated_right)
}

/// Representative keys of `rule` that are not in `named`: for each key class that `object` allows, one key,
/// and one that also matches the rules of its other exclusions.
fn generate_fresh_keys(
    terms: &mut TermArena,
    object: &ObjectSet,
    rule: &KeyRule,
    named: &[NameId],
) -> Result<Vec<NameId>, CompileErrorKind> {
    let budget = terms.budget;
    let classes = terms.partition_keys(&object.rules)?;
    if classes.is_empty() {
        return Ok(Vec::new());
    }
    let unnamed = rule.keys.subtract_language(
        &Dfa::from_literals(named.iter().map(|&name| terms.get_name(name)), budget)?,
        budget,
    )?;
    let mut names = Vec::new();
    for class in classes {
        let mut keys = class.keys.intersect_language(&unnamed, budget)?;
        if keys.is_empty() {
            continue;
        }
        names.push(terms.intern_name(&keys.find_shortest_match()));
        for other_rule in object.excluded.iter().flat_map(|other| &other.rules).take(MAX_SHARED_RULES) {
            keys = Some(keys.intersect_language(&other_rule.keys, budget)?)
                .filter(|intersection| !intersection.is_empty())
                .unwrap_or(keys);
        }
        names.push(terms.intern_name(&keys.find_shortest_match()));
    }
    remove_duplicates(&mut names);
    Ok(names)
}

/// Whether every unnamed key that `object` allows is allowed explicitly, and violates `rule`.
fn all_unnamed_keys_violate(
    terms: &mut TermArena,
    object: &ObjectSet,
    rule: &KeyRule,
) -> Result<bool, CompileErrorKind> {
    let classes = terms.partition_keys(&object.rules)?;
    for class in &classes {
        let is_covered = class.origin > PropertyOrigin::Implicit
            && class.keys.subtract_language(&rule.keys, terms.budget)?.is_empty();
        if !is_covered || !terms.are_disjoint(class.value, rule.value) {
            return Ok(false);
        }
    }
    Ok(!classes.is_empty())
}

impl SetWithExclusions for ObjectSet {
    fn excluded_mut(&mut self) -> &mut Vec<Rc<Self>> {
        &mut self.excluded
    }

    fn are_disjoint(terms: &mut TermArena, a: &Self, b: &Self) -> bool {
        terms.are_disjoint_objects(a, b)
    }

    fn intersect_sets(terms: &mut TermArena, a: &Self, b: &Self) -> Result<Option<Self>, CompileErrorKind> {
        terms.intersect_objects(a, b)
    }

    fn list_violations(
        &self,
        terms: &mut TermArena,
        other: &Self,
    ) -> Result<Vec<(ViolationCost, Self)>, CompileErrorKind> {
        let mut names: Vec<_> =
            self.properties.iter().chain(&other.properties).map(|property| property.name).collect();
        remove_duplicates(&mut names);
        terms.budget.consume_steps(names.len() * (4 + names.len() / 16))?;
        let mut sizes: Vec<CountRange> = self.sizes.subtract_set(other.sizes).collect();
        let named_count = names.len();
        for rule in other.rules.iter().filter(|rule| rule.value != TermId::TRUE) {
            if all_unnamed_keys_violate(terms, self, rule)? {
                sizes.push(CountRange::at_least(named_count as u32 + 1));
            }
            let mut unnamed = generate_fresh_keys(terms, self, rule, &names)?;
            names.append(&mut unnamed);
        }

        let compute_cost =
            |sizes: CountRange| if sizes.min as usize > named_count.max(1) { UNLISTED_KEY_COST } else { 0 };
        let mut alternatives: Vec<_> =
            sizes.into_iter().map(|sizes| (compute_cost(sizes), Self { sizes, ..Self::default() })).collect();
        for name in names {
            let (left, right) = (terms.resolve_property(self, name), terms.resolve_property(other, name));
            if right.is_required && !left.is_required {
                alternatives.push((0, Self::from_properties([Property::new_forbidden(name)])));
            }
            if let Some(value) = negate_if_satisfiable(terms, left.value, right.value) {
                let cost = match left.origin {
                    _ if left.is_required => 0,
                    PropertyOrigin::Listed => 1,
                    PropertyOrigin::Explicit | PropertyOrigin::Implicit => UNLISTED_KEY_COST,
                };
                alternatives.push((cost, Self::from_properties([Property::new_required(name, value)])));
            }
        }
        Ok(alternatives)
    }
}

impl SetWithExclusions for ArraySet {
    fn excluded_mut(&mut self) -> &mut Vec<Rc<Self>> {
        &mut self.excluded
    }

    fn are_disjoint(terms: &mut TermArena, a: &Self, b: &Self) -> bool {
        terms.are_disjoint_arrays(a, b)
    }

    fn intersect_sets(terms: &mut TermArena, a: &Self, b: &Self) -> Result<Option<Self>, CompileErrorKind> {
        terms.intersect_arrays(a, b)
    }

    /// An array that violates only `uniqueItems` is not generated.
    fn list_violations(
        &self,
        terms: &mut TermArena,
        other: &Self,
    ) -> Result<Vec<(ViolationCost, Self)>, CompileErrorKind> {
        let with_lengths = |lengths| Self { lengths, ..Self::default() };
        let build_with_contains = |contains| Self { contains: vec![contains], ..Self::default() };
        let mut alternatives: Vec<Self> =
            self.lengths.subtract_set(other.lengths).map(with_lengths).collect();
        let from = self.prefix.len().max(other.prefix.len());
        terms.budget.consume_steps(from * from)?;
        for index in 0..from {
            if let Some(item) = negate_if_satisfiable(terms, self.get_item(index), other.get_item(index)) {
                let prefix = std::iter::repeat_n(TermId::TRUE, index).chain([item]).collect();
                alternatives.push(Self { prefix, ..with_lengths(CountRange::at_least(index as u32 + 1)) });
            }
        }
        alternatives.extend(negate_if_satisfiable(terms, self.rest, other.rest).map(|item| match item {
            TermId::TRUE => with_lengths(CountRange::at_least(from as u32 + 1)),
            _ => build_with_contains(Contains {
                from,
                min_matching: item,
                max_matching: item,
                counts: CountRange::at_least(1),
            }),
        }));
        for &Contains { from, min_matching, max_matching, counts } in &other.contains {
            let swap_counts = |counts| {
                build_with_contains(Contains {
                    from,
                    min_matching: max_matching,
                    max_matching: min_matching,
                    counts,
                })
            };
            alternatives.extend(CountRange::ANY.subtract_set(counts).map(swap_counts));
        }
        Ok(alternatives.into_iter().map(|alternative| (0, alternative)).collect())
    }
}
