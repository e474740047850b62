//! Cross-origin requests from web pages.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::access_log::REQUEST_ID;
use super::error::ApiError;

#[derive(Clone)]
pub struct AllowedOrigins(pub Arc<[HeaderValue]>);

impl AllowedOrigins {
    fn is_allowed(&self, origin: &HeaderValue) -> bool {
        self.0.iter().any(|allowed| allowed == origin || allowed == "*")
    }

    pub fn into_cors_layer(self) -> CorsLayer {
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| self.is_allowed(origin)))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([REQUEST_ID, header::RETRY_AFTER])
    }
}

/// A browser sends a preflight request before it posts JSON, but lets any page post the same bytes as a form.
pub async fn reject_cross_origin_forms(
    State(origins): State<AllowedOrigins>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let is_json = headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|content_type| content_type.as_bytes().starts_with(b"application/json"));
    if request.method() == Method::POST
        && !is_json
        && headers.get(header::ORIGIN).is_some_and(|origin| !origins.is_allowed(origin))
    {
        let message =
            "a web page must send `Content-Type: application/json`, from an origin in --allowed-origins";
        return ApiError::new(StatusCode::FORBIDDEN, message).into_response();
    }
    next.run(request).await
}
