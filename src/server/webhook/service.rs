//! Runs the tasks of a gateway's webhooks.

use super::collector::Collector;
use super::delivery::Delivery;
use super::endpoint::Webhook;
use super::metrics::WebhookMetrics;
use crate::relay::ConversationRegistry;
use crate::store::Key;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, mpsc};

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

/// `reporting_keys` yields the conversations that have run reports. It never returns.
pub(in crate::server) async fn run_webhooks(
    registry: Arc<ConversationRegistry>,
    webhook: Webhook,
    reporting_keys: mpsc::UnboundedReceiver<Key>,
) {
    let (metrics, enqueued) = (WebhookMetrics::register(&registry.metrics().registry), Notify::new());
    let (registry, webhook, metrics, enqueued) = (&*registry, &webhook, &metrics, &enqueued);
    let collector = Collector { registry, max_backlog_bytes: webhook.max_backlog_bytes, metrics, enqueued };
    let delivery = Delivery { store: registry.store(), webhook, metrics, enqueued };
    let update_gauges = async {
        loop {
            if let Ok((event_count, bytes)) = registry.store().outbox().read_outbox_size().await {
                metrics.backlog_events.set(event_count.cast_signed());
                metrics.backlog_bytes.set(bytes.cast_signed());
            }
            tokio::time::sleep(GAUGE_INTERVAL).await;
        }
    };
    tokio::join!(collector.run(reporting_keys), delivery.run(), update_gauges);
}
