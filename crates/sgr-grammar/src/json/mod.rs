//! The pushdown automaton that matches JSON text against a compiled schema.
//!
//! Every parse of a JSON text opens and closes its brackets at the same bytes, so the branches of a union
//! share one stack. Each frame lists the branches that are still viable, and a value that several of them
//! expect is parsed once. Work is therefore additive over nested unions, not multiplicative.

mod arena;
mod array;
mod cached_masks;
mod closing_tokens;
mod containers;
mod distance;
mod inspect;
mod literals;
mod node;
mod number;
mod object;
mod recognizer;
mod scalars;
mod tagged;
mod uniqueness;

use std::sync::{Arc, LazyLock};

pub use arena::{ParserState, StateArena, TokenCheckpoint};
pub use array::{ArrayShape, ItemState, Items};
pub use inspect::Alternatives;
pub use literals::LiteralSet;
pub use node::{KEYWORDS, Node, NodeId, Nodes, StringShape};
pub use number::NumberShape;
pub use object::{AdditionalProperties, Member, ObjectShape, is_non_alphanumeric};
pub use recognizer::JsonRecognizer;
pub use tagged::{Tag, TagLeadIn, TagSet};

use crate::automata::{self, Dfa};
use crate::budget::Budget;
use crate::byte_set::ByteSet;
use crate::error::{CompileErrorKind, quote_excerpt};
use crate::options::Whitespace;

const WHITESPACE: ByteSet = ByteSet::from_bytes(b" \t\r\n");

pub struct JsonAutomaton {
    pub nodes: Nodes,
    pub whitespace: WhitespaceDfas,
    pub root: Root,
}

pub enum Root {
    Value(NodeId),
    Tagged(TagSet),
}

/// The DFAs for the whitespace between two JSON tokens.
pub struct WhitespaceDfas {
    before_colon: Arc<Dfa>,
    other: Arc<Dfa>,
}

impl WhitespaceDfas {
    pub fn new(policy: &Whitespace, budget: &Budget) -> Result<Self, CompileErrorKind> {
        fn compile_builtin(pattern: &str) -> Arc<Dfa> {
            Arc::new(
                automata::compile_anchored(pattern, &Budget::new()).expect("built-in patterns are valid"),
            )
        }
        static INLINE: LazyLock<Arc<Dfa>> = LazyLock::new(|| compile_builtin(r"[ \t]{0,8}"));
        static BOUNDED: LazyLock<Arc<Dfa>> =
            LazyLock::new(|| compile_builtin(r"[ \t]{0,8}(\r?\n[ \t]{0,96})?"));
        static NONE: LazyLock<Arc<Dfa>> = LazyLock::new(|| compile_builtin(""));
        static JSON_WHITESPACE: LazyLock<Arc<Dfa>> = LazyLock::new(|| compile_builtin(r"[ \t\r\n]*"));
        let dfa = match policy {
            Whitespace::Bounded => {
                return Ok(Self { before_colon: INLINE.clone(), other: BOUNDED.clone() });
            }
            Whitespace::None => NONE.clone(),
            Whitespace::Pattern(pattern) => {
                let dfa = JSON_WHITESPACE
                    .intersect_language(&Arc::new(automata::compile_anchored(pattern, budget)?), budget)?;
                let expected =
                    "a whitespace pattern that can match spaces, tabs, newlines or the empty string";
                (!dfa.is_empty())
                    .then_some(dfa)
                    .ok_or_else(|| CompileErrorKind::Malformed { expected, found: quote_excerpt(pattern) })?
            }
        };
        Ok(Self { before_colon: dfa.clone(), other: dfa })
    }
}
