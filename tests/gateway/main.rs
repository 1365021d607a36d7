//! Tests of the built `haip` binary and the library, on real sockets. They are one crate so that they link once.

mod bench;
mod client;
mod cluster;
mod commands;
mod examples;
mod faults;
mod http_agent;
mod openai;
mod ops;
mod properties;
mod protocol;
mod recovery;
mod simulation;
mod stats;
mod store;
mod support;
mod testkit;
mod vectors;
