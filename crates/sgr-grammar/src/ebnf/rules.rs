//! A grammar's productions, without the unproductive ones.

use std::sync::Arc;

use crate::automata::Dfa;
use crate::budget::Budget;
use crate::byte_set::ByteSet;
use crate::error::CompileErrorKind;

const INFINITE_COST: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symbol {
    Terminal(u32),
    Rule(u32),
}

/// A position in a production. The next position is the next entry of `Rules::dots`.
#[derive(Clone, Copy)]
pub struct Dot {
    pub rule: u32,
    /// `None` at the end.
    pub next: Option<Symbol>,
    /// The minimum number of characters from here to the end of the production.
    pub cost: u32,
}

pub struct Terminal {
    pub dfa: Arc<Dfa>,
    /// Its FOLLOW set: the bytes that may come after it.
    pub follow_bytes: ByteSet,
}

/// Rule 0 is the root.
pub struct Rules {
    pub(super) dots: Vec<Dot>,
    /// The first dot of each production of each rule.
    pub(super) starts: Vec<Vec<u32>>,
    /// The minimum length of each rule, in characters.
    pub(super) costs: Vec<u32>,
    pub(super) terminals: Vec<Terminal>,
    /// The lead bytes of the characters of all terminals.
    pub(super) grammar_lead_bytes: ByteSet,
}

impl Rules {
    pub fn from_terminal(dfa: Dfa, budget: &Budget) -> Result<Self, CompileErrorKind> {
        Self::new(vec![vec![vec![Symbol::Terminal(0)]]], vec![Arc::new(dfa)], budget)
    }

    pub(super) fn new(
        productions: Vec<Vec<Vec<Symbol>>>,
        terminals: Vec<Arc<Dfa>>,
        budget: &Budget,
    ) -> Result<Self, CompileErrorKind> {
        let mut rules = Self {
            dots: Vec::new(),
            grammar_lead_bytes: terminals
                .iter()
                .fold(ByteSet::EMPTY, |bytes, dfa| bytes | dfa.list_used_lead_bytes()),
            starts: vec![Vec::new(); productions.len()],
            costs: vec![INFINITE_COST; productions.len()],
            terminals: terminals
                .into_iter()
                .map(|dfa| Terminal { dfa, follow_bytes: ByteSet::EMPTY })
                .collect(),
        };
        let list_productions = || {
            productions
                .iter()
                .enumerate()
                .flat_map(|(rule, alternatives)| alternatives.iter().map(move |symbols| (rule, symbols)))
        };
        let mut has_converged = false;
        while !std::mem::replace(&mut has_converged, true) {
            for (rule, symbols) in list_productions().rev().chain(list_productions()) {
                budget.consume_steps(1 + symbols.len())?;
                let cost = rules.sum_costs(symbols);
                has_converged &= cost >= rules.costs[rule];
                rules.costs[rule] = cost.min(rules.costs[rule]);
            }
        }
        if rules.costs[0] == INFINITE_COST {
            return Err(CompileErrorKind::Unsatisfiable);
        }
        for (rule, symbols) in list_productions() {
            let mut cost = rules.sum_costs(symbols);
            if cost != INFINITE_COST {
                rules.starts[rule].push(rules.dots.len() as u32);
                for next in symbols.iter().copied().map(Some).chain([None]) {
                    rules.dots.push(Dot { rule: rule as u32, next, cost });
                    cost -= rules.sum_costs(next.as_slice());
                }
            }
        }
        rules.find_follow_bytes(budget)?;
        Ok(rules)
    }

    fn sum_costs(&self, symbols: &[Symbol]) -> u32 {
        let get_cost = |symbol: &Symbol| match *symbol {
            Symbol::Terminal(index) => self.terminals[index as usize].dfa.get_distance(Dfa::START),
            Symbol::Rule(index) => self.costs[index as usize],
        };
        symbols.iter().map(get_cost).fold(0, u32::saturating_add)
    }

    fn find_follow_bytes(&mut self, budget: &Budget) -> Result<(), CompileErrorKind> {
        let (mut first, mut follow_bytes) =
            (vec![ByteSet::EMPTY; self.costs.len()], vec![ByteSet::EMPTY; self.costs.len()]);
        let mut has_converged = false;
        while !std::mem::replace(&mut has_converged, true) {
            budget.consume_steps(2 * self.dots.len())?;
            let mut extend_set = |set: &mut ByteSet, added_bytes: ByteSet| {
                has_converged &= added_bytes.is_subset(*set);
                *set |= added_bytes;
            };
            // The FIRST set of the production's suffix, computed right to left.
            let mut suffix_first = ByteSet::EMPTY;
            for index in (0..self.dots.len()).rev() {
                let Dot { rule, next, .. } = self.dots[index];
                let Some(symbol) = next else {
                    suffix_first = ByteSet::EMPTY;
                    continue;
                };
                let symbol_follow = if self.dots[index + 1].cost == 0 {
                    suffix_first | follow_bytes[rule as usize]
                } else {
                    suffix_first
                };
                let symbol_first = match symbol {
                    Symbol::Terminal(terminal) => {
                        let terminal = &mut self.terminals[terminal as usize];
                        extend_set(&mut terminal.follow_bytes, symbol_follow);
                        terminal.dfa.list_next_bytes(Dfa::START)
                    }
                    Symbol::Rule(referenced_rule) => {
                        extend_set(&mut follow_bytes[referenced_rule as usize], symbol_follow);
                        first[referenced_rule as usize]
                    }
                };
                suffix_first =
                    if self.sum_costs(&[symbol]) == 0 { suffix_first | symbol_first } else { symbol_first };
                if index == 0 || self.dots[index - 1].next.is_none() {
                    extend_set(&mut first[rule as usize], suffix_first);
                }
            }
        }
        Ok(())
    }
}
