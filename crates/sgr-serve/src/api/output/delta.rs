//! An increment of one choice's output. A non-streaming output is the concatenation of its deltas.

use schemars::JsonSchema;
use serde::Serialize;
use sgr_executor::{Logprobs, TokenId};

use crate::api::report::FieldReport;

#[derive(Default)]
pub struct OutputDelta {
    pub index: usize,
    /// The content, which precedes all tool calls.
    pub text: String,
    pub may_call_tools: bool,
    pub tool_calls: Vec<ToolCallDelta>,
    /// Empty unless logprobs were requested.
    pub tokens: Vec<ScoredToken>,
    /// The usage of this delta alone.
    pub usage: Usage,
    /// Set in the last delta.
    pub finish_reason: Option<FinishReason>,
    pub stop_reason: Option<StopReason>,
    pub field_report: Option<Vec<FieldReport>>,
}

pub struct ToolCallDelta {
    pub index: usize,
    /// Set in a tool call's first delta.
    pub header: Option<ToolCallHeader>,
    pub arguments: String,
}

pub struct ToolCallHeader {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Finish")]
pub enum FinishReason {
    /// The output is complete, and satisfies its constraint.
    Stop,
    /// The output reached `max_tokens` or `max_model_len`.
    Length,
    /// The output is complete, and has tool calls that the model chose.
    ToolCalls,
}

impl FinishReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

/// The request's stop string or stop token that ended the output.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum StopReason {
    String(String),
    Token(TokenId),
}

pub struct ScoredToken {
    pub token_id: TokenId,
    /// The token's offset in the choice's text, in characters.
    pub offset: usize,
    /// `None` for the first token of a prompt, which has no logits.
    pub logprobs: Option<Logprobs>,
    pub is_forced: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.completion_tokens += other.completion_tokens;
    }
}

impl OutputDelta {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
            && self.tool_calls.is_empty()
            && self.tokens.is_empty()
            && self.finish_reason.is_none()
    }

    /// This delta's part of the tool call `index`, which must be its last call or the next one.
    pub fn get_or_insert_tool_call(&mut self, index: usize) -> &mut ToolCallDelta {
        if self.tool_calls.last().is_none_or(|last| last.index != index) {
            self.tool_calls.push(ToolCallDelta { index, header: None, arguments: String::new() });
        }
        self.tool_calls.last_mut().expect("a call was just pushed if there was none")
    }

    pub fn append(&mut self, next: OutputDelta) {
        self.text += &next.text;
        for other in next.tool_calls {
            let call = self.get_or_insert_tool_call(other.index);
            call.header = call.header.take().or(other.header);
            call.arguments += &other.arguments;
        }
        self.tokens.extend(next.tokens);
        self.usage += next.usage;
        (self.may_call_tools, self.field_report) = (next.may_call_tools, next.field_report);
        (self.index, self.finish_reason, self.stop_reason) =
            (next.index, next.finish_reason, next.stop_reason);
    }
}
