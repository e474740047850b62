//! The defaults that a model's `generation_config.json` sets.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sgr_executor::{SamplingParams, TokenId};

use crate::settings::{SamplingSettings, UnimplementedField, reject_unimplemented};

/// Settings that change which tokens transformers generates, and so cannot be ignored.
const UNIMPLEMENTED: &[UnimplementedField] = &[
    ("top_h", &[]),
    ("typical_p", &["1"]),
    ("epsilon_cutoff", &["0"]),
    ("eta_cutoff", &["0"]),
    ("encoder_repetition_penalty", &["1"]),
    ("no_repeat_ngram_size", &["0"]),
    ("encoder_no_repeat_ngram_size", &["0"]),
    ("num_beams", &["1"]),
    ("num_beam_groups", &["1"]),
    ("num_return_sequences", &["1"]),
    ("penalty_alpha", &["0"]),
    ("dola_layers", &[]),
    ("guidance_scale", &["1"]),
    ("min_length", &["0"]),
    ("min_new_tokens", &["0"]),
    ("max_time", &[]),
    ("stop_strings", &["[]"]),
    ("exponential_decay_length_penalty", &[]),
    ("bad_words_ids", &["[]"]),
    ("force_words_ids", &["[]"]),
    ("constraints", &["[]"]),
    ("sequence_bias", &["[]", "{}"]),
    ("suppress_tokens", &["[]"]),
    ("begin_suppress_tokens", &["[]"]),
    ("forced_bos_token_id", &[]),
    ("forced_eos_token_id", &[]),
    ("forced_decoder_ids", &["[]"]),
    ("token_healing", &["false"]),
    ("watermarking_config", &[]),
];

#[derive(Debug, PartialEq)]
pub struct GenerationConfig {
    pub sampling_params: SamplingParams,
    pub max_tokens: Option<usize>,
    pub eos_token_ids: Vec<TokenId>,
}

impl GenerationConfig {
    pub fn new(fields: &Map<String, Value>) -> Result<Self> {
        reject_unimplemented(fields, UNIMPLEMENTED)?;
        let settings: SamplingSettings = serde_path_to_error::deserialize(fields)?;
        let mut sampling_params =
            settings.merge_with_defaults(SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY })?;
        if deserialize_field(fields, "do_sample")? == Some(false) {
            sampling_params.temperature = 0.0;
        }
        let eos_token_ids = match fields.get("eos_token_id") {
            Some(Value::Array(_)) => deserialize_field(fields, "eos_token_id")?.unwrap_or_default(),
            _ => Vec::from_iter(deserialize_field::<TokenId>(fields, "eos_token_id")?),
        };
        let max_tokens = deserialize_field(fields, "max_new_tokens")?.map(NonZeroUsize::get);
        Ok(Self { sampling_params, max_tokens, eos_token_ids })
    }
}

fn deserialize_field<T: DeserializeOwned>(fields: &Map<String, Value>, name: &str) -> Result<Option<T>> {
    let Some(value) = fields.get(name) else { return Ok(None) };
    serde_json::from_value(value.clone()).ok().with_context(|| format!("{name} cannot be {value}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_config(text: &str) -> Result<GenerationConfig> {
        GenerationConfig::new(&serde_json::from_str(text).unwrap())
    }

    #[test]
    fn config_provides_sampling_defaults_and_eos_token_ids() {
        let config = parse_config(
            r#"{"do_sample": true, "eos_token_id": [7, 5], "temperature": 0.7, "top_p": 0.8, "top_k": 20,
                "repetition_penalty": 1.05, "min_p": 0.1, "max_new_tokens": 99, "typical_p": 1.0, "bad_words_ids": null}"#,
        );
        let sampling_params = SamplingParams {
            repetition_penalty: 1.05,
            temperature: 0.7,
            top_k: 20,
            top_p: 0.8,
            min_p: 0.1,
            ..SamplingParams::GREEDY
        };
        assert_eq!(
            config.unwrap(),
            GenerationConfig { sampling_params, max_tokens: Some(99), eos_token_ids: vec![7, 5] }
        );
    }

    #[test]
    fn sampling_is_enabled_unless_do_sample_is_false() {
        assert_eq!(parse_config(r#"{"eos_token_id": 2}"#).unwrap().sampling_params.temperature, 1.0);
        assert_eq!(
            parse_config(r#"{"do_sample": false, "temperature": 0.6}"#).unwrap().sampling_params,
            SamplingParams::GREEDY
        );
    }

    #[test]
    fn invalid_setting_is_rejected_by_name() {
        for (text, message) in [
            (
                r#"{"num_beams": 2}"#,
                "num_beams is not implemented, but is set to 2: leave it out or set it to 1",
            ),
            (r#"{"top_p": 1.5}"#, "top_p must be from 0.0 to 1.0, but is 1.5"),
            (r#"{"temperature": "0.7"}"#, r#"temperature: invalid type: string "0.7", expected f64"#),
            (r#"{"eos_token_id": [-1]}"#, "eos_token_id cannot be [-1]"),
        ] {
            assert_eq!(parse_config(text).unwrap_err().to_string(), message);
        }
    }
}
