//! `GET /haip/agent/request`: the rebuilt request of a chat run, for the worker that answers it.

use crate::agent::{RebuildError, format_worker_request};
use crate::conversation::{Conversation, LookupKey};
use crate::server::auth::TokenRole;
use crate::server::error::ApiError;
use crate::server::request::authenticate_request;
use crate::server::state::ServerState;
use crate::store::StoreError;
use crate::wire::PeerRole;
use axum::extract::{Query, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use serde::Deserialize;
use std::sync::Arc;

#[derive(Deserialize)]
struct Parameters {
    session: String,
    run: String,
}

pub(super) async fn get_request(
    State(state): State<Arc<ServerState>>,
    parts: Parts,
) -> Result<impl IntoResponse, ApiError> {
    let claims = authenticate_request(&parts, &state, TokenRole::Agent).await?.claims;
    let Query(Parameters { session, run }) = Query::try_from_uri(&parts.uri).map_err(ApiError::invalid)?;
    // The index entry outlives its session, and a worker that has lost the conversation must not read it.
    let is_served = |conversation: &Conversation| {
        let may_serve =
            |agent: &str| claims.agents.as_ref().is_none_or(|agents| agents.iter().any(|name| name == agent));
        conversation.find_session(PeerRole::Agent, &claims.sub, &session).is_some()
            && conversation.metadata().is_some_and(|metadata| may_serve(&metadata.agent))
    };
    let lookup_key = LookupKey::Session(PeerRole::Agent, claims.sub.as_str().into(), session.as_str().into());
    let handle = state.registry.find(&lookup_key).await?.filter(|handle| handle.with_state(is_served));
    let turns = handle.ok_or_else(|| ApiError::run_not_found(&run))?.load_turns().await?;
    let format_response = move || {
        format_worker_request(&turns, &run).map_err(|error| match error {
            RebuildError::NotFound => ApiError::run_not_found(&run),
            RebuildError::BaseUnavailable => ApiError::gone(error),
            RebuildError::Invalid(_) => ApiError::invalid(error),
            RebuildError::TooLarge(_) => ApiError::too_large(error),
        })
    };
    let result = tokio::task::spawn_blocking(format_response).await;
    let body = result.map_err(|error| StoreError::Unavailable(error.to_string()))??;
    Ok(([(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")], body))
}
