//! The REST and SSE API: runs and conversations for callers without a WebSocket.

mod agent_request;
mod agents;
mod conversations;
mod event;
mod listing;
mod messages;
mod routes;
mod runs;
mod stream;
mod subjects;
mod timestamp;
mod transcript;

pub(super) use routes::build_routes;
pub(super) use timestamp::format_timestamp;
