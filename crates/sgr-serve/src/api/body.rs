//! A request's JSON body.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sgr_executor::TokenId;

use super::access_log::RequestLog;
use super::auth::ApiKeyIndex;
use super::error::ApiError;

/// serde_json has the same limit, but its error does not state the value.
const MAX_DEPTH: usize = 127;
const MAX_VALUES: usize = 1_000_000;
/// The approximate memory of a parsed value, however short its text is.
const BYTES_PER_VALUE: usize = 100;

pub struct RequestBody {
    bytes: Bytes,
    pub fields: Map<String, Value>,
    has_duplicate_keys: bool,
    pub log: Arc<RequestLog>,
    pub key_index: ApiKeyIndex,
}

impl RequestBody {
    pub fn new(bytes: Bytes, log: Arc<RequestLog>, key_index: ApiKeyIndex) -> Result<Self, ApiError> {
        let make_error = |message| ApiError::new(StatusCode::BAD_REQUEST, format!("the body {message}"));
        let member_count = check_size(&bytes).map_err(make_error)?;
        let fields: Map<String, Value> = serde_json::from_slice(&bytes)
            .map_err(|error| make_error(format!("is not a JSON object: {error}")))?;
        let has_duplicate_keys =
            member_count != fields.len() + fields.values().map(count_members).sum::<usize>();
        Ok(Self { bytes, fields, has_duplicate_keys, log, key_index })
    }

    /// An approximate upper bound on the memory of the strings, token ids and values that are made from this body.
    pub fn estimate_preprocessed_bytes(&self) -> usize {
        // A string may contain JSON whose punctuation is escaped, so backslashes count too.
        let value_count = self.bytes.iter().filter(|byte| b",[{\\".contains(byte)).count();
        self.bytes.len() * (1 + size_of::<TokenId>()) + value_count.min(MAX_VALUES) * BYTES_PER_VALUE
    }

    /// Deserializes the fields that `T` declares from the parsed object, and skips the others. A body has several
    /// such types, because `#[serde(flatten)]` loses both exact numbers and the path of an invalid field.
    pub fn deserialize_fields<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        if !self.has_duplicate_keys
            && let Ok(fields) = T::deserialize(&self.fields)
        {
            return Ok(fields);
        }
        // Only the text gives an error's line and column and the number in it, and shows a repeated field.
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&self.bytes)).map_err(
            |error| match error.path().iter().next() {
                Some(_) => ApiError::from_invalid_param(error.path(), error.inner()),
                None => ApiError::new(StatusCode::BAD_REQUEST, error.inner()),
            },
        )
    }
}

/// Deserializes the value at `param`, for a field whose type depends on its content.
pub fn deserialize_at_param<T: DeserializeOwned>(param: &str, value: &Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path_suffix = error.path().iter().next().map(|_| format!(".{}", error.path()).replace(".[", "["));
        ApiError::from_invalid_param(format!("{param}{}", path_suffix.unwrap_or_default()), error.inner())
    })
}

/// Counts the members of all objects in `value`.
fn count_members(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(count_members).sum(),
        Value::Object(members) => members.len() + members.values().map(count_members).sum::<usize>(),
        _ => 0,
    }
}

/// Rejects JSON that is too deep or has too many values, before it is parsed. Returns its count of object members.
pub fn check_size(json: &[u8]) -> Result<usize, String> {
    // Punctuation in strings counts too, because some strings contain JSON that is parsed later.
    let value_count = 1 + json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    let (mut depth, mut max_depth, mut bytes) = (0usize, 0, json.iter());
    let mut member_count = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while let Some(b'\\') = bytes.find(|byte| matches!(byte, b'"' | b'\\')) {
                    bytes.next();
                }
            }
            b'[' | b'{' => (depth, max_depth) = (depth + 1, max_depth.max(depth + 1)),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b':' => member_count += 1,
            _ => {}
        }
    }
    if max_depth > MAX_DEPTH {
        return Err(format!("nests {max_depth} levels deep, but the limit is {MAX_DEPTH}"));
    }
    if value_count > MAX_VALUES {
        return Err(format!(
            "has {value_count} JSON values, by its commas and brackets, but the limit is {MAX_VALUES}"
        ));
    }
    Ok(member_count)
}
