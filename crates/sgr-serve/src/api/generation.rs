//! The path that all generation endpoints share: from a request body to the engine, and back as output deltas.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use sgr_engine::{CpuDeadline, GenerationError, MAX_COMPLETION_BYTES, Request, RequestError};
use sgr_executor::TokenId;
use sgr_grammar::{MatchError, Matcher};
use tokio::sync::mpsc;

use super::access_log::RequestLog;
use super::body::RequestBody;
use super::constraint::{Constraint, ConstraintOptions};
use super::error::ApiError;
use super::generation_params::{GenerationParams, ResponseMode};
use super::logprobs::TokenFormatter;
use super::messages::ChatPrompt;
use super::output::{OutputDelta, OutputProcessor, Usage};
use super::preprocessing::{CompileBudget, GrammarJob, GrammarJobError, RawRequest};
use super::tools::ToolConfig;
use crate::model::ServedModel;
use crate::settings::check_range;
use crate::text::Message;

pub const MAX_CHOICES: usize = 1024;
/// Limits on the prompt tokens of all choices. Each choice copies its prompt, and needs much more memory to echo it.
const MAX_PROMPT_TOKENS: usize = 1 << 22;
const MAX_ECHOED_TOKENS: usize = 1 << 18;
/// The timeout for finding the shortest completion, indexed by [`CompileBudget`].
const COMPLETION_SEARCH_TIMEOUTS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];

type DeltaStream = BoxStream<'static, Result<OutputDelta, ApiError>>;

/// The parts of request handling that differ between endpoints.
pub trait Endpoint: Send + Sized + 'static {
    /// The `param` of an error in the prompt.
    const PROMPT_FIELD: &str;

    fn parse_body(body: &RequestBody, model: &ServedModel) -> Result<(Self, GenerationInput), ApiError>;

    fn build_response(
        self,
        generation: Generation,
    ) -> impl Future<Output = Result<Response, ApiError>> + Send;
}

/// The prompts and settings that an endpoint derives from its own fields.
pub struct GenerationInput {
    pub prompts: Vec<Prompt>,
    pub constraint: Option<Constraint>,
    /// Applies when neither the request nor the model sets a lower limit.
    pub default_max_tokens: usize,
    pub top_logprobs: Option<usize>,
    /// Whether the output begins with its prompt.
    pub echo: bool,
}

pub struct Prompt {
    pub token_ids: Vec<TokenId>,
    /// The prompt as the client sent it, for `echo`. `None` for token ids and for chat.
    pub text: Option<String>,
}

impl GenerationInput {
    pub fn get_constraint_options(&self) -> ConstraintOptions {
        self.constraint.as_ref().map(|constraint| constraint.options).unwrap_or_default()
    }

    /// Rejects a request whose `n` choices per prompt could never be in the engine at once.
    fn check_choice_limits(&self, n: usize, max_requests: usize) -> Result<(), ApiError> {
        let (prompt_count, limit) = (self.prompts.len(), MAX_CHOICES.min(max_requests));
        if prompt_count * n > limit {
            return Err(ApiError::from_invalid_param(
                "n",
                format!("is {n} for each of {prompt_count} prompts, but the limit is {limit} choices"),
            ));
        }
        let token_count = n * self.prompts.iter().map(|prompt| prompt.token_ids.len()).sum::<usize>();
        let limit = if self.echo { MAX_ECHOED_TOKENS } else { MAX_PROMPT_TOKENS };
        if prompt_count * n > 1 && token_count > limit {
            return Err(ApiError::from_invalid_param(
                "n",
                format!("the choices' prompts have {token_count} tokens in all, but the limit is {limit}"),
            ));
        }
        Ok(())
    }

    /// Renders and tokenizes a chat prompt.
    pub fn from_messages<E: Endpoint>(
        messages: Vec<Message>,
        tools: ToolConfig,
        top_logprobs: Option<usize>,
        body: &RequestBody,
        model: &ServedModel,
    ) -> Result<Self, ApiError> {
        let prompt = ChatPrompt::new(E::PROMPT_FIELD, messages, tools, body, model)?;
        let prompts = vec![Prompt {
            token_ids: prompt.encode_tokens(model.engine.get_limits().max_model_len)?,
            text: None,
        }];
        Ok(Self {
            prompts,
            constraint: prompt.constraint,
            default_max_tokens: usize::MAX,
            top_logprobs,
            echo: false,
        })
    }
}

