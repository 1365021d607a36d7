//! Configuring, running and stopping a gateway.

use super::auth::Auth;
use super::router::build_router;
use super::settings::Settings;
use super::state::ServerState;
use super::tls::Tls;
use super::webhook::{Webhook, run_webhooks};
use super::{listener, memory};
use crate::agent::{Agent, Demo, Echo};
use crate::memory::MemoryBudget;
use crate::metrics::Metrics;
use crate::relay::{ConversationRegistry, STORE_UNAVAILABLE};
use crate::store::{Store, StoreError};
use crate::wire::CloseCode;
use axum::Router;
use futures::{FutureExt, Stream, StreamExt, stream};
use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

const STORE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Applies to each of the last two steps of a shutdown: closing the sockets, and syncing the store.
const SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// A builder that configures and then runs a gateway.
///
/// ```no_run
/// use haip_gateway::server::{Auth, Gateway, Settings, bind};
/// use haip_gateway::store::EmbeddedStore;
///
/// # async fn example() -> anyhow::Result<()> {
/// let store = std::sync::Arc::new(EmbeddedStore::open("data".as_ref(), false)?);
/// let auth = Auth::from_secret(b"at least thirty-two bytes of secret")?;
/// let listener = bind("127.0.0.1:8080".parse()?)?;
/// Gateway::new(store, auth, Settings::default()).serve(listener, std::future::pending()).await?;
/// # Ok(())
/// # }
/// ```
pub struct Gateway {
    store: Arc<dyn Store>,
    auth: Auth,
    settings: Settings,
    agents: HashMap<String, Arc<dyn Agent>>,
    routes: Router,
    tls: Option<Arc<Tls>>,
    webhook: Option<Webhook>,
}

impl Gateway {
    /// A gateway with the built-in agents `echo` and `demo`.
    pub fn new(store: Arc<dyn Store>, auth: Auth, settings: Settings) -> Self {
        let gateway =
            Self { store, auth, settings, agents: HashMap::new(), routes: Router::new(), tls: None, webhook: None };
        gateway.agent("echo", Echo).agent("demo", Demo)
    }

    /// Serves the agent of this name inside the gateway.
    #[must_use]
    pub fn agent(mut self, name: impl Into<String>, agent: impl Agent) -> Self {
        self.agents.insert(name.into(), Arc::new(agent));
        self
    }

    /// Serves a service's own routes on the same listener. The gateway does not check tokens on them.
    #[must_use]
    pub fn routes(mut self, routes: Router) -> Self {
        self.routes = self.routes.merge(routes);
        self
    }

    /// Serves only TLS on the listener.
    #[must_use]
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(Arc::new(tls));
        self
    }

    /// Posts the end of each run to `webhook`.
    #[must_use]
    pub fn webhook(mut self, webhook: Webhook) -> Self {
        self.webhook = Some(webhook);
        self
    }

    /// Serves until `shutdown` completes. Then it gives answers in progress [`Settings::drain_timeout`] to finish,
    /// closes every socket with 1012, and syncs the store.
    pub async fn serve(self, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), StoreError> {
        self.serve_until_signal(listener, shutdown.into_stream().chain(stream::pending())).await
    }

    /// As [`serve`](Self::serve). The first of `signals` starts the shutdown, and a second ends its wait for answers.
    pub(crate) async fn serve_until_signal(
        self,
        listener: TcpListener,
        signals: impl Stream,
    ) -> Result<(), StoreError> {
        let Self { store, auth, mut settings, agents, routes, tls, webhook } = self;
        let (key_sender, reporting_keys) = mpsc::unbounded_channel();
        let create_budget =
            |metrics: &Metrics| MemoryBudget::new(settings.limits.memory, settings.max_frame_bytes(), metrics);
        let registry = ConversationRegistry::new(
            store,
            settings.rules.clone(),
            settings.limits.storage_per_subject,
            &settings.channels,
            agents,
            webhook.is_some().then_some(key_sender),
            create_budget,
        );
        let webhooks = webhook.map(|webhook| run_webhooks(registry.clone(), webhook, reporting_keys));
        let _webhook_task = webhooks.map(|webhooks| AbortOnDropHandle::new(tokio::spawn(webhooks)));
        settings.limits.fit_connections_to(registry.memory());
        let state = Arc::new(ServerState::new(registry, auth, settings));
        let _shutdown_guard = ShutdownGuard(state.clone());
        let _background_tasks = [
            tokio::spawn(state.registry.clone().run()),
            tokio::spawn(state.registry.clone().run_scheduler()),
            tokio::spawn(monitor_store(state.clone())),
            tokio::spawn(memory::trim_heap_periodically(state.registry.clone())),
            tokio::spawn(state.quotas.clone().evict_periodically()),
            tokio::spawn(state.auth.clone().refresh_keys_periodically()),
            tokio::spawn(listener::accept_connections(
                listener,
                tls.clone(),
                build_router(&state, routes),
                state.clone(),
            )),
        ]
        .map(AbortOnDropHandle::new);
        let _tls_reloader = tls.map(|tls| AbortOnDropHandle::new(tokio::spawn(tls.reload_periodically())));
        let mut signals = pin!(signals);
        signals.next().await;

        tracing::info!("draining");
        tokio::select! {
            biased;
            _ = tokio::time::timeout(state.settings.drain_timeout, state.registry.wait_for_active_runs()) => {}
            _ = signals.next() => {}
        }
        state.begin_shutdown();
        _ = tokio::time::timeout(SHUTDOWN_STEP_TIMEOUT, state.tasks.wait()).await;
        let drained = tokio::time::timeout(SHUTDOWN_STEP_TIMEOUT, state.registry.drain()).await;
        drained.unwrap_or_else(|_| {
            Err(StoreError::Unavailable(format!("the final sync did not finish within {SHUTDOWN_STEP_TIMEOUT:?}")))
        })
    }
}

/// Closes the sockets and releases the store, also when the future of [`Gateway::serve`] is dropped.
struct ShutdownGuard(Arc<ServerState>);

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        self.0.begin_shutdown();
        self.0.registry.abort_all();
    }
}

/// Closes the sockets while the store is unavailable, so that unstored frames accumulate at their senders, not here.
async fn monitor_store(state: Arc<ServerState>) {
    loop {
        tokio::time::sleep(STORE_CHECK_INTERVAL).await;
        if state.registry.store().check_health().is_err() {
            state.close_sockets(CloseCode::TryLater, STORE_UNAVAILABLE);
        }
    }
}
