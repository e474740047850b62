//! The model's chat template, in the Jinja environment that transformers gives it.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;
use sgr_grammar::ToolCalls;

use super::tojson::tojson_filter;
use super::{Conversation, Message, TokenizerConfig};

/// The name has no extension, which disables HTML escaping.
const TEMPLATE_NAME: &str = "chat_template";

/// Qwen2.5's template takes about 50 steps per message.
const MAX_STEPS: u64 = 5_000_000;

/// How a template handles its `tools` variable.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolSupport {
    None,
    /// It prompts for tool calls in the Hermes format, which the server enforces.
    Hermes,
    OtherFormat,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    pub tool_support: ToolSupport,
}

impl ChatTemplate {
    /// Uses `source` if it is set, and otherwise the template in `config`.
    pub fn from_source_or_config(
        source: Option<String>,
        config: &TokenizerConfig,
    ) -> Result<Option<Self>, Error> {
        let Some(source) = source.as_deref().or(config.get_chat_template()) else { return Ok(None) };
        let mut environment = Environment::new();
        // Debug output would quote the messages in errors.
        environment.set_debug(false);
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson_filter);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, text) in config.list_named_tokens() {
            environment.add_global(name.to_owned(), text);
        }
        // Jinja reads every kind of line ending in a template as a newline.
        environment.add_template_owned(TEMPLATE_NAME, source.replace("\r\n", "\n").replace('\r', "\n"))?;
        let tool_support =
            match environment.get_template(TEMPLATE_NAME)?.undeclared_variables(false).contains("tools") {
                false => ToolSupport::None,
                true if source.contains(ToolCalls::OPEN) => ToolSupport::Hermes,
                true => ToolSupport::OtherFormat,
            };
        Ok(Some(Self { environment, tool_support }))
    }

    /// All user-provided text passes through `escape` first.
    pub fn render_prompt(
        &self,
        conversation: &Conversation,
        escape: &dyn Fn(&str) -> String,
    ) -> Result<String, Error> {
        let Conversation { messages, tools, add_generation_prompt, variables } = conversation;
        let tools = Value::from_iter(tools.iter().map(|tool| to_template_value(tool, escape)));
        let builtin_variables = [
            ("messages", messages.iter().map(|message| to_template_message(message, escape)).collect()),
            ("tools", if tools.is_true() { tools } else { Value::from(()) }),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(*add_generation_prompt)),
        ];
        let variables =
            variables.iter().map(|(name, value)| (name.as_str(), to_template_value(value, escape)));
        let rendered = self
            .environment
            .get_template(TEMPLATE_NAME)?
            .render(Value::from_pairs(variables.chain(builtin_variables)));
        rendered.map_err(|error| match error.kind() {
            kind @ ErrorKind::OutOfFuel => {
                Error::new(kind, format!("{} messages exceed the limit of {MAX_STEPS} steps", messages.len()))
            }
            _ => error,
        })
    }
}

fn to_template_message(message: &Message, escape: &dyn Fn(&str) -> String) -> Value {
    let escape_string = |text: &String| Value::from(escape(text));
    let tool_calls = message.tool_calls.iter().map(|call| {
        let function =
            [("name", escape_string(&call.name)), ("arguments", to_template_value(&call.arguments, escape))];
        let fields = [("type", Value::from("function")), ("function", Value::from_pairs(function))];
        Value::from_pairs(call.id.as_ref().map(|id| ("id", escape_string(id))).into_iter().chain(fields))
    });
    let fields = [
        ("role", Some(message.role.into())),
        ("content", Some(escape_string(&message.content))),
        ("name", message.name.as_ref().map(escape_string)),
        ("tool_calls", (!message.tool_calls.is_empty()).then(|| tool_calls.collect())),
        ("tool_call_id", message.tool_call_id.as_ref().map(escape_string)),
    ];
    Value::from_pairs(fields.into_iter().filter_map(|(name, value)| Some((name, value?))))
}

/// Converts `value` as Python's `json.loads` would, and applies `escape` to its strings.
pub(super) fn to_template_value(value: &Json, escape: &dyn Fn(&str) -> String) -> Value {
    match value {
        Json::Null => Value::from(()),
        Json::Bool(boolean) => Value::from(*boolean),
        Json::Number(number) => match number.as_i128() {
            Some(integer) => Value::from(integer),
            None => Value::from(number.as_str().parse::<f64>().expect("a JSON number is a float too")),
        },
        Json::String(text) => Value::from(escape(text)),
        Json::Array(items) => items.iter().map(|item| to_template_value(item, escape)).collect(),
        Json::Object(members) => Value::from_pairs(
            members.iter().map(|(key, member)| (escape(key), to_template_value(member, escape))),
        ),
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))?;
    Ok(text)
}
