//! The OpenAPI document, generated from the request and response types.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::chat::{Chat, ChatFields};
use super::check::{CheckFields, CheckResponse};
use super::choices::{NonStreamingResponse, StreamChunk};
use super::completions::{CompletionFields, Completions};
use super::constraint::ConstraintFields;
use super::error::ErrorBody;
use super::generation_params::{CacheSaltField, GenerationFields, ModelField};
use super::info::{ModelList, VERSION, Version};
use super::messages::{MessageFields, TemplateFields};
use super::responses::{ResponseObject, ResponsesFields, StreamEvent};
use super::stop_params::StopFields;
use super::tokenization::{DetokenizeFields, DetokenizeResponse, TokenizeFields, TokenizeResponse};
use super::tools::{ChatTool, ResponsesTool, ToolFields};
use crate::settings::SamplingSettings;

type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

/// The field groups that all generation endpoints share.
const GENERATION_FIELDS: [SchemaFn; 6] = [
    ModelField::json_schema,
    ConstraintFields::json_schema,
    GenerationFields::json_schema,
    SamplingSettings::json_schema,
    StopFields::json_schema,
    CacheSaltField::json_schema,
];
const CONVERSATION_FIELDS: [SchemaFn; 3] =
    [MessageFields::json_schema, ToolFields::<ChatTool>::json_schema, TemplateFields::json_schema];

struct DocumentBuilder {
    request_schemas: SchemaGenerator,
    response_schemas: SchemaGenerator,
}

impl DocumentBuilder {
    fn describe_get(&mut self, summary: &str, content: Value) -> Value {
        json!({"get": self.describe_operation(summary, content)})
    }

    /// A body is deserialized into several types, so its schema has the fields of all `groups`.
    fn describe_post(&mut self, summary: &str, groups: &[&[SchemaFn]], content: Value) -> Value {
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for generate_schema in groups.concat() {
            let group = generate_schema(&mut self.request_schemas).to_value();
            properties.extend(group["properties"].as_object().cloned().unwrap_or_default());
            required.extend(group["required"].as_array().cloned().unwrap_or_default());
        }
        let schema = json!({"type": "object", "properties": properties, "required": required});
        let mut operation = self.describe_operation(summary, content);
        operation["requestBody"] =
            json!({"required": true, "content": {"application/json": {"schema": schema}}});
        json!({"post": operation})
    }

    fn describe_operation(&mut self, summary: &str, content: Value) -> Value {
        let error = json!({"description": "An error", "content": self.describe_json::<ErrorBody>()});
        json!({"summary": summary, "responses": {"200": {"description": "Success", "content": content}, "default": error}})
    }

    fn describe_json<T: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.response_schemas.subschema_for::<T>()}})
    }

    fn describe_json_or_events<T: JsonSchema, Event: JsonSchema>(&mut self) -> Value {
        let mut content = self.describe_json::<T>();
        let description = "With `stream`, server-sent events. `x-event-data` describes the JSON in them.";
        content["text/event-stream"] = json!({"schema": {"description": description, "x-event-data": self.response_schemas.subschema_for::<Event>()}});
        content
    }
}

pub fn build_document() -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let (request_schemas, response_schemas) =
        (settings.clone().into_generator(), settings.for_serialize().into_generator());
    let mut builder = DocumentBuilder { request_schemas, response_schemas };
    let mut paths = Map::new();

    let content = builder.describe_json_or_events::<NonStreamingResponse<Chat>, StreamChunk<Chat>>();
    let groups = [&CONVERSATION_FIELDS[..], &GENERATION_FIELDS, &[ChatFields::json_schema]];
    paths.insert("/v1/chat/completions".into(), builder.describe_post("A chat completion", &groups, content));

    let content =
        builder.describe_json_or_events::<NonStreamingResponse<Completions>, StreamChunk<Completions>>();
    let groups = [&[CompletionFields::json_schema as SchemaFn][..], &GENERATION_FIELDS];
    paths.insert(
        "/v1/completions".into(),
        builder.describe_post("The continuation of raw text or tokens", &groups, content),
    );

    let content = builder.describe_json_or_events::<ResponseObject, StreamEvent>();
    let endpoint_fields =
        [ResponsesFields::json_schema, ToolFields::<ResponsesTool>::json_schema, TemplateFields::json_schema];
    paths.insert(
        "/v1/responses".into(),
        builder.describe_post("A response to input items", &[&endpoint_fields, &GENERATION_FIELDS], content),
    );

    let content = builder.describe_json::<CheckResponse>();
    let endpoint_fields =
        [ConstraintFields::json_schema, CheckFields::json_schema, CacheSaltField::json_schema];
    paths.insert(
        "/v1/structured_outputs/check".into(),
        builder.describe_post("What a constraint allows", &[&endpoint_fields], content),
    );

    let content = builder.describe_json::<TokenizeResponse>();
    let groups = [&[ModelField::json_schema, TokenizeFields::json_schema][..], &CONVERSATION_FIELDS];
    let mut tokenize = builder.describe_post("The tokens of a text or of messages", &groups, content);
    let schema = &mut tokenize["post"]["requestBody"]["content"]["application/json"]["schema"];
    schema["required"] = json!([]);
    schema["oneOf"] = json!([{"required": ["prompt"]}, {"required": ["messages"]}]);
    paths.insert("/tokenize".into(), tokenize);

    let content = builder.describe_json::<DetokenizeResponse>();
    let endpoint_fields = [ModelField::json_schema, DetokenizeFields::json_schema];
    paths.insert(
        "/detokenize".into(),
        builder.describe_post("The text of tokens", &[&endpoint_fields], content),
    );

    let metrics = json!({"application/openmetrics-text": {"schema": {"type": "string"}}});
    for (path, summary, content, is_public) in [
        ("/v1/models", "The model's names and context length", builder.describe_json::<ModelList>(), false),
        ("/version", "The server's version", builder.describe_json::<Version>(), false),
        ("/health", "Whether the server accepts requests", json!({}), true),
        ("/metrics", "Metrics for Prometheus", metrics, true),
    ] {
        let mut route = builder.describe_get(summary, content);
        if is_public {
            route["get"]["security"] = json!([]);
        }
        paths.insert(path.into(), route);
    }

    let mut schemas = builder.request_schemas.take_definitions(true);
    for (name, schema) in builder.response_schemas.take_definitions(true) {
        assert!(
            schemas.insert(name, schema).is_none(),
            "a request type and a response type have the same schema name"
        );
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "sgr-serve", "description": env!("CARGO_PKG_DESCRIPTION"), "version": VERSION.version},
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    })
}
