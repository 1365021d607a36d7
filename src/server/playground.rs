//! The playground's three files, built into the binary.

use axum::Router;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;

const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; connect-src 'self' ws: wss:; script-src 'self' blob:; img-src 'self' data:; \
                      frame-ancestors 'none'";

pub(super) fn get_page() -> Response {
    build_file_response("text/html; charset=utf-8", include_str!("../../assets/playground/index.html"))
}

pub(super) fn build_routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let script = async || {
        build_file_response("text/javascript; charset=utf-8", include_str!("../../assets/playground/playground.js"))
    };
    let style =
        async || build_file_response("text/css; charset=utf-8", include_str!("../../assets/playground/playground.css"));
    Router::new().route("/playground.js", get(script)).route("/playground.css", get(style))
}

fn build_file_response(content_type: &'static str, body: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, body).into_response()
}
