//! `POST /conversations/NAME/messages`: finished messages from a service.

use crate::conversation::{Command, Conversation, FinishedMessage, Outcome, PostMessages};
use crate::server::caller::{Scope, Service};
use crate::server::error::ApiError;
use crate::server::http_memory::RequestMemory;
use crate::server::request::{PathParameter, check_name, read_body};
use crate::server::state::ServerState;
use crate::store::{StoreError, owner_key};
use crate::wire::{MAX_ID_CHARS, Role, json};
use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::sync::Arc;

/// They are applied in one step, under the conversation's lock.
const MAX_MESSAGES: usize = 1000;

#[derive(Deserialize)]
struct Params {
    agent: Option<String>,
}

#[derive(Deserialize)]
struct MessageRequest<'a> {
    id: String,
    role: Role,
    #[serde(borrow)]
    text: &'a RawValue,
}

pub(super) async fn post_messages(
    State(state): State<Arc<ServerState>>,
    Service(principal): Service,
    PathParameter(name): PathParameter,
    parts: Parts,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let scope = Scope::parse(&parts)?;
    // A backend that forgets `subject` must not publish a user's message in a new shared conversation.
    let may_create = !scope.is_empty() || principal.claims.conversation.is_some();
    let claims = scope.apply(principal, Some(&name))?.claims;
    let Query(Params { agent }) = Query::try_from_uri(&parts.uri).map_err(ApiError::invalid)?;
    check_name("name", &name).map_err(ApiError::invalid)?;
    agent.iter().try_for_each(|agent| check_name("agent", agent)).map_err(ApiError::invalid)?;
    let memory = RequestMemory::new(&state, &claims.sub, &parts.extensions);
    let messages = parse_messages(&read_body(body, &state.settings, &memory).await?)?;

    let key = claims.conversation_key(&name).ok_or_else(|| ApiError::conversation_not_found(&name))?;
    let handle = state.registry.open_latest(key).await?;
    let exists = handle.with_state(Conversation::exists);
    if !exists && !may_create {
        return Err(ApiError::invalid(format!(
            "no shared conversation has the name {name:?}; give `subject` for a user's, or `conversation` to create it"
        )));
    }
    let metadata = handle.with_state(|conversation| {
        claims.resolve_metadata(&name, agent.as_deref(), &state.settings.default_agent, conversation.metadata())
    })?;
    handle.check_storage(owner_key(&metadata)).await?;
    if !metadata.is_shared {
        state.quotas.open_conversation(&claims.sub, &name, exists)?;
    }
    let (message_count, command) = (messages.len(), Box::new(PostMessages { metadata, messages }));
    match handle.execute_command(|request| Command::PostMessages(request, command)).await? {
        Outcome::MessagesStored(stored) => Ok(Json(json!({"stored": stored, "duplicates": message_count - stored}))),
        Outcome::Rejected(fault) => Err(ApiError::from_rejection(fault)),
        outcome => Err(StoreError::Unavailable(format!("posting messages has the outcome {outcome:?}")).into()),
    }
}

fn parse_messages(body: &[u8]) -> Result<Vec<FinishedMessage>, ApiError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let requests: serde_json::Result<Vec<MessageRequest<'_>>> = if body.trim_ascii_start().starts_with(b"[") {
        serde_json::from_slice(body)
    } else {
        serde_json::from_slice(body).map(|request| vec![request])
    };
    let expected =
        r#"the body must be JSON like {"id": "...", "role": "assistant", "text": "..."}, or a list of those"#;
    let requests = requests.map_err(|error| ApiError::invalid(format!("{expected}: {error}")))?;
    if !(1..=MAX_MESSAGES).contains(&requests.len()) {
        let message = format!("the list must have 1 to {MAX_MESSAGES} messages, but has {}", requests.len());
        return Err(ApiError::invalid(message));
    }
    let convert_request = |(index, MessageRequest { id, role, text }): (usize, MessageRequest<'_>)| {
        let describe_error = |cause: String| ApiError::invalid(format!("message {index}: {cause}"));
        let char_count = id.chars().count();
        if !(1..=MAX_ID_CHARS).contains(&char_count) {
            return Err(describe_error(format!("`id` must have 1 to {MAX_ID_CHARS} characters, but has {char_count}")));
        }
        let text = json::parse_string(text.get()).ok_or_else(|| describe_error("`text` must be a string".into()))?;
        Ok(FinishedMessage { id: id.into(), is_from_user: role == Role::User, text: text.into() })
    };
    requests.into_iter().enumerate().map(convert_request).collect()
}
