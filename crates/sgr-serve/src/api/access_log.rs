//! A request's id and its access log line. Neither contains any of the request's text.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;

use super::generation::generate_id;
use super::output::{FinishReason, Usage};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
/// Load balancers and metric scrapers poll these every few seconds, so successes are not logged.
const POLLED_ROUTES: [&str; 2] = ["/health", "/metrics"];

/// The log line is written when the last reference to this is dropped.
pub struct RequestLog {
    pub id: String,
    pub arrival_time: Instant,
    method: Method,
    route: Option<MatchedPath>,
    fields: Mutex<AccessLogFields>,
}

#[derive(Default)]
pub struct AccessLogFields {
    /// The index of the request's API key.
    pub key_index: Option<usize>,
    /// An error during a stream replaces its 200. `None` if the client disconnected first.
    pub status: Option<u16>,
    /// `None` unless the engine accepted the request.
    pub usage: Option<Usage>,
    pub unfinished_choice_count: usize,
    pub finish_reason: Option<FinishReason>,
}

impl RequestLog {
    pub fn from_request(request: &Request) -> &Arc<Self> {
        request.extensions().get().expect("`track_request` is the outermost layer")
    }

    pub fn lock_fields(&self) -> MutexGuard<'_, AccessLogFields> {
        self.fields.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn track_request(mut request: Request, next: Next) -> Response {
    let is_valid_id = |id: &&str| {
        (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let client_id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_valid_id);
    let log = Arc::new(RequestLog {
        id: client_id.map_or_else(|| generate_id(""), str::to_owned),
        arrival_time: Instant::now(),
        method: request.method().clone(),
        route: request.extensions().get().cloned(),
        fields: Mutex::default(),
    });
    request.extensions_mut().insert(log.clone());
    let mut response = next.run(request).await;
    response.headers_mut().insert(REQUEST_ID, HeaderValue::from_str(&log.id).expect("an id is plain ASCII"));
    log.lock_fields().status = Some(response.status().as_u16());
    response
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        /// nginx's status for a client that disconnected.
        const CLIENT_CLOSED_REQUEST: u16 = 499;
        let AccessLogFields { key_index, status, usage, unfinished_choice_count, finish_reason } =
            *self.lock_fields();
        let status = status
            .filter(|&status| status != 200 || unfinished_choice_count == 0)
            .unwrap_or(CLIENT_CLOSED_REQUEST);
        let route = self.route.as_ref().map_or("unknown", MatchedPath::as_str);
        if status == 200 && POLLED_ROUTES.contains(&route) {
            return;
        }
        tracing::info!(
            id = %self.id,
            method = %self.method,
            route = %route,
            status,
            key = key_index,
            prompt_tokens = usage.map(|usage| usage.prompt_tokens),
            cached_tokens = usage.map(|usage| usage.cached_tokens),
            completion_tokens = usage.map(|usage| usage.completion_tokens),
            finish = finish_reason.map(|finish_reason| tracing::field::display(finish_reason.as_str())),
            ms = self.arrival_time.elapsed().as_millis() as u64,
            "request"
        );
    }
}
