//! Turns conversations' run reports into events in the outbox.

use super::metrics::WebhookMetrics;
use crate::clock::StoreClock;
use crate::conversation::history::Message;
use crate::conversation::{BlockInfo, Command, Offset, RunReport};
use crate::relay::{ConversationHandle, ConversationRegistry};
use crate::server::rest::format_timestamp;
use crate::store::{EventKey, Key, OutboxEvent, StoreError, owner_key};
use crate::wire::PastMessage;
use futures::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet};
use std::ops::Not;
use tokio::sync::{Mutex, Notify, mpsc};

const CONCURRENCY: usize = 32;
const KEY_BATCH_SIZE: usize = 4096;
const REPORT_BATCH_SIZE: usize = 512;
/// Events are built in memory, so those from more stored bytes than this are built for one conversation at a time.
const LARGE_READ_BYTES: u64 = 1 << 20;

pub(super) struct Collector<'a> {
    pub registry: &'a ConversationRegistry,
    pub max_backlog_bytes: u64,
    pub metrics: &'a WebhookMetrics,
    pub enqueued: &'a Notify,
}

#[derive(Serialize)]
struct Body<'a> {
    r#type: &'static str,
    timestamp: String,
    data: RunData<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RunData<'a> {
    /// `None` for a shared conversation, which no subject owns.
    subject: Option<&'a str>,
    conversation: &'a str,
    agent: &'a str,
    run_id: &'a str,
    outcome: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
    messages: Vec<RunMessage>,
    /// Whether messages of the run had been deleted or evicted when the event was built.
    #[serde(skip_serializing_if = "Not::not")]
    truncated: bool,
}

#[derive(Serialize)]
struct RunMessage {
    #[serde(flatten)]
    past: PastMessage,
    #[serde(skip_serializing_if = "Not::not")]
    interrupted: bool,
}

impl Collector<'_> {
    pub async fn run(&self, mut reporting_keys: mpsc::UnboundedReceiver<Key>) {
        let (mut keys, large_read_lock) = (Vec::new(), Mutex::new(()));
        while reporting_keys.recv_many(&mut keys, KEY_BATCH_SIZE).await > 0 {
            let distinct_keys: HashSet<Key> = keys.drain(..).collect();
            let collect = |key| self.collect_or_log(key, &large_read_lock);
            stream::iter(distinct_keys).for_each_concurrent(CONCURRENCY, collect).await;
        }
    }

    /// After a failure, the conversation's deadline brings its key here again.
    async fn collect_or_log(&self, key: Key, large_read_lock: &Mutex<()>) {
        if let Err(error) = self.collect_reports(key, large_read_lock).await {
            tracing::warn!(conversation = %key, %error, "cannot queue a webhook event yet");
        }
    }

    async fn collect_reports(&self, key: Key, large_read_lock: &Mutex<()>) -> Result<(), StoreError> {
        let handle = self.registry.open_latest(key).await?;
        loop {
            let reports: Vec<RunReport> =
                handle.with_state(|state| state.run_reports().iter().take(REPORT_BATCH_SIZE).cloned().collect());
            let Some(through) = reports.last().map(|report| report.end) else { return Ok(()) };
            // On a full store the reports could not be removed, so their events would be delivered repeatedly.
            self.registry.store().check_health()?;
            let from = reports.iter().map(|report| report.start).min().unwrap_or_default();
            let read_bytes: u64 =
                handle.with_state(|state| state.log().blocks_from(from).map(BlockInfo::history_size).sum());
            let _guard = if read_bytes > LARGE_READ_BYTES { Some(large_read_lock.lock().await) } else { None };
            let events = self.build_events(&handle, &reports, from).await?;
            // A crash must not undo the end of a run that was already reported to the receiver.
            handle.sync().await?;
            let dropped_count = self.registry.store().outbox().enqueue_events(events, self.max_backlog_bytes).await?;
            if dropped_count > 0 {
                self.metrics.overflowed.inc_by(dropped_count);
                let max_bytes = self.max_backlog_bytes;
                tracing::error!(dropped_count, max_bytes, "the webhook backlog is full, and drops events");
            }
            self.enqueued.notify_one();
            handle.execute_command(|request| Command::RemoveRunReports(request, through)).await?;
            if reports.len() < REPORT_BATCH_SIZE {
                return Ok(());
            }
        }
    }

    async fn build_events(
        &self,
        handle: &ConversationHandle,
        reports: &[RunReport],
        from: Offset,
    ) -> Result<Vec<OutboxEvent>, StoreError> {
        let (messages, history_start_offset) = match handle.read_report_messages(from).await {
            // No later attempt could read them, and the run has ended regardless.
            Err(StoreError::Corrupt(_)) => (Vec::new(), Offset(u64::MAX)),
            result => result?,
        };
        let mut messages_by_run: HashMap<Offset, Vec<RunMessage>> = HashMap::new();
        for Message { past, run, is_complete, .. } in messages {
            if let Some(run) = run {
                messages_by_run.entry(run).or_default().push(RunMessage { past, interrupted: !is_complete });
            }
        }
        let events = reports.iter().map(|report| {
            let messages = messages_by_run.remove(&report.start).unwrap_or_default();
            build_event(report, messages, report.start < history_start_offset, self.registry.clock())
        });
        Ok(events.collect())
    }
}

fn build_event(report: &RunReport, messages: Vec<RunMessage>, truncated: bool, clock: &StoreClock) -> OutboxEvent {
    let (metadata, owner) = (&report.metadata, owner_key(&report.metadata));
    let data = RunData {
        subject: (!metadata.is_shared).then_some(&*metadata.subject),
        conversation: &metadata.name,
        agent: &metadata.agent,
        run_id: &report.run_id,
        outcome: &report.outcome,
        error: report.error.as_ref().map(|fault| json!({"code": fault.code, "message": fault.message})),
        messages,
        truncated,
    };
    let body = Body { r#type: "run.finished", timestamp: format_timestamp(report.at, clock), data };
    // The seed distinguishes a conversation from a deleted one of the same name.
    let position = format!("{owner} {} {}", metadata.seed, report.start.0);
    let key = EventKey { owner, id: Key::from_parts(&["run.finished", &metadata.name, &position]) };
    OutboxEvent { key, created_at: report.at, attempt_count: 0, body: serde_json::to_vec(&body).unwrap_or_default() }
}
