//! The HTTP API. Chat, completions and responses share one path: `preprocessing` parses the body on a worker pool,
//! `generation` submits the validated request to the engine, and `output` turns the engine's events into text and
//! tool calls.

mod access_log;
mod auth;
mod body;
mod chat;
mod check;
mod choices;
mod completions;
mod constraint;
mod cors;
mod error;
mod generation;
mod generation_params;
mod info;
mod logprobs;
mod messages;
mod openapi;
mod output;
mod preprocessing;
mod report;
mod request_metrics;
mod responses;
mod stop_params;
mod tokenization;
mod tools;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};

use crate::Args;
use crate::model::ServedModel;
pub use constraint::{GrammarCache, UnlistedPropertiesMode};
use error::ApiError;
pub use request_metrics::RequestMetrics;

#[derive(Clone)]
struct AppState {
    model: Arc<ServedModel>,
    pools: preprocessing::PreprocessingPools,
}

pub fn build_router(model: Arc<ServedModel>, args: &Args) -> std::io::Result<Router> {
    let (api_keys, allowed_origins) =
        (auth::ApiKeys::new(&args.api_key), cors::AllowedOrigins(args.get_allowed_origins()));
    let public_routes = crate::playground::build_router()
        .route("/health", get(info::get_health))
        .route("/metrics", get(info::get_metrics).with_state(Arc::new(info::build_registry(&model))))
        .method_not_allowed_fallback(handle_wrong_method);
    let mut router = Router::new()
        .route("/v1/chat/completions", post(generation::handle_generation::<chat::Chat>))
        .route("/v1/completions", post(generation::handle_generation::<completions::Completions>))
        .route("/v1/responses", post(generation::handle_generation::<responses::Responses>))
        .route("/v1/structured_outputs/check", post(check::handle_check))
        .route("/tokenize", post(tokenization::handle_tokenize))
        .route("/detokenize", post(tokenization::handle_detokenize))
        .route("/v1/models", get(Json(info::ModelList::from_model(&model))))
        .route("/version", get(Json(info::VERSION)))
        .route("/openapi.json", get(async || Json(openapi::build_document())))
        .fallback(handle_unknown_route)
        .method_not_allowed_fallback(handle_wrong_method)
        .layer(middleware::from_fn_with_state(Arc::new(api_keys), auth::require_api_key))
        .merge(public_routes)
        .layer(middleware::from_fn_with_state(allowed_origins.clone(), cors::reject_cross_origin_forms));
    if !allowed_origins.0.is_empty() {
        router = router.layer(allowed_origins.into_cors_layer());
    }
    Ok(router
        .layer(middleware::from_fn(access_log::track_request))
        .with_state(AppState { model, pools: preprocessing::PreprocessingPools::start_workers()? }))
}

async fn handle_unknown_route(uri: Uri) -> ApiError {
    let hint = "/openapi.json lists them, such as /v1/chat/completions";
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}: {hint}", uri.path()))
}

async fn handle_wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not accept {method}", uri.path()))
}
