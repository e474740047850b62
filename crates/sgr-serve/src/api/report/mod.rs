//! The field report: the probability of each value in an output, and how much probability the grammar masked.

mod alternatives;
mod leaves;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};
use sgr_engine::{
    AdmissionPermit, EngineEvent, GenerationError, OutputToken, Request, RequestError, RequestKind,
};
use sgr_executor::TokenId;
use sgr_grammar::{Alternatives, Matcher};

use self::alternatives::{AlternativeTrie, BranchPoints, TokenPath};
use self::leaves::Leaf;
use super::error::ApiError;
use super::preprocessing::run_blocking;
use crate::model::ServedModel;

const MAX_ALTERNATIVES: usize = 256;
/// Limits on the total over all fields of one output.
const MAX_BRANCH_POINTS: usize = 4096;
const MAX_ALTERNATIVE_BYTES: usize = 1 << 20;
/// How many branch points of one output are scored concurrently.
const SCORING_CONCURRENCY: usize = 16;

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(rename = "Field")]
pub struct FieldReport {
    /// The index of the tool call whose arguments contain it.
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<usize>,
    pointer: String,
    /// The product of its tokens' probabilities under the constraint, at temperature 1.
    probability: f64,
    /// The largest probability mass that was masked at any of its tokens.
    masked_mass: f32,
    /// For an enum, a boolean or a union's tag, each alternative's normalized probability.
    #[serde(skip_serializing_if = "Option::is_none")]
    options: Option<Map<String, Value>>,
    /// Why such a field has no `options`.
    #[serde(skip_serializing_if = "Option::is_none")]
    options_omitted: Option<OmissionReason>,
    /// The string is as long as `maxLength` allows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    hit_max_length: bool,
    /// The token limit restricted this value.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    closed: bool,
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Omission")]
enum OmissionReason {
    /// The alternatives are too many or too long.
    TooMany,
    /// An alternative would not fit in `max_model_len`.
    #[serde(rename = "no_room")]
    ExceedsContext,
}

/// Collects a request's output tokens, and builds its field report when it finishes.
pub struct FieldReportBuilder {
    model: Arc<ServedModel>,
    prompt_token_ids: Vec<TokenId>,
    cache_scope: Option<Arc<str>>,
    /// In its state at the start of the output.
    matcher: Matcher,
    tokens: Vec<OutputToken>,
    /// The request keeps counting against `--max-num-queued-reqs` while its alternatives are scored.
    permit: AdmissionPermit,
}

/// The alternatives of one field, to be scored from the output token at `token_index`.
struct ScoringRequest {
    field_index: usize,
    token_index: usize,
    matcher: Matcher,
    trie: AlternativeTrie,
    branch_points: BranchPoints,
}

impl FieldReportBuilder {
    pub fn new(
        model: Arc<ServedModel>,
        prompt_token_ids: Vec<TokenId>,
        cache_scope: Option<Arc<str>>,
        matcher: Matcher,
        permit: AdmissionPermit,
    ) -> Self {
        Self { model, prompt_token_ids, cache_scope, matcher, tokens: Vec::new(), permit }
    }

    pub fn push(&mut self, token: &OutputToken) {
        self.tokens.push(token.clone());
    }

