//! How this crate identifies itself to servers.

/// The `User-Agent` of every outgoing HTTP request and WebSocket upgrade.
pub(crate) const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
