//! A WebSocket proxy that passes each complete frame to a [`Tap`], and applies the tap's verdict.
//!
//! The path, query, headers and subprotocol are forwarded unchanged, as are close codes and plain HTTP requests.

mod delay_queue;
mod pump;
mod server;
mod tap;
mod upstream;

pub use server::serve;
pub use tap::{Tap, Verdict};
pub use upstream::{InvalidUpstream, Upstream};
