//! Interned Boolean formulas over sets of values, and their expansion into unions.

use std::rc::Rc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::objects::{KeyRule, ObjectSet, PropertyOrigin};
use super::value_set::{ValueSet, remove_duplicates};
use crate::budget::Budget;
use crate::error::CompileErrorKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TermId(u32);

impl TermId {
    pub const TRUE: Self = Self(0);
    pub const FALSE: Self = Self(1);
}

/// An interned property name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NameId(u32);

/// The direction of approximation for a keyword with no single exact meaning. Negation swaps the two, so that
/// the output satisfies the schema under every interpretation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Approximation {
    /// Only values that are certainly valid.
    Under,
    /// Every value that may be valid.
    Over,
}

impl Approximation {
    pub fn flip_direction(self) -> Self {
        if self == Self::Under { Self::Over } else { Self::Under }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Term {
    Set(Rc<ValueSet>),
    /// In the order that their properties are generated.
    All(Rc<[TermId]>),
    Any(Rc<[TermId]>),
    Not(TermId),
    /// The subschema at this address. Its term is in `TermArena::targets`.
    Reference(usize, Approximation),
    /// Every key of an object satisfies the term.
    KeysIn(TermId),
}

#[derive(Clone, Default)]
enum Expansion {
    #[default]
    NotStarted,
    InProgress,
    Done(Rc<ValueSet>),
}

/// Bounds the recursion depth: the nesting of references and combinators that apply to one value.
const MAX_DEPTH: usize = 256;
/// The number of JSON nesting levels that are searched for a proof that two sets are disjoint.
const MAX_PROOF_DEPTH: usize = 3;

/// Contradictions in larger conjunctions are found during expansion instead.
const MAX_COMPARED_PARTS: usize = 32;

pub struct TermArena<'a> {
    pub budget: &'a Budget,
    pub targets: HashMap<TermId, TermId>,
    terms: IndexSet<Term, RandomState>,
    names: IndexSet<Rc<str>, RandomState>,
    expansions: Vec<Expansion>,
    disjoint: HashMap<(TermId, TermId), bool>,
    depth: usize,
    proof_depth: usize,
}

impl<'a> TermArena<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        let sets = [ValueSet::new_universal(), ValueSet::default()];
        Self {
            budget,
            targets: HashMap::default(),
            terms: sets.into_iter().map(|set| Term::Set(Rc::new(set))).collect(),
            names: IndexSet::default(),
            expansions: vec![Expansion::NotStarted; 2],
            disjoint: HashMap::default(),
            depth: 0,
            proof_depth: 0,
        }
    }

    pub fn intern_name(&mut self, text: &str) -> NameId {
        NameId(self.names.get_index_of(text).unwrap_or_else(|| self.names.insert_full(text.into()).0) as u32)
    }

    pub fn get_name(&self, name: NameId) -> &str {
        &self.names[name.0 as usize]
    }

    pub fn get(&self, id: TermId) -> &Term {
        &self.terms[id.0 as usize]
    }

    pub fn intern_term(&mut self, term: Term) -> TermId {
        let index = self.terms.insert_full(term).0;
        self.expansions.resize(self.terms.len(), Expansion::NotStarted);
        TermId(index as u32)
    }

    pub fn intern_set(&mut self, set: ValueSet) -> TermId {
        self.intern_term(Term::Set(Rc::new(set)))
    }

    pub fn negate_term(&mut self, id: TermId) -> TermId {
        match (id, self.get(id)) {
            (TermId::TRUE, _) => TermId::FALSE,
            (TermId::FALSE, _) => TermId::TRUE,
            (_, &Term::Not(inner)) => inner,
            _ => self.intern_term(Term::Not(id)),
        }
    }

    pub fn intersect_terms(&mut self, a: TermId, b: TermId) -> TermId {
        match (a, b) {
            (TermId::TRUE, other) | (other, TermId::TRUE) => other,
            _ => self.intern_conjunction([a, b]),
        }
    }

    pub fn intern_conjunction(&mut self, ids: impl IntoIterator<Item = TermId>) -> TermId {
        let mut parts = Vec::new();
        for id in ids.into_iter().filter(|&id| id != TermId::TRUE) {
            match self.get(id) {
                Term::All(inner) => parts.extend_from_slice(inner),
                _ => parts.push(id),
            }
        }
        remove_duplicates(&mut parts);
        let is_contradicted = |&id: &TermId| match *self.get(id) {
            Term::Not(excluded) => parts.iter().any(|&part| self.is_trivial_implication(part, excluded)),
            _ => id == TermId::FALSE,
        };
        match parts[..] {
            [] => TermId::TRUE,
            [only] => only,
            _ if parts.len() <= MAX_COMPARED_PARTS && parts.iter().any(is_contradicted) => TermId::FALSE,
            _ => self.intern_term(Term::All(parts.into())),
        }
    }

    fn is_trivial_implication(&self, a: TermId, b: TermId) -> bool {
        a == b
            || matches!((self.get(a), self.get(b)), (Term::Reference(a, Approximation::Under), Term::Reference(b, _)) if a == b)
    }

    pub fn intern_disjunction(&mut self, ids: impl IntoIterator<Item = TermId>) -> TermId {
        let mut parts: Vec<TermId> = ids.into_iter().filter(|&id| id != TermId::FALSE).collect();
        remove_duplicates(&mut parts);
        match parts[..] {
            [] => TermId::FALSE,
            [only] => only,
            _ if parts.contains(&TermId::TRUE) => TermId::TRUE,
            _ => self.intern_term(Term::Any(parts.into())),
        }
    }

    /// The values in one of `branches` and in no other branch's entry of `other_branches`. Divide and conquer
    /// keeps the term count low.
    pub fn intern_one_of(&mut self, branches: &[TermId], other_branches: &[TermId]) -> TermId {
        if branches.len() < 2 {
            return self.intern_disjunction(branches.iter().copied());
        }
        let (left, right) = (0..branches.len() / 2, branches.len() / 2..branches.len());
        let halves = [(left.clone(), right.clone()), (right, left)].map(|(own, other)| {
            let inside = self.intern_one_of(&branches[own.clone()], &other_branches[own]);
            let outside = self.intern_disjunction(other_branches[other].iter().copied());
            let outside = self.negate_term(outside);
            self.intersect_terms(inside, outside)
        });
        self.intern_disjunction(halves)
    }

    pub fn expand_term(&mut self, id: TermId) -> Result<Rc<ValueSet>, CompileErrorKind> {
        let slot = id.0 as usize;
        match &self.expansions[slot] {
            Expansion::Done(set) => return Ok(set.clone()),
            Expansion::InProgress => {
                let subject = "a reference cycle that passes through no property or item".into();
                return Err(CompileErrorKind::Unsupported { subject, suggestion: "remove the cycle" });
            }
            Expansion::NotStarted if self.depth >= MAX_DEPTH => {
                let subject = "the chain of references and combinators on one value";
                return Err(CompileErrorKind::TooLarge {
                    subject,
                    limit: MAX_DEPTH,
                    suggestion: "refer to the final target directly",
                });
            }
            Expansion::NotStarted => {}
        }
        self.expansions[slot] = Expansion::InProgress;
        self.depth += 1;
        let result = self.expand_uncached(id);
        self.depth -= 1;
        self.expansions[slot] = result.clone().map_or(Expansion::NotStarted, Expansion::Done);
        result
    }

    fn expand_uncached(&mut self, id: TermId) -> Result<Rc<ValueSet>, CompileErrorKind> {
        self.budget.consume_steps(8)?;
        match self.get(id).clone() {
            Term::Set(set) => Ok(set),
            Term::Reference(..) => self.expand_term(self.targets[&id]),
            Term::All(parts) => self.expand_conjunction(&parts),
            Term::Not(_) => self.expand_conjunction(&[id]),
            Term::Any(parts) => {
                let mut union = ValueSet::default();
                for &part in parts.iter() {
                    let set = self.expand_term(part)?;
                    self.budget.consume_steps(4 * set.estimate_size())?;
                    union.extend(&set);
                }
                Ok(Rc::new(union.normalize_set()?))
            }
            Term::KeysIn(names) => {
                let keys = self.expand_term(names)?.strings.compute_complement(self.budget)?;
                let rules = vec![KeyRule { keys, value: TermId::FALSE, origin: PropertyOrigin::Implicit }];
                Ok(Rc::new(ValueSet::from_object_constraint(ObjectSet { rules, ..ObjectSet::default() })))
            }
        }
    }

    /// Negations are applied last, when the set that they are subtracted from is smallest.
    fn expand_conjunction(&mut self, parts: &[TermId]) -> Result<Rc<ValueSet>, CompileErrorKind> {
        let (mut common, mut excluded) = (None::<Rc<ValueSet>>, Vec::new());
        for &part in parts {
            if let Term::Not(inner) = *self.get(part) {
                excluded.push(inner);
                continue;
            }
            let set = self.expand_term(part)?;
            common = Some(match common {
                Some(common) => Rc::new(self.intersect_set(&common, &set)?),
                None => set,
            });
        }
        let mut common = common.map_or_else(|| self.expand_term(TermId::TRUE), Ok)?;
        let excluded = self.intern_disjunction(excluded);
        if excluded != TermId::FALSE {
            let excluded = self.expand_term(excluded)?;
            common = Rc::new(self.subtract_set(&common, &excluded)?);
        }
        Ok(common)
    }

    /// Whether the terms are provably disjoint. Returning `false` is always safe, so an error returns
    /// `false`.
    pub fn are_disjoint(&mut self, a: TermId, b: TermId) -> bool {
        if a == TermId::FALSE || b == TermId::FALSE {
            return true;
        }
        if let Some(&known) = self.disjoint.get(&(a, b)) {
            return known;
        }
        if self.proof_depth == MAX_PROOF_DEPTH {
            return false;
        }
        self.proof_depth += 1;
        let sets = self.expand_term(a).and_then(|first| Ok((first, self.expand_term(b)?)));
        let proved = sets.as_ref().is_ok_and(|(a, b)| self.are_disjoint_sets(a, b));
        self.proof_depth -= 1;
        if proved || (self.proof_depth == 0 && sets.is_ok()) {
            self.disjoint.insert((a, b), proved);
        }
        proved
    }

    /// Whether the term provably has no value.
    pub fn is_provably_empty(&mut self, id: TermId) -> bool {
        id == TermId::FALSE || self.expand_term(id).is_ok_and(|set| set.is_trivially_empty())
    }
}
