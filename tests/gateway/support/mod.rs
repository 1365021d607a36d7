//! A gateway process, and scripted peers that share no code with it.

mod gateway;
mod peer;
mod redis;
mod socket;

pub use self::redis::Redis;
pub use gateway::*;
pub use haip_gateway::wire::new_id;
pub use peer::*;
pub use serde_json::{Value, json};
pub use socket::*;
pub use std::time::Duration;
pub use tokio::time::sleep;

/// Long on purpose: only a failing test waits for all of it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Polls until `probe` returns `Some`. After [`TEST_TIMEOUT`] it panics with the result of `describe`.
pub async fn wait_until<T>(describe: impl Fn() -> String, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = std::time::Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(std::time::Instant::now() < deadline, "timed out after {TEST_TIMEOUT:?} waiting for {}", describe());
        sleep(Duration::from_millis(3)).await;
    }
}

pub fn numbered_strings(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| format!("{number},")).collect()
}

/// A gateway, a worker for the agent `bot`, a client in conversation `c`, and the worker's session for it.
pub struct Fixture {
    pub gateway: Gateway,
    pub worker: Worker,
    pub client: Peer,
    pub agent: Peer,
}

impl Fixture {
    pub async fn start(flags: &[&str]) -> Self {
        Self::with_hello(flags, json!({})).await
    }

    /// `hello` is merged into the client's `HAI`.
    pub async fn with_hello(flags: &[&str], hello: Value) -> Self {
        let gateway = Gateway::start(flags).await;
        let worker = Worker::connect(&gateway, "bot").await;
        let client = Peer::dial(&gateway, "agent=bot&conversation=c", json!({})).await;
        client.handshake(hello).await;
        let agent = worker.session(0).await;
        Self { gateway, worker, client, agent }
    }
}

pub fn merge_json(mut base: Value, overrides: &Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}
