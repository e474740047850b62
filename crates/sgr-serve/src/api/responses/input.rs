//! Converts a request's `input` to chat messages.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::api::body::deserialize_at_param;
use crate::api::error::ApiError;
use crate::api::messages::{ChatMessage, MessageContent, build_tool_call, parse_text_content};
use crate::settings::format_excerpt;
use crate::text::Message;

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only provides the schema; the field is parsed manually for better errors")]
#[schemars(rename = "Input")]
pub enum ResponseInput {
    Text(String),
    Items(Vec<InputItem>),
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only provides the schema; the field is parsed manually for better errors")]
pub enum InputItem {
    Message(ChatMessage),
    FunctionCall(FunctionCall),
    Result(FunctionCallOutput),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename = "function_call")]
pub struct FunctionCall {
    call_id: Option<String>,
    name: String,
    arguments: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename = "function_call_output")]
pub struct FunctionCallOutput {
    call_id: Option<String>,
    #[schemars(with = "MessageContent")]
    output: Value,
}

pub fn add_messages(input: Value, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    match input {
        Value::String(text) => messages.push(Message::new("user", text)),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                add_item(&format!("input[{index}]"), item, messages)?;
            }
        }
        other => {
            let message = format!("must be a string or a list of items, but is {}", format_excerpt(&other));
            return Err(ApiError::from_invalid_param("input", message));
        }
    }
    Ok(())
}

fn add_item(param: &str, item: &Value, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => {
            messages.push(deserialize_at_param::<ChatMessage>(param, item)?.into_message(param, item)?)
        }
        "function_call" => {
            let FunctionCall { call_id, name, arguments } = deserialize_at_param(param, item)?;
            // The text and the tool calls of one assistant message are separate items.
            let last_message = messages.pop_if(|last| last.role == "assistant");
            let mut message = last_message.unwrap_or_else(|| Message::new("assistant", ""));
            message.tool_calls.push(build_tool_call(call_id, name, arguments));
            messages.push(message);
        }
        "function_call_output" => {
            let FunctionCallOutput { call_id, output } = deserialize_at_param(param, item)?;
            messages.push(Message {
                tool_call_id: call_id,
                ..Message::new("tool", parse_text_content(&format!("{param}.output"), output)?)
            });
        }
        _ => {
            let implemented = "`message`, `function_call` and `function_call_output`";
            let message =
                format!("only {implemented} are implemented, not {}", format_excerpt(&item["type"]));
            return Err(ApiError::from_invalid_param(format!("{param}.type"), message));
        }
    }
    Ok(())
}
