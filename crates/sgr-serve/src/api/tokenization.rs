//! `/tokenize` and `/detokenize`.

use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sgr_executor::TokenId;

use super::body::RequestBody;
use super::error::ApiError;
use super::generation_params::check_model;
use super::messages::{ChatPrompt, parse_chat_messages};
use super::preprocessing::RawRequest;
use super::tools::{ChatTool, ToolConfig};
use crate::model::ServedModel;
use crate::settings::{UnimplementedField, reject_unimplemented};

/// Clients count tokens to find out whether a text fits, so the size limit on a text is that of a context at least
/// this long.
const MIN_TOKEN_LIMIT: usize = 1 << 16;
const MAX_DETOKENIZED_BYTES: usize = 16 << 20;
const UNIMPLEMENTED: &[UnimplementedField] =
    &[("chat_template", &[]), ("continue_final_message", &["false"])];

#[derive(Deserialize, JsonSchema)]
pub struct TokenizeFields {
    /// Raw text, instead of `messages`. Special tokens in it are parsed as special tokens.
    prompt: Option<String>,
    /// Whether the tokenizer adds special tokens to `prompt`. True by default.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Tokenized")]
pub struct TokenizeResponse {
    count: usize,
    max_model_len: usize,
    tokens: Vec<TokenId>,
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct DetokenizeFields {
    tokens: Vec<TokenId>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Detokenized")]
pub struct DetokenizeResponse {
    prompt: String,
}

pub async fn handle_tokenize(raw_request: RawRequest) -> Result<Json<TokenizeResponse>, ApiError> {
    raw_request.run_handler(|body, model| tokenize_body(body, model)).await.map(Json)
}

pub async fn handle_detokenize(raw_request: RawRequest) -> Result<Json<DetokenizeResponse>, ApiError> {
    raw_request.run_handler(|body, model| detokenize_body(body, model)).await.map(Json)
}

fn tokenize_body(body: &RequestBody, model: &ServedModel) -> Result<TokenizeResponse, ApiError> {
    check_model(body, model)?;
    reject_unimplemented(&body.fields, UNIMPLEMENTED)?;
    let fields: TokenizeFields = body.deserialize_fields()?;
    let token_limit = model.engine.get_limits().max_model_len.max(MIN_TOKEN_LIMIT);
    let tokens =
        match (fields.prompt, body.fields.get("messages").is_some_and(|messages| !messages.is_null())) {
            (Some(text), false) => {
                let tokens = model.tokenizer.encode_prompt(
                    &text,
                    fields.add_special_tokens.unwrap_or(true),
                    token_limit,
                );
                tokens.map_err(|error| ApiError::from_invalid_param("prompt", error))?
            }
            (None, true) => {
                let (messages, tools) =
                    (parse_chat_messages(body)?, ToolConfig::from_body::<ChatTool>(body, model)?);
                ChatPrompt::new("messages", messages, tools, body, model)?.encode_tokens(token_limit)?
            }
            _ => return Err(ApiError::from_invalid_param("prompt", "send either this or `messages`")),
        };
    let list_token_names = || tokens.iter().map(|&token| model.tokenizer.get_token_name(token)).collect();
    let token_strs = (fields.return_token_strs == Some(true)).then(list_token_names);
    Ok(TokenizeResponse {
        count: tokens.len(),
        max_model_len: model.engine.get_limits().max_model_len,
        tokens,
        token_strs,
    })
}

fn detokenize_body(body: &RequestBody, model: &ServedModel) -> Result<DetokenizeResponse, ApiError> {
    check_model(body, model)?;
    let (tokens, vocab_size) =
        (body.deserialize_fields::<DetokenizeFields>()?.tokens, model.engine.get_limits().vocab_size);
    let mut bytes = Vec::new();
    for token in tokens {
        if token as usize >= vocab_size {
            return Err(ApiError::from_invalid_param(
                "tokens",
                format!("has {token}, but this model's ids are below {vocab_size}"),
            ));
        }
        bytes.extend_from_slice(&model.tokenizer.get_token_bytes(token));
        if bytes.len() > MAX_DETOKENIZED_BYTES {
            return Err(ApiError::from_invalid_param(
                "tokens",
                format!("their text is over the limit of {MAX_DETOKENIZED_BYTES} bytes"),
            ));
        }
    }
    Ok(DetokenizeResponse { prompt: String::from_utf8_lossy(&bytes).into() })
}
