//! The origins whose pages may call the gateway.

use super::settings::Settings;
use axum::http::{HeaderMap, Method, header};
use std::time::Duration;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

pub(super) fn build_cors_layer(settings: &Settings) -> CorsLayer {
    let origins = settings.allowed_origins.iter().filter_map(|origin| origin.parse().ok());
    CorsLayer::new()
        .allow_origin(if settings.allowed_origins.is_empty() { AllowOrigin::any() } else { AllowOrigin::list(origins) })
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .max_age(Duration::from_hours(2))
}

/// Only browsers send `Origin`. The gateway's own origin, which serves the playground, is always allowed.
pub(super) fn check_origin(settings: &Settings, headers: &HeaderMap) -> Result<(), String> {
    let Some(origin) = headers.get(header::ORIGIN).filter(|_| !settings.allowed_origins.is_empty()) else {
        return Ok(());
    };
    let host = origin.to_str().ok().and_then(|origin| Some(origin.split_once("://")?.1));
    let is_same_origin = host.is_some_and(|host| headers.get(header::HOST).is_some_and(|own_host| own_host == host));
    let is_listed = settings.allowed_origins.iter().any(|allowed| origin == allowed);
    if is_same_origin || is_listed { Ok(()) } else { Err(format!("the origin {origin:?} is not allowed")) }
}
