//! The response object and its items.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::api::generation::Generation;
use crate::api::logprobs::SampledLogprob;
use crate::api::output::Usage;
use crate::api::report::FieldReport;

#[derive(Serialize, JsonSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    pub(super) status: ResponseStatus,
    pub(super) incomplete_details: Option<IncompleteDetails>,
    pub(super) error: Option<ResponseError>,
    pub(super) output: Vec<OutputItem>,
    pub(super) usage: Option<ResponseUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) field_report: Option<Vec<FieldReport>>,
    #[serde(flatten)]
    settings: EchoedSettings,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Status")]
pub enum ResponseStatus {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Incomplete")]
pub struct IncompleteDetails {
    pub reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Fault")]
pub struct ResponseError {
    pub code: &'static str,
    pub message: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem {
    Message { id: String, status: ResponseStatus, role: &'static str, content: Vec<OutputText> },
    FunctionCall { id: String, status: ResponseStatus, call_id: String, name: String, arguments: String },
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(tag = "type", rename = "output_text")]
pub struct OutputText {
    pub text: String,
    annotations: [(); 0],
    pub logprobs: Vec<SampledLogprob>,
}

#[derive(Serialize, JsonSchema)]
pub struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    cached_tokens: usize,
    /// Always 0: caching is automatic, and writes are not counted separately.
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

/// The request's settings, which the response echoes.
#[derive(Serialize, JsonSchema)]
pub struct EchoedSettings {
    instructions: Option<String>,
    metadata: Map<String, Value>,
    max_output_tokens: Value,
    temperature: Value,
    top_p: Value,
    text: Value,
    tools: Value,
    tool_choice: Value,
    parallel_tool_calls: Value,
    store: bool,
}

impl EchoedSettings {
    pub fn new(
        instructions: Option<String>,
        metadata: Option<Map<String, Value>>,
        fields: &Map<String, Value>,
    ) -> Self {
        let get_field_or =
            |name, default| fields.get(name).filter(|value| !value.is_null()).cloned().unwrap_or(default);
        Self {
            instructions,
            metadata: metadata.unwrap_or_default(),
            max_output_tokens: get_field_or("max_output_tokens", Value::Null),
            temperature: get_field_or("temperature", Value::Null),
            top_p: get_field_or("top_p", Value::Null),
            text: get_field_or("text", json!({"format": {"type": "text"}})),
            tools: get_field_or("tools", json!([])),
            tool_choice: get_field_or("tool_choice", "auto".into()),
            parallel_tool_calls: get_field_or("parallel_tool_calls", true.into()),
            store: false,
        }
    }
}

impl ResponseObject {
    pub fn new(generation: &Generation, settings: EchoedSettings) -> Self {
        Self {
            id: format!("resp_{}", generation.log.id),
            object: "response",
            created_at: generation.created_timestamp,
            model: generation.model.get_primary_name().to_owned(),
            status: ResponseStatus::InProgress,
            incomplete_details: None,
            error: None,
            output: Vec::new(),
            usage: None,
            field_report: None,
            settings,
        }
    }
}

impl From<Usage> for ResponseUsage {
    fn from(Usage { prompt_tokens, cached_tokens, completion_tokens }: Usage) -> Self {
        Self {
            input_tokens: prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens, cache_write_tokens: 0 },
            output_tokens: completion_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: 0 },
            total_tokens: prompt_tokens + completion_tokens,
        }
    }
}
