//! The JSON error response of every HTTP route.

use super::auth::{AgentError, AuthError};
use super::limits::LimitError;
use crate::relay::StorageError;
use crate::store::StoreError;
use crate::wire::{ErrorCode, Fault};
use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use std::fmt::Display;

#[derive(Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    fn agent_conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, "agent_conflict", message)
    }

    /// For a command that the conversation has rejected: for its agent, or else for its size.
    pub fn from_rejection(fault: Fault) -> Self {
        if fault.code == ErrorCode::Unauthorized.name() {
            Self::agent_conflict(fault.message)
        } else {
            Self::too_large(fault.message)
        }
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    pub fn run_not_found(run_id: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "run_not_found", format!("the token can access no run with the id {run_id:?}"))
    }

    pub fn conversation_not_found(name: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "conversation_not_found",
            format!("the token can access no conversation with the name {name:?}"),
        )
    }

    pub fn gone(message: impl Display) -> Self {
        Self::new(StatusCode::GONE, "replay_unavailable", message)
    }
}

impl From<LimitError> for ApiError {
    fn from(error: LimitError) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", error)
    }
}

impl From<StorageError> for ApiError {
    fn from(error: StorageError) -> Self {
        match error {
            StorageError::Quota(error) => Self::new(StatusCode::INSUFFICIENT_STORAGE, "quota_exceeded", error),
            StorageError::Store(error) => error.into(),
        }
    }
}

impl From<AgentError> for ApiError {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::NotAllowed(_) => Self::forbidden(error),
            AgentError::Conflict { .. } => Self::agent_conflict(error),
        }
    }
}

impl From<AuthError> for ApiError {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::KeyUnavailable => Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", error),
            AuthError::Invalid(_) | AuthError::Expired => Self::unauthorized(error),
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        tracing::warn!(%error, "a request failed");
        match error {
            StoreError::Corrupt(_) => Self::gone("the stored data is corrupt"),
            _ => Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "the store is unavailable; try again"),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = Json(serde_json::json!({"error": {"code": self.code, "message": self.message}}));
        match self.status {
            StatusCode::UNAUTHORIZED => (self.status, [(header::WWW_AUTHENTICATE, "Bearer")], body).into_response(),
            StatusCode::TOO_MANY_REQUESTS => (self.status, [(header::RETRY_AFTER, "1")], body).into_response(),
            StatusCode::UPGRADE_REQUIRED => {
                // RFC 9110, section 15.5.22, and RFC 6455, section 4.4.
                let headers = [
                    (header::CONNECTION, "upgrade"),
                    (header::UPGRADE, "websocket"),
                    (header::SEC_WEBSOCKET_VERSION, "13"),
                ];
                (self.status, headers, body).into_response()
            }
            status => (status, body).into_response(),
        }
    }
}
