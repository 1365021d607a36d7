//! The metrics of webhooks, which exist only on a gateway that has a receiver.

use crate::metrics::register_collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};

pub(super) struct WebhookMetrics {
    pub delivered: IntCounter,
    pub failed: IntCounter,
    pub overflowed: IntCounter,
    pub expired: IntCounter,
    pub backlog_events: IntGauge,
    pub backlog_bytes: IntGauge,
}

impl WebhookMetrics {
    pub fn register(registry: &Registry) -> Self {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("haip").subsystem("webhook");
        let gauge = |name, help| register_collector(registry, IntGauge::with_opts(opts(name, help)));
        let counters = |name, help, label| register_collector(registry, IntCounterVec::new(opts(name, help), &[label]));
        let attempts = counters("attempts_total", "Requests to the webhook's receiver.", "outcome");
        let dropped = counters("dropped_total", "Events that will never be delivered.", "reason");
        Self {
            delivered: attempts.with_label_values(&["delivered"]),
            failed: attempts.with_label_values(&["failed"]),
            overflowed: dropped.with_label_values(&["backlog_full"]),
            expired: dropped.with_label_values(&["expired"]),
            backlog_events: gauge("backlog_events", "Undelivered events, of all nodes."),
            backlog_bytes: gauge("backlog_bytes", "The bytes of those events' bodies."),
        }
    }
}
