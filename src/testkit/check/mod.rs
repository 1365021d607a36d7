//! Tests a server or a client against the protocol, as a peer that drops, duplicates and withholds frames.
//!
//! What a peer delivers to its user cannot be seen from outside, so the peer under test must *echo*: answer each
//! finished text message with a message of the same text, and each audio chunk with a chunk of the same bytes.

mod connector;
mod exchanges;
mod options;
mod receive_log;
mod report;
mod rules;
mod runner;
mod scripted_peer;

pub use options::{Options, Origin, PeerUnderTest};
pub use report::{Failure, Finding, Outcome, Report};
pub use rules::{RULES, Rule};
pub use runner::{CheckError, client, clients, server};
