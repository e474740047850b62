//! The syntax tree that patterns and grammars are parsed into.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange, Look};

use super::{Dfa, determinize};
use crate::budget::Budget;
use crate::error::CompileErrorKind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expr {
    Chars(ClassUnicode),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat { body: Box<Expr>, min: u32, max: Option<u32> },
    Assert(Look),
    Lookahead { body: Box<Expr>, negated: bool },
}

impl Expr {
    /// Limits the nesting depth of groups, which bounds every recursion over the tree.
    pub fn check_nesting(depth: usize) -> Result<(), CompileErrorKind> {
        const LIMIT: usize = 64;
        (depth <= LIMIT).then_some(()).ok_or(CompileErrorKind::TooLarge {
            subject: "the nesting of groups",
            limit: LIMIT,
            suggestion: "flatten them",
        })
    }

    pub fn make_class(ranges: &[(char, char)]) -> ClassUnicode {
        ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
    }

    pub fn into_repetition(self, min: u32, max: Option<u32>) -> Self {
        Self::Repeat { body: Box::new(self), min, max }
    }

    /// The DFA of the strings that match in full.
    pub fn compile_anchored(self, budget: &Budget) -> Result<Dfa, CompileErrorKind> {
        determinize::build_unanchored_dfa(
            &Self::Sequence(vec![Self::Assert(Look::Start), self, Self::Assert(Look::End)]),
            budget,
        )
    }

    pub fn visit_nodes<'a>(&'a self, visitor: &mut impl FnMut(&'a Self)) {
        visitor(self);
        match self {
            Self::Chars(_) | Self::Assert(_) => {}
            Self::Sequence(parts) | Self::Choice(parts) => {
                parts.iter().for_each(|part| part.visit_nodes(visitor))
            }
            Self::Repeat { body, .. } | Self::Lookahead { body, .. } => body.visit_nodes(visitor),
        }
    }
}
