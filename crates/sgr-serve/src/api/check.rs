//! `/v1/structured_outputs/check`: compiles a constraint as generation would, and validates texts against it.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sgr_engine::CpuDeadline;
use sgr_executor::TokenId;
use sgr_grammar::MatchError;

use super::body::RequestBody;
use super::constraint::Constraint;
use super::error::ApiError;
use super::generation_params::build_cache_scope;
use super::preprocessing::{CompileBudget, GrammarJob, GrammarJobError, RawRequest};
use crate::model::ServedModel;
use crate::validation::ValidationResult;

const MAX_TEXTS: usize = 10_000;
const MAX_TEXT_BYTES: usize = 1 << 20;
const REDUCED_TIMEOUT: Duration = Duration::from_millis(20);
const FULL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Deserialize, JsonSchema)]
pub struct CheckFields {
    /// Texts to validate against the constraint's token masks.
    texts: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Results")]
pub struct CheckResponse {
    results: Vec<ValidationResult>,
}

pub async fn handle_check(raw_request: RawRequest) -> Result<Json<CheckResponse>, ApiError> {
    raw_request.run_grammar_job(CheckJob::from_body).await.map(Json)
}

/// A retry resumes at the text that exceeded the reduced budget.
struct CheckJob {
    model: Arc<ServedModel>,
    constraint: Constraint,
    cache_scope: Option<Arc<str>>,
    texts: Vec<String>,
    results: Vec<ValidationResult>,
    /// The tokens of `texts[results.len()]`, if the first attempt tokenized it.
    pending_token_ids: Option<Vec<TokenId>>,
}

impl CheckJob {
    fn from_body(body: &RequestBody, model: &Arc<ServedModel>) -> Result<Self, ApiError> {
        let texts = body.deserialize_fields::<CheckFields>()?.texts.unwrap_or_default();
        let byte_count: usize = texts.iter().map(String::len).sum();
        if texts.len() > MAX_TEXTS || byte_count > MAX_TEXT_BYTES {
            let message = format!(
                "has {} texts of {byte_count} bytes, but the limits are {MAX_TEXTS} and {MAX_TEXT_BYTES}",
                texts.len()
            );
            return Err(ApiError::from_invalid_param("texts", message));
        }
        let constraint = Constraint::from_body(body, None)?
            .ok_or_else(|| ApiError::from_invalid_param("structured_outputs", "is required"))?;
        let cache_scope = build_cache_scope(body)?;
        Ok(Self {
            model: model.clone(),
            constraint,
            cache_scope,
            texts,
            results: Vec::new(),
            pending_token_ids: None,
        })
    }
}

impl GrammarJob for CheckJob {
    type GrammarOutput = ();
    type Output = CheckResponse;

    fn run_grammar_work(&mut self, budget: CompileBudget) -> Result<(), GrammarJobError> {
        let matcher = self.constraint.build_matcher(&self.model, self.cache_scope.clone(), budget)?;
        let is_reduced = budget == CompileBudget::Reduced;
        let deadline = CpuDeadline::from_timeout(if is_reduced { REDUCED_TIMEOUT } else { FULL_TIMEOUT });
        for (index, text) in self.texts.iter().enumerate().skip(self.results.len()) {
            let make_error =
                |message: String| ApiError::from_invalid_param(format!("texts[{index}]"), message);
            let token_ids = match self.pending_token_ids.take() {
                Some(token_ids) => token_ids,
                None => {
                    self.model.tokenizer.encode_output(text).map_err(|error| make_error(error.to_string()))?
                }
            };
            match ValidationResult::from_tokens(
                &token_ids,
                matcher.clone(),
                self.model.mask_cache.vocabulary(),
                &deadline,
            ) {
                Ok(result) => self.results.push(result),
                Err(MatchError::DeadlineExceeded) if is_reduced => {
                    self.pending_token_ids = Some(token_ids);
                    return Err(GrammarJobError::CompileBudgetExceeded);
                }
                Err(MatchError::DeadlineExceeded) => {
                    let message = format!(
                        "the masks up to this text take longer than the limit of {} s",
                        FULL_TIMEOUT.as_secs()
                    );
                    return Err(make_error(message).into());
                }
                Err(error) => return Err(make_error(error.to_string()).into()),
            }
        }
        Ok(())
    }

    fn finish_job(self, (): ()) -> Result<CheckResponse, ApiError> {
        Ok(CheckResponse { results: self.results })
    }
}
