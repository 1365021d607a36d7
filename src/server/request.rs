//! Extracting and validating the parts of an HTTP request.

use super::auth::{Principal, TokenRole, parse_bearer_token};
use super::error::ApiError;
use super::http_memory::{RequestMemory, attach_charge};
use super::origin::check_origin;
use super::settings::Settings;
use super::state::ServerState;
use crate::memory::MIN_CHARGE_BYTES;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures::TryStreamExt;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

const MAX_NAME_CHARS: usize = 256;

pub(super) async fn authenticate_request(
    parts: &Parts,
    state: &ServerState,
    role: TokenRole,
) -> Result<Principal, ApiError> {
    authenticate_any_role(parts, state, &[role]).await
}

pub(super) async fn authenticate_any_role(
    parts: &Parts,
    state: &ServerState,
    roles: &[TokenRole],
) -> Result<Principal, ApiError> {
    #[derive(Deserialize)]
    struct Params {
        token: Option<String>,
    }
    check_origin(&state.settings, &parts.headers).map_err(ApiError::unauthorized)?;
    let query_token = Query::<Params>::try_from_uri(&parts.uri).ok().and_then(|Query(params)| params.token);
    let token = parse_bearer_token(&parts.headers).or(query_token.as_deref());
    Ok(state.auth.authenticate(token, roles, |_| Ok(())).await?)
}

/// The only parameter of a route's path.
pub(super) struct PathParameter(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathParameter {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let Path(value) = Path::from_request_parts(parts, state).await.map_err(ApiError::invalid)?;
        Ok(Self(value))
    }
}

/// Reads a body of at most `max_text_bytes` within `header_timeout`. It is charged to `memory` until it is dropped.
pub(super) async fn read_body(body: Body, settings: &Settings, memory: &RequestMemory) -> Result<Bytes, ApiError> {
    let (max_bytes, timeout, evicted) = (settings.max_text_bytes, settings.header_timeout, CancellationToken::new());
    let read_chunks = async {
        let (mut chunks, mut bytes, mut charge) = (body.into_data_stream(), Vec::new(), None);
        let read_error = |error| ApiError::invalid(format!("the body is truncated or malformed: {error}"));
        while let Some(chunk) = chunks.try_next().await.map_err(read_error)? {
            if bytes.len() + chunk.len() > max_bytes {
                return Err(ApiError::too_large(format!("the body exceeds the limit of {max_bytes} bytes")));
            }
            bytes.extend_from_slice(&chunk);
            if bytes.capacity() >= MIN_CHARGE_BYTES {
                charge.get_or_insert_with(|| memory.create_charge(evicted.clone())).set_size(bytes.capacity());
            }
        }
        Ok(match charge {
            Some(charge) => attach_charge(bytes, charge),
            None => bytes.into(),
        })
    };
    let read_chunks = async {
        let message = "the subject's requests exceed their share of the gateway's memory";
        let result = evicted.run_until_cancelled(read_chunks).await;
        result.unwrap_or_else(|| Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", message)))
    };
    let timeout_error =
        |_| ApiError::invalid(format!("the body did not arrive within {}", humantime::format_duration(timeout)));
    tokio::time::timeout(timeout, read_chunks).await.map_err(timeout_error)?
}

/// Checks the length of a conversation's or an agent's `name`, which the request gave as `parameter`.
pub(super) fn check_name(parameter: &str, name: &str) -> Result<(), String> {
    match name.chars().count() {
        1..=MAX_NAME_CHARS => Ok(()),
        char_count => Err(format!("`{parameter}` must have 1 to {MAX_NAME_CHARS} characters, but has {char_count}")),
    }
}
