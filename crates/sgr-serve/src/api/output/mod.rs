//! Turns the engine's events into output deltas: decodes tokens to text, truncates the text at a stop string, and
//! splits it into content and tool calls.

mod delta;
mod stop_strings;
mod stream_matcher;
mod tool_calls;

use std::sync::Arc;

use futures_util::{Stream, stream};
use sgr_engine::{AdmissionPermit, EngineEvent, OutputStream, OutputToken};
use sgr_grammar::Matcher;

pub use self::delta::{FinishReason, OutputDelta, ScoredToken, StopReason, Usage};
use self::stop_strings::StopStringChecker;
use self::tool_calls::ToolCallParser;
use super::constraint::Constraint;
use super::error::ApiError;
use super::generation::{GenerationInput, Prompt};
use super::generation_params::GenerationParams;
use super::report::FieldReportBuilder;
use crate::model::ServedModel;
use crate::text::Utf8Decoder;

pub struct OutputProcessor {
    model: Arc<ServedModel>,
    engine_output: OutputStream,
    index: usize,
    /// A prompt counts in the usage once, however many choices it has.
    counts_prompt: bool,
    /// The pending delta. It starts as the echoed prompt, which stays here until its logprobs arrive.
    delta: OutputDelta,
    prompt_logprob_count: usize,
    output_token_count: usize,
    min_tokens: usize,
    /// False under a constraint, which a stop token's text could violate.
    includes_stop_token_text: bool,
    utf8_decoder: Utf8Decoder,
    char_count: usize,
    stop_checker: Option<StopStringChecker>,
    tool_call_parser: Option<ToolCallParser>,
    /// The finish reason of a complete output that has tool calls.
    tool_call_finish_reason: FinishReason,
    has_logprobs: bool,
    report_builder: Option<FieldReportBuilder>,
}

impl OutputProcessor {
    pub fn new(
        model: Arc<ServedModel>,
        (engine_output, permit): (OutputStream, AdmissionPermit),
        index: usize,
        input: &GenerationInput,
        params: &GenerationParams,
        matcher: Option<&Matcher>,
    ) -> Self {
        let (prompt, stop_params) = (&input.prompts[index / params.choices_per_prompt], &params.stop_params);
        let counts_prompt = index.is_multiple_of(params.choices_per_prompt);
        let usage = Usage {
            prompt_tokens: if counts_prompt { prompt.token_ids.len() } else { 0 },
            ..Usage::default()
        };
        let constraint = input.constraint.as_ref();
        let has_stop_strings =
            !stop_params.strings.is_empty() && !constraint.is_some_and(Constraint::ignores_stop_conditions);
        let callable_tools = constraint.and_then(Constraint::get_callable_tools);
        let report_builder = matcher.filter(|_| input.get_constraint_options().field_report).map(|matcher| {
            FieldReportBuilder::new(
                model.clone(),
                prompt.token_ids.clone(),
                params.cache_scope.clone(),
                matcher.clone(),
                permit,
            )
        });
        let mut processor = Self {
            report_builder,
            has_logprobs: input.top_logprobs.is_some(),
            model,
            engine_output,
            index,
            counts_prompt,
            delta: OutputDelta { usage, ..OutputDelta::default() },
            prompt_logprob_count: 0,
            output_token_count: 0,
            min_tokens: stop_params.conditions.min_tokens,
            includes_stop_token_text: stop_params.includes_stop_string && constraint.is_none(),
            utf8_decoder: Utf8Decoder::default(),
            char_count: 0,
            stop_checker: has_stop_strings.then(|| {
                StopStringChecker::new(
                    stop_params.strings.clone(),
                    stop_params.includes_stop_string,
                    matcher.cloned(),
                )
            }),
            tool_call_parser: callable_tools
                .map(|_| ToolCallParser::new(!constraint.is_some_and(Constraint::ignores_stop_conditions))),
            tool_call_finish_reason: if callable_tools.is_some_and(|tools| tools.is_named) {
                FinishReason::Stop
            } else {
                FinishReason::ToolCalls
            },
        };
        if input.echo {
            processor.echo_prompt(prompt);
        }
        processor
    }

    fn echo_prompt(&mut self, prompt: &Prompt) {
        for &token in &prompt.token_ids {
            if self.has_logprobs {
                self.delta.tokens.push(ScoredToken {
                    token_id: token,
                    offset: self.char_count,
                    logprobs: None,
                    is_forced: false,
                });
            }
            let text = self.utf8_decoder.push(&self.model.tokenizer.get_token_bytes(token));
            self.char_count += text.chars().count();
            self.delta.text += &text;
        }
        if let Some(text) = &prompt.text {
            self.char_count = text.chars().count();
            self.delta.text.clone_from(text);
        }
    }

