//! The gateway's HTTP routes.

use super::error::ApiError;
use super::state::ServerState;
use super::{health, origin, playground, rest, stats, upgrade};
use axum::Router;
use axum::body::HttpBody;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use std::sync::Arc;

/// `service_routes` are those of the service that embeds the gateway.
pub(super) fn build_router(state: &Arc<ServerState>, service_routes: Router) -> Router {
    let cross_origin_routes = rest::build_routes().route("/health", get(health::get_health));
    Router::new()
        .route("/", get(upgrade::handle_root))
        .route("/haip/websocket", get(upgrade::upgrade_client))
        .route("/haip/agent", get(upgrade::upgrade_worker))
        .route("/ready", get(health::get_readiness))
        .merge(playground::build_routes())
        .merge(stats::build_routes())
        .merge(cross_origin_routes.layer(origin::build_cors_layer(&state.settings)))
        .with_state(state.clone())
        .merge(service_routes)
        .layer(map_response(describe_routing_error))
}

/// Gives the router's empty 404 and 405 responses the JSON error. A fallback handler would conflict with one in the
/// service's routes.
async fn describe_routing_error(method: Method, uri: Uri, response: Response) -> Response {
    let (status, path) = (response.status(), uri.path());
    let error = match status {
        _ if !response.body().is_end_stream() => return response,
        StatusCode::NOT_FOUND => ApiError::new(status, "not_found", format!("the path {path} does not exist")),
        StatusCode::METHOD_NOT_ALLOWED => {
            ApiError::new(status, "method_not_allowed", format!("the path {path} does not allow the method {method}"))
        }
        _ => return response,
    };
    let (mut parts, _) = response.into_parts();
    parts.headers.remove(header::CONTENT_LENGTH);
    (parts, error).into_response()
}
