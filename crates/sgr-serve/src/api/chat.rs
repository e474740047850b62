//! `/v1/chat/completions`.

use std::mem::take;

use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::RequestBody;
use super::choices::{self, ChoiceFormat};
use super::error::ApiError;
use super::generation::{Endpoint, Generation, GenerationInput};
use super::logprobs::{MAX_TOP_LOGPROBS, SampledLogprob, TokenFormatter};
use super::messages::parse_chat_messages;
use super::output::{OutputDelta, ScoredToken};
use super::tools::{ChatTool, ToolConfig};
use crate::model::ServedModel;
use crate::settings::{UnimplementedField, check_range, deserialize_integer, reject_unimplemented};

const UNIMPLEMENTED: &[UnimplementedField] = &[("echo", &["false"])];

#[derive(Deserialize, JsonSchema)]
pub struct ChatFields {
    /// Returns each token's log-probability.
    logprobs: Option<bool>,
    /// Also returns this many of the most likely tokens at each position.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0, max = MAX_TOP_LOGPROBS))]
    top_logprobs: Option<i128>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChoiceMessage {
    message: AssistantMessage,
}

#[derive(Serialize, JsonSchema)]
struct AssistantMessage {
    role: &'static str,
    /// Null if the output has only tool calls.
    content: Option<String>,
    refusal: (),
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<WireToolCall>,
}

#[derive(Serialize, JsonSchema)]
pub struct MessageDelta {
    delta: Delta,
}

#[derive(Serialize, JsonSchema)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<WireToolCall>,
}

/// In a stream, only a call's first delta has its `id`, `type` and name.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "WireCall")]
struct WireToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    call_type: Option<&'static str>,
    function: CalledFunction,
}

#[derive(Serialize, JsonSchema)]
struct CalledFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprobs {
    content: Vec<SampledLogprob>,
    refusal: (),
}

pub struct Chat;

impl Endpoint for Chat {
    const PROMPT_FIELD: &str = "messages";

    fn parse_body(body: &RequestBody, model: &ServedModel) -> Result<(Self, GenerationInput), ApiError> {
        reject_unimplemented(&body.fields, UNIMPLEMENTED)?;
        let fields: ChatFields = body.deserialize_fields()?;
        let top_logprobs =
            check_range("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        let has_logprobs = fields.logprobs.unwrap_or(false);
        if top_logprobs > 0 && !has_logprobs {
            return Err(ApiError::from_invalid_param("top_logprobs", "needs logprobs to be true"));
        }
        let (messages, tools) = (parse_chat_messages(body)?, ToolConfig::from_body::<ChatTool>(body, model)?);
        let top_logprobs = has_logprobs.then_some(top_logprobs as usize);
        Ok((Self, GenerationInput::from_messages::<Self>(messages, tools, top_logprobs, body, model)?))
    }

    async fn build_response(self, generation: Generation) -> Result<Response, ApiError> {
        choices::build_response::<Self>(generation).await
    }
}

impl ChoiceFormat for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Content = ChoiceMessage;
    type Delta = MessageDelta;
    type Logprobs = ChatLogprobs;

    fn format_output(output: &mut OutputDelta) -> ChoiceMessage {
        let Delta { content, mut tool_calls, .. } = Self::format_delta(output).delta;
        let content = content.or(tool_calls.is_empty().then(String::new));
        tool_calls.iter_mut().for_each(|call| call.index = None);
        ChoiceMessage { message: AssistantMessage { role: "assistant", content, refusal: (), tool_calls } }
    }

    fn format_delta(delta: &mut OutputDelta) -> MessageDelta {
        // Clients concatenate deltas, and an output with only tool calls must end up with null content.
        let content = (!delta.text.is_empty() || !delta.may_call_tools).then(|| take(&mut delta.text));
        let tool_calls = delta.tool_calls.drain(..).map(|call| {
            let (id, name) = call.header.map(|header| (header.id, header.name)).unzip();
            let call_type = id.as_ref().map(|_| "function");
            WireToolCall {
                index: Some(call.index),
                id,
                call_type,
                function: CalledFunction { name, arguments: call.arguments },
            }
        });
        MessageDelta { delta: Delta { role: None, content, tool_calls: tool_calls.collect() } }
    }

    fn format_first_delta(may_call_tools: bool) -> Option<MessageDelta> {
        let delta = Delta {
            role: Some("assistant"),
            content: (!may_call_tools).then(String::new),
            tool_calls: Vec::new(),
        };
        Some(MessageDelta { delta })
    }

    fn format_logprobs(tokens: &[ScoredToken], formatter: &TokenFormatter) -> ChatLogprobs {
        ChatLogprobs { content: formatter.format_logprobs(tokens), refusal: () }
    }
}
