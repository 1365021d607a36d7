//! Posts the outbox's events to the receiver, and retries each until it is accepted or too old.

use super::endpoint::{FailedAttempt, REQUEST_TIMEOUT, Webhook, format_event_id};
use super::metrics::WebhookMetrics;
use crate::store::{OutboxEvent, Store};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use std::time::Duration;
use tokio::sync::Notify;

const CONCURRENCY: usize = 32;
/// How soon a node notices an event that has become due.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long after a claim another node may claim the same event.
const LEASE_DURATION: Duration = REQUEST_TIMEOUT.saturating_add(Duration::from_secs(5));
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);
/// An event whose attempt fails after this age is dropped.
const MAX_EVENT_AGE: Duration = Duration::from_hours(72);

pub(super) struct Delivery<'a> {
    pub store: &'a dyn Store,
    pub webhook: &'a Webhook,
    pub metrics: &'a WebhookMetrics,
    pub enqueued: &'a Notify,
}

impl Delivery<'_> {
    /// It never returns.
    pub async fn run(&self) {
        let mut attempts = FuturesUnordered::new();
        loop {
            let mut claim = std::pin::pin!(self.claim_events(CONCURRENCY - attempts.len()));
            let mut has_finished_attempt = false;
            // The attempts in flight continue while the store is queried.
            let events = loop {
                tokio::select! {
                    events = &mut claim => break events,
                    Some(()) = attempts.next() => has_finished_attempt = true,
                }
            };
            for event in events {
                attempts.push(self.deliver_event(event));
            }
            if !has_finished_attempt {
                tokio::select! {
                    Some(()) = attempts.next() => {}
                    () = self.enqueued.notified() => {}
                    () = tokio::time::sleep(POLL_INTERVAL) => {}
                }
            }
        }
    }

    async fn claim_events(&self, limit: usize) -> Vec<OutboxEvent> {
        if limit == 0 {
            return Vec::new();
        }
        let claimed = self.store.outbox().claim_events(self.store.clock().now() + LEASE_DURATION, limit).await;
        claimed.inspect_err(|error| tracing::debug!(%error, "cannot read the webhook outbox")).unwrap_or_default()
    }

    async fn deliver_event(&self, event: OutboxEvent) {
        let (key, id, attempt_count) = (event.key, format_event_id(&event), event.attempt_count);
        let expires_at = event.created_at + MAX_EVENT_AGE;
        let retry_at = match self.webhook.post_event(event).await {
            Ok(()) => {
                self.metrics.delivered.inc();
                None
            }
            Err(FailedAttempt { cause, retry_after }) => {
                self.metrics.failed.inc();
                let now = self.store.clock().now();
                if now >= expires_at {
                    self.metrics.expired.inc();
                    tracing::error!(id, attempt_count, cause, "a webhook event has expired, and is dropped");
                } else if attempt_count == 1 {
                    tracing::warn!(id, cause, "a webhook was not delivered, and will be retried");
                }
                let delay = compute_retry_delay(attempt_count, retry_after, rand::random());
                (now < expires_at).then(|| now + delay)
            }
        };
        if let Err(error) = self.store.outbox().release_event(key, retry_at).await {
            tracing::warn!(id, %error, "cannot record a webhook attempt, so it will be repeated");
        }
    }
}

/// The delay doubles with each attempt. `jitter`, from 0 to 1, selects from 75% to 100% of it.
fn compute_retry_delay(attempt_count: u32, retry_after: Option<Duration>, jitter: f64) -> Duration {
    let backoff = MIN_RETRY_DELAY.saturating_mul(2_u32.saturating_pow(attempt_count.saturating_sub(1)));
    let backoff = backoff.min(MAX_RETRY_DELAY).mul_f64(0.75 + jitter / 4.0);
    backoff.max(retry_after.unwrap_or_default().min(MAX_RETRY_DELAY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_doubles_up_to_its_limit() {
        let delays = [1, 2, 3, 10, 11, u32::MAX].map(|count| compute_retry_delay(count, None, 1.0).as_secs());
        assert_eq!(delays, [1, 2, 4, 512, 600, 600]);
        assert_eq!(compute_retry_delay(3, None, 0.0), Duration::from_secs(3));
        assert_eq!(compute_retry_delay(1, Some(Duration::from_secs(30)), 1.0), Duration::from_secs(30));
        assert_eq!(compute_retry_delay(1, Some(Duration::MAX), 1.0), MAX_RETRY_DELAY);
    }
}
