//! The outbox, in one bucket. `lua/outbox/common.lua` describes the keys.

use super::keys::{MEMBERSHIP_BUCKET, compute_ttl, parse_key};
use super::node::Node;
use super::scripts::{CLAIM_EVENTS, ENQUEUE_EVENTS, READ_OUTBOX_SIZE, RELEASE_EVENT, REMOVE_EVENTS};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::outbox::{EventKey, OutboxEvent, OutboxStore};
use crate::wire::Timestamp;
use async_trait::async_trait;
use redis::{FromRedisValue, Script, ScriptInvocation};
use std::sync::Arc;

/// An event's key, `created_at`, attempt count and body.
type EventRow = (Vec<u8>, u64, u32, Vec<u8>);

pub(super) struct Outbox(pub Arc<Node>);

impl Outbox {
    async fn invoke<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> Result<T, StoreError> {
        self.0.routes.get_shard(MEMBERSHIP_BUCKET)?.invoke(call).await
    }
}

#[async_trait]
impl OutboxStore for Outbox {
    async fn enqueue_events(&self, events: Vec<OutboxEvent>, max_bytes: u64) -> Result<u64, StoreError> {
        let (mut call, now) = (prepare_invocation(&ENQUEUE_EVENTS), self.0.clock.now());
        call.arg(max_bytes).arg(compute_ttl(now, now));
        for event in events {
            call.arg(format_event_key(event.key)).arg(event.created_at.0).arg(event.body);
        }
        let shard = self.0.routes.get_shard(MEMBERSHIP_BUCKET)?;
        let dropped_count: u64 = shard.invoke(&call).await?;
        if shard.required_replicas() > 0 {
            shard.wait_for_replicas(MEMBERSHIP_BUCKET).await?;
        }
        Ok(dropped_count)
    }

    async fn claim_events(&self, lease_end: Timestamp, limit: usize) -> Result<Vec<OutboxEvent>, StoreError> {
        let mut call = prepare_invocation(&CLAIM_EVENTS);
        call.arg(self.0.clock.now().0).arg(lease_end.0).arg(limit);
        let rows: Vec<EventRow> = self.invoke(&call).await?;
        let parse_row = |(key, created_at, attempt_count, body): EventRow| {
            let (owner, id) = key.split_at(key.len() / 2);
            let key = EventKey { owner: parse_key(owner)?, id: parse_key(id)? };
            Some(OutboxEvent { key, created_at: Timestamp(created_at), attempt_count, body })
        };
        Ok(rows.into_iter().filter_map(parse_row).collect())
    }

    async fn release_event(&self, key: EventKey, retry_at: Option<Timestamp>) -> Result<(), StoreError> {
        let mut call = prepare_invocation(&RELEASE_EVENT);
        call.arg(format_event_key(key)).arg(retry_at.map(|retry_at| retry_at.0));
        self.invoke(&call).await
    }

    async fn remove_events(&self, owner: Key) -> Result<(), StoreError> {
        let mut call = prepare_invocation(&REMOVE_EVENTS);
        call.arg(owner.to_string());
        while self.invoke::<u64>(&call).await? > 0 {}
        Ok(())
    }

    async fn read_outbox_size(&self) -> Result<(u64, u64), StoreError> {
        self.invoke(&prepare_invocation(&READ_OUTBOX_SIZE)).await
    }
}

fn format_event_key(key: EventKey) -> String {
    format!("{}{}", key.owner, key.id)
}

fn prepare_invocation(script: &'static Script) -> ScriptInvocation<'static> {
    let mut call = script.prepare_invoke();
    for name in ["bodies", "attempts", "due", "created", "keys", "owners"] {
        call.key(MEMBERSHIP_BUCKET.key(format_args!("outbox:{name}")));
    }
    call
}
