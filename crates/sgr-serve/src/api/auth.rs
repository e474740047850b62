//! API key authentication.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::access_log::RequestLog;
use super::error::ApiError;

/// Keys are stored as hashes, which have a fixed length and compare in constant time.
pub struct ApiKeys(Vec<blake3::Hash>);

impl ApiKeys {
    pub fn new(keys: &[String]) -> Self {
        Self(keys.iter().map(|key| blake3::hash(key.as_bytes())).collect())
    }

    fn find_key_index(&self, authorization: Option<&HeaderValue>) -> Option<usize> {
        let (scheme, key) = authorization?.as_bytes().split_at_checked("Bearer ".len())?;
        let actual_hash = scheme.eq_ignore_ascii_case(b"Bearer ").then(|| blake3::hash(key.trim_ascii()))?;
        // Every key is compared, so that the timing does not reveal which one matched.
        self.0
            .iter()
            .enumerate()
            .fold(None, |found, (index, key)| (*key == actual_hash).then_some(index).or(found))
    }
}

/// The index of the request's key in `--api-key`, which selects its cache scope. It is 0 if the server has no keys.
///
/// Only the auth layer creates one, so extracting it fails on a route that lacks that layer.
#[derive(Clone, Copy)]
pub struct ApiKeyIndex(usize);

impl ApiKeyIndex {
    pub fn get(self) -> usize {
        self.0
    }
}

impl<S: Sync> FromRequestParts<S> for ApiKeyIndex {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        parts.extensions.get().copied().ok_or_else(|| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "this route has no authentication layer")
        })
    }
}

pub async fn require_api_key(State(keys): State<Arc<ApiKeys>>, mut request: Request, next: Next) -> Response {
    let key_index = keys.find_key_index(request.headers().get(header::AUTHORIZATION));
    let Some(scope_index) = key_index.or(keys.0.is_empty().then_some(0)) else {
        let message = "the API key is missing or wrong: send the header `Authorization: Bearer KEY`";
        let error = ApiError::new(StatusCode::UNAUTHORIZED, message);
        return ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response();
    };
    RequestLog::from_request(&request).lock_fields().key_index = key_index;
    request.extensions_mut().insert(ApiKeyIndex(scope_index));
    next.run(request).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn key_index_extractor_fails_without_auth_layer() {
        let (mut parts, ()) = Request::new(()).into_parts();
        let result = ApiKeyIndex::from_request_parts(&mut parts, &()).await;
        assert_eq!(result.err().map(|error| error.status()), Some(StatusCode::INTERNAL_SERVER_ERROR));
    }
}
