//! Chat messages, and the prompt that is rendered from them.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use sgr_executor::TokenId;

use super::body::{RequestBody, check_size};
use super::constraint::Constraint;
use super::error::ApiError;
use super::tools::ToolConfig;
use crate::model::ServedModel;
use crate::settings::{UnimplementedField, format_excerpt, reject_unimplemented};
use crate::text::{ChatTemplate, Conversation, Message, Tokenizer, ToolCall, ToolSupport};

const UNIMPLEMENTED_IN_MESSAGE: &[UnimplementedField] =
    &[("function_call", &[]), ("audio", &[]), ("images", &["[]"])];
/// Template variables that come from top-level request fields.
const RESERVED_VARIABLES: [&str; 4] = ["messages", "tools", "documents", "add_generation_prompt"];

#[derive(Deserialize, JsonSchema)]
pub struct MessageFields {
    messages: Vec<ChatMessage>,
}

#[derive(Deserialize, JsonSchema)]
pub struct TemplateFields {
    /// Whether the prompt ends with the start of an assistant message. True by default.
    add_generation_prompt: Option<bool>,
    /// Additional variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with a `role` and a `content`")]
pub struct ChatMessage {
    role: Role,
    #[schemars(with = "Option<MessageContent>")]
    content: Option<Value>,
    name: Option<String>,
    tool_calls: Option<Vec<MessageToolCall>>,
    tool_call_id: Option<String>,
    refusal: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", variant_identifier, expecting = "a role, such as `user`")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

/// Text, or parts that are joined with newlines.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only provides the schema; the field is parsed manually for better errors")]
#[schemars(rename = "Content")]
pub enum MessageContent {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "Part")]
pub enum ContentPart {
    Text { text: String },
    InputText { text: String },
    OutputText { text: String },
    Refusal { refusal: String },
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a call with a `function`")]
#[schemars(rename = "EarlierCall")]
struct MessageToolCall {
    id: Option<String>,
    function: MessageFunction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a function with a `name` and `arguments`")]
#[schemars(rename = "EarlierFunction")]
struct MessageFunction {
    name: String,
    /// JSON, inline or encoded in a string.
    arguments: Option<Value>,
}

impl ChatMessage {
    /// `raw_message` is the same message as JSON, including the fields that this type does not declare.
    pub fn into_message(self, param: &str, raw_message: &Value) -> Result<Message, ApiError> {
        let Some(raw_message) = raw_message.as_object() else {
            return Err(ApiError::from_invalid_param(param, "must be an object"));
        };
        reject_unimplemented(raw_message, UNIMPLEMENTED_IN_MESSAGE)
            .map_err(|error| ApiError::from_nested_setting(param, error))?;
        let content = match self.content {
            None if matches!(self.role, Role::Assistant | Role::Tool) => self.refusal.unwrap_or_default(),
            content => parse_text_content(&format!("{param}.content"), content.unwrap_or_default())?,
        };
        let tool_calls = self.tool_calls.into_iter().flatten();
        let tool_calls = Vec::from_iter(
            tool_calls.map(|call| build_tool_call(call.id, call.function.name, call.function.arguments)),
        );
        if !tool_calls.is_empty() && self.role != Role::Assistant {
            return Err(ApiError::from_invalid_param(
                format!("{param}.tool_calls"),
                "only assistant messages can have tool calls",
            ));
        }
        let role = match self.role {
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        Ok(Message { role, content, name: self.name, tool_calls, tool_call_id: self.tool_call_id })
    }
}

/// Templates expect parsed arguments. Those that are truncated or too large to parse stay a string.
pub fn build_tool_call(id: Option<String>, name: String, arguments: Option<Value>) -> ToolCall {
    let arguments = match arguments.filter(|arguments| *arguments != "") {
        Some(Value::String(text)) if check_size(text.as_bytes()).is_ok() => {
            serde_json::from_str(&text).unwrap_or(Value::String(text))
        }
        other => other.unwrap_or_else(|| Map::new().into()),
    };
    ToolCall { id, name, arguments }
}

pub fn parse_text_content(param: &str, content: Value) -> Result<String, ApiError> {
    let parse_part = |(index, part): (usize, &Value)| match ContentPart::deserialize(part) {
        Ok(
            ContentPart::Text { text } | ContentPart::InputText { text } | ContentPart::OutputText { text },
        ) => Ok(text),
        Ok(ContentPart::Refusal { refusal }) => Ok(refusal),
        Err(_) if let Some(text) = part.as_str() => Ok(text.to_owned()),
        Err(_) => {
            let message = format!(
                r#"only {{"type": "text", "text": ...}} is implemented, not {}"#,
                format_excerpt(part)
            );
            Err(ApiError::from_invalid_param(format!("{param}[{index}]"), message))
        }
    };
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            Ok(parts.iter().enumerate().map(parse_part).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        other => {
            let message =
                format!("must be a string or a list of text parts, but is {}", format_excerpt(&other));
            Err(ApiError::from_invalid_param(param, message))
        }
    }
}

pub fn parse_chat_messages(body: &RequestBody) -> Result<Vec<Message>, ApiError> {
    let messages = body.deserialize_fields::<MessageFields>()?.messages.into_iter().enumerate();
    messages
        .map(|(index, message)| {
            message.into_message(&format!("messages[{index}]"), &body.fields["messages"][index])
        })
        .collect()
}

/// A conversation that is ready for the model's template.
pub struct ChatPrompt<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    /// The `param` of an error in the prompt.
    param: &'static str,
    conversation: Conversation,
    pub constraint: Option<Constraint>,
}

impl<'a> ChatPrompt<'a> {
    pub fn new(
        param: &'static str,
        messages: Vec<Message>,
        tools: ToolConfig,
        body: &RequestBody,
        model: &'a ServedModel,
    ) -> Result<Self, ApiError> {
        if messages.is_empty() {
            return Err(ApiError::from_invalid_param(param, "must contain at least one message"));
        }
        let Some(template) = &model.template else {
            return Err(ApiError::from_invalid_param(
                param,
                "this model has no chat template: use /v1/completions",
            ));
        };
        reject_unimplemented(&body.fields, &[("add_special_tokens", &["false"])])?;
        let fields: TemplateFields = body.deserialize_fields()?;
        let variables = fields.chat_template_kwargs.unwrap_or_default();
        if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
            return Err(ApiError::from_invalid_param(
                format!("chat_template_kwargs.{name}"),
                "belongs at the top level",
            ));
        }
        let mut conversation = Conversation {
            messages,
            tools: tools.template_tools,
            add_generation_prompt: fields.add_generation_prompt.unwrap_or(true),
            variables,
        };
        let constraint = Constraint::from_body(body, tools.callable_tools)?;
        let callable_tools = constraint.as_ref().and_then(Constraint::get_callable_tools);
        let is_tool_call_optional = callable_tools.is_some_and(|callable_tools| !callable_tools.is_required);
        let prompt_constraint = constraint.as_ref().filter(|constraint| constraint.options.schema_in_prompt);
        if let Some(schema) = prompt_constraint.and_then(Constraint::get_content_schema) {
            conversation.append_schema_prompt(schema);
        }
        match template.tool_support {
            ToolSupport::None => {
                conversation.inline_tool_calls();
                // A model never calls a tool voluntarily unless the prompt describes it.
                if is_tool_call_optional || (callable_tools.is_some() && prompt_constraint.is_some()) {
                    conversation.append_tools_prompt();
                }
            }
            ToolSupport::OtherFormat if is_tool_call_optional => {
                let message = "\"auto\" needs a chat template that asks for calls in <tool_call> tags, \
                    and this model's has another format: use \"required\" or name a tool";
                return Err(ApiError::from_invalid_param("tool_choice", message));
            }
            ToolSupport::Hermes | ToolSupport::OtherFormat => {}
        }
        Ok(Self { template, tokenizer: &model.tokenizer, param, conversation, constraint })
    }

    /// Text that cannot fit in `max_tokens` is rejected before it is tokenized.
    pub fn encode_tokens(&self, max_tokens: usize) -> Result<Vec<TokenId>, ApiError> {
        let text = self
            .template
            .render_prompt(&self.conversation, &|text| self.tokenizer.escape_special_tokens(text));
        let text = text.map_err(|error| {
            ApiError::from_invalid_param(
                self.param,
                format!("the model's chat template rejected them: {error}"),
            )
        })?;
        self.tokenizer
            .encode_rendered(&text, max_tokens)
            .map_err(|error| ApiError::from_invalid_param(self.param, error))
    }
}
