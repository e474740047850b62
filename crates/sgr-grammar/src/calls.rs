//! Tool calls in the format of Qwen2.5 and Hermes.

use serde_json::Value;

use crate::budget::Budget;
use crate::error::{CompileError, CompileErrorKind, quote_excerpt};
use crate::json::{Nodes, Tag, TagLeadIn, TagSet};
use crate::options::JsonOptions;
use crate::schema::{self, RootType};

/// The tool calls that the output may contain, for
/// [`Grammar::from_tool_calls`](crate::Grammar::from_tool_calls).
///
/// A call is [`Self::OPEN`], [`Self::BEFORE_NAME`], a name, [`Self::AFTER_NAME`], an object and
/// [`Self::CLOSE`]. Calls are separated by a newline, and nothing follows the last.
#[derive(Clone, Copy, Debug)]
pub struct ToolCalls<'a> {
    /// At least one tool. Names must be unique.
    pub tools: &'a [Tool<'a>],
    /// Whether there may be more than one call.
    pub parallel: bool,
    /// What the output may contain other than calls.
    pub content: Content<'a>,
}

/// A function that may be called.
#[derive(Clone, Copy, Debug)]
pub struct Tool<'a> {
    /// Must not contain a quote, a backslash or a control character.
    pub name: &'a str,
    /// The schema of its arguments.
    pub parameters: &'a Value,
}

/// What the output may contain other than tool calls.
#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    /// Nothing: a call is required.
    None,
    /// Free text, which calls may follow.
    Text,
    /// One value of this schema, instead of any call.
    Json(&'a Value),
}

impl ToolCalls<'_> {
    /// The tag that begins a call.
    pub const OPEN: &'static str = "<tool_call>";
    /// The text between the opening tag and the name.
    pub const BEFORE_NAME: &'static str = "\n{\"name\": \"";
    /// The text between the name and the arguments.
    pub const AFTER_NAME: &'static str = "\", \"arguments\": ";
    /// The text after the arguments.
    pub const CLOSE: &'static str = "}\n</tool_call>";

    pub(crate) fn compile_tags(
        &self,
        options: &JsonOptions,
        nodes: &mut Nodes,
        budget: &Budget,
    ) -> Result<TagSet, CompileError> {
        let (mut tags, mut names) = (Vec::new(), foldhash::HashSet::default());
        for (index, &Tool { name, parameters }) in self.tools.iter().enumerate() {
            let needs_escapes = name.contains(|c: char| c.is_control() || matches!(c, '"' | '\\'));
            if name.is_empty() || needs_escapes || !names.insert(name) {
                let expected = "a unique name, with no quote, backslash or control character";
                let error =
                    CompileError::from(CompileErrorKind::Malformed { expected, found: quote_excerpt(name) });
                return Err(error.prefix_pointer(format_args!("/tools/{index}/name")));
            }
            let value = schema::compile_schema(
                parameters,
                RootType::Object,
                options.unlisted_properties,
                nodes,
                budget,
            )
            .map_err(|error| error.prefix_pointer(format_args!("/tools/{index}/parameters")))?;
            let begin = [Self::OPEN, Self::BEFORE_NAME, name, Self::AFTER_NAME].concat();
            tags.push(Tag { begin, value, end: Self::CLOSE.into() });
        }
        let (lead_in, untagged_value) = match self.content {
            Content::None => (TagLeadIn::Required(""), None),
            Content::Text => (TagLeadIn::FreeText(&[Self::OPEN]), None),
            Content::Json(schema) => {
                let value =
                    schema::compile_schema(schema, RootType::Any, options.unlisted_properties, nodes, budget);
                (TagLeadIn::Required(""), Some(value.map_err(|error| error.prefix_pointer("/content"))?))
            }
        };
        Ok(TagSet::new(
            tags,
            lead_in,
            self.parallel.then_some(TagLeadIn::Optional("\n")),
            untagged_value,
            nodes,
            budget,
        )?)
    }
}
