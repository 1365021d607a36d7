//! Runs each live conversation's core on the async runtime: locks, tasks, timers, clocks and the store.

mod agent_memory;
mod blob_reader;
mod conversation_handle;
mod live_conversation;
mod local_agent;
mod outbound_queue;
mod registry;
mod scheduler;
mod storage_quota;
mod timers;
mod worker_pool;

pub(crate) use conversation_handle::ConversationHandle;
pub(crate) use live_conversation::{OutboundQueue, SessionEvent, SessionHandle, Worker};
pub(crate) use outbound_queue::OutboundBytes;
pub(crate) use registry::ConversationRegistry;
pub(crate) use storage_quota::StorageError;
