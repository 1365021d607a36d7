//! Tools to test recovery in any HAIP 1 client, agent or server.
//!
//! [`chaos`] drops, duplicates and reorders frames between two peers. It is a [`proxy::Tap`]; you can write others.
//! [`check`] tests a server or a client against each rule of the protocol.
//! [`recording`] records sessions, and replays their agent.

pub mod chaos;
pub mod check;
mod parcel;
mod parse_error;
pub mod proxy;
pub mod recording;
mod text;

pub use parcel::{Direction, Parcel};
pub use parse_error::ParseError;
