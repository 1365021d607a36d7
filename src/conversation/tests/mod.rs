//! Tests that construct a [`Conversation`](super::Conversation) directly.

mod deletion;
mod fixture;
mod replay;
mod supersede;
mod transitions;
mod workload;
