//! The request fields that set stop conditions.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use sgr_engine::{RequestLimits, StopConditions};
use sgr_executor::TokenId;

use super::body::RequestBody;
use super::error::ApiError;
use crate::settings::{check_range, deserialize_integer, format_excerpt};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;

#[derive(Deserialize, JsonSchema)]
pub struct StopFields {
    /// Strings that end the output. They never truncate a JSON value or a `choice` constraint's value.
    #[schemars(with = "Option<StringOrList>")]
    stop: Option<Value>,
    /// Tokens that end the output.
    stop_token_ids: Option<Vec<TokenId>>,
    /// Keeps the stop string or stop token in the output.
    include_stop_str_in_output: Option<bool>,
    /// No stop condition applies until the output has this many tokens.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = 0))]
    min_tokens: Option<i128>,
    /// Continues past the model's EOS tokens.
    ignore_eos: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "Strings")]
enum StringOrList {
    String(String),
    List(Vec<String>),
}

pub struct StopParams {
    pub strings: Arc<[String]>,
    pub includes_stop_string: bool,
    pub conditions: StopConditions,
}

impl StopParams {
    pub fn from_body(
        body: &RequestBody,
        RequestLimits { max_model_len, vocab_size, .. }: RequestLimits,
    ) -> Result<Self, ApiError> {
        let fields: StopFields = body.deserialize_fields()?;
        let stop_token_ids = fields.stop_token_ids.unwrap_or_default();
        if stop_token_ids.len() > MAX_STOP_TOKENS {
            let message = format!("has {} tokens, but the limit is {MAX_STOP_TOKENS}", stop_token_ids.len());
            return Err(ApiError::from_invalid_param("stop_token_ids", message));
        }
        check_range(
            "stop_token_ids",
            stop_token_ids.iter().max().map(|&token| token as usize),
            0..=vocab_size - 1,
        )?;
        let min_tokens =
            check_range("min_tokens", fields.min_tokens, 0..=max_model_len as i128)?.unwrap_or(0);
        Ok(Self {
            strings: fields.stop.as_ref().map(parse_stop_strings).transpose()?.unwrap_or_default().into(),
            includes_stop_string: fields.include_stop_str_in_output.unwrap_or(false),
            conditions: StopConditions {
                stop_token_ids: stop_token_ids.into(),
                min_tokens: min_tokens as usize,
                ignore_eos: fields.ignore_eos.unwrap_or(false),
            },
        })
    }
}

fn parse_stop_strings(stop: &Value) -> Result<Vec<String>, ApiError> {
    let make_error = |message: String| Err(ApiError::from_invalid_param("stop", message));
    let mut strings = match StringOrList::deserialize(stop) {
        Ok(StringOrList::String(string)) => vec![string],
        Ok(StringOrList::List(strings)) => strings,
        Err(_) => {
            return make_error(format!(
                "must be a string or a list of strings, but is {}",
                format_excerpt(stop)
            ));
        }
    };
    strings.retain(|string| !string.is_empty());
    match strings.iter().map(String::len).max() {
        _ if strings.len() > MAX_STOP_STRINGS => {
            make_error(format!("has {} strings, but the limit is {MAX_STOP_STRINGS}", strings.len()))
        }
        Some(byte_count) if byte_count > MAX_STOP_STRING_BYTES => make_error(format!(
            "has a string of {byte_count} bytes, but the limit is {MAX_STOP_STRING_BYTES}"
        )),
        _ => Ok(strings),
    }
}
