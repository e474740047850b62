//! A server on loopback that returns scripted responses and records its requests.

use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use reqwest::Url;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

pub type Response = (StatusCode, String);

pub struct MockServer {
    pub url: Url,
    requests: Arc<Mutex<Vec<Value>>>,
    _runtime: Runtime,
}

impl MockServer {
    pub fn start_with_responses(models: &[&str], responses: Vec<Response>) -> Self {
        let models = json!({"data": models.iter().map(|id| json!({"id": id})).collect::<Vec<_>>()});
        let requests = Arc::new(Mutex::new(Vec::new()));
        let recorded_requests = Arc::clone(&requests);
        let handle_completion = move |Json(request): Json<Value>| async move {
            let mut recorded_requests = recorded_requests.lock().unwrap();
            recorded_requests.push(request);
            responses[recorded_requests.len() - 1].clone()
        };
        let router = Router::new()
            .route("/v1/models", get(Json(models)))
            .route("/v1/chat/completions", post(handle_completion));

        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap()).parse().unwrap();
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { url, requests, _runtime: runtime }
    }

    pub fn get_requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }
}

pub fn make_ok_response(body: Value) -> Response {
    (StatusCode::OK, body.to_string())
}

pub fn make_completion(message: Value, finish_reason: Option<&str>) -> Response {
    make_ok_response(json!({"choices": [{"message": message, "finish_reason": finish_reason}]}))
}

pub fn make_finished_completion(content: impl ToString) -> Response {
    make_completion(json!({"content": content.to_string(), "refusal": null}), Some("stop"))
}
