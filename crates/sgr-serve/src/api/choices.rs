//! The response format of chat and completions: a list of choices, in one body or as server-sent events.

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::error::ApiError;
use super::generation::Generation;
use super::generation_params::ResponseMode;
use super::logprobs::TokenFormatter;
use super::output::{FinishReason, OutputDelta, ScoredToken, StopReason, Usage};
use super::preprocessing::run_blocking;
use super::report::FieldReport;

/// An endpoint's wire format for the content of a choice.
pub trait ChoiceFormat: 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Content: Serialize + JsonSchema + Send;
    type Delta: Serialize + JsonSchema + Send;
    type Logprobs: Serialize + JsonSchema + Send;

    fn format_output(output: &mut OutputDelta) -> Self::Content;

    fn format_delta(delta: &mut OutputDelta) -> Self::Delta;

    /// The delta that starts a choice's stream, if the endpoint has one.
    fn format_first_delta(may_call_tools: bool) -> Option<Self::Delta>;

    fn format_logprobs(tokens: &[ScoredToken], formatter: &TokenFormatter) -> Self::Logprobs;
}

pub type NonStreamingResponse<S> = Envelope<<S as ChoiceFormat>::Content, <S as ChoiceFormat>::Logprobs>;
pub type StreamChunk<S> = Envelope<<S as ChoiceFormat>::Delta, <S as ChoiceFormat>::Logprobs>;

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Envelope<C, L> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    choices: Vec<Choice<C, L>>,
    usage: Option<ChoicesUsage>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Choice<C, L> {
    index: usize,
    #[serde(flatten)]
    content: C,
    logprobs: Option<L>,
    finish_reason: Option<FinishReason>,
    stop_reason: Option<StopReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    field_report: Option<Vec<FieldReport>>,
}

#[derive(Serialize, JsonSchema)]
struct ChoicesUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize, JsonSchema)]
struct PromptDetails {
    /// The number of prompt tokens that were prefix cache hits.
    cached_tokens: usize,
}

impl From<Usage> for ChoicesUsage {
    fn from(Usage { prompt_tokens, cached_tokens, completion_tokens }: Usage) -> Self {
        let total_tokens = prompt_tokens + completion_tokens;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
        }
    }
}

pub async fn build_response<S: ChoiceFormat>(generation: Generation) -> Result<Response, ApiError> {
    let writer = ResponseWriter {
        id: format!("{}{}", S::ID_PREFIX, generation.log.id),
        usage: Usage::default(),
        generation,
    };
    match writer.generation.response_mode {
        ResponseMode::NonStreaming => writer.write_non_streaming::<S>().await,
        ResponseMode::Streaming { include_usage, continuous_usage_stats } => {
            Ok(writer.write_streaming::<S>(include_usage, continuous_usage_stats))
        }
    }
}

struct ResponseWriter {
    id: String,
    usage: Usage,
    generation: Generation,
}

impl ResponseWriter {
    async fn write_non_streaming<S: ChoiceFormat>(mut self) -> Result<Response, ApiError> {
        let outputs = self.generation.collect_outputs().await?;
        let is_large = self.generation.token_formatter.is_some();
        let serialize_response = move || {
            let choices = outputs
                .into_iter()
                .map(|output| self.build_choice::<S, _>(output, S::format_output))
                .collect();
            Json(self.build_envelope(S::OBJECT, choices, true)).into_response()
        };
        if is_large { run_blocking(serialize_response).await } else { Ok(serialize_response()) }
    }

    fn write_streaming<S: ChoiceFormat>(self, include_usage: bool, continuous_usage_stats: bool) -> Response {
        let serialize_chunk = |writer: &Self, choices, has_usage| -> String {
            let chunk: StreamChunk<S> = writer.build_envelope(S::CHUNK_OBJECT, choices, has_usage);
            serde_json::to_string(&chunk).expect("a chunk has only string keys")
        };
        let first_chunks = (0..self.generation.choice_count).filter_map(|index| {
            let choice = Choice {
                index,
                content: S::format_first_delta(self.generation.may_call_tools)?,
                logprobs: None,
                finish_reason: None,
                stop_reason: None,
                field_report: None,
            };
            Some(serialize_chunk(&self, vec![choice], continuous_usage_stats))
        });
        let first_chunks = Vec::from_iter(first_chunks);
        let later_chunks = stream::unfold(Some(self), move |writer| async move {
            let mut writer = writer?;
            match writer.generation.next_delta().await {
                Ok(Some(delta)) => {
                    let choice = writer.build_choice::<S, _>(delta, S::format_delta);
                    Some((serialize_chunk(&writer, vec![choice], continuous_usage_stats), Some(writer)))
                }
                Ok(None) => include_usage.then(|| (serialize_chunk(&writer, vec![], true), None)),
                Err(error) => Some((serde_json::json!(error.to_body()).to_string(), None)),
            }
        });
        let data = stream::iter(first_chunks).chain(later_chunks).chain(stream::iter(["[DONE]".to_owned()]));
        Sse::new(data.map(|data| Ok::<_, !>(Event::default().data(data)))).into_response()
    }

    fn build_choice<S: ChoiceFormat, C>(
        &mut self,
        mut delta: OutputDelta,
        format_content: fn(&mut OutputDelta) -> C,
    ) -> Choice<C, S::Logprobs> {
        self.usage += delta.usage;
        Choice {
            index: delta.index,
            content: format_content(&mut delta),
            logprobs: self
                .generation
                .token_formatter
                .as_ref()
                .map(|formatter| S::format_logprobs(&delta.tokens, formatter)),
            finish_reason: delta.finish_reason,
            stop_reason: delta.stop_reason,
            field_report: delta.field_report,
        }
    }

    fn build_envelope<C, L>(
        &self,
        object: &'static str,
        choices: Vec<Choice<C, L>>,
        has_usage: bool,
    ) -> Envelope<C, L> {
        Envelope {
            id: self.id.clone(),
            object,
            created: self.generation.created_timestamp,
            model: self.generation.model.get_primary_name().to_owned(),
            choices,
            usage: has_usage.then(|| self.usage.into()),
        }
    }
}
