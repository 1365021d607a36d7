//! The request that a page's own HTTP client would have posted, rebuilt from the stored conversation.
//!
//! Each stored request has its message list as a delta against an earlier one, so storage is linear in the
//! conversation. Messages stay JSON text throughout, which keeps their key order, numbers and lone surrogates.

mod chat_request;
mod delta;
mod error;
mod loader;
mod ownership;
mod plain;
mod plain_message;
mod protocol;
mod rebuild;
#[cfg(test)]
mod tests;

pub use chat_request::ChatRequest;
pub(crate) use error::RebuildError;
pub(super) use loader::RequestSource;
pub(crate) use loader::TurnLoader;
pub(super) use plain::PlainPrompt;
pub use protocol::ChatProtocol;
pub(crate) use rebuild::format_worker_request;
