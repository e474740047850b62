//! The routes that describe the server: its models, version, health and metrics.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::registry::Registry;
use schemars::JsonSchema;
use serde::Serialize;

use super::AppState;
use super::error::ApiError;
use crate::model::ServedModel;

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(rename = "Models")]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct ModelCard {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// The maximum number of tokens in a prompt and its output together.
    max_model_len: usize,
}

impl ModelList {
    pub fn from_model(model: &ServedModel) -> Self {
        let build_card = |name: &String| ModelCard {
            id: name.clone(),
            object: "model",
            created: chrono::Utc::now().timestamp(),
            owned_by: "sgr-serve",
            max_model_len: model.engine.get_limits().max_model_len,
        };
        Self { object: "list", data: model.names.iter().map(build_card).collect() }
    }
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Version {
    pub version: &'static str,
}

pub const VERSION: Version = Version { version: env!("CARGO_PKG_VERSION") };

pub async fn get_health(State(AppState { model, .. }): State<AppState>) -> Result<(), ApiError> {
    if model.engine.is_alive() { Ok(()) } else { Err(sgr_engine::GenerationError::EngineStopped.into()) }
}

pub fn build_registry(model: &ServedModel) -> Registry {
    let mut registry = Registry::default();
    model.engine.get_metrics().register_own(&mut registry);
    model.grammar_cache.register_metrics(&mut registry);
    // prometheus-client does not escape label values.
    let name = model.get_primary_name().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let labels = [("engine".into(), "0".into()), ("model_name".into(), name.into())];
    let vllm_registry = registry.sub_registry_with_labels(labels.into_iter());
    model.engine.get_metrics().register_as_vllm(vllm_registry);
    model.request_metrics.register_as_vllm(vllm_registry);
    registry
}

pub async fn get_metrics(State(registry): State<Arc<Registry>>) -> impl IntoResponse {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a String cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
