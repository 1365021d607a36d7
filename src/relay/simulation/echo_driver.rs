//! The simulation's built-in agent.

use crate::agent::{Driver, Echo, TurnLoader, async_trait};
use crate::conversation::StoredTurns;
use crate::wire::{ConversationInfo, Fault};
use std::sync::Arc;
use tokio_util::task::TaskTracker;

struct UnusedLoader;

#[async_trait]
impl TurnLoader for UnusedLoader {
    async fn load_turns(&self) -> Result<StoredTurns, Fault> {
        unreachable!("`Echo` reads no request")
    }
}

pub fn create_echo_driver(conversation: ConversationInfo) -> Driver {
    Driver::new(Arc::new(Echo), conversation, Arc::new(UnusedLoader), &TaskTracker::new())
}
