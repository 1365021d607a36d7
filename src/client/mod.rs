//! A client and an agent worker that reconnect and resume by themselves.
//!
//! ```no_run
//! use haip_gateway::client::{Client, Event, Join, Options};
//!
//! # async fn example(token: String) -> Result<(), haip_gateway::client::Error> {
//! let options = Options::new("http://127.0.0.1:8080", token)?;
//! let mut client = Client::connect(options, Join::conversation("notes")).await?;
//! let (run, _) = client.ask("Hello").await?;
//! loop {
//!     let Event::Frame(frame) = client.next_event().await? else { continue };
//!     if frame.is_in(&run) {
//!         print!("{}", frame.text());
//!         if frame.kind.ends_run() {
//!             return Ok(());
//!         }
//!     }
//! }
//! # }
//! ```
//!
//! Each [`Client`] or [`Worker`] has one task, which owns the socket. That task and the application's handles share
//! each session's state through a mutex, so a frame passes through no channel.

mod connection;
mod consumer;
mod conversation_client;
mod conversations;
mod deduplicator;
mod driver;
mod error;
mod event;
mod handler;
mod join;
mod keys;
mod message_senders;
mod options;
mod outbox;
mod rejoin;
mod runs;
mod sender;
mod session;
mod shared_session;
mod socket;
mod surrogates;
mod tls;
mod token;
mod tool_assignments;
mod unfinished;
mod worker;

pub use crate::wire::History;
pub use consumer::{RunConsumer, RunEvent, RunEventKind};
pub use conversation_client::Client;
pub use conversations::{
    ActiveRun, ConversationInfo, ConversationPage, Conversations, NewMessage, Transcript, TranscriptMessage,
};
pub use error::Error;
pub(crate) use error::root_cause;
pub use event::{Event, Received};
pub use join::Join;
pub use options::Options;
pub use outbox::Receipt;
pub use runs::{RunEventStream, RunUpdate, Runs};
pub use sender::{MessageWriter, Sender};
pub use session::Session;
pub use tls::TlsConfig;
pub use token::Token;
pub use worker::{Conversation, Worker, WorkerEvent};
