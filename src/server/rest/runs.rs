//! Starting, finding and cancelling runs.

use super::timestamp::format_timestamp;
use crate::conversation::{Command, Conversation, CreateRun, LookupKey, Outcome};
use crate::relay::ConversationHandle;
use crate::server::auth::Claims;
use crate::server::caller::User;
use crate::server::error::ApiError;
use crate::server::http_memory::RequestMemory;
use crate::server::request::{PathParameter, check_name, read_body};
use crate::server::state::ServerState;
use crate::store::owner_key;
use crate::wire::{json, new_id};
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::sync::Arc;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RunRequest<'a> {
    session_id: String,
    #[serde(borrow)]
    prompt: &'a RawValue,
    agent: Option<String>,
}

pub(super) async fn start_run(
    State(state): State<Arc<ServerState>>,
    User(principal): User,
    Parts { headers, extensions, .. }: Parts,
    body: Body,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let settings = &state.settings;
    let body = read_body(body, settings, &RequestMemory::new(&state, &principal.claims.sub, &extensions)).await?;
    let expected = "the body must be JSON like {\"sessionId\": \"...\", \"prompt\": \"...\"}";
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    let run_request: RunRequest =
        serde_json::from_slice(body).map_err(|error| ApiError::invalid(format!("{expected}: {error}")))?;
    let prompt = json::parse_string(run_request.prompt.get()).filter(|prompt| !prompt.is_empty());
    let prompt = prompt.ok_or_else(|| ApiError::invalid("`prompt` must be a non-empty string"))?;
    let name = run_request.session_id.as_str();
    let agent = run_request.agent.as_deref();
    check_name("sessionId", name)
        .and(agent.map_or(Ok(()), |agent| check_name("agent", agent)))
        .map_err(ApiError::invalid)?;

    let key = principal.claims.conversation_key(name).ok_or_else(|| ApiError::conversation_not_found(name))?;
    let handle = state.registry.open(key).await?;
    let metadata = handle.with_state(|conversation| {
        principal.claims.resolve_metadata(name, agent, &settings.default_agent, conversation.metadata())
    })?;
    let idempotency_key = headers.get("idempotency-key").filter(|key| !key.is_empty());
    let command = CreateRun {
        metadata,
        run_id: new_id().into(),
        message_id: new_id().into(),
        prompt: prompt.into(),
        key: idempotency_key.map(|key| key.as_bytes().escape_ascii().to_string().into()),
        claims: Some(principal.payload),
    };
    if !command.key.as_deref().is_some_and(|key| handle.with_state(|state| state.has_idempotency_key(key))) {
        handle.check_storage(owner_key(&command.metadata)).await?;
    }
    state.quotas.open_conversation(&principal.claims.sub, name, handle.with_state(Conversation::exists))?;
    match handle.execute_command(|request| Command::CreateRun(request, Box::new(command))).await? {
        Outcome::RunCreated(run_id, at) => {
            let accepted_at = format_timestamp(at, state.registry.clock());
            let reply = json!({"accepted": true, "runId": run_id, "acceptedAt": accepted_at, "sessionId": name});
            Ok((StatusCode::ACCEPTED, Json(reply)))
        }
        Outcome::Rejected(fault) => Err(ApiError::from_rejection(fault)),
        _ => Err(ApiError::new(
            StatusCode::CONFLICT,
            "run_conflict",
            format!("the conversation {name:?} already has an open run"),
        )),
    }
}

pub(super) async fn cancel_run(
    State(state): State<Arc<ServerState>>,
    User(principal): User,
    PathParameter(run_id): PathParameter,
) -> Result<Json<Value>, ApiError> {
    let handle = find_run_conversation(&state, &principal.claims, &run_id).await?;
    match handle.execute_command(|request| Command::CancelRun(request, &run_id, &principal.claims.sub)).await? {
        Outcome::Cancelled(cancelled) => Ok(Json(json!({"cancelled": cancelled}))),
        _ => Err(ApiError::run_not_found(&run_id)),
    }
}

/// The conversation that contains `run_id`, among those that `claims` can access.
pub(super) async fn find_run_conversation(
    state: &ServerState,
    claims: &Claims,
    run_id: &str,
) -> Result<ConversationHandle, ApiError> {
    let handle = match claims.conversation.as_deref().and_then(|name| claims.conversation_key(name)) {
        Some(key) => Some(state.registry.open_latest(key).await?),
        None => state.registry.find(&LookupKey::Run(claims.sub.as_str().into(), run_id.into())).await?,
    };
    handle
        .filter(|handle| handle.with_state(|conversation| conversation.run(run_id).is_some()))
        .ok_or_else(|| ApiError::run_not_found(run_id))
}