    /// `has_json_value` is true if the output is one JSON value, and false for text or tool calls.
    pub async fn build_report(
        self,
        has_json_value: bool,
        is_truncated: bool,
    ) -> Result<Vec<FieldReport>, ApiError> {
        let (builder, (mut fields, scoring_requests)) = run_blocking(move || {
            let collected = self.collect_fields(has_json_value, is_truncated);
            (self, collected)
        })
        .await?;
        let branch_points = scoring_requests.iter().enumerate().flat_map(|(index, scoring_request)| {
            scoring_request.branch_points.clone().into_iter().map(move |branch_point| (index, branch_point))
        });
        let mut logprobs = vec![BTreeMap::new(); scoring_requests.len()];
        let (builder, scoring_requests) = (&builder, &scoring_requests);
        let score_one = |(index, (path, tokens))| async move {
            Ok::<_, ApiError>((
                index,
                builder.score_branch_point(&scoring_requests[index], path, tokens).await?,
            ))
        };
        let mut scored = stream::iter(Vec::from_iter(branch_points))
            .map(score_one)
            .buffer_unordered(SCORING_CONCURRENCY)
            .boxed();
        while let Some((index, branches)) = scored.try_next().await? {
            let path_logprobs: &mut BTreeMap<TokenPath, f32> = &mut logprobs[index];
            path_logprobs.extend(branches);
        }
        for (scoring_request, logprobs) in scoring_requests.iter().zip(&logprobs) {
            let field = &mut fields[scoring_request.field_index];
            field.options = scoring_request.trie.normalize_probabilities(logprobs);
            field.options_omitted = field.options.is_none().then_some(OmissionReason::ExceedsContext);
        }
        Ok(fields)
    }

    /// Replays the output through a matcher, to find the alternatives that the grammar allowed at each leaf.
    fn collect_fields(
        &self,
        has_json_value: bool,
        is_truncated: bool,
    ) -> (Vec<FieldReport>, Vec<ScoringRequest>) {
        let tokenizer = &self.model.tokenizer;
        let (mut bytes, mut token_offsets) = (Vec::new(), vec![0]);
        for token in self.tokens.iter().filter(|token| !token.is_stop) {
            bytes.extend_from_slice(tokenizer.get_output_bytes(token.id));
            token_offsets.push(bytes.len());
        }
        let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let find_token_index = |offset: usize| token_offsets.partition_point(|&start| start <= offset) - 1;
        let length_limited_offset =
            self.tokens.iter().position(|token| token.is_length_limited).map(|index| token_offsets[index]);
        let limit_offset = length_limited_offset.or(is_truncated.then_some(text.len()));

        let (mut fields, mut scoring_requests, mut branch_point_count, mut alternative_byte_count) =
            (Vec::new(), Vec::new(), 0, 0);
        let (mut leaf_replay, mut token_replay) =
            (MatcherReplay::new(&self.matcher, &bytes), MatcherReplay::new(&self.matcher, &bytes));
        for Leaf { call_index: call, pointer, span, is_container } in
            if has_json_value { leaves::find_in_value(text) } else { leaves::find_in_tool_calls(text) }
        {
            // A number is only terminated by the byte after it.
            let is_number = bytes[span.end - 1].is_ascii_digit();
            let last_byte = if is_number { span.end } else { span.end - 1 };
            let closed = limit_offset.is_some_and(|offset| last_byte >= offset);
            // The token limit may have removed members from a container. It is reported unless a field in it already
            // shows that.
            let is_closed_descendant = |last: &FieldReport| {
                last.closed
                    && last.call == call
                    && format!("{}/", last.pointer).starts_with(&format!("{pointer}/"))
            };
            if is_container && (!closed || fields.last().is_some_and(is_closed_descendant)) {
                continue;
            }
            let leaf_tokens = &self.tokens[find_token_index(span.start)..=find_token_index(span.end - 1)];
            let iter_logprobs = || leaf_tokens.iter().filter_map(|token| token.logprobs.as_ref());
            let limit =
                if branch_point_count > MAX_BRANCH_POINTS || alternative_byte_count > MAX_ALTERNATIVE_BYTES {
                    0
                } else {
                    MAX_ALTERNATIVES
                };
            let alternatives = if is_container {
                Alternatives::NotEnumerable
            } else {
                leaf_replay.advance_to(span.start).list_alternatives(limit)
            };
            fields.push(FieldReport {
                call,
                pointer,
                probability: iter_logprobs()
                    .map(|logprobs| f64::from(logprobs.sampled_logprob))
                    .sum::<f64>()
                    .exp(),
                masked_mass: iter_logprobs().filter_map(|logprobs| logprobs.masked_mass).fold(0.0, f32::max),
                options: None,
                // Successful scoring clears this.
                options_omitted: (alternatives != Alternatives::NotEnumerable)
                    .then_some(OmissionReason::TooMany),
                hit_max_length: leaf_replay.advance_to(span.end - 1).is_at_max_length(),
                closed,
            });
            let Alternatives::Listed(texts) = alternatives else { continue };
            alternative_byte_count += texts.iter().map(String::len).sum::<usize>();
            if alternative_byte_count <= MAX_ALTERNATIVE_BYTES {
                let token_index = (0..=find_token_index(span.start))
                    .rfind(|&index| text.is_char_boundary(token_offsets[index]))
                    .unwrap_or(0);
                let end = token_offsets
                    .get(find_token_index(last_byte) + 1)
                    .map_or(text.len(), |&end| text.floor_char_boundary(end));
                let (matcher, prefix) = (
                    token_replay.advance_to(token_offsets[token_index]).clone(),
                    &text[token_offsets[token_index]..span.start],
                );
                let trie = AlternativeTrie::new(texts, &matcher, prefix, &text[span.end..end], tokenizer);
                let Some(branch_points) = trie.list_branch_points() else { continue };
                branch_point_count += branch_points.len();
                scoring_requests.extend((branch_point_count <= MAX_BRANCH_POINTS).then_some(
                    ScoringRequest {
                        field_index: fields.len() - 1,
                        token_index,
                        matcher,
                        trie,
                        branch_points,
                    },
                ));
            }
        }
        (fields, scoring_requests)
    }

