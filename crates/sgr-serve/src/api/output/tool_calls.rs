//! Splits an output into content and tool calls. The grammar guarantees that they are well formed.

use std::mem::take;

use sgr_grammar::ToolCalls;

use super::delta::{OutputDelta, ToolCallDelta, ToolCallHeader};
use super::stream_matcher::StreamMatcher;
use crate::api::generation::generate_id;

enum ParserState {
    /// Before the first character of an output that is either tool calls or a JSON value.
    Start,
    JsonValue,
    FreeText(StreamMatcher),
    /// After a call's arguments or its opening tag, and before the next arguments.
    CallHeader(String),
    Arguments(ArgumentsParser),
}

#[derive(Default)]
struct ArgumentsParser {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    has_members: bool,
    /// The whitespace after the opening brace. It is buffered so that empty arguments are always `{}`.
    leading_whitespace: String,
}

pub struct ToolCallParser {
    state: ParserState,
    pub call_count: usize,
}

impl ToolCallParser {
    pub fn new(has_free_text: bool) -> Self {
        let make_free_text_state =
            || ParserState::FreeText(StreamMatcher::new([ToolCalls::OPEN.to_owned()].into()));
        Self { state: if has_free_text { make_free_text_state() } else { ParserState::Start }, call_count: 0 }
    }

    pub fn push(&mut self, text: &str, delta: &mut OutputDelta) {
        text.chars().for_each(|character| self.push_char(character, delta));
    }

    /// Whether the output is a JSON value instead of tool calls.
    pub fn has_json_value(&self) -> bool {
        matches!(self.state, ParserState::JsonValue)
    }

    /// Emits the buffered text that is a prefix of the opening tag.
    pub fn flush_text(&mut self, delta: &mut OutputDelta) {
        if let ParserState::FreeText(stream_matcher) = &mut self.state {
            delta.text += &take(&mut stream_matcher.buffered_text);
        }
    }

    fn push_char(&mut self, character: char, delta: &mut OutputDelta) {
        match &mut self.state {
            ParserState::Start if ToolCalls::OPEN.starts_with(character) => {
                self.state = ParserState::CallHeader(String::new())
            }
            ParserState::Start | ParserState::JsonValue => {
                self.state = ParserState::JsonValue;
                delta.text.push(character);
            }
            ParserState::FreeText(stream_matcher) => {
                stream_matcher.push(character, &mut delta.text);
                if stream_matcher.find_matches().next().is_some() {
                    self.state = ParserState::CallHeader(String::new());
                }
            }
            ParserState::CallHeader(header) => {
                header.push(character);
                let before_arguments = header.strip_suffix(ToolCalls::AFTER_NAME);
                if let Some((_, name)) = before_arguments
                    .and_then(|before_arguments| before_arguments.split_once(ToolCalls::BEFORE_NAME))
                {
                    let call_header =
                        Some(ToolCallHeader { id: generate_id("call_"), name: name.to_owned() });
                    delta.tool_calls.push(ToolCallDelta {
                        index: self.call_count,
                        header: call_header,
                        arguments: String::new(),
                    });
                    self.call_count += 1;
                    self.state = ParserState::Arguments(ArgumentsParser::default());
                }
            }
            ParserState::Arguments(arguments) => {
                arguments
                    .push_char(character, &mut delta.get_or_insert_tool_call(self.call_count - 1).arguments);
                if arguments.depth == 0 {
                    self.state = ParserState::CallHeader(String::new());
                }
            }
        }
    }
}

impl ArgumentsParser {
    fn push_char(&mut self, character: char, text: &mut String) {
        if self.depth == 1 && !self.has_members && character != '}' {
            if character.is_ascii_whitespace() {
                return self.leading_whitespace.push(character);
            }
            self.has_members = true;
            *text += &self.leading_whitespace;
        }
        text.push(character);
        match character {
            _ if take(&mut self.is_escaped) => {}
            '\\' => self.is_escaped = true,
            '"' => self.is_in_string = !self.is_in_string,
            '{' if !self.is_in_string => self.depth += 1,
            '}' if !self.is_in_string => self.depth -= 1,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_in_chunks(has_free_text: bool, text: &str, chunk_size: usize) -> (String, Vec<[String; 2]>) {
        let (mut parser, mut output) = (ToolCallParser::new(has_free_text), OutputDelta::default());
        for chunk in Vec::from_iter(text.chars()).chunks(chunk_size) {
            let mut delta = OutputDelta::default();
            parser.push(&String::from_iter(chunk), &mut delta);
            output.append(delta);
        }
        parser.flush_text(&mut output);
        (
            output.text,
            output.tool_calls.into_iter().map(|call| [call.header.unwrap().name, call.arguments]).collect(),
        )
    }

    #[test]
    fn content_and_tool_calls_do_not_depend_on_chunk_size() {
        let tricky_arguments = r#"{ "a": {"b": "}\"}\n</tool_call>\\"}, "name": "<tool_call>"}"#;
        let calls_text = format!(
            "<tool_call>\n{{\"name\": \"é\", \"arguments\": {tricky_arguments}}}\n</tool_call>\n\
             <tool_call>\n{{\"name\": \"none\", \"arguments\": {{\n }}}}\n</tool_call>"
        );
        let expected = vec![["é", tricky_arguments].map(String::from), ["none", "{}"].map(String::from)];
        for chunk_size in 1..calls_text.len() {
            assert_eq!(parse_in_chunks(false, &calls_text, chunk_size), (String::new(), expected.clone()));
            assert_eq!(
                parse_in_chunks(true, &format!("a <tool<{calls_text}"), chunk_size),
                ("a <tool<".into(), expected.clone())
            );
            assert_eq!(parse_in_chunks(true, "1 <tool_", chunk_size), ("1 <tool_".into(), vec![]));
            assert_eq!(
                parse_in_chunks(false, tricky_arguments, chunk_size),
                (tricky_arguments.into(), vec![])
            );
        }
    }
}
