//! Finding and deleting conversations.

use crate::conversation::Conversation;
use crate::relay::ConversationHandle;
use crate::server::auth::Claims;
use crate::server::caller::User;
use crate::server::error::ApiError;
use crate::server::request::PathParameter;
use crate::server::state::ServerState;
use crate::store::{Key, StoreError, owner_key};
use axum::extract::State;
use axum::http::StatusCode;
use std::sync::Arc;

pub(super) async fn delete_conversation(
    State(state): State<Arc<ServerState>>,
    User(principal): User,
    PathParameter(name): PathParameter,
) -> Result<StatusCode, ApiError> {
    let key = get_key(&principal.claims, &name)?;
    let may_delete = principal.claims.conversation.is_none() || principal.claims.is_service();
    match state.registry.open_latest(key).await {
        Err(StoreError::Corrupt(_)) if may_delete => {
            let store = state.registry.store();
            store.put_summary(owner_key(&principal.claims.metadata(&name, "")), key, None).await?;
            store.discard(key).await?;
        }
        opened => {
            let handle = require_existing(opened?, &name)?;
            if !may_delete {
                return Err(ApiError::unauthorized(
                    "a token with a `conversation` claim cannot delete the conversation",
                ));
            }
            if !handle.erase(&principal.claims.sub).await? {
                return Err(ApiError::conversation_not_found(&name));
            }
        }
    }
    state.quotas.delete_conversation(&principal.claims.sub, &name);
    Ok(StatusCode::NO_CONTENT)
}

pub(super) fn get_key(claims: &Claims, name: &str) -> Result<Key, ApiError> {
    claims.conversation_key(name).ok_or_else(|| ApiError::conversation_not_found(name))
}

pub(super) fn require_existing(handle: ConversationHandle, name: &str) -> Result<ConversationHandle, ApiError> {
    if handle.with_state(Conversation::exists) { Ok(handle) } else { Err(ApiError::conversation_not_found(name)) }
}
