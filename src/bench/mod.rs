//! The load generator behind `haip bench`. It runs both the clients and their agent, so they share a clock.

mod cancel;
mod harness;
mod join;
mod payload;
mod report;
mod statistics;
mod stream_tracker;
mod streams;
mod workload;

pub use harness::Deployment;
pub use payload::{Payload, Text};
pub use report::Report;
pub use stream_tracker::SendRate;
pub use streams::{Streams, Transport};
pub use workload::{Workload, run};
