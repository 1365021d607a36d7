//! Seeded faults between two peers, and statistics on their recovery.
//!
//! ```no_run
//! use haip_gateway::testkit::chaos::{Action, Chaos, Fault, When};
//! use haip_gateway::testkit::proxy;
//! # async fn run() -> anyhow::Result<()> {
//! let chaos = Chaos::start(7, vec![Fault::new(Action::Drop, When::Probability(0.05))], |event| println!("{event}"));
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! tokio::spawn(proxy::serve(listener, "ws://127.0.0.1:8080".parse()?, chaos.clone()));
//! // Run the client against the listener's address. Then:
//! chaos.drain().await;
//! assert!(chaos.stats().iter().all(|stats| stats.unrecovered == 0));
//! # Ok(()) }
//! ```

mod fault;
mod judge;
mod losses;
mod report;
mod scenario;
mod tap;

pub use fault::{Action, DEFAULT_STALL, Fault, When};
pub use judge::{Judge, Socket};
pub use report::{FaultEvent, FaultStats, FrameLocation, Recovery};
pub use scenario::parse_scenario;
pub use tap::Chaos;
