//! The conversations that are live on this node, between their connections and the store.
//!
//! [`core`] holds the protocol logic of one live conversation, with no I/O and no clock. [`driver`] runs it on the
//! async runtime: it holds the locks, reads the clock, and executes the core's actions with tasks, timers and the
//! store.

pub(crate) mod buffer_pool;
mod core;
mod driver;
mod encoder;
mod keys;
#[cfg(test)]
mod simulation;

pub(crate) use self::core::{ClosedSession, LogView, STORE_UNAVAILABLE, corrupt_data_fault};
pub(crate) use driver::StorageError;
pub(crate) use driver::{
    ConversationHandle, ConversationRegistry, OutboundBytes, OutboundQueue, SessionEvent, SessionHandle, Worker,
};
pub(crate) use encoder::Encoder;
pub(crate) use keys::conversation_key;
