//! `/v1/responses`, with no state kept between requests.

mod events;
mod input;
mod output;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use self::events::ResponseBuilder;
pub use self::events::StreamEvent;
use self::output::EchoedSettings;
pub use self::output::ResponseObject;
use super::body::RequestBody;
use super::error::ApiError;
use super::generation::{Endpoint, Generation, GenerationInput};
use super::generation_params::ResponseMode;
use super::logprobs::MAX_TOP_LOGPROBS;
use super::tools::{ResponsesTool, ToolConfig};
use crate::model::ServedModel;
use crate::settings::{UnimplementedField, check_range, deserialize_integer, reject_unimplemented};
use crate::text::Message;

const INCLUDE_LOGPROBS: &str = "message.output_text.logprobs";
const UNIMPLEMENTED: &[UnimplementedField] = &[
    ("background", &["false"]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("messages", &[]),
    ("previous_input_messages", &["[]"]),
    ("context_management", &["[]"]),
    ("max_tool_calls", &[]),
    ("truncation", &[r#""disabled""#]),
    ("n", &["1"]),
    ("echo", &["false"]),
];
const UNIMPLEMENTED_NESTED: [(&str, &[UnimplementedField]); 2] =
    [("reasoning", &[("effort", &[r#""none""#])]), ("text", &[("verbosity", &[r#""medium""#])])];

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesFields {
    #[schemars(with = "input::ResponseInput")]
    input: Value,
    /// The system message.
    instructions: Option<String>,
    /// `message.output_text.logprobs` returns each token's log-probability.
    include: Option<Vec<String>>,
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0, max = MAX_TOP_LOGPROBS))]
    top_logprobs: Option<i128>,
    /// Its `format` specifies the constraint.
    text: Option<Map<String, Value>>,
    /// Returned unchanged.
    metadata: Option<Map<String, Value>>,
}

pub struct Responses(EchoedSettings);

impl Endpoint for Responses {
    const PROMPT_FIELD: &str = "input";

    fn parse_body(body: &RequestBody, model: &ServedModel) -> Result<(Self, GenerationInput), ApiError> {
        reject_unimplemented(&body.fields, UNIMPLEMENTED)?;
        for (name, unimplemented) in UNIMPLEMENTED_NESTED {
            if let Some(fields) = body.fields.get(name).and_then(Value::as_object) {
                reject_unimplemented(fields, unimplemented)
                    .map_err(|error| ApiError::from_nested_setting(name, error))?;
            }
        }
        let fields: ResponsesFields = body.deserialize_fields()?;
        if let Some(name) = fields
            .text
            .iter()
            .flat_map(Map::keys)
            .find(|name| !["format", "verbosity"].contains(&name.as_str()))
        {
            return Err(ApiError::from_invalid_param(
                format!("text.{name}"),
                "unknown field: a constraint goes in text.format",
            ));
        }
        let top_logprobs =
            check_range("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        let has_logprobs =
            top_logprobs > 0 || fields.include.iter().flatten().any(|name| name == INCLUDE_LOGPROBS);

        let mut messages =
            Vec::from_iter(fields.instructions.as_ref().map(|text| Message::new("system", text)));
        input::add_messages(fields.input, &mut messages)?;
        let (tools, top_logprobs) = (
            ToolConfig::from_body::<ResponsesTool>(body, model)?,
            has_logprobs.then_some(top_logprobs as usize),
        );
        let input = GenerationInput::from_messages::<Self>(messages, tools, top_logprobs, body, model)?;
        Ok((Self(EchoedSettings::new(fields.instructions, fields.metadata, &body.fields)), input))
    }

    async fn build_response(self, mut generation: Generation) -> Result<Response, ApiError> {
        let mut builder = ResponseBuilder::new(ResponseObject::new(&generation, self.0));
        if generation.response_mode == ResponseMode::NonStreaming {
            for output in generation.collect_outputs().await? {
                builder.apply_delta(output, generation.token_formatter.as_ref());
            }
            return Ok(Json(builder.response).into_response());
        }
        let first_events = builder.open_stream();
        let later_events = stream::unfold(Some((generation, builder)), |state| async {
            let (mut generation, mut builder) = state?;
            match generation.next_delta().await.transpose()? {
                Ok(delta) => Some((
                    builder.apply_delta(delta, generation.token_formatter.as_ref()),
                    Some((generation, builder)),
                )),
                Err(error) => Some((builder.fail_response(&error), None)),
            }
        });
        let events = stream::iter([first_events]).chain(later_events).flat_map(stream::iter);
        Ok(Sse::new(events.map(Ok::<sse::Event, !>)).into_response())
    }
}
