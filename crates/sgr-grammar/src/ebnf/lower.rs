//! Lowers parsed rules to productions whose terminals are maximal regular subexpressions.

use std::sync::Arc;

use indexmap::IndexSet;

use super::parse::Pattern;
use super::rules::{Rules, Symbol};
use crate::automata::{Dfa, Expr};
use crate::budget::Budget;
use crate::error::CompileErrorKind;

/// A rule that exceeds this size or depth, after inlining the rules that it references, is not inlined.
const MAX_INLINED_SIZE: usize = 2000;
const MAX_INLINED_DEPTH: usize = 128;

pub fn lower_rules(bodies: Vec<Pattern>, budget: &Budget) -> Result<Rules, CompileErrorKind> {
    let mut bodies: Vec<Pattern> =
        bodies.into_iter().enumerate().map(|(rule, body)| rewrite_recursion_as_loop(rule, body)).collect();
    // A rule is regular once every rule that it references is. Most references point to later rules.
    let mut inlined = vec![None; bodies.len()];
    let mut has_converged = false;
    while !std::mem::replace(&mut has_converged, true) {
        for rule in (0..bodies.len()).rev() {
            let body = std::mem::replace(&mut bodies[rule], Pattern::Rule(rule));
            bodies[rule] = merge_regular(body, &inlined, budget)?;
            if let (Pattern::Regular(expr), None) = (&bodies[rule], &inlined[rule]) {
                inlined[rule] = Some((expr.clone(), measure_size_and_depth(expr)))
                    .filter(|&(_, (size, depth))| size <= MAX_INLINED_SIZE && depth <= MAX_INLINED_DEPTH);
                has_converged &= inlined[rule].is_none();
            }
        }
    }

    let (productions, terminals) = (vec![Vec::new(); bodies.len()], IndexSet::new());
    let mut lowering = Lowering { budget, productions, terminals, reachable_rules: IndexSet::from([0]) };
    let mut processed_count = 0;
    while let Some(&rule) = lowering.reachable_rules.get_index(processed_count) {
        lowering.productions[rule] = lowering.lower_alternatives(&bodies[rule])?;
        processed_count += 1;
    }
    Rules::new(lowering.productions, lowering.terminals.into_iter().collect(), budget)
}

/// Rewrites a right-recursive (`list ::= item list?`) or left-recursive rule as a loop, which is regular.
fn rewrite_recursion_as_loop(rule: usize, body: Pattern) -> Pattern {
    [true, false].into_iter().fold(body, |body, is_right_recursive| {
        match split_recursion(&body, rule, is_right_recursive) {
            (Some(recursive_part), other) => {
                let mut parts =
                    vec![Pattern::Repeat { body: Box::new(recursive_part), min: 0, max: None }, other];
                if !is_right_recursive {
                    parts.reverse();
                }
                Pattern::Sequence(parts)
            }
            (None, _) => body,
        }
    })
}

/// Factors a pattern into `recursive_part rule | other`, or `rule recursive_part | other` unless
/// `is_right_recursive`.
fn split_recursion(pattern: &Pattern, rule: usize, is_right_recursive: bool) -> (Option<Pattern>, Pattern) {
    match pattern {
        Pattern::Rule(referenced_rule) if *referenced_rule == rule => {
            (Some(Pattern::Sequence(Vec::new())), Pattern::Choice(Vec::new()))
        }
        Pattern::Choice(branches) => {
            let (recursive_part, other): (Vec<_>, Vec<_>) =
                branches.iter().map(|branch| split_recursion(branch, rule, is_right_recursive)).unzip();
            let recursive_part: Vec<Pattern> = recursive_part.into_iter().flatten().collect();
            ((!recursive_part.is_empty()).then_some(Pattern::Choice(recursive_part)), Pattern::Choice(other))
        }
        Pattern::Sequence(parts) if !parts.is_empty() => {
            let edge_index = if is_right_recursive { parts.len() - 1 } else { 0 };
            let with_edge =
                |part| Pattern::Sequence([&parts[..edge_index], &[part], &parts[edge_index + 1..]].concat());
            let (recursive_part, other) = split_recursion(&parts[edge_index], rule, is_right_recursive);
            (recursive_part.map(with_edge), with_edge(other))
        }
        &Pattern::Repeat { ref body, min: 0, max: Some(1) } => {
            let (recursive_part, other) = split_recursion(body, rule, is_right_recursive);
            (recursive_part, Pattern::Repeat { body: Box::new(other), min: 0, max: Some(1) })
        }
        _ => (None, pattern.clone()),
    }
}

/// The node count of an expression, with counted repetitions unrolled, and its depth.
fn measure_size_and_depth(expr: &Expr) -> (usize, usize) {
    let (size, depth) = match expr {
        Expr::Sequence(parts) | Expr::Choice(parts) => parts
            .iter()
            .map(measure_size_and_depth)
            .fold((0usize, 0), |total, part| (total.0.saturating_add(part.0), total.1.max(part.1))),
        Expr::Repeat { body, min, max } => {
            let (size, depth) = measure_size_and_depth(body);
            (size.saturating_mul(max.unwrap_or(*min).max(1) as usize), depth)
        }
        _ => (0, 0),
    };
    (size.saturating_add(1), depth + 1)
}

type Inlined = Option<(Expr, (usize, usize))>;

