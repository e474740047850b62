//! A compiled constraint.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;

use crate::automata::{self, Dfa};
use crate::budget::Budget;
use crate::calls::ToolCalls;
use crate::ebnf::{self, Rules};
use crate::error::{CompileError, CompileErrorKind};
use crate::json::{JsonAutomaton, Nodes, Root, Tag, TagSet, WhitespaceDfas};
use crate::options::JsonOptions;
use crate::schema::{self, RootType};

/// A compiled constraint. It is cheap to clone, and independent of the tokenizer.
///
/// Every grammar is **sound**: an output that it accepts satisfies the constraint. And it is **live**: every
/// prefix that it allows can be completed. A constraint for which either cannot be guaranteed is rejected.
#[derive(Clone)]
pub struct Grammar {
    pub(crate) kind: GrammarKind,
    pub(crate) id: u64,
    max_bytes: usize,
}

#[derive(Clone)]
pub(crate) enum GrammarKind {
    Json(Arc<JsonAutomaton>),
    Ebnf(Arc<Rules>),
}

/// A constraint of any kind, for [`Grammar::from_source`].
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// See [`Grammar::json_schema`].
    JsonSchema(&'a Value),
    /// The structures and triggers of [`Grammar::from_structural_tag`].
    StructuralTag(&'a [Structure<'a>], &'a [&'a str]),
    /// See [`Grammar::from_tool_calls`].
    ToolCalls(&'a ToolCalls<'a>),
    /// See [`Grammar::from_regex`].
    Regex(&'a str),
    /// See [`Grammar::from_choices`].
    Choice(&'a [&'a str]),
    /// See [`Grammar::from_ebnf`].
    Ebnf(&'a str),
}

/// A JSON value between two fixed texts, for [`Grammar::from_structural_tag`].
#[derive(Clone, Copy, Debug)]
pub struct Structure<'a> {
    /// The text before the value, which starts with a trigger.
    pub begin: &'a str,
    /// The value's schema.
    pub schema: &'a Value,
    /// The text after the value.
    pub end: &'a str,
}

impl Grammar {
    /// The compile step limit of every constructor except [`Self::from_source`]. Reaching it takes well under
    /// a second.
    pub const MAX_STEPS: usize = 20_000_000;

    /// One JSON value that satisfies a schema of draft 4 to 2020-12, with its keys in declared order.
    pub fn json_schema(schema: &Value, options: &JsonOptions) -> Result<Self, CompileError> {
        Self::from_source(Source::JsonSchema(schema), options, Self::MAX_STEPS)
    }

    /// Free text in which each trigger starts one of the structures. An error's pointer is relative to
    /// `structures`, as in `/0/schema/type`.
    pub fn from_structural_tag(
        structures: &[Structure],
        triggers: &[&str],
        options: &JsonOptions,
    ) -> Result<Self, CompileError> {
        Self::from_source(Source::StructuralTag(structures, triggers), options, Self::MAX_STEPS)
    }

    /// Tool calls whose arguments satisfy their tool's schema. An error's pointer is relative to `calls`, as
    /// in `/tools/0/parameters/type` or `/content/type`.
    pub fn from_tool_calls(calls: &ToolCalls, options: &JsonOptions) -> Result<Self, CompileError> {
        Self::from_source(Source::ToolCalls(calls), options, Self::MAX_STEPS)
    }

    /// A text that an ECMA-262 regular expression matches from start to end.
    pub fn from_regex(pattern: &str) -> Result<Self, CompileError> {
        Self::from_source(Source::Regex(pattern), &JsonOptions::default(), Self::MAX_STEPS)
    }

    /// Exactly one of `texts`, matched literally.
    pub fn from_choices(texts: &[impl AsRef<str>]) -> Result<Self, CompileError> {
        let texts = Vec::from_iter(texts.iter().map(AsRef::as_ref));
        Self::from_source(Source::Choice(&texts), &JsonOptions::default(), Self::MAX_STEPS)
    }

    /// A text derived from the rule `root` of a GBNF-style grammar.
    pub fn from_ebnf(text: &str) -> Result<Self, CompileError> {
        Self::from_source(Source::Ebnf(text), &JsonOptions::default(), Self::MAX_STEPS)
    }

    /// Compiles any constraint, or fails with [`CompileErrorKind::StepLimitExceeded`] after `max_steps`. A
    /// grammar that compiles is the same under every limit. `options` apply to the kinds that contain JSON.
    pub fn from_source(
        source: Source,
        options: &JsonOptions,
        max_steps: usize,
    ) -> Result<Self, CompileError> {
        static NEXT_GRAMMAR_ID: AtomicU64 = AtomicU64::new(0);
        let budget = Budget::with_limit(max_steps);
        let kind = GrammarKind::from_source(source, options, &budget);
        // Some analyses treat an error as "unknown", so an exhausted budget may have surfaced as another
        // error, or not at all.
        if let Err(error_kind) = budget.consume_steps(0) {
            return Err(CompileError {
                pointer: kind.err().and_then(|error| error.pointer),
                kind: error_kind,
            });
        }
        Ok(Self {
            kind: kind?,
            id: NEXT_GRAMMAR_ID.fetch_add(1, Ordering::Relaxed),
            max_bytes: budget.max_bytes(),
        })
    }

    /// An upper bound on its memory usage, excluding a small multiple of the constraint's source text.
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }
}

impl GrammarKind {
    fn from_source(source: Source, options: &JsonOptions, budget: &Budget) -> Result<Self, CompileError> {
        let from_terminal = |dfa| Ok(Self::Ebnf(Arc::new(Rules::from_terminal(dfa, budget)?)));
        let mut nodes = Nodes::default();
        let mut compile_value = |schema| {
            schema::compile_schema(schema, RootType::Any, options.unlisted_properties, &mut nodes, budget)
        };
        let root = match source {
            Source::JsonSchema(schema) => Root::Value(compile_value(schema)?),
            Source::StructuralTag(structures, triggers) => {
                let tags = structures.iter().enumerate().map(|(index, &Structure { begin, schema, end })| {
                    let value = compile_value(schema)
                        .map_err(|error| error.prefix_pointer(format_args!("/{index}/schema")))?;
                    Ok(Tag { begin: begin.into(), value, end: end.into() })
                });
                let tags = tags.collect::<Result<_, CompileError>>()?;
                Root::Tagged(TagSet::from_triggers(tags, triggers, &nodes, budget)?)
            }
            Source::ToolCalls(calls) => Root::Tagged(calls.compile_tags(options, &mut nodes, budget)?),
            Source::Regex(pattern) => return from_terminal(automata::compile_anchored(pattern, budget)?),
            Source::Choice([]) => {
                return Err(CompileErrorKind::Malformed {
                    expected: "at least one choice",
                    found: "none".into(),
                }
                .into());
            }
            Source::Choice(texts) => {
                return from_terminal(Dfa::from_literals(texts.iter().copied(), budget)?);
            }
            Source::Ebnf(text) => return Ok(Self::Ebnf(Arc::new(ebnf::compile_ebnf(text, budget)?))),
        };
        Ok(Self::Json(Arc::new(JsonAutomaton {
            nodes,
            whitespace: WhitespaceDfas::new(&options.whitespace, budget)?,
            root,
        })))
    }
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Grammar").finish_non_exhaustive()
    }
}
