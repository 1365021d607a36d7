//! The wire contract, tested rule by rule against the binary.

mod audio;
mod auth;
mod backend;
mod blocked_channels;
mod chat;
mod credit;
mod deletion;
mod disk;
mod echo;
mod frames;
mod handshake;
mod helpers;
mod history;
mod isolation;
#[cfg(target_os = "linux")]
mod memory;
mod messages;
mod random_walk;
mod replay;
mod rest;
mod resume;
mod retention;
mod runs;
mod sequence;
mod sockets;
mod sse;
mod workers;

use crate::support::*;
use helpers::*;
use std::time::Instant;
