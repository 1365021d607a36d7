//! An agent that posts each run to an existing AI SDK or AG-UI route, and logs its events.

mod ag_ui;
mod agent;
mod ai_sdk;
mod encoder;
mod frame_builder;
mod headers;
mod settings;
#[cfg(test)]
mod tests;
mod upstream_event;

pub use agent::HttpAgent;
pub use settings::{HttpAgentError, HttpAgentSettings};