    /// The stream ends after the last delta or an error. Dropping it cancels the request.
    pub fn into_stream(self) -> impl Stream<Item = Result<OutputDelta, ApiError>> {
        stream::unfold(Some(self), |processor| async {
            let mut processor = processor?;
            let delta = processor.next_delta().await;
            let is_unfinished = delta.as_ref().is_ok_and(|delta| delta.finish_reason.is_none());
            Some((delta, is_unfinished.then_some(processor)))
        })
    }

    async fn next_delta(&mut self) -> Result<OutputDelta, ApiError> {
        loop {
            match self.engine_output.next_event().await? {
                EngineEvent::Started { cached_token_count } => {
                    self.delta.usage.cached_tokens = if self.counts_prompt { cached_token_count } else { 0 };
                    continue;
                }
                EngineEvent::PromptLogprobs(logprobs) => {
                    self.prompt_logprob_count += 1;
                    self.delta.tokens[self.prompt_logprob_count].logprobs = Some(logprobs);
                    continue;
                }
                // `Finished` follows immediately, and must be in the same delta as `stop_reason`.
                EngineEvent::Token(token) if token.is_stop => {
                    self.process_token(token);
                    continue;
                }
                EngineEvent::Token(token) => self.process_token(token),
                EngineEvent::Finished(reason) => self.finish_output(reason),
            }
            if let Some(report_builder) = self.report_builder.take_if(|_| self.delta.finish_reason.is_some())
            {
                let has_json_value =
                    self.tool_call_parser.as_ref().is_none_or(ToolCallParser::has_json_value);
                self.delta.field_report = Some(
                    report_builder
                        .build_report(has_json_value, self.delta.finish_reason == Some(FinishReason::Length))
                        .await?,
                );
            }
            if !self.delta.is_empty() {
                return Ok(OutputDelta {
                    index: self.index,
                    may_call_tools: self.tool_call_parser.is_some(),
                    ..std::mem::take(&mut self.delta)
                });
            }
        }
    }

    fn process_token(&mut self, token: OutputToken) {
        self.report_builder.iter_mut().for_each(|report_builder| report_builder.push(&token));
        let OutputToken { id, logprobs, is_stop, is_forced, .. } = token;
        self.output_token_count += 1;
        self.delta.usage.completion_tokens += 1;
        if self.has_logprobs {
            self.delta.tokens.push(ScoredToken {
                token_id: id,
                offset: self.char_count,
                logprobs,
                is_forced,
            });
        }
        if is_stop {
            let is_eos_token = self.model.tokenizer.vocabulary().eos_token_ids().contains(&id);
            self.delta.stop_reason = (!is_eos_token).then_some(StopReason::Token(id));
            if self.includes_stop_token_text {
                let text = self.utf8_decoder.push(self.model.tokenizer.get_output_bytes(id));
                let buffered_text =
                    self.stop_checker.as_mut().map(StopStringChecker::take_buffered_text).unwrap_or_default();
                self.add_text(&(buffered_text + &text));
            }
            return;
        }
        let text = self.utf8_decoder.push(self.model.tokenizer.get_output_bytes(id));
        self.char_count += text.chars().count();
        let Some(stop_checker) = &mut self.stop_checker else { return self.add_text(&text) };
        let (text, matched_string) = stop_checker.push(&text, self.output_token_count > self.min_tokens);
        self.add_text(&text);
        if let Some(stop_string) = matched_string {
            self.delta.stop_reason = Some(StopReason::String(stop_string));
            self.finish_output(sgr_engine::FinishReason::Stop);
        }
    }

    fn add_text(&mut self, text: &str) {
        match &mut self.tool_call_parser {
            Some(tool_call_parser) => tool_call_parser.push(text, &mut self.delta),
            None => self.delta.text += text,
        }
    }

    fn finish_output(&mut self, reason: sgr_engine::FinishReason) {
        let buffered_text =
            self.stop_checker.as_mut().map(StopStringChecker::take_buffered_text).unwrap_or_default();
        self.add_text(&buffered_text);
        let call_count = self.tool_call_parser.as_mut().map_or(0, |tool_call_parser| {
            tool_call_parser.flush_text(&mut self.delta);
            tool_call_parser.call_count
        });
        self.delta.finish_reason = Some(match reason {
            sgr_engine::FinishReason::Length => FinishReason::Length,
            sgr_engine::FinishReason::Stop if call_count > 0 => self.tool_call_finish_reason,
            sgr_engine::FinishReason::Stop => FinishReason::Stop,
        });
    }
}
