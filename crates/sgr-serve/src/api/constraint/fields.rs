//! The request fields that specify a constraint or its options, under vLLM's and OpenAI's names.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use sgr_grammar::{JsonOptions, UnlistedProperties, Whitespace};

use super::{Constraint, ConstraintKind, ConstraintOptions, StructuralTag};
use crate::api::body::{check_size, deserialize_at_param};
use crate::api::error::ApiError;
use crate::api::tools::CallableTools;

pub const CONSTRAINT_FIELD_NAMES: [&str; 8] = [
    "structured_outputs",
    "response_format",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_whitespace_pattern",
];

#[derive(Deserialize, JsonSchema)]
pub struct ConstraintFields {
    structured_outputs: Option<StructuredOutputs>,
    response_format: Option<ResponseFormat>,
    /// The Responses API has its constraint here.
    #[schemars(with = "Option<TextSettings>")]
    text: Option<Value>,
    structural_tag: Option<Value>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    guided_whitespace_pattern: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a constraint, such as `json`")]
struct StructuredOutputs {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    structural_tag: Option<Value>,
    whitespace_pattern: Option<String>,
    disable_any_whitespace: Option<bool>,
    disable_additional_properties: Option<bool>,
    unlisted_properties: Option<UnlistedPropertiesMode>,
    /// Adds each value's probability, masked mass and alternatives to a choice.
    field_report: Option<bool>,
    on_length: Option<OnLength>,
    /// Adds the schema to the system message.
    schema_in_prompt: Option<bool>,
}

/// What happens when the output reaches `max_tokens` or `max_model_len`.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", variant_identifier)]
enum OnLength {
    /// Truncates the output.
    #[serde(rename = "cut")]
    Truncate,
    /// Completes the output within the limit, so that it always satisfies its constraint.
    Close,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case", variant_identifier)]
#[schemars(rename = "Unlisted")]
pub enum UnlistedPropertiesMode {
    Allow,
    Invited,
    Forbid,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a `type`")]
struct ResponseFormat {
    #[serde(rename = "type")]
    kind: FormatKind,
    json_schema: Option<NamedSchema>,
    structures: Option<Value>,
    triggers: Option<Value>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", variant_identifier)]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
    StructuralTag,
}

/// `name`, `description` and `strict` are ignored: a schema is always enforced.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
struct NamedSchema {
    schema: Value,
}

#[derive(Deserialize, JsonSchema)]
struct TextSettings {
    format: Option<TextFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
struct TextFormat {
    #[serde(rename = "type")]
    kind: FormatKind,
    schema: Option<Value>,
}

/// A setting, after the path of the request field that specified it.
type WithParam<T> = (&'static str, T);

impl ConstraintFields {
    pub fn into_constraint(
        self,
        callable_tools: Option<CallableTools>,
    ) -> Result<Option<Constraint>, ApiError> {
        let has_structured_outputs = self.structured_outputs.is_some();
        let outputs = self.structured_outputs.unwrap_or_default();
        let is_set = |flag: Option<bool>| (flag == Some(true)).then_some(());
        let kind = require_at_most_one([
            outputs.json.map(|value| parse_schema("structured_outputs.json", value)).transpose()?,
            is_set(outputs.json_object)
                .map(|()| ("structured_outputs.json_object", make_any_object_schema())),
            outputs.regex.map(|pattern| ("structured_outputs.regex", ConstraintKind::Regex(pattern))),
            outputs.choice.map(|texts| ("structured_outputs.choice", ConstraintKind::Choice(texts))),
            outputs.grammar.map(|text| ("structured_outputs.grammar", ConstraintKind::Ebnf(text))),
            outputs
                .structural_tag
                .map(|value| parse_structural_tag("structured_outputs.structural_tag", value))
                .transpose()?,
            self.response_format.map(ResponseFormat::into_constraint_kind).transpose()?.flatten(),
            self.text.as_ref().map(parse_text_format).transpose()?.flatten(),
            self.structural_tag.map(|value| parse_structural_tag("structural_tag", value)).transpose()?,
            self.guided_json.map(|value| parse_schema("guided_json", value)).transpose()?,
            self.guided_regex.map(|pattern| ("guided_regex", ConstraintKind::Regex(pattern))),
            self.guided_choice.map(|texts| ("guided_choice", ConstraintKind::Choice(texts))),
            self.guided_grammar.map(|text| ("guided_grammar", ConstraintKind::Ebnf(text))),
        ])?;
        let kind = match callable_tools {
            Some(callable_tools) => Some(add_tool_calls(callable_tools, kind)?),
            None => kind,
        };
        let whitespace = require_at_most_one([
            outputs
                .whitespace_pattern
                .map(|pattern| ("structured_outputs.whitespace_pattern", Whitespace::Pattern(pattern))),
            is_set(outputs.disable_any_whitespace)
                .map(|()| ("structured_outputs.disable_any_whitespace", Whitespace::None)),
            self.guided_whitespace_pattern
                .map(|pattern| ("guided_whitespace_pattern", Whitespace::Pattern(pattern))),
        ])?;
        let unlisted_properties = require_at_most_one([
            outputs.unlisted_properties.map(|unlisted_properties| {
                ("structured_outputs.unlisted_properties", unlisted_properties.into())
            }),
            is_set(outputs.disable_additional_properties)
                .filter(|()| !matches!(outputs.unlisted_properties, Some(UnlistedPropertiesMode::Forbid)))
                .map(|()| ("structured_outputs.disable_additional_properties", UnlistedProperties::Forbid)),
        ])?;

        let is_json = matches!(
            kind,
            Some((
                _,
                ConstraintKind::Schema(_)
                    | ConstraintKind::StructuralTag(_)
                    | ConstraintKind::ToolCalls { .. }
            ))
        );
        if let Some(param) = whitespace
            .as_ref()
            .map(|&(param, _)| param)
            .or(unlisted_properties.map(|(param, _)| param))
            .filter(|_| !is_json)
        {
            return Err(ApiError::from_invalid_param(
                param,
                "applies only to JSON, and this request has no JSON constraint",
            ));
        }
        let options = ConstraintOptions {
            field_report: outputs.field_report.unwrap_or(false),
            closes_at_length_limit: outputs.on_length == Some(OnLength::Close),
            schema_in_prompt: outputs.schema_in_prompt.unwrap_or(false),
        };
        let needs_schema =
            [("field_report", options.field_report), ("schema_in_prompt", options.schema_in_prompt)];
        if let Some((name, _)) = needs_schema.iter().find(|(_, is_set)| *is_set)
            && !matches!(kind, Some((_, ConstraintKind::Schema(_) | ConstraintKind::ToolCalls { .. })))
        {
            return Err(ApiError::from_invalid_param(
                format!("structured_outputs.{name}"),
                "needs a JSON Schema or a tool to call, and this request has neither",
            ));
        }
        if has_structured_outputs && kind.is_none() {
            let message =
                "needs one of `json`, `json_object`, `regex`, `choice`, `grammar` and `structural_tag`";
            return Err(ApiError::from_invalid_param("structured_outputs", message));
        }
        let json_options = JsonOptions {
            whitespace: whitespace.unwrap_or_default().1,
            unlisted_properties: unlisted_properties.unwrap_or_default().1,
        };
        Ok(kind.map(|(param, kind)| Constraint { param, kind, json_options, options }))
    }
}

impl ResponseFormat {
    fn into_constraint_kind(self) -> Result<Option<WithParam<ConstraintKind>>, ApiError> {
        for (field, is_present, kind, name) in [
            ("json_schema", self.json_schema.is_some(), FormatKind::JsonSchema, "json_schema"),
            ("structures", self.structures.is_some(), FormatKind::StructuralTag, "structural_tag"),
            ("triggers", self.triggers.is_some(), FormatKind::StructuralTag, "structural_tag"),
        ] {
            if is_present != (self.kind == kind) {
                let message = if is_present { "applies only" } else { "is required" };
                return Err(ApiError::from_invalid_param(
                    format!("response_format.{field}"),
                    format!("{message} when `type` is {name:?}"),
                ));
            }
        }
        match (self.kind, self.json_schema) {
            (_, Some(named)) => parse_schema("response_format.json_schema.schema", named.schema).map(Some),
            (FormatKind::StructuralTag, _) => parse_structural_tag(
                "response_format",
                json!({"structures": self.structures, "triggers": self.triggers}),
            )
            .map(Some),
            (kind, _) => {
                Ok((kind == FormatKind::JsonObject).then(|| ("response_format", make_any_object_schema())))
            }
        }
    }
}

fn parse_text_format(text: &Value) -> Result<Option<WithParam<ConstraintKind>>, ApiError> {
    // On the other endpoints, a `text` that is not an object is an unknown field.
    let settings =
        text.is_object().then(|| deserialize_at_param::<TextSettings>("text", text)).transpose()?;
    let Some(format) = settings.and_then(|settings| settings.format) else { return Ok(None) };
    let param = "text.format.schema";
    match (format.kind, format.schema) {
        (FormatKind::JsonSchema, Some(value)) => parse_schema(param, value).map(Some),
        (FormatKind::JsonSchema, None) => {
            Err(ApiError::from_invalid_param(param, "is required when `type` is \"json_schema\""))
        }
        (FormatKind::StructuralTag, _) => Err(ApiError::from_invalid_param(
            "text.format.type",
            "send a structural tag in `structured_outputs`",
        )),
        _ if text["format"]
            .get("schema")
            .or(text["format"].get("json_schema"))
            .is_some_and(|schema| !schema.is_null()) =>
        {
            Err(ApiError::from_invalid_param(param, "applies only when `type` is \"json_schema\""))
        }
        (FormatKind::JsonObject, _) => Ok(Some(("text.format", make_any_object_schema()))),
        (FormatKind::Text, _) => Ok(None),
    }
}

/// A schema applies to an output without tool calls. Only JSON is always distinguishable from a tool call.
fn add_tool_calls(
    callable_tools: CallableTools,
    content: Option<WithParam<ConstraintKind>>,
) -> Result<WithParam<ConstraintKind>, ApiError> {
    match content {
        None => Ok(("tools", ConstraintKind::ToolCalls { callable_tools, content: None })),
        Some((param, ConstraintKind::Schema(schema))) => {
            Ok((param, ConstraintKind::ToolCalls { callable_tools, content: Some(schema) }))
        }
        Some((param, _)) => Err(ApiError::from_invalid_param(
            param,
            "conflicts with tools: use a JSON Schema, or set tool_choice to \"none\"",
        )),
    }
}

impl From<UnlistedPropertiesMode> for UnlistedProperties {
    fn from(unlisted_properties: UnlistedPropertiesMode) -> Self {
        match unlisted_properties {
            UnlistedPropertiesMode::Allow => Self::Allow,
            UnlistedPropertiesMode::Invited => Self::Invited,
            UnlistedPropertiesMode::Forbid => Self::Forbid,
        }
    }
}

fn require_at_most_one<T, const N: usize>(
    candidates: [Option<WithParam<T>>; N],
) -> Result<Option<WithParam<T>>, ApiError> {
    let mut settings = candidates.into_iter().flatten();
    match (settings.next(), settings.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(ApiError::from_invalid_param(second, format!("conflicts with {first}: send only one")))
        }
        (first, _) => Ok(first),
    }
}

fn make_any_object_schema() -> ConstraintKind {
    ConstraintKind::Schema(json!({"type": "object"}))
}

/// vLLM accepts JSON either inline or encoded in a string.
fn parse_embedded_json(param: &str, value: Value) -> Result<Value, ApiError> {
    let Value::String(text) = value else { return Ok(value) };
    check_size(text.as_bytes()).map_err(|message| ApiError::from_invalid_param(param, message))?;
    serde_json::from_str(&text)
        .map_err(|error| ApiError::from_invalid_param(param, format!("the string is not JSON: {error}")))
}

fn parse_schema(param: &'static str, value: Value) -> Result<WithParam<ConstraintKind>, ApiError> {
    Ok((param, ConstraintKind::Schema(parse_embedded_json(param, value)?)))
}

fn parse_structural_tag(param: &'static str, value: Value) -> Result<WithParam<ConstraintKind>, ApiError> {
    let structural_tag: StructuralTag = serde_path_to_error::deserialize(parse_embedded_json(param, value)?)
        .map_err(|error| ApiError::from_invalid_param(param, error))?;
    Ok((param, ConstraintKind::StructuralTag(structural_tag)))
}
