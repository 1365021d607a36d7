//! Tests of the core on virtual time: two nodes, their clients and workers, and a store that lags, fails and restarts.
//!
//! Write a scenario against [`Simulation`](harness::Simulation). Time jumps to the next deadline, so a day offline
//! costs nothing, and a seed repeats its run.

mod chat;
mod connection;
mod echo_driver;
mod event;
mod fan_out;
mod harness;
mod invariants;
mod node;
mod peer;
mod random_walk;
mod scenarios;
mod store;
mod waiting_runs;
