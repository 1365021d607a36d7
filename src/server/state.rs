//! The state that the tasks of a running gateway share.

use super::auth::Auth;
use super::limits::QuotaTracker;
use super::settings::Settings;
use crate::relay::{ConversationRegistry, OutboundQueue, SessionEvent};
use crate::wire::CloseCode;
use dashmap::DashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(super) struct ServerState {
    pub registry: Arc<ConversationRegistry>,
    pub auth: Auth,
    pub settings: Settings,
    pub quotas: Arc<QuotaTracker>,
    pub started_at: Instant,
    /// The open WebSockets, by the value of `sockets_opened` when each was opened.
    pub sockets: DashMap<u64, Arc<OutboundQueue>>,
    pub sockets_opened: AtomicU64,
    pub stopping: CancellationToken,
    pub tasks: TaskTracker,
}

impl ServerState {
    pub fn new(registry: Arc<ConversationRegistry>, auth: Auth, settings: Settings) -> Self {
        Self {
            registry,
            auth,
            quotas: QuotaTracker::new(&settings.limits, settings.rules.session_ttl, settings.rules.retention),
            settings,
            started_at: Instant::now(),
            sockets: DashMap::new(),
            sockets_opened: AtomicU64::new(0),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    pub fn begin_shutdown(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.close_sockets(CloseCode::Restarting, "the gateway is restarting");
    }

    pub fn close_sockets(&self, code: CloseCode, reason: &'static str) {
        self.sockets.iter().for_each(|queue| _ = queue.notify(SessionEvent::CloseConnection(code, reason)));
    }
}
