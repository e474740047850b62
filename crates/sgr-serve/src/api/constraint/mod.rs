//! Finds a request's constraint, under any of the field names that clients use, and compiles it.
//!
//! A client that expects constrained output must never get unconstrained output, so a field that looks like a
//! constraint and is not enforced is rejected.

mod cache;
mod fields;
mod misspelled_fields;

use std::sync::Arc;

pub use cache::GrammarCache;
pub use fields::{ConstraintFields, UnlistedPropertiesMode};
use serde::Deserialize;
use serde_json::Value;
use sgr_grammar::{CompileError, Content, Grammar, JsonOptions, Matcher, Source, Structure, Tool, ToolCalls};

use super::body::RequestBody;
use super::error::ApiError;
use super::preprocessing::{CompileBudget, GrammarJobError};
use super::tools::CallableTools;
use crate::model::ServedModel;

pub struct Constraint {
    /// The request field that specified it.
    param: &'static str,
    kind: ConstraintKind,
    json_options: JsonOptions,
    pub options: ConstraintOptions,
}

/// The options of a constraint that do not affect its grammar.
#[derive(Clone, Copy, Default)]
pub struct ConstraintOptions {
    pub field_report: bool,
    pub closes_at_length_limit: bool,
    pub schema_in_prompt: bool,
}

/// Its serialized form is part of the grammar cache key.
#[derive(serde::Serialize)]
enum ConstraintKind {
    Schema(Value),
    StructuralTag(StructuralTag),
    Regex(String),
    Choice(Vec<String>),
    Ebnf(String),
    /// Tool calls, or else content: JSON that follows the schema `content`, or free text if that is `None`.
    ToolCalls {
        callable_tools: CallableTools,
        content: Option<Value>,
    },
}

#[derive(Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields, expecting = "an object with `structures` and `triggers`")]
struct StructuralTag {
    #[serde(rename = "type", skip_serializing)]
    _kind: Option<StructuralTagType>,
    structures: Vec<WireStructure>,
    triggers: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum StructuralTagType {
    StructuralTag,
}

#[derive(Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields, expecting = "an object with `begin`, `schema` and `end`")]
struct WireStructure {
    begin: String,
    schema: Value,
    end: String,
}

impl Constraint {
    pub fn from_body(
        body: &RequestBody,
        callable_tools: Option<CallableTools>,
    ) -> Result<Option<Self>, ApiError> {
        misspelled_fields::reject_misspelled_fields(&body.fields)?;
        body.deserialize_fields::<ConstraintFields>()?.into_constraint(callable_tools)
    }

    /// Whether the output is a value that a stop condition could corrupt: `12` may be a prefix of `125`.
    pub fn ignores_stop_conditions(&self) -> bool {
        match &self.kind {
            ConstraintKind::Schema(_) | ConstraintKind::Choice(_) => true,
            ConstraintKind::ToolCalls { callable_tools, content } => {
                callable_tools.is_required || content.is_some()
            }
            ConstraintKind::StructuralTag(_) | ConstraintKind::Regex(_) | ConstraintKind::Ebnf(_) => false,
        }
    }

    pub fn get_callable_tools(&self) -> Option<&CallableTools> {
        if let ConstraintKind::ToolCalls { callable_tools, .. } = &self.kind {
            Some(callable_tools)
        } else {
            None
        }
    }

    /// The schema of an output without tool calls.
    pub fn get_content_schema(&self) -> Option<&Value> {
        match &self.kind {
            ConstraintKind::Schema(schema) => Some(schema),
            ConstraintKind::ToolCalls { callable_tools, content } if !callable_tools.is_required => {
                content.as_ref()
            }
            _ => None,
        }
    }

    /// Blocks the thread if the constraint is not in the grammar cache.
    pub fn build_matcher(
        &self,
        model: &ServedModel,
        cache_scope: Option<Arc<str>>,
        budget: CompileBudget,
    ) -> Result<Matcher, GrammarJobError> {
        let grammar = model.grammar_cache.get_or_compile(self, cache_scope, budget)?;
        Ok(Matcher::new(&grammar, &model.mask_cache))
    }

    fn compile_grammar(&self, max_steps: usize) -> Result<Grammar, CompileError> {
        let compile_source = |source: Source| Grammar::from_source(source, &self.json_options, max_steps);
        match &self.kind {
            ConstraintKind::Schema(schema) => compile_source(Source::JsonSchema(schema)),
            ConstraintKind::StructuralTag(StructuralTag { structures, triggers, .. }) => {
                let structures = structures.iter().map(|WireStructure { begin, schema, end }| Structure {
                    begin,
                    schema,
                    end,
                });
                let triggers = Vec::from_iter(triggers.iter().map(String::as_str));
                compile_source(Source::StructuralTag(&Vec::from_iter(structures), &triggers))
            }
            ConstraintKind::Regex(pattern) => compile_source(Source::Regex(pattern)),
            ConstraintKind::Choice(texts) => {
                compile_source(Source::Choice(&Vec::from_iter(texts.iter().map(String::as_str))))
            }
            ConstraintKind::Ebnf(text) => compile_source(Source::Ebnf(text)),
            ConstraintKind::ToolCalls { callable_tools, content } => {
                let tools = Vec::from_iter(
                    callable_tools
                        .tools
                        .iter()
                        .map(|tool| Tool { name: &tool.name, parameters: &tool.parameters }),
                );
                let content = if callable_tools.is_required {
                    Content::None
                } else {
                    content.as_ref().map_or(Content::Text, Content::Json)
                };
                compile_source(Source::ToolCalls(&ToolCalls {
                    tools: &tools,
                    parallel: callable_tools.is_parallel,
                    content,
                }))
            }
        }
    }

    /// Maps a compile error to the request field that caused it, and to a pointer within that field.
    fn locate_error(&self, error: CompileError) -> ApiError {
        let (Some(pointer), ConstraintKind::ToolCalls { callable_tools, .. }) = (&error.pointer, &self.kind)
        else {
            let is_in_structure =
                error.pointer.is_some() && matches!(self.kind, ConstraintKind::StructuralTag(_));
            return ApiError::from_compile_error(
                self.param,
                if is_in_structure { error.prefix_pointer("/structures") } else { error },
            );
        };
        let tool_location = callable_tools.tools.iter().enumerate().find_map(|(index, tool)| {
            let tool_path = pointer.strip_prefix(&format!("/tools/{index}/"))?;
            let schema_pointer = tool_path.strip_prefix("parameters");
            Some((
                format!("{}.{}", tool.param, if schema_pointer.is_some() { "parameters" } else { tool_path }),
                schema_pointer,
            ))
        });
        let (param, pointer) =
            tool_location.unwrap_or((self.param.to_owned(), pointer.strip_prefix("/content")));
        ApiError::from_compile_error(param, CompileError { pointer: pointer.map(str::to_owned), ..error })
    }
}
