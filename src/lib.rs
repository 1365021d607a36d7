//! A WebSocket gateway between chat or voice clients and their agents. Every frame arrives once and in order, or
//! the peer is told plainly that it cannot.
//!
//! To run the gateway inside a service, start at [`server::Gateway`]. To answer messages there, implement
//! [`agent::Agent`].
//!
//! The Cargo features `client`, `server`, `redis`, `testkit` and `cli` are on by default. With only `client`, the crate
//! builds without SQLite, Redis, axum and clap.

// The protocol modules serve both ends, so a build with fewer features uses only part of them.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "server")]
pub mod agent;
#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "client")]
pub mod client;
mod clock;
#[cfg(feature = "server")]
mod conversation;
#[cfg(feature = "server")]
mod format;
mod link;
#[cfg(feature = "server")]
mod loopback;
#[cfg(feature = "server")]
mod memory;
#[cfg(feature = "server")]
mod metrics;
#[cfg(feature = "server")]
mod prefetch;
#[cfg(feature = "server")]
mod relay;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
pub mod store;
#[cfg(feature = "testkit")]
pub mod testkit;
mod user_agent;
pub mod wire;

/// What this repository's binary, tests, benchmarks and fuzz targets need beyond the API. Any release can change it.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "cli")]
    pub use crate::cli::main as run_cli;

    pub mod clock {
        pub use crate::clock::*;
    }

    #[cfg(feature = "server")]
    pub mod conversation {
        pub use crate::conversation::*;
    }

    pub mod link {
        pub use crate::link::*;
    }
}
