//! Context-free grammars, in the EBNF dialect of llama.cpp and XGrammar.
//!
//! Each regular part of a grammar becomes one terminal DFA, whose masks are cached like those of a JSON
//! string. An Earley recognizer combines the terminals, so left recursion and ambiguity need no rewriting. A
//! regex or a choice is a grammar with one terminal.

mod earley;
mod lower;
mod parse;
mod rules;

pub use earley::{Chart, Checkpoint, EarleyRecognizer, ParserState};
pub use rules::Rules;

use crate::budget::Budget;
use crate::error::CompileErrorKind;

pub fn compile_ebnf(text: &str, budget: &Budget) -> Result<Rules, CompileErrorKind> {
    lower::lower_rules(parse::parse_rules(text)?, budget)
}
