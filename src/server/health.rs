//! The liveness and readiness probes. They need no token, so the cause of a failure, which names files and hosts,
//! is only logged.

use super::state::ServerState;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(super) async fn get_readiness(State(state): State<Arc<ServerState>>) -> (StatusCode, Json<Value>) {
    let (code, status) = match state.registry.store().check_health() {
        _ if state.registry.is_draining() => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
        Ok(()) => (StatusCode::OK, "ready"),
    };
    (code, Json(json!({"status": status})))
}

pub(super) async fn get_health(State(state): State<Arc<ServerState>>) -> (StatusCode, Json<Value>) {
    let (code, status) = match state.registry.store().check_liveness() {
        Ok(()) => (StatusCode::OK, "ok"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "restart_required"),
    };
    let body = json!({
        "status": status,
        "uptime": state.started_at.elapsed().as_secs_f64(),
        "activeConnections": state.sockets.len(),
        "totalConnections": state.sockets_opened.load(Ordering::Relaxed),
    });
    (code, Json(body))
}
