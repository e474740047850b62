//! The input of a chat template, and prompt text for the features that a template does not support.

use serde_json::{Map, Value};
use sgr_grammar::ToolCalls;

use super::tojson::format_json;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// In the format of chat completions.
    pub tools: Vec<Value>,
    pub add_generation_prompt: bool,
    /// Additional variables for the template.
    pub variables: Map<String, Value>,
}

#[derive(Default)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
    pub name: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// For a tool result, the id of its tool call.
    pub tool_call_id: Option<String>,
}

pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Value,
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    fn append_content(&mut self, separator: &str, text: &str) {
        self.content += if self.content.is_empty() { "" } else { separator };
        self.content += text;
    }
}

impl Conversation {
    /// Appends a paragraph to the system message, which precedes the text that differs between requests.
    fn append_system_prompt(&mut self, paragraph: &str) {
        if self.messages.first().is_none_or(|first| first.role != "system") {
            self.messages.insert(0, Message::new("system", ""));
        }
        self.messages[0].append_content("\n\n", paragraph);
    }

    pub fn append_schema_prompt(&mut self, schema: &Value) {
        self.append_system_prompt(&format!(
            "Reply with JSON that follows this schema:\n{}",
            format_json(schema)
        ));
    }

    /// For a template that ignores `tools`.
    pub fn append_tools_prompt(&mut self) {
        let tools = Vec::from_iter(self.tools.iter().map(|tool| format_json(&tool["function"]))).join("\n");
        let example = format_tool_call("NAME", "ARGUMENTS");
        self.append_system_prompt(&format!(
            "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}"
        ));
    }

    /// Moves earlier tool calls into their messages' content, for a template that ignores `tool_calls`.
    pub fn inline_tool_calls(&mut self) {
        for message in &mut self.messages {
            for call in std::mem::take(&mut message.tool_calls) {
                message.append_content("\n", &format_tool_call(&call.name, &format_json(&call.arguments)));
            }
        }
    }
}

fn format_tool_call(name: &str, arguments: &str) -> String {
    [ToolCalls::OPEN, ToolCalls::BEFORE_NAME, name, ToolCalls::AFTER_NAME, arguments, ToolCalls::CLOSE]
        .concat()
}