/// Inlines the regular rules, and merges adjacent regular patterns.
fn merge_regular(
    pattern: Pattern,
    inlined: &[Inlined],
    budget: &Budget,
) -> Result<Pattern, CompileErrorKind> {
    budget.consume_steps(1)?;
    let merge_parts =
        |parts: Vec<Pattern>, make_expr: fn(Vec<Expr>) -> Expr, make_pattern: fn(Vec<Pattern>) -> Pattern| {
            let (mut merged, mut run) = (Vec::new(), Vec::new());
            let join_exprs = |mut run: Vec<Expr>| {
                Pattern::Regular(if run.len() == 1 { run.remove(0) } else { make_expr(run) })
            };
            for part in parts {
                match merge_regular(part, inlined, budget)? {
                    Pattern::Regular(expr) => run.push(expr),
                    other => {
                        merged.extend((!run.is_empty()).then(|| join_exprs(std::mem::take(&mut run))));
                        merged.push(other);
                    }
                }
            }
            merged.extend((merged.is_empty() || !run.is_empty()).then(|| join_exprs(run)));
            Ok(if merged.len() == 1 { merged.remove(0) } else { make_pattern(merged) })
        };
    match pattern {
        Pattern::Sequence(parts) => merge_parts(parts, Expr::Sequence, Pattern::Sequence),
        Pattern::Choice(parts) => merge_parts(parts, Expr::Choice, Pattern::Choice),
        Pattern::Repeat { body, min, max } => Ok(match merge_regular(*body, inlined, budget)? {
            Pattern::Regular(expr) => Pattern::Regular(expr.into_repetition(min, max)),
            Pattern::Choice(branches) if min <= 1 && max.is_none() => rewrite_choice_loop(branches, min),
            body => Pattern::Repeat { body: Box::new(body), min, max },
        }),
        Pattern::Rule(rule) => match &inlined[rule] {
            Some((expr, (size, _))) => {
                budget.consume_steps(8 * size).map(|()| Pattern::Regular(expr.clone()))
            }
            None => Ok(pattern),
        },
        Pattern::Regular(_) => Ok(pattern),
    }
}

/// Rewrites `(text | rule)*` as `text* (rule text*)*`, so that a token stays inside one terminal. `min` is 0
/// or 1.
fn rewrite_choice_loop(branches: Vec<Pattern>, min: u32) -> Pattern {
    let build_repeat = |body, min| Pattern::Repeat { body: Box::new(body), min, max: None };
    let (mut regular, mut others) = (Vec::new(), Vec::new());
    for branch in branches {
        match branch {
            Pattern::Regular(expr) => regular.push(expr),
            other => others.push(other),
        }
    }
    if regular.is_empty() {
        return build_repeat(Pattern::Choice(others), min);
    }
    let build_regular_repeat =
        |min| Pattern::Regular(Expr::Choice(regular.clone()).into_repetition(min, None));
    let rule_and_run = Pattern::Sequence(vec![Pattern::Choice(others), build_regular_repeat(0)]);
    let first = if min == 0 {
        build_regular_repeat(0)
    } else {
        Pattern::Choice(vec![build_regular_repeat(1), rule_and_run.clone()])
    };
    Pattern::Sequence(vec![first, build_repeat(rule_and_run, 0)])
}

struct Lowering<'a> {
    budget: &'a Budget,
    /// The alternatives of each rule. Helper rules come after the grammar's own.
    productions: Vec<Vec<Vec<Symbol>>>,
    terminals: IndexSet<Arc<Dfa>>,
    reachable_rules: IndexSet<usize>,
}

impl Lowering<'_> {
    fn lower_alternatives(&mut self, pattern: &Pattern) -> Result<Vec<Vec<Symbol>>, CompileErrorKind> {
        match pattern {
            Pattern::Choice(branches) => branches.iter().map(|branch| self.lower_symbols(branch)).collect(),
            _ => Ok(vec![self.lower_symbols(pattern)?]),
        }
    }

    fn add_helper_rule(&mut self, alternatives: Vec<Vec<Symbol>>) -> Symbol {
        self.productions.push(alternatives);
        Symbol::Rule(self.productions.len() as u32 - 1)
    }

    fn lower_symbols(&mut self, pattern: &Pattern) -> Result<Vec<Symbol>, CompileErrorKind> {
        Ok(match pattern {
            Pattern::Regular(expr) => {
                let dfa = Arc::new(expr.clone().compile_anchored(self.budget)?);
                vec![Symbol::Terminal(self.terminals.insert_full(dfa).0 as u32)]
            }
            &Pattern::Rule(rule) => {
                self.reachable_rules.insert(rule);
                vec![Symbol::Rule(rule as u32)]
            }
            Pattern::Sequence(parts) => {
                parts.iter().map(|part| self.lower_symbols(part)).collect::<Result<Vec<_>, _>>()?.concat()
            }
            Pattern::Choice(_) => {
                let alternatives = self.lower_alternatives(pattern)?;
                vec![self.add_helper_rule(alternatives)]
            }
            &Pattern::Repeat { ref body, min, max } => {
                self.budget.consume_steps(32 * max.unwrap_or(min) as usize)?;
                let alternatives = self.lower_alternatives(body)?;
                let body_symbol = self.add_helper_rule(alternatives);
                // Loops are left-recursive, for which Earley's algorithm is linear.
                let optional_tail =
                    match max {
                        None => Some(self.add_helper_rule(vec![
                            vec![],
                            vec![Symbol::Rule(self.productions.len() as u32), body_symbol],
                        ])),
                        Some(max) => (min..max).fold(None, |tail, _| {
                            Some(self.add_helper_rule(vec![
                                vec![],
                                [body_symbol].into_iter().chain(tail).collect(),
                            ]))
                        }),
                    };
                std::iter::repeat_n(body_symbol, min as usize).chain(optional_tail).collect()
            }
        })
    }
}
