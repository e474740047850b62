//! DFAs over code points, for patterns, formats, whitespace and the terminals of a grammar.
//!
//! The DFAs consume characters rather than bytes, so one table serves every encoding of a character, and a
//! distance in it is a length as JSON Schema defines it.

mod alphabet;
mod determinize;
mod dfa;
mod ecma;
mod expr;
pub mod formats;
mod operations;

pub use alphabet::Alphabet;
pub use dfa::{Dfa, StateId};
pub use expr::Expr;

use crate::budget::Budget;
use crate::error::CompileErrorKind;

/// The strings in which an ECMA-262 pattern matches anywhere.
pub fn compile_unanchored(pattern: &str, budget: &Budget) -> Result<Dfa, CompileErrorKind> {
    determinize::build_unanchored_dfa(&ecma::parse_pattern(pattern, budget)?, budget)
}

/// The strings that an ECMA-262 pattern matches from start to end.
pub fn compile_anchored(pattern: &str, budget: &Budget) -> Result<Dfa, CompileErrorKind> {
    ecma::parse_pattern(pattern, budget)?.compile_anchored(budget)
}
