//! Sampling settings and their ranges, which are the same in a request and in `generation_config.json`.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use sgr_executor::SamplingParams;

/// A lower temperature means greedy sampling, because dividing by it could overflow.
const MIN_TEMPERATURE: f32 = 1e-5;

#[derive(Debug, thiserror::Error)]
#[error("{name} {message}")]
pub struct SettingError {
    pub name: &'static str,
    message: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
pub struct SamplingSettings {
    /// 0 selects greedy sampling.
    #[schemars(range(min = 0, max = 2))]
    temperature: Option<f64>,
    /// 0 and -1 keep every token.
    #[serde(default, deserialize_with = "deserialize_integer")]
    #[schemars(range(min = -1, max = i32::MAX))]
    top_k: Option<i128>,
    #[schemars(range(min = 0, max = 1))]
    top_p: Option<f64>,
    #[schemars(range(min = 0, max = 1))]
    min_p: Option<f64>,
    #[schemars(range(min = 0.01, max = 100))]
    repetition_penalty: Option<f64>,
    #[schemars(range(min = -2, max = 2))]
    presence_penalty: Option<f64>,
    #[schemars(range(min = -2, max = 2))]
    frequency_penalty: Option<f64>,
}

impl SamplingSettings {
    /// Validates these settings, and takes the unset ones from `defaults`.
    pub fn merge_with_defaults(self, defaults: SamplingParams) -> Result<SamplingParams, SettingError> {
        let temperature = check_range("temperature", self.temperature, 0.0..=2.0)?;
        let temperature = temperature.map_or(defaults.temperature, |value| value as f32);
        let top_k = check_range("top_k", self.top_k, -1..=i32::MAX.into())?;
        let top_p = check_range("top_p", self.top_p, 0.0..=1.0)?;
        let merge_float = |name, value, range, default| {
            check_range(name, value, range).map(|value| value.map_or(default, |value: f64| value as f32))
        };
        Ok(SamplingParams {
            temperature: if temperature < MIN_TEMPERATURE { 0.0 } else { temperature },
            top_k: top_k.map_or(defaults.top_k, |value| value.max(0) as usize),
            // Zero still keeps the most likely token.
            top_p: top_p.map_or(defaults.top_p, |value| (value as f32).max(f32::MIN_POSITIVE)),
            min_p: merge_float("min_p", self.min_p, 0.0..=1.0, defaults.min_p)?,
            repetition_penalty: merge_float(
                "repetition_penalty",
                self.repetition_penalty,
                0.01..=100.0,
                defaults.repetition_penalty,
            )?,
            presence_penalty: merge_float(
                "presence_penalty",
                self.presence_penalty,
                -2.0..=2.0,
                defaults.presence_penalty,
            )?,
            frequency_penalty: merge_float(
                "frequency_penalty",
                self.frequency_penalty,
                -2.0..=2.0,
                defaults.frequency_penalty,
            )?,
            seed: defaults.seed,
        })
    }
}

/// Deserializes an optional integer. As in JSON Schema and vLLM, `20.0` is an integer.
pub fn deserialize_integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i128>, D::Error> {
    let Some(value) = Option::<Value>::deserialize(deserializer)? else { return Ok(None) };
    let exact = value.as_number().and_then(|number| number.as_i128());
    let integer =
        exact.or(value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128));
    integer
        .map(Some)
        .ok_or_else(|| D::Error::custom(format!("must be an integer, but is {}", format_excerpt(&value))))
}

pub fn check_range<T: PartialOrd + Debug>(
    name: &'static str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, SettingError> {
    match value {
        Some(value) if !range.contains(&value) => {
            let message = format!("must be from {:?} to {:?}, but is {value:?}", range.start(), range.end());
            Err(SettingError { name, message })
        }
        value => Ok(value),
    }
}

/// The name of an unimplemented field, and the JSON values besides `null` for which it has no effect.
pub type UnimplementedField = (&'static str, &'static [&'static str]);

/// Rejects the first of `settings` that has a non-neutral value in `fields`.
pub fn reject_unimplemented(
    fields: &Map<String, Value>,
    settings: &[UnimplementedField],
) -> Result<(), SettingError> {
    for &(name, neutral_values) in settings {
        let Some(value) = fields.get(name).filter(|value| !value.is_null()) else { continue };
        let equals_value = |text: &&str| match value.as_f64() {
            Some(number) => text.parse() == Ok(number),
            None => serde_json::from_str::<Value>(text).is_ok_and(|neutral_value| neutral_value == *value),
        };
        if !neutral_values.iter().any(equals_value) {
            let suggestion =
                neutral_values.first().map(|text| format!(" or set it to {text}")).unwrap_or_default();
            let message = format!(
                "is not implemented, but is set to {}: leave it out{suggestion}",
                format_excerpt(value)
            );
            return Err(SettingError { name, message });
        }
    }
    Ok(())
}

/// `value` as JSON, truncated for an error message.
pub fn format_excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
