//! Builds a response from output deltas, and the stream events that report each change.

use axum::response::sse;
use schemars::JsonSchema;
use serde::Serialize;

use super::output::{
    IncompleteDetails, OutputItem, OutputText, ResponseError, ResponseObject, ResponseStatus,
};
use crate::api::error::ApiError;
use crate::api::generation::generate_id;
use crate::api::logprobs::{SampledLogprob, TokenFormatter};
use crate::api::output::{FinishReason, OutputDelta, Usage};

/// A stream event. Its `type` determines which of the other fields it has.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Numbered")]
pub struct StreamEvent<'a> {
    #[serde(rename = "type")]
    event_type: &'static str,
    sequence_number: usize,
    #[serde(flatten)]
    event: EventPayload<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum EventPayload<'a> {
    Response {
        response: &'a ResponseObject,
    },
    Item {
        output_index: usize,
        item: &'a OutputItem,
    },
    Part {
        item_id: &'a str,
        output_index: usize,
        content_index: usize,
        part: &'a OutputText,
    },
    TextDelta {
        item_id: &'a str,
        output_index: usize,
        content_index: usize,
        delta: &'a str,
        logprobs: &'a [SampledLogprob],
    },
    Text {
        item_id: &'a str,
        output_index: usize,
        content_index: usize,
        text: &'a str,
        logprobs: &'a [SampledLogprob],
    },
    ArgumentsDelta {
        item_id: &'a str,
        output_index: usize,
        delta: &'a str,
    },
    Arguments {
        item_id: &'a str,
        output_index: usize,
        name: &'a str,
        arguments: &'a str,
    },
}

/// Discards events unless the response is streamed.
#[derive(Default)]
struct EventBuffer {
    next_sequence_number: Option<usize>,
    events: Vec<sse::Event>,
}

impl EventBuffer {
    fn push_event(&mut self, event_type: &'static str, event: EventPayload) {
        let Some(number) = &mut self.next_sequence_number else { return };
        let data = sse::Event::default().event(event_type).json_data(StreamEvent {
            event_type,
            sequence_number: *number,
            event,
        });
        self.events.push(data.expect("an event has only string keys"));
        *number += 1;
    }
}

pub struct ResponseBuilder {
    pub response: ResponseObject,
    usage: Usage,
    /// The logprobs of tokens whose text is still buffered.
    logprobs: Vec<SampledLogprob>,
    event_buffer: EventBuffer,
}

impl ResponseBuilder {
    pub fn new(response: ResponseObject) -> Self {
        Self { response, usage: Usage::default(), logprobs: Vec::new(), event_buffer: EventBuffer::default() }
    }

    pub fn open_stream(&mut self) -> Vec<sse::Event> {
        self.event_buffer.next_sequence_number = Some(0);
        self.push_response_event("response.created");
        self.push_response_event("response.in_progress");
        std::mem::take(&mut self.event_buffer.events)
    }

    pub fn apply_delta(&mut self, delta: OutputDelta, formatter: Option<&TokenFormatter>) -> Vec<sse::Event> {
        self.usage += delta.usage;
        self.logprobs
            .extend(formatter.map(|formatter| formatter.format_logprobs(&delta.tokens)).unwrap_or_default());
        let is_empty_output =
            delta.finish_reason.is_some() && self.response.output.is_empty() && delta.tool_calls.is_empty();
        if !delta.text.is_empty() || is_empty_output {
            self.add_text(&delta.text);
        }
        for call in delta.tool_calls {
            if let Some(header) = call.header {
                self.close_item(ResponseStatus::Completed);
                self.open_item(OutputItem::FunctionCall {
                    id: generate_id("fc_"),
                    status: ResponseStatus::InProgress,
                    call_id: header.id,
                    name: header.name,
                    arguments: String::new(),
                });
            }
            self.add_arguments(&call.arguments);
        }
        if let Some(finish_reason) = delta.finish_reason {
            self.response.field_report = delta.field_report;
            self.finish_response(finish_reason);
        }
        std::mem::take(&mut self.event_buffer.events)
    }

