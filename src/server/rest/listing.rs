//! `GET /conversations`: a page of the caller's conversations, from the store's index by owner.

use super::timestamp::format_timestamp;
use crate::conversation::Listing;
use crate::server::caller::User;
use crate::server::error::ApiError;
use crate::server::state::ServerState;
use crate::store::{Key, SummaryCursor, owner_key};
use crate::wire::Timestamp;
use axum::Json;
use axum::extract::{Query, State};
use axum::http::Uri;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;

const DEFAULT_PAGE_SIZE: usize = 50;
const MAX_PAGE_SIZE: usize = 1000;

#[derive(Deserialize)]
struct Params {
    limit: Option<String>,
    cursor: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Page {
    conversations: Vec<Item>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    name: Box<str>,
    agent: Box<str>,
    updated_at: String,
    preview: Box<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    active_run: Option<Value>,
}

pub(super) async fn list_conversations(
    State(state): State<Arc<ServerState>>,
    User(principal): User,
    uri: Uri,
) -> Result<Json<Page>, ApiError> {
    let Query(params) = Query::<Params>::try_from_uri(&uri).map_err(ApiError::invalid)?;
    let limit = params.limit.as_deref().map_or(Ok(DEFAULT_PAGE_SIZE), parse_limit)?;
    let after = params.cursor.as_deref().map(parse_cursor).transpose()?;
    // A token with a `conversation` claim lists only that conversation, which is its own owner.
    let claims = &principal.claims;
    let owner = owner_key(&claims.metadata(claims.conversation.as_deref().unwrap_or_default(), ""));
    let mut summaries = state.registry.store().list_summaries(owner, after, limit + 1).await?;
    let has_next_page = summaries.len() > limit;
    summaries.truncate(limit);
    let next_cursor = summaries.last().filter(|_| has_next_page);
    let next_cursor = next_cursor.map(|(key, summary)| format_cursor(summary.active_at, *key));

    let clock = state.registry.clock();
    let conversations = summaries.into_iter().filter_map(|(key, summary)| {
        let listing = Listing::decode(&summary.listing);
        let listing =
            listing.inspect_err(|error| tracing::error!(conversation = %key, %error, "cannot read a listing"));
        let Listing { name, agent, active_run, preview } = listing.ok()?;
        let active_run = active_run.map(|(id, at)| json!({"runId": id, "acceptedAt": format_timestamp(at, clock)}));
        Some(Item { name, agent, updated_at: format_timestamp(summary.active_at, clock), preview, active_run })
    });
    Ok(Json(Page { conversations: conversations.collect(), next_cursor }))
}

fn parse_limit(text: &str) -> Result<usize, ApiError> {
    let limit = text.parse().ok().filter(|limit| (1..=MAX_PAGE_SIZE).contains(limit));
    limit.ok_or_else(|| ApiError::invalid(format!("`limit` must be a number from 1 to {MAX_PAGE_SIZE}, not {text:?}")))
}

fn format_cursor(active_at: Timestamp, key: Key) -> String {
    BASE64_URL_SAFE_NO_PAD.encode([active_at.0.to_be_bytes().as_slice(), &key.0].concat())
}

fn parse_cursor(text: &str) -> Result<SummaryCursor, ApiError> {
    let cursor = BASE64_URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| {
        let (active_at, key) = bytes.split_first_chunk::<8>()?;
        Some(SummaryCursor { active_at: Timestamp(u64::from_be_bytes(*active_at)), key: Key(key.try_into().ok()?) })
    });
    cursor.ok_or_else(|| ApiError::invalid(format!("`cursor` must be the `nextCursor` of a page, not {text:?}")))
}
