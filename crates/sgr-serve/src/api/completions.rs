//! `/v1/completions`.

use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sgr_engine::RequestError;
use sgr_executor::TokenId;

use super::body::RequestBody;
use super::choices::{self, ChoiceFormat};
use super::constraint::Constraint;
use super::error::ApiError;
use super::generation::{Endpoint, Generation, GenerationInput, MAX_CHOICES, Prompt};
use super::logprobs::{MAX_TOP_LOGPROBS, TokenFormatter};
use super::output::{OutputDelta, ScoredToken};
use crate::model::ServedModel;
use crate::settings::{
    UnimplementedField, check_range, deserialize_integer, format_excerpt, reject_unimplemented,
};

const DEFAULT_MAX_TOKENS: usize = 16;
const UNIMPLEMENTED: &[UnimplementedField] = &[
    ("top_logprobs", &["0"]),
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("chat_template_kwargs", &["{}"]),
    ("add_generation_prompt", &["true"]),
];

#[derive(Deserialize, JsonSchema)]
pub struct CompletionFields {
    #[schemars(with = "PromptInput")]
    prompt: Value,
    /// Returns each token's log-probability, with this many of the most likely tokens.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0, max = MAX_TOP_LOGPROBS))]
    logprobs: Option<i128>,
    /// Begins the output with the prompt.
    echo: Option<bool>,
    /// Whether the tokenizer adds special tokens, such as BOS. True by default.
    add_special_tokens: Option<bool>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only provides the schema; the field is parsed manually for better errors")]
#[schemars(rename = "Prompts")]
enum PromptInput {
    Text(String),
    Tokens(Vec<TokenId>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<TokenId>>),
}

#[derive(Serialize, JsonSchema)]
pub struct CompletionText {
    text: String,
}

#[derive(Serialize, JsonSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

pub struct Completions;

impl Endpoint for Completions {
    const PROMPT_FIELD: &str = "prompt";

    fn parse_body(body: &RequestBody, model: &ServedModel) -> Result<(Self, GenerationInput), ApiError> {
        reject_unimplemented(&body.fields, UNIMPLEMENTED)?;
        let fields: CompletionFields = body.deserialize_fields()?;
        let top_logprobs = check_range("logprobs", fields.logprobs, 0..=MAX_TOP_LOGPROBS)?;
        let encode_one = |prompt, param: &str| {
            encode_prompt(prompt, param, fields.add_special_tokens.unwrap_or(true), model)
        };
        let prompts = match fields.prompt {
            Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => {
                if list.len() > MAX_CHOICES {
                    let message = format!("has {} prompts, but the limit is {MAX_CHOICES}", list.len());
                    return Err(ApiError::from_invalid_param("prompt", message));
                }
                let prompts = list.into_iter().enumerate();
                prompts
                    .map(|(index, prompt)| encode_one(prompt, &format!("prompt[{index}]")))
                    .collect::<Result<_, _>>()?
            }
            prompt => vec![encode_one(prompt, "prompt")?],
        };
        let input = GenerationInput {
            prompts,
            constraint: Constraint::from_body(body, None)?,
            default_max_tokens: DEFAULT_MAX_TOKENS,
            top_logprobs: top_logprobs.map(|count| count as usize),
            echo: fields.echo.unwrap_or(false),
        };
        if input.get_constraint_options().schema_in_prompt {
            return Err(ApiError::from_invalid_param(
                "structured_outputs.schema_in_prompt",
                "needs a system message: use chat, or put the schema in the prompt",
            ));
        }
        Ok((Self, input))
    }

    async fn build_response(self, generation: Generation) -> Result<Response, ApiError> {
        choices::build_response::<Self>(generation).await
    }
}

impl ChoiceFormat for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Content = CompletionText;
    type Delta = CompletionText;
    type Logprobs = CompletionLogprobs;

    fn format_output(output: &mut OutputDelta) -> CompletionText {
        CompletionText { text: std::mem::take(&mut output.text) }
    }

    fn format_delta(delta: &mut OutputDelta) -> CompletionText {
        Self::format_output(delta)
    }

    fn format_first_delta(_: bool) -> Option<CompletionText> {
        None
    }

    fn format_logprobs(tokens: &[ScoredToken], formatter: &TokenFormatter) -> CompletionLogprobs {
        CompletionLogprobs {
            tokens: tokens.iter().map(|scored| formatter.format_token(scored.token_id)).collect(),
            token_logprobs: tokens
                .iter()
                .map(|scored| Some(scored.logprobs.as_ref()?.sampled_logprob))
                .collect(),
            top_logprobs: tokens.iter().map(|scored| format_top_logprobs(scored, formatter)).collect(),
            text_offset: tokens.iter().map(|scored| scored.offset).collect(),
        }
    }
}

/// The top tokens and the sampled one. Among tokens with the same text, the most likely is kept.
fn format_top_logprobs(scored: &ScoredToken, formatter: &TokenFormatter) -> Option<Map<String, Value>> {
    let logprobs = scored.logprobs.as_ref()?;
    let mut top_logprobs = Map::new();
    for &(token, logprob) in
        logprobs.top_logprobs.iter().chain([&(scored.token_id, logprobs.sampled_logprob)])
    {
        top_logprobs.entry(formatter.format_token(token)).or_insert(logprob.into());
    }
    Some(top_logprobs)
}

fn encode_prompt(
    prompt: Value,
    param: &str,
    add_special_tokens: bool,
    model: &ServedModel,
) -> Result<Prompt, ApiError> {
    let make_error = |message: String| ApiError::from_invalid_param(param, message);
    match prompt {
        Value::String(text) => {
            let max_model_len = model.engine.get_limits().max_model_len;
            let token_ids = model
                .tokenizer
                .encode_prompt(&text, add_special_tokens, max_model_len)
                .map_err(|error| make_error(error.to_string()))?;
            // The engine checks this too, but only after all the other prompts are tokenized.
            if token_ids.len() > max_model_len {
                return Err(make_error(
                    RequestError::PromptTooLong { token_count: token_ids.len(), max_model_len }.to_string(),
                ));
            }
            Ok(Prompt { token_ids, text: Some(text) })
        }
        Value::Array(ids) => {
            let parse_token_id = |id| {
                TokenId::deserialize(id)
                    .map_err(|_| make_error(format!("{} is not a token id", format_excerpt(id))))
            };
            Ok(Prompt { token_ids: ids.iter().map(parse_token_id).collect::<Result<_, _>>()?, text: None })
        }
        other => Err(make_error(format!(
            "must be a string or a list of token ids, but is {}",
            format_excerpt(&other)
        ))),
    }
}