pub async fn handle_generation<E: Endpoint>(raw_request: RawRequest) -> Result<Response, ApiError> {
    // Avoids preprocessing a request that would get a 429.
    check_queue_capacity(1, raw_request.model())?;
    let (endpoint, mut generation) = raw_request.run_grammar_job(GenerationJob::<E>::from_body).await?;
    // A choice holds its admission permit until its field report is scored, which must not wait for a slow reader.
    if generation.has_field_reports {
        generation.deltas = poll_in_background(generation.deltas);
    }
    endpoint.build_response(generation).await
}

/// Buffers `deltas` as they become ready, which `max_tokens` bounds. Dropping the result drops `deltas`.
fn poll_in_background(mut deltas: DeltaStream) -> DeltaStream {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let task = tokio::spawn(async move {
        while let Some(delta) =
            tokio::select! { delta = deltas.next() => delta, () = sender.closed() => None }
        {
            let _ = sender.send(delta);
        }
    });
    let panic_error =
        stream::once(task).filter_map(async |result| result.err().map(|_| Err(ApiError::from_panic())));
    stream::poll_fn(move |context| receiver.poll_recv(context)).chain(panic_error).boxed()
}

fn check_queue_capacity(required_count: usize, model: &ServedModel) -> Result<(), ApiError> {
    let error = RequestError::QueueFull { limit: model.engine.get_limits().max_requests };
    if model.engine.count_available_permits() < required_count {
        Err(ApiError::from_overload(error))
    } else {
        Ok(())
    }
}

/// A request that the engine has accepted. Dropping it cancels its unfinished choices.
pub struct Generation {
    pub log: Arc<RequestLog>,
    pub created_timestamp: i64,
    pub response_mode: ResponseMode,
    /// `None` unless logprobs were requested.
    pub token_formatter: Option<TokenFormatter>,
    pub model: Arc<ServedModel>,
    pub choice_count: usize,
    pub may_call_tools: bool,
    has_field_reports: bool,
    deltas: DeltaStream,
}

/// A request that is validated and tokenized, and whose constraint is not compiled yet.
struct GenerationJob<E> {
    endpoint: E,
    params: GenerationParams,
    input: GenerationInput,
    log: Arc<RequestLog>,
    model: Arc<ServedModel>,
}

impl<E: Endpoint> GenerationJob<E> {
    fn from_body(body: &RequestBody, model: &Arc<ServedModel>) -> Result<Self, ApiError> {
        let params = GenerationParams::from_body(body, model)?;
        let (endpoint, input) = E::parse_body(body, model)?;
        input.check_choice_limits(params.choices_per_prompt, model.engine.get_limits().max_requests)?;
        Ok(Self { endpoint, params, input, log: body.log.clone(), model: model.clone() })
    }
}

#[derive(Default)]
struct CompiledConstraint {
    matcher: Option<Matcher>,
    /// Set for `on_length: "close"`.
    shortest_completion: Option<Vec<TokenId>>,
}

impl<E: Endpoint> GrammarJob for GenerationJob<E> {
    type GrammarOutput = CompiledConstraint;
    type Output = (E, Generation);

    fn run_grammar_work(&mut self, budget: CompileBudget) -> Result<CompiledConstraint, GrammarJobError> {
        let Some(constraint) = &self.input.constraint else { return Ok(CompiledConstraint::default()) };
        let matcher = constraint.build_matcher(&self.model, self.params.cache_scope.clone(), budget)?;
        let shortest_completion = constraint
            .options
            .closes_at_length_limit
            .then(|| find_shortest_completion(&matcher, budget))
            .transpose()?;
        Ok(CompiledConstraint { matcher: Some(matcher), shortest_completion })
    }

