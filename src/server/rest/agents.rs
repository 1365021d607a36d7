//! Listing the agents that a user can choose.

use crate::server::caller::User;
use crate::server::state::ServerState;
use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use std::sync::Arc;

/// Workers are omitted: a node knows only its own, and their names need not be public.
pub(super) async fn list_agents(State(state): State<Arc<ServerState>>, User(principal): User) -> Json<Value> {
    let is_allowed = |name: &str| principal.claims.check_agent(name).is_ok();
    let mut names: Vec<&str> = state.registry.built_in_names().filter(|name| is_allowed(name)).collect();
    names.sort_unstable();
    let agents: Vec<Value> = names.into_iter().map(|name| json!({"name": name})).collect();
    let mut body = json!({"agents": agents});
    if is_allowed(&state.settings.default_agent) {
        body["defaultAgent"] = state.settings.default_agent.as_str().into();
    }
    Json(body)
}