    /// The logprob of each of `tokens` after `path`. Empty if they do not fit in `max_model_len`.
    async fn score_branch_point(
        &self,
        scoring_request: &ScoringRequest,
        path: TokenPath,
        tokens: Vec<TokenId>,
    ) -> Result<Vec<(TokenPath, f32)>, ApiError> {
        let mut matcher = scoring_request.matcher.clone();
        path.iter().try_for_each(|&token| matcher.accept(token)).map_err(GenerationError::from)?;
        let output_prefix = self.tokens[..scoring_request.token_index].iter().map(|token| token.id);
        let prompt_token_ids =
            self.prompt_token_ids.iter().copied().chain(output_prefix).chain(path.iter().copied()).collect();
        let request = Request {
            constraint: Some(matcher),
            top_logprobs: Some(0),
            kind: RequestKind::Score { token_ids: tokens, parent_permit: self.permit.clone() },
            cache_scope: self.cache_scope.clone(),
            ..Request::new_greedy(prompt_token_ids, 1)
        };
        let mut engine_output = match self.model.engine.submit_request(request) {
            Ok(engine_output) => engine_output,
            Err(RequestError::EngineStopped) => return Err(GenerationError::EngineStopped.into()),
            Err(_) => return Ok(Vec::new()),
        };
        loop {
            if let EngineEvent::Token(token) = engine_output.next_event().await? {
                let scored_tokens = token.logprobs.into_iter().flat_map(|logprobs| logprobs.top_logprobs);
                return Ok(scored_tokens
                    .map(|(token, logprob)| ([&path[..], &[token]].concat(), logprob))
                    .collect());
            }
        }
    }
}

/// A matcher that advances through an output that its grammar has already accepted.
struct MatcherReplay<'a> {
    matcher: Matcher,
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> MatcherReplay<'a> {
    fn new(start: &Matcher, bytes: &'a [u8]) -> Self {
        Self { matcher: start.clone(), bytes, offset: 0 }
    }

    fn advance_to(&mut self, offset: usize) -> &mut Matcher {
        self.offset += self.matcher.accept_bytes(&self.bytes[self.offset..offset]).unwrap_or(0);
        &mut self.matcher
    }
}
