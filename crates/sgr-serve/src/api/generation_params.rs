//! The fields that all generation endpoints share, validated and converted to engine requests.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use sgr_engine::{Request, RequestKind, StopConditions};
use sgr_executor::{MIN_LOGIT_BIAS, SamplingParams, TokenId};
use sgr_grammar::Matcher;

use super::body::RequestBody;
use super::constraint::Constraint;
use super::error::ApiError;
use super::generation::{GenerationInput, Prompt};
use super::stop_params::StopParams;
use crate::model::ServedModel;
use crate::settings::{
    SamplingSettings, UnimplementedField, check_range, deserialize_integer, format_excerpt,
    reject_unimplemented,
};

const MAX_CACHE_SALT_BYTES: usize = 1024;
const MAX_CHOICES_PER_PROMPT: i128 = 128;
const MAX_LOGIT_BIAS: f64 = 100.0;
/// Each bias is applied at every token of every choice.
const MAX_BIASED_TOKENS: usize = 8192;

/// OpenAI and vLLM request fields that would change the result, and so cannot be ignored.
const UNIMPLEMENTED: &[UnimplementedField] = &[
    ("best_of", &["1"]),
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1"]),
    ("typical_p", &["1"]),
    ("repetition_detection", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("logits_processors", &["[]"]),
    ("vllm_xargs", &["{}"]),
    ("prompt_logprobs", &[]),
    ("logprob_token_ids", &["[]"]),
    ("return_token_ids", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("truncate_prompt_tokens", &[]),
    ("prompt_embeds", &[]),
    ("suffix", &[r#""""#]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("web_search_options", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("reasoning_effort", &[r#""none""#]),
    ("thinking_token_budget", &[]),
    ("verbosity", &[r#""medium""#]),
    ("documents", &["[]"]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("previous_response_id", &[]),
    ("moderation", &[]),
    ("kv_transfer_params", &[]),
];

#[derive(Deserialize, JsonSchema)]
pub struct ModelField {
    /// One of the served model's names.
    model: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct CacheSaltField {
    /// Only requests with the same salt share cached prefixes, compiled grammars and draft history.
    cache_salt: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct GenerationFields {
    /// The maximum number of output tokens. It is capped at `max_model_len` minus the prompt's length.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0))]
    max_tokens: Option<i128>,
    /// Like `max_tokens`, and takes precedence over it.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0))]
    max_completion_tokens: Option<i128>,
    /// The Responses API's name for `max_tokens`. It takes precedence over both other fields.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0))]
    max_output_tokens: Option<i128>,
    #[serde(default, deserialize_with = "deserialize_integer")]
    seed: Option<i128>,
    /// The number of choices for each prompt.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 1, max = MAX_CHOICES_PER_PROMPT))]
    n: Option<i128>,
    /// Token ids, each with a bias from -100 to 100.
    logit_bias: Option<Map<String, Value>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Formats tokens in logprobs as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    /// Adds a last chunk with `usage` and no choices.
    include_usage: Option<bool>,
    /// Includes the cumulative usage in every chunk.
    continuous_usage_stats: Option<bool>,
}

/// Waking the handler's task for each token costs more than the host-side work of sampling it.
const UNSTREAMED_TOKEN_BATCH_SIZE: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResponseMode {
    NonStreaming,
    Streaming { include_usage: bool, continuous_usage_stats: bool },
}

pub struct GenerationParams {
    pub response_mode: ResponseMode,
    pub returns_tokens_as_ids: bool,
    pub choices_per_prompt: usize,
    pub stop_params: StopParams,
    pub cache_scope: Option<Arc<str>>,
    sampling_params: SamplingParams,
    logit_bias: Arc<[(TokenId, f32)]>,
    seed: Option<u64>,
    parent_request_id: u32,
    arrival_time: Instant,
    max_tokens: Option<usize>,
}

impl GenerationParams {
    pub fn from_body(body: &RequestBody, model: &ServedModel) -> Result<Self, ApiError> {
        check_model(body, model)?;
        reject_unimplemented(&body.fields, UNIMPLEMENTED)?;
        let fields: GenerationFields = body.deserialize_fields()?;

        let sampling_params = body
            .deserialize_fields::<SamplingSettings>()?
            .merge_with_defaults(model.defaults.sampling_params)?;
        // In vLLM, -1 means no seed.
        let seed =
            check_range("seed", fields.seed, i64::MIN.into()..=u64::MAX.into())?.filter(|&seed| seed != -1);
        let limits = [
            ("max_output_tokens", fields.max_output_tokens),
            ("max_completion_tokens", fields.max_completion_tokens),
            ("max_tokens", fields.max_tokens),
        ];
        let limit = limits.into_iter().find_map(|(name, limit)| Some((name, limit?)));
        let has_echo = body.fields.get("echo") == Some(&Value::Bool(true));
        if let Some((name, limit)) = limit.filter(|&(_, limit)| limit < 0 || (limit == 0 && !has_echo)) {
            return Err(ApiError::from_invalid_param(
                name,
                format!("must be at least 1, or 0 with echo, but is {limit}"),
            ));
        }
        let max_tokens = limit.map(|(_, limit)| usize::try_from(limit).unwrap_or(usize::MAX));
        let (engine_limits, stream_options) =
            (model.engine.get_limits(), fields.stream_options.unwrap_or_default());
        let streaming = ResponseMode::Streaming {
            include_usage: stream_options.include_usage.unwrap_or(false),
            continuous_usage_stats: stream_options.continuous_usage_stats.unwrap_or(false),
        };
        Ok(Self {
            response_mode: if fields.stream == Some(true) { streaming } else { ResponseMode::NonStreaming },
            choices_per_prompt: check_range("n", fields.n, 1..=MAX_CHOICES_PER_PROMPT)?.unwrap_or(1) as usize,
            returns_tokens_as_ids: fields.return_tokens_as_token_ids.unwrap_or(false),
            stop_params: StopParams::from_body(body, engine_limits)?,
            cache_scope: build_cache_scope(body)?,
            sampling_params,
            logit_bias: parse_logit_bias(&fields.logit_bias.unwrap_or_default(), engine_limits.vocab_size)?,
            seed: seed.map(|seed| seed as u64),
            parent_request_id: fastrand::u32(..),
            arrival_time: body.log.arrival_time,
            max_tokens,
        })
    }

    /// As in vLLM, the seed of a choice is `seed + choice_index`.
    pub fn build_engine_request(
        &self,
        input: &GenerationInput,
        prompt: &Prompt,
        constraint: Option<Matcher>,
        choice_index: usize,
        model: &ServedModel,
    ) -> Request {
        let options = input.get_constraint_options();
        let default_max_tokens =
            input.default_max_tokens.min(model.defaults.max_tokens.unwrap_or(usize::MAX));
        let (mut stop_conditions, mut logit_bias) =
            (self.stop_params.conditions.clone(), self.logit_bias.clone());
        if input.constraint.as_ref().is_some_and(Constraint::ignores_stop_conditions) {
            // Stop tokens cannot end such an output, so a logit bias suppresses them.
            let (eos_token_ids, stop_token_ids) =
                (model.tokenizer.vocabulary().eos_token_ids(), stop_conditions.stop_token_ids);
            let stop_token_ids = stop_token_ids.iter().filter(|token| !eos_token_ids.contains(token));
            logit_bias = logit_bias
                .iter()
                .copied()
                .chain(stop_token_ids.map(|&token| (token, MIN_LOGIT_BIAS)))
                .collect();
            stop_conditions = StopConditions::default();
        }
        Request {
            kind: RequestKind::Generate,
            prompt_token_ids: prompt.token_ids.clone(),
            sampling_params: SamplingParams {
                seed: self
                    .seed
                    .map_or_else(|| fastrand::u64(..), |seed| seed.wrapping_add(choice_index as u64)),
                ..self.sampling_params
            },
            logit_bias,
            max_tokens: self.max_tokens.unwrap_or(default_max_tokens),
            constraint,
            stop_conditions,
            top_logprobs: input.top_logprobs.or(options.field_report.then_some(0)),
            returns_mask_diagnostics: options.field_report,
            shortest_completion: None,
            returns_prompt_logprobs: input.echo && input.top_logprobs.is_some(),
            cache_scope: self.cache_scope.clone(),
            parent_request_id: self.parent_request_id,
            // The output processor must see each token promptly to cancel the request at a stop string.
            token_batch_size: if self.response_mode == ResponseMode::NonStreaming
                && self.stop_params.strings.is_empty()
            {
                UNSTREAMED_TOKEN_BATCH_SIZE
            } else {
                1
            },
            arrival_time: self.arrival_time,
        }
    }
}

pub fn check_model(body: &RequestBody, model: &ServedModel) -> Result<(), ApiError> {
    let name = body.deserialize_fields::<ModelField>()?.model;
    let Some(name) = name.filter(|name| !name.is_empty() && !model.names.contains(name)) else {
        return Ok(());
    };
    let message = format!(
        "the model {} does not exist: this server has {:?}",
        format_excerpt(&name.into()),
        model.get_primary_name()
    );
    Err(ApiError::new(StatusCode::NOT_FOUND, message).with_param("model"))
}

/// Cache hits can be timed, so only requests with the same API key and `cache_salt` share cache entries.
pub fn build_cache_scope(body: &RequestBody) -> Result<Option<Arc<str>>, ApiError> {
    match (body.key_index.get(), body.deserialize_fields::<CacheSaltField>()?.cache_salt) {
        (_, Some(salt)) if salt.len() > MAX_CACHE_SALT_BYTES => {
            let message = format!("has {} bytes, but the limit is {MAX_CACHE_SALT_BYTES}", salt.len());
            Err(ApiError::from_invalid_param("cache_salt", message))
        }
        (0, None) => Ok(None),
        (key, None) => Ok(Some(key.to_string().into())),
        (key, Some(salt)) => Ok(Some(format!("{key} {salt}").into())),
    }
}

fn parse_logit_bias(
    entries: &Map<String, Value>,
    vocab_size: usize,
) -> Result<Arc<[(TokenId, f32)]>, ApiError> {
    if entries.len() > MAX_BIASED_TOKENS {
        return Err(ApiError::from_invalid_param(
            "logit_bias",
            format!("has {} tokens, but the limit is {MAX_BIASED_TOKENS}", entries.len()),
        ));
    }
    let parse_entry = |(key, value): (&String, &Value)| {
        // Only the canonical form of an id is accepted, so that no id can appear twice.
        let token = key
            .parse()
            .ok()
            .filter(|&token: &TokenId| (token as usize) < vocab_size && token.to_string() == *key);
        let bias = value.as_f64().filter(|bias| bias.abs() <= MAX_LOGIT_BIAS);
        match (token, bias) {
            (Some(token), Some(bias)) => Ok((token, bias as f32)),
            (None, _) => Err(format!(
                "has the key {}, but keys must be token ids below {vocab_size}",
                format_excerpt(&key.as_str().into())
            )),
            (_, None) => Err(format!(
                "must be from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}, but is {} for token {key}",
                format_excerpt(value)
            )),
        }
    };
    entries
        .iter()
        .map(parse_entry)
        .collect::<Result<_, _>>()
        .map_err(|message| ApiError::from_invalid_param("logit_bias", message))
}
