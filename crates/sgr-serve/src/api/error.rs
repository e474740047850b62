//! Errors in the format that OpenAI and vLLM clients parse.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use sgr_engine::GenerationError;
use sgr_grammar::{CompileError, MatchError};

use crate::settings::SettingError;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The path of the request field that caused the error.
    param: Option<String>,
    pointer: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorBody {
    error: ErrorDetails,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetails {
    message: String,
    #[serde(rename = "type")]
    error_type: &'static str,
    /// The path of the request field that caused the error.
    param: Option<String>,
    /// The JSON pointer of the error within `param`, if that field is a schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pointer: Option<String>,
    /// The HTTP status.
    code: u16,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, pointer: None }
    }

    /// A 400 with the message `{param}: {message}`.
    pub fn from_invalid_param(param: impl Display, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{param}: {message}")).with_param(param)
    }

    /// A 429. `cause` names the limit that is reached.
    pub fn from_overload(cause: impl Display) -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("the server is overloaded, so try again shortly: {cause}"),
        )
    }

    pub fn from_panic() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "handling this request panicked")
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn from_compile_error(param: impl Display, error: CompileError) -> Self {
        Self { pointer: error.pointer.clone(), ..Self::from_invalid_param(param, error) }
    }

    pub fn with_param(self, param: impl Display) -> Self {
        Self { param: Some(param.to_string()), ..self }
    }

    /// The error for a setting in the object at `parent`.
    pub fn from_nested_setting(parent: impl Display, error: SettingError) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{parent}.{error}"))
            .with_param(format!("{parent}.{}", error.name))
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn to_body(&self) -> ErrorBody {
        let error_type = match self.status {
            StatusCode::UNAUTHORIZED => "AuthenticationError",
            StatusCode::FORBIDDEN => "PermissionDeniedError",
            StatusCode::TOO_MANY_REQUESTS => "RateLimitError",
            StatusCode::NOT_FOUND => "NotFoundError",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableError",
            status if status.is_server_error() => "InternalServerError",
            _ => "BadRequestError",
        };
        let (message, param) = (self.message.clone(), self.param.clone());
        ErrorBody {
            error: ErrorDetails {
                message,
                error_type,
                param,
                pointer: self.pointer.clone(),
                code: self.status.as_u16(),
            },
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry_after =
            (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry_after, Json(self.to_body())).into_response()
    }
}

impl From<SettingError> for ApiError {
    fn from(error: SettingError) -> Self {
        Self::new(StatusCode::BAD_REQUEST, &error).with_param(error.name)
    }
}

impl From<GenerationError> for ApiError {
    fn from(error: GenerationError) -> Self {
        match error {
            GenerationError::EngineStopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            GenerationError::Overloaded => Self::from_overload(error),
            GenerationError::GrammarTimeout
            | GenerationError::Constraint(MatchError::WorkLimitExceeded(_)) => {
                Self::new(StatusCode::BAD_REQUEST, error)
            }
            _ => {
                tracing::error!("a request failed: {error}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
        }
    }
}
