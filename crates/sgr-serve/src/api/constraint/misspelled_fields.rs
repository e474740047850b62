//! Rejects an unknown field that looks like a constraint, because ignoring it would give unconstrained output.

use serde_json::{Map, Value};

use super::fields::CONSTRAINT_FIELD_NAMES;
use crate::api::error::ApiError;

/// This field only selects one of vLLM's grammar backends.
const IGNORED_FIELD: &str = "guided_decoding_backend";

/// The constraint fields of other servers and client libraries, in lower case and without separators.
const THIRD_PARTY_FIELDS: &[&str] = &[
    "choice",
    "ebnf",
    "extrabody",
    "format",
    "grammar",
    "json",
    "jsonschema",
    "outputformat",
    "regex",
    "responsemodel",
    "responseschema",
    "schema",
    "textformat",
];

pub fn reject_misspelled_fields(fields: &Map<String, Value>) -> Result<(), ApiError> {
    let is_known = |key: &str| CONSTRAINT_FIELD_NAMES.contains(&key) || key == IGNORED_FIELD;
    let is_empty = |value: &Value| value.is_null() || value.as_object().is_some_and(Map::is_empty);
    match fields.iter().find(|(key, value)| !is_known(key) && !is_empty(value) && looks_like_constraint(key))
    {
        Some((key, _)) => {
            let message = format!(
                "unknown field that looks like a constraint: use one of {}",
                CONSTRAINT_FIELD_NAMES.join(", ")
            );
            Err(ApiError::from_invalid_param(key, message))
        }
        None => Ok(()),
    }
}

fn looks_like_constraint(key: &str) -> bool {
    const MAX_EDIT_DISTANCE: usize = 2;
    let normalize_name = |name: &str| name.to_lowercase().replace(|char: char| !char.is_alphanumeric(), "");
    let key = normalize_name(key);
    let is_misspelling = |field: String| {
        key.len().abs_diff(field.len()) <= MAX_EDIT_DISTANCE
            && strsim::osa_distance(&key, &field) <= MAX_EDIT_DISTANCE
    };
    key.starts_with("guided")
        || key.starts_with("structuredoutput")
        || THIRD_PARTY_FIELDS.contains(&key.as_str())
        || CONSTRAINT_FIELD_NAMES.into_iter().map(normalize_name).any(is_misspelling)
}
