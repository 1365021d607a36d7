//! `DELETE /subjects/SUBJECT`: erases everything that one subject owns.

use crate::conversation::Listing;
use crate::server::auth::check_subject;
use crate::server::caller::Service;
use crate::server::error::ApiError;
use crate::server::request::PathParameter;
use crate::server::state::ServerState;
use crate::store::{ConversationSummary, Key, StoreError};
use axum::Json;
use axum::extract::State;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use std::sync::Arc;

const PAGE_SIZE: usize = 256;
const CONCURRENCY: usize = 32;

/// After a failure, the same request continues with what is left.
pub(super) async fn delete_subject(
    State(state): State<Arc<ServerState>>,
    Service(principal): Service,
    PathParameter(subject): PathParameter,
) -> Result<Json<Value>, ApiError> {
    if principal.claims.conversation.is_some() {
        return Err(ApiError::forbidden("a token with a `conversation` claim cannot delete a subject"));
    }
    check_subject(&subject).map_err(ApiError::invalid)?;
    let (store, owner, mut deleted_count) = (state.registry.store(), Key::for_subject(&subject), 0);
    loop {
        // Always the first page, since activity moves a conversation to the front.
        let page = store.list_summaries(owner, None, PAGE_SIZE).await?;
        let page_size = page.len();
        let erasures = stream::iter(page).map(|(key, summary)| erase_conversation(&state, &subject, key, summary));
        erasures.buffer_unordered(CONCURRENCY).try_collect::<()>().await?;
        deleted_count += page_size;
        if page_size < PAGE_SIZE {
            break;
        }
    }
    store.outbox().remove_events(owner).await?;
    Ok(Json(json!({"deletedConversations": deleted_count})))
}

async fn erase_conversation(
    state: &ServerState,
    subject: &str,
    key: Key,
    summary: ConversationSummary,
) -> Result<(), StoreError> {
    let store = state.registry.store();
    let has_erased = match state.registry.open_latest(key).await {
        Err(StoreError::Corrupt(_)) => store.discard(key).await.map(|()| false)?,
        opened => opened?.erase(subject).await?,
    };
    if !has_erased {
        store.put_summary(Key::for_subject(subject), key, None).await?;
    }
    if let Ok(listing) = Listing::decode(&summary.listing) {
        state.quotas.delete_conversation(subject, &listing.name);
    }
    Ok(())
}
