//! Webhooks: the end of each run goes from its conversation to the store's outbox, and from there to the receiver.
//!
//! Both steps have tasks of their own, so neither the store nor the receiver delays a frame.

mod collector;
mod delivery;
mod endpoint;
mod metrics;
mod service;

pub use endpoint::{Webhook, WebhookError};
pub(super) use service::run_webhooks;
