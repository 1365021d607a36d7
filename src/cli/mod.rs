//! The `haip` command.

mod agents;
mod bench;
mod chaos;
mod chat;
mod check;
mod client;
mod command;
mod completions;
mod config;
mod conversations;
mod flags;
mod local;
mod message;
mod output;
mod record;
mod replay;
mod run;
mod send;
mod serve;
mod show_config;
mod store;
mod tail;
mod target;
mod token;
mod webhook;

pub use command::main;