    pub fn fail_response(&mut self, error: &ApiError) -> Vec<sse::Event> {
        self.response.status = ResponseStatus::Failed;
        self.response.error =
            Some(ResponseError { code: "server_error", message: error.message().to_owned() });
        self.push_response_event("response.failed");
        std::mem::take(&mut self.event_buffer.events)
    }

    fn push_response_event(&mut self, event_type: &'static str) {
        self.event_buffer.push_event(event_type, EventPayload::Response { response: &self.response });
    }

    fn open_item(&mut self, item: OutputItem) {
        let output_index = self.response.output.len();
        self.event_buffer
            .push_event("response.output_item.added", EventPayload::Item { output_index, item: &item });
        self.response.output.push(item);
    }

    fn add_text(&mut self, delta: &str) {
        let (output_index, content_index) = (0, 0);
        if self.response.output.is_empty() {
            let (id, status) = (generate_id("msg_"), ResponseStatus::InProgress);
            self.open_item(OutputItem::Message { id, status, role: "assistant", content: Vec::new() });
        }
        let OutputItem::Message { id: item_id, content, .. } = &mut self.response.output[output_index] else {
            unreachable!("text comes before every call")
        };
        if content.is_empty() {
            let part = &*content.push_mut(OutputText::default());
            self.event_buffer.push_event(
                "response.content_part.added",
                EventPayload::Part { item_id, output_index, content_index, part },
            );
        }
        let event =
            EventPayload::TextDelta { item_id, output_index, content_index, delta, logprobs: &self.logprobs };
        self.event_buffer.push_event("response.output_text.delta", event);
        content[content_index].text += delta;
        content[content_index].logprobs.append(&mut self.logprobs);
    }

    fn add_arguments(&mut self, delta: &str) {
        let output_index = self.response.output.len() - 1;
        if let OutputItem::FunctionCall { id: item_id, arguments, .. } =
            &mut self.response.output[output_index]
            && !delta.is_empty()
        {
            *arguments += delta;
            let event = EventPayload::ArgumentsDelta { item_id, output_index, delta };
            self.event_buffer.push_event("response.function_call_arguments.delta", event);
        }
    }

    fn close_item(&mut self, final_status: ResponseStatus) {
        let Some((output_index, item)) = self.response.output.iter_mut().enumerate().next_back() else {
            return;
        };
        match item {
            OutputItem::Message { id: item_id, status, content, .. } => {
                *status = final_status;
                content[0].logprobs.append(&mut self.logprobs);
                let (content_index, part @ OutputText { text, logprobs, .. }) = (0, &content[0]);
                let event = EventPayload::Text { item_id, output_index, content_index, text, logprobs };
                self.event_buffer.push_event("response.output_text.done", event);
                self.event_buffer.push_event(
                    "response.content_part.done",
                    EventPayload::Part { item_id, output_index, content_index, part },
                );
            }
            OutputItem::FunctionCall { id: item_id, status, name, arguments, .. } => {
                *status = final_status;
                let event = EventPayload::Arguments { item_id, output_index, name, arguments };
                self.event_buffer.push_event("response.function_call_arguments.done", event);
            }
        }
        self.event_buffer.push_event("response.output_item.done", EventPayload::Item { output_index, item });
    }

    fn finish_response(&mut self, finish_reason: FinishReason) {
        let is_truncated = finish_reason == FinishReason::Length;
        self.response.status =
            if is_truncated { ResponseStatus::Incomplete } else { ResponseStatus::Completed };
        self.close_item(self.response.status);
        self.response.incomplete_details =
            is_truncated.then_some(IncompleteDetails { reason: "max_output_tokens" });
        self.response.usage = Some(self.usage.into());
        self.push_response_event(if is_truncated { "response.incomplete" } else { "response.completed" });
    }
}
