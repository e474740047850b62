//! A request's tools, and which of them the model may call.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::body::{RequestBody, deserialize_at_param};
use super::error::ApiError;
use crate::model::ServedModel;
use crate::settings::format_excerpt;
use crate::text::ToolSupport;

const MAX_TOOLS: usize = 1024;

#[derive(Deserialize, JsonSchema)]
pub struct ToolFields<T> {
    tools: Option<Vec<T>>,
    /// `auto` by default.
    #[schemars(with = "Option<WireToolChoice>")]
    tool_choice: Option<Value>,
    /// Whether an output may contain several tool calls. True by default if the chat template uses the Hermes format.
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", variant_identifier, expecting = "`function`")]
enum ToolType {
    Function,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool with a `function`")]
pub struct ChatTool {
    #[serde(rename = "type")]
    _tool_type: Option<ToolType>,
    function: Function,
}

/// Its other fields, such as `description`, go into the prompt.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a function with a `name`")]
struct Function {
    name: String,
    /// The JSON Schema of its arguments, which is enforced with or without `strict`.
    parameters: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool with a `name`")]
pub struct ResponsesTool {
    #[serde(rename = "type")]
    _tool_type: ToolType,
    name: String,
    /// The JSON Schema of its arguments, which is enforced with or without `strict`.
    parameters: Option<Map<String, Value>>,
}

/// An endpoint's wire format for a tool.
pub trait WireTool: DeserializeOwned {
    /// The path from a tool to its name and parameters.
    const FUNCTION_PATH: &str;

    fn into_function(self) -> (String, Option<Map<String, Value>>);

    /// The tool as chat templates expect it.
    fn to_template_tool(raw_tool: &Value) -> Value;
}

impl WireTool for ChatTool {
    const FUNCTION_PATH: &str = ".function";

    fn into_function(self) -> (String, Option<Map<String, Value>>) {
        (self.function.name, self.function.parameters)
    }

    fn to_template_tool(raw_tool: &Value) -> Value {
        raw_tool.clone()
    }
}

impl WireTool for ResponsesTool {
    const FUNCTION_PATH: &str = "";

    fn into_function(self) -> (String, Option<Map<String, Value>>) {
        (self.name, self.parameters)
    }

    fn to_template_tool(raw_tool: &Value) -> Value {
        let fields = raw_tool.as_object().into_iter().flatten().filter(|(name, _)| *name != "type");
        let function = Value::from_iter(fields.map(|(name, value)| (name, value.clone())));
        Value::from_iter([("type", "function".into()), ("function", function)])
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "WireChoice")]
enum WireToolChoice {
    Mode(ToolChoiceMode),
    Named(NamedTool),
    AllowedTools { allowed_tools: AllowedTools },
    FlatAllowedTools(AllowedTools),
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", variant_identifier)]
#[schemars(rename = "Mode")]
pub enum ToolChoiceMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a function's name")]
#[schemars(rename = "Named")]
enum NamedTool {
    Nested { function: FunctionName },
    Flat(FunctionName),
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Name")]
struct FunctionName {
    name: String,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Subset")]
struct AllowedTools {
    mode: ToolChoiceMode,
    tools: Vec<NamedTool>,
}

impl NamedTool {
    fn into_name(self) -> String {
        let (Self::Nested { function } | Self::Flat(function)) = self;
        function.name
    }
}

/// The tool calls that an output may contain. Its serialized form is part of the grammar cache key.
#[derive(Serialize)]
pub struct CallableTools {
    pub tools: Vec<CallableTool>,
    pub is_required: bool,
    pub is_parallel: bool,
    /// Whether the request named the one tool to call.
    #[serde(skip)]
    pub is_named: bool,
}

#[derive(Serialize)]
pub struct CallableTool {
    /// Its path in the request, for errors.
    #[serde(skip)]
    pub param: String,
    pub name: String,
    pub parameters: Value,
}

#[derive(Default)]
pub struct ToolConfig {
    /// All the tools, for the chat template, including those that `tool_choice` excludes.
    pub template_tools: Vec<Value>,
    pub callable_tools: Option<CallableTools>,
}

impl ToolConfig {
    pub fn from_body<T: WireTool>(body: &RequestBody, model: &ServedModel) -> Result<Self, ApiError> {
        let fields: ToolFields<T> = body.deserialize_fields()?;
        let raw_tools = body.fields.get("tools").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        if raw_tools.len() > MAX_TOOLS {
            return Err(ApiError::from_invalid_param(
                "tools",
                format!("has {} tools, but the limit is {MAX_TOOLS}", raw_tools.len()),
            ));
        }
        let tools = fields.tools.into_iter().flatten().enumerate().map(|(index, tool)| {
            let (name, parameters) = tool.into_function();
            let parameters = match parameters.filter(|schema| !schema.is_empty()) {
                Some(schema) => schema.into(),
                None => json!({"additionalProperties": false}),
            };
            CallableTool { param: format!("tools[{index}]{}", T::FUNCTION_PATH), name, parameters }
        });
        let mut tools: Vec<_> = tools.collect();

        let choice = fields
            .tool_choice
            .as_ref()
            .map_or(Ok(WireToolChoice::Mode(ToolChoiceMode::Auto)), parse_tool_choice)?;
        let is_named = matches!(choice, WireToolChoice::Named(_));
        let (mode, names) = match choice {
            WireToolChoice::Mode(mode) => (mode, None),
            WireToolChoice::Named(tool) => (ToolChoiceMode::Required, Some(vec![tool])),
            WireToolChoice::AllowedTools { allowed_tools }
            | WireToolChoice::FlatAllowedTools(allowed_tools) => {
                (allowed_tools.mode, Some(allowed_tools.tools))
            }
        };
        if let Some(names) = names {
            let names = Vec::from_iter(names.into_iter().map(NamedTool::into_name));
            if let Some(name) = names.iter().find(|name| tools.iter().all(|tool| tool.name != **name)) {
                let message =
                    format!("names {}, which is not in `tools`", format_excerpt(&name.as_str().into()));
                return Err(ApiError::from_invalid_param("tool_choice", message));
            }
            tools.retain(|tool| names.contains(&tool.name));
        }
        if mode == ToolChoiceMode::Required && tools.is_empty() {
            return Err(ApiError::from_invalid_param(
                "tool_choice",
                "requires a call, but there is no tool to call",
            ));
        }
        // A model that is not trained on this format does not stop after a call, and repeats it.
        let supports_tool_calls =
            model.template.as_ref().is_some_and(|template| template.tool_support == ToolSupport::Hermes);
        let callable_tools = (mode != ToolChoiceMode::None && !tools.is_empty()).then(|| CallableTools {
            tools,
            is_required: mode == ToolChoiceMode::Required,
            is_parallel: !is_named && fields.parallel_tool_calls.unwrap_or(supports_tool_calls),
            is_named,
        });
        Ok(Self { template_tools: raw_tools.iter().map(T::to_template_tool).collect(), callable_tools })
    }
}

fn parse_tool_choice(choice: &Value) -> Result<WireToolChoice, ApiError> {
    let is_known = choice.is_string() || choice["type"] == "function" || choice["type"] == "allowed_tools";
    deserialize_at_param("tool_choice", choice).ok().filter(|_| is_known).ok_or_else(|| {
        let expected = r#""none", "auto", "required", a named function or `allowed_tools`"#;
        ApiError::from_invalid_param(
            "tool_choice",
            format!("must be {expected}, but is {}", format_excerpt(choice)),
        )
    })
}