    /// Submits one engine request for each choice.
    fn finish_job(self, compiled: CompiledConstraint) -> Result<(E, Generation), ApiError> {
        let Self { endpoint, params, input, log, model } = self;
        let CompiledConstraint { matcher, shortest_completion } = compiled;
        let (mut deltas, n) = (SelectAll::new(), params.choices_per_prompt);
        let choice_count = input.prompts.len() * n;
        check_queue_capacity(choice_count, &model)?;
        for index in 0..choice_count {
            let (prompt, choice_index) = (&input.prompts[index / n], index % n);
            let request = params.build_engine_request(&input, prompt, matcher.clone(), choice_index, &model);
            let request = Request { shortest_completion: shortest_completion.clone(), ..request };
            check_range(
                "min_tokens",
                Some(params.stop_params.conditions.min_tokens),
                0..=request.max_tokens,
            )?;
            let submission = model.engine.submit_and_share_permit(request).map_err(|error| match error {
                RequestError::EngineStopped => GenerationError::EngineStopped.into(),
                RequestError::QueueFull { .. } => ApiError::from_overload(error),
                RequestError::CompletionExceedsTokenBudget { .. } => {
                    ApiError::from_invalid_param("structured_outputs.on_length", error)
                }
                error if input.prompts.len() > 1 => {
                    ApiError::from_invalid_param(format!("{}[{}]", E::PROMPT_FIELD, index / n), error)
                }
                error => ApiError::from_invalid_param(E::PROMPT_FIELD, error),
            })?;
            let processor =
                OutputProcessor::new(model.clone(), submission, index, &input, &params, matcher.as_ref());
            deltas.push(processor.into_stream().boxed());
        }
        let mut log_fields = log.lock_fields();
        (log_fields.usage, log_fields.unfinished_choice_count) = (Some(Usage::default()), choice_count);
        let generation = Generation {
            log: log.clone(),
            created_timestamp: chrono::Utc::now().timestamp(),
            response_mode: params.response_mode,
            token_formatter: input
                .top_logprobs
                .map(|_| TokenFormatter::new(model.clone(), params.returns_tokens_as_ids)),
            model: model.clone(),
            choice_count,
            may_call_tools: input.constraint.as_ref().and_then(Constraint::get_callable_tools).is_some(),
            has_field_reports: input.get_constraint_options().field_report,
            deltas: deltas.boxed(),
        };
        Ok((endpoint, generation))
    }
}

impl Generation {
    /// Waits for the next delta of any choice.
    pub async fn next_delta(&mut self) -> Result<Option<OutputDelta>, ApiError> {
        let delta = self.deltas.try_next().await;
        let mut log_fields = self.log.lock_fields();
        match &delta {
            Ok(Some(delta)) => {
                *log_fields.usage.get_or_insert_default() += delta.usage;
                if let Some(finish_reason) = delta.finish_reason {
                    (log_fields.finish_reason, log_fields.unfinished_choice_count) =
                        (Some(finish_reason), log_fields.unfinished_choice_count - 1);
                    self.model.request_metrics.record_finished_request(finish_reason, self.log.arrival_time);
                }
            }
            Ok(None) => {}
            Err(error) => log_fields.status = Some(error.status().as_u16()),
        }
        delta
    }

    /// Waits for the complete output of every choice.
    pub async fn collect_outputs(&mut self) -> Result<Vec<OutputDelta>, ApiError> {
        let mut outputs: Vec<_> = (0..self.choice_count).map(|_| OutputDelta::default()).collect();
        while let Some(delta) = self.next_delta().await? {
            outputs[delta.index].append(delta);
        }
        Ok(outputs)
    }
}

fn find_shortest_completion(
    matcher: &Matcher,
    budget: CompileBudget,
) -> Result<Vec<TokenId>, GrammarJobError> {
    let timeout = COMPLETION_SEARCH_TIMEOUTS[budget as usize];
    let make_error =
        |message| Err(ApiError::from_invalid_param("structured_outputs.on_length", message).into());
    match matcher.find_completion_tokens(MAX_COMPLETION_BYTES, &CpuDeadline::from_timeout(timeout)) {
        Ok(Some(token_ids)) => Ok(token_ids),
        Err(MatchError::DeadlineExceeded) if budget == CompileBudget::Reduced => {
            Err(GrammarJobError::CompileBudgetExceeded)
        }
        Err(MatchError::DeadlineExceeded) => {
            make_error(format!("finding the shortest output takes longer than the limit of {timeout:?}"))
        }
        Err(error) => make_error(error.to_string()),
        Ok(None) => make_error(format!(
            "the shortest output is longer than the limit of {MAX_COMPLETION_BYTES} bytes"
        )),
    }
}

/// A random id with an OpenAI-style `prefix`.
pub fn generate_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}
