//! Turns a syntax tree into a [`Dfa`].
//!
//! `regex-automata` builds the Thompson NFA, with one byte for each character class. The subset construction
//! is custom because it also handles lookaheads: each is an empty capture group in the NFA, and a thread that
//! passes one also runs the lookahead's DFA, which must match for the thread to match.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use regex_automata::nfa::thompson::{self, NFA};
use regex_automata::util::look::Look as NfaLook;
use regex_automata::util::primitives::StateID;
use regex_syntax::hir::{self, ClassBytes, ClassBytesRange, ClassUnicode, Hir, Look};

use super::{Alphabet, Dfa, Expr, StateId, ecma};
use crate::budget::Budget;
use crate::error::CompileErrorKind;

const MAX_NFA_BYTES: usize = 8 << 20;

/// The strings in which `expr` matches anywhere.
pub fn build_unanchored_dfa(expr: &Expr, budget: &Budget) -> Result<Dfa, CompileErrorKind> {
    Determinizer::new(expr, budget)?.build_dfa(AdjacentChar::TextBoundary, NFA::start_unanchored)
}

/// The kind of character on one side of a position, as needed by look-around assertions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum AdjacentChar {
    TextBoundary,
    Word,
    Other,
}

/// An unresolved lookahead: an index into `Determinizer::lookahead_dfas`, and the state of that DFA.
type PendingLookahead = (usize, StateId);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Thread {
    state: StateID,
    /// An index into `Determinizer::pending_lists`, where 0 is the empty list.
    pending_lookaheads: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Subset {
    Matched,
    Running { before: AdjacentChar, threads: Vec<Thread> },
}

struct Determinizer<'a> {
    budget: &'a Budget,
    alphabet: Alphabet,
    nfa: NFA,
    has_word_boundary: bool,
    lookaheads: Vec<(&'a Expr, bool)>,
    lookahead_dfas: Vec<Arc<Dfa>>,
    lookahead_dfa_indices: HashMap<(usize, AdjacentChar), usize>,
    pending_lists: IndexSet<Vec<PendingLookahead>>,
    visited: HashSet<Thread>,
}

impl<'a> Determinizer<'a> {
    fn new(expr: &'a Expr, budget: &'a Budget) -> Result<Self, CompileErrorKind> {
        let word = Expr::make_class(ecma::WORD);
        let (mut classes, mut has_word_boundary) = (Vec::new(), false);
        expr.visit_nodes(&mut |part| match part {
            Expr::Chars(class) => classes.push(class),
            Expr::Assert(Look::WordAscii | Look::WordAsciiNegate) => {
                has_word_boundary = true;
                classes.push(&word);
            }
            _ => {}
        });
        let occurrence_count = classes.len();
        classes.sort_unstable_by_key(|class| class.ranges());
        classes.dedup();
        let iter_ranges =
            || classes.iter().flat_map(|class| class.iter()).map(|range| (range.start(), range.end()));
        budget.consume_steps(iter_ranges().count() * classes.len())?;
        let alphabet = Alphabet::new(iter_ranges(), |c| {
            classes.iter().map(|class| class_contains(class, c)).collect::<Vec<_>>()
        });
        if alphabet.len() > 256 {
            let subject = "the number of different characters and classes in this pattern";
            return Err(CompileErrorKind::TooLarge {
                subject,
                limit: 256,
                suggestion: "list whole strings in an enum or a choice",
            });
        }
        budget.consume_steps(occurrence_count * alphabet.len())?;

        let mut lookaheads = Vec::new();
        let hir = to_hir(expr, &alphabet, &mut lookaheads);
        let config = NFA::config().utf8(false).nfa_size_limit(Some(MAX_NFA_BYTES));
        let nfa = NFA::compiler().configure(config).build_from_hir(&hir).map_err(|_| {
            CompileErrorKind::TooLarge {
                subject: "the size in bytes of this pattern's automaton",
                limit: MAX_NFA_BYTES,
                suggestion: "use smaller counted repeats, and maxLength for a length",
            }
        })?;
        budget.consume_steps(4 * nfa.states().len())?;
        Ok(Self {
            budget,
            alphabet,
            nfa,
            has_word_boundary,
            lookaheads,
            lookahead_dfas: Vec::new(),
            lookahead_dfa_indices: HashMap::default(),
            pending_lists: IndexSet::from([Vec::new()]),
            visited: HashSet::default(),
        })
    }

    fn build_dfa(
        mut self,
        before: AdjacentChar,
        start: fn(&NFA) -> StateID,
    ) -> Result<Dfa, CompileErrorKind> {
        let start = self.make_subset(before, vec![Thread { state: start(&self.nfa), pending_lookaheads: 0 }]);
        let (dfa, _) = Dfa::from_reachable_states(
            self.alphabet.clone(),
            start,
            self.budget,
            |subset, representatives, row| {
                let Subset::Running { before, threads } = subset else {
                    row.resize(representatives.len(), Some(Subset::Matched));
                    return Ok(true);
                };
                let before_other = self.compute_epsilon_closure(threads, *before, AdjacentChar::Other)?;
                let before_word = self
                    .has_word_boundary
                    .then(|| self.compute_epsilon_closure(threads, *before, AdjacentChar::Word))
                    .transpose()?;
                for (class, &c) in representatives.iter().enumerate() {
                    let (after, closure_threads) = match &before_word {
                        Some(closure_threads) if c.is_ascii_alphanumeric() || c == '_' => {
                            (AdjacentChar::Word, closure_threads)
                        }
                        _ => (AdjacentChar::Other, &before_other),
                    };
                    self.budget.consume_steps(closure_threads.len())?;
                    let next_threads: Vec<Thread> = closure_threads
                        .iter()
                        .filter_map(|&thread| self.advance_thread(thread, class, c))
                        .collect();
                    row.push((!next_threads.is_empty()).then(|| self.make_subset(after, next_threads)));
                }
                let at_end = self.compute_epsilon_closure(threads, *before, AdjacentChar::TextBoundary)?;
                Ok(at_end.iter().any(|thread| {
                    let pending_lookaheads = &self.pending_lists[thread.pending_lookaheads as usize];
                    self.has_matched(thread)
                        && pending_lookaheads
                            .iter()
                            .all(|&(dfa, state)| self.lookahead_dfas[dfa].is_match_state(state))
                }))
            },
        )?;
        Ok(dfa)
    }

    fn make_subset(&self, before: AdjacentChar, mut threads: Vec<Thread>) -> Subset {
        for thread in &mut threads {
            // The implicit capture group 0 closes just before the match state.
            while let thompson::State::Capture { next, group_index, .. } = self.nfa.state(thread.state)
                && group_index.as_usize() == 0
            {
                thread.state = *next;
            }
        }
        if threads.iter().any(|thread| thread.pending_lookaheads == 0 && self.has_matched(thread)) {
            return Subset::Matched;
        }
        threads.sort_unstable();
        threads.dedup();
        Subset::Running { before, threads }
    }

    fn has_matched(&self, thread: &Thread) -> bool {
        matches!(self.nfa.state(thread.state), thompson::State::Match { .. })
    }

    /// Follows epsilon transitions, and returns the threads that consume a character or have matched.
    fn compute_epsilon_closure(
        &mut self,
        threads: &[Thread],
        before: AdjacentChar,
        after: AdjacentChar,
    ) -> Result<Vec<Thread>, CompileErrorKind> {
        use thompson::State::{BinaryUnion, Capture, Look, Union};
        let (mut pending, mut closure_threads) = (threads.to_vec(), Vec::new());
        self.visited.clear();
        while let Some(thread) = pending.pop() {
            if !self.visited.insert(thread) {
                continue;
            }
            self.budget.consume_steps(1)?;
            let with_state = |state: StateID| Thread { state, ..thread };
            match *self.nfa.state(thread.state) {
                Union { ref alternates } => pending.extend(alternates.iter().copied().map(with_state)),
                BinaryUnion { alt1, alt2 } => pending.extend([with_state(alt1), with_state(alt2)]),
                Look { look, next } => {
                    pending.extend(is_look_satisfied(look, before, after).then(|| with_state(next)))
                }
                Capture { next, group_index, .. } => {
                    pending.push(match group_index.as_usize().checked_sub(1) {
                        Some(lookahead) => self.add_lookahead(with_state(next), lookahead, before)?,
                        None => with_state(next),
                    })
                }
                _ => closure_threads.push(thread),
            }
        }
        Ok(closure_threads)
    }

    fn add_lookahead(
        &mut self,
        thread: Thread,
        lookahead: usize,
        before: AdjacentChar,
    ) -> Result<Thread, CompileErrorKind> {
        let key = (lookahead, before);
        if !self.lookahead_dfa_indices.contains_key(&key) {
            let (body, negated) = self.lookaheads[lookahead];
            let dfa = Determinizer::new(body, self.budget)?.build_dfa(before, NFA::start_anchored)?;
            self.lookahead_dfa_indices.insert(key, self.lookahead_dfas.len());
            self.lookahead_dfas.push(if negated {
                dfa.compute_complement(self.budget)?
            } else {
                Arc::new(dfa)
            });
        }
        let mut pending_lookaheads = self.pending_lists[thread.pending_lookaheads as usize].clone();
        pending_lookaheads.push((self.lookahead_dfa_indices[&key], Dfa::START));
        self.budget.consume_steps(8 * pending_lookaheads.len())?;
        Ok(Thread { pending_lookaheads: self.intern_lookaheads(pending_lookaheads), ..thread })
    }

    fn advance_thread(&mut self, thread: Thread, class: usize, c: char) -> Option<Thread> {
        let state = match self.nfa.state(thread.state) {
            thompson::State::ByteRange { trans } => trans.matches_byte(class as u8).then_some(trans.next)?,
            thompson::State::Sparse(transitions) => transitions.matches_byte(class as u8)?,
            thompson::State::Dense(transitions) => transitions.matches_byte(class as u8)?,
            thompson::State::Match { .. } => thread.state,
            _ => return None,
        };
        if thread.pending_lookaheads == 0 {
            return Some(Thread { state, ..thread });
        }
        let pending_lookaheads = self.pending_lists[thread.pending_lookaheads as usize].iter();
        let advanced = pending_lookaheads
            .map(|&(dfa, state)| Some((dfa, self.lookahead_dfas[dfa].next_state(state, c)?)));
        let advanced = advanced.collect::<Option<_>>()?;
        Some(Thread { state, pending_lookaheads: self.intern_lookaheads(advanced) })
    }

    fn intern_lookaheads(&mut self, mut pending_lookaheads: Vec<PendingLookahead>) -> u32 {
        pending_lookaheads.retain(|&(dfa, state)| !self.lookahead_dfas[dfa].is_universal_state(state));
        pending_lookaheads.sort_unstable();
        pending_lookaheads.dedup();
        self.pending_lists.insert_full(pending_lookaheads).0 as u32
    }
}

fn is_look_satisfied(look: NfaLook, before: AdjacentChar, after: AdjacentChar) -> bool {
    let at_boundary = (before == AdjacentChar::Word) != (after == AdjacentChar::Word);
    match look {
        NfaLook::Start => before == AdjacentChar::TextBoundary,
        NfaLook::End => after == AdjacentChar::TextBoundary,
        NfaLook::WordAscii => at_boundary,
        NfaLook::WordAsciiNegate => !at_boundary,
        _ => unreachable!("the parsers produce no other assertion"),
    }
}

fn class_contains(class: &ClassUnicode, c: char) -> bool {
    let ranges = class.ranges();
    ranges.get(ranges.partition_point(|range| range.end() < c)).is_some_and(|range| range.start() <= c)
}

fn to_hir<'a>(expr: &'a Expr, alphabet: &Alphabet, lookaheads: &mut Vec<(&'a Expr, bool)>) -> Hir {
    let mut convert_all =
        |parts: &'a [Expr]| parts.iter().map(|part| to_hir(part, alphabet, lookaheads)).collect();
    match expr {
        Expr::Chars(class) => {
            let members = alphabet
                .representatives()
                .iter()
                .zip(0..=u8::MAX)
                .filter(|&(&c, _)| class_contains(class, c));
            Hir::class(hir::Class::Bytes(ClassBytes::new(
                members.map(|(_, byte)| ClassBytesRange::new(byte, byte)),
            )))
        }
        Expr::Sequence(parts) => Hir::concat(convert_all(parts)),
        Expr::Choice(parts) => Hir::alternation(convert_all(parts)),
        &Expr::Repeat { ref body, min, max } => {
            let sub = Box::new(to_hir(body, alphabet, lookaheads));
            Hir::repetition(hir::Repetition { min, max, greedy: true, sub })
        }
        Expr::Assert(look) => Hir::look(*look),
        Expr::Lookahead { body, negated } => {
            lookaheads.push((body, *negated));
            Hir::capture(hir::Capture {
                index: lookaheads.len() as u32,
                name: None,
                sub: Box::new(Hir::empty()),
            })
        }
    }
}
