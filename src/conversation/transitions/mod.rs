//! What each command does to a conversation.
//!
//! The files are layered, and each calls only those before it: `append`, `chat`, `ownership`, `waiting_runs`,
//! `tools`, `frames`, `requests`, `detach`, `agent_timeout`, `eviction`, `attach`, `expiry`, `apply`.

mod agent_timeout;
mod append;
mod apply;
mod attach;
mod chat;
mod detach;
mod eviction;
mod expiry;
mod frames;
mod ownership;
mod posted_messages;
mod refusal;
mod requests;
mod tools;
mod waiting_runs;
