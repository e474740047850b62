//! Logprobs in the format of chat completions and the Responses API.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use sgr_executor::TokenId;

use super::output::ScoredToken;
use crate::model::ServedModel;

pub const MAX_TOP_LOGPROBS: i128 = 20;

#[derive(Clone, Serialize, JsonSchema)]
pub struct TokenLogprob {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(rename = "ChosenLogprob")]
pub struct SampledLogprob {
    #[serde(flatten)]
    sampled: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
    /// With `field_report`: the probability mass that was masked at this position.
    #[serde(skip_serializing_if = "Option::is_none")]
    masked_mass: Option<f32>,
    /// With `field_report`: whether the grammar allowed no alternative, apart from whitespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    forced: Option<bool>,
}

/// Formats tokens for logprobs, as text or as ids.
pub struct TokenFormatter {
    model: Arc<ServedModel>,
    as_ids: bool,
}

impl TokenFormatter {
    pub fn new(model: Arc<ServedModel>, as_ids: bool) -> Self {
        Self { model, as_ids }
    }

    pub fn format_token(&self, token: TokenId) -> String {
        if self.as_ids {
            format!("token_id:{token}")
        } else {
            String::from_utf8_lossy(&self.model.tokenizer.get_token_bytes(token)).into()
        }
    }

    pub fn format_logprobs(&self, tokens: &[ScoredToken]) -> Vec<SampledLogprob> {
        let build_entry = |(token, logprob)| TokenLogprob {
            token: self.format_token(token),
            logprob,
            bytes: self.model.tokenizer.get_token_bytes(token).into_owned(),
        };
        let entries = tokens.iter().filter_map(|scored| {
            let logprobs = scored.logprobs.as_ref()?;
            let top_logprobs = logprobs.top_logprobs.iter().copied().map(build_entry).collect();
            Some(SampledLogprob {
                sampled: build_entry((scored.token_id, logprobs.sampled_logprob)),
                top_logprobs,
                masked_mass: logprobs.masked_mass,
                forced: logprobs.masked_mass.map(|_| scored.is_forced),
            })
        });
        entries.collect()
    }
}
