//! The protocol logic of one live conversation. It has no clock, lock, task, socket, store or random source.
//!
//! Start at [`ConversationCore`]: inputs go in through its `handle_*` methods, [`Action`]s come out of
//! [`poll_action`](ConversationCore::poll_action), and it has one [`deadline`](ConversationCore::deadline).

mod action;
mod checkpointer;
mod command_sink;
mod connection;
mod context;
mod conversation_core;
mod dispatcher;
mod frame_writer;
mod handshake;
mod load_plan;
mod local_session;
mod log_view;
mod pending_batches;
mod pending_work;
mod read_cache;
mod remote_session;
mod replica;
mod requests;
mod session_driver;
mod session_table;
mod storage_status;
mod summary_publisher;
mod ticker;

pub(crate) use action::{ClosedSession, STORE_UNAVAILABLE};
pub(crate) use frame_writer::corrupt_data_fault;
pub(crate) use log_view::LogView;
pub(crate) use storage_status::{QuotaExceeded, StorageStatus};

pub(super) use action::Action;
pub(super) use connection::{Capacity, Connection, encode_unrecorded_error};
pub(super) use context::{Context, NodeConfig};
pub(super) use conversation_core::{ConversationCore, LoadState};
pub(super) use dispatcher::AgentSelection;
pub(super) use load_plan::LoadPlan;
pub(super) use local_session::LocalInput;
pub(super) use read_cache::{CacheItems, CacheKey};
pub(super) use remote_session::WORK_BUDGET;
