//! The routes of the REST and SSE API.

use super::{agent_request, agents, conversations, listing, messages, runs, stream, subjects, transcript};
use crate::server::state::ServerState;
use axum::Router;
use axum::routing::{delete, get, post};
use std::sync::Arc;

pub(in crate::server) fn build_routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route("/agents", get(agents::list_agents))
        .route("/haip/agent/request", get(agent_request::get_request))
        .route("/conversations", get(listing::list_conversations))
        .route("/conversations/{name}/messages", post(messages::post_messages))
        .route("/subjects/{subject}", delete(subjects::delete_subject))
        .route("/runs", post(runs::start_run))
        .route("/runs/{id}/events", get(stream::stream_events))
        .route("/runs/{id}/cancel", post(runs::cancel_run))
        .route("/conversations/{name}", get(transcript::get_transcript).delete(conversations::delete_conversation))
}
