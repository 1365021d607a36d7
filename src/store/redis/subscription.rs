//! The conversations that this node has open.
//!
//! A subscription has at most one append in flight, and retries none: if the outcome is unknown, it fails. So no batch
//! is stored twice, or without the ones before it. Batches appended meanwhile go in the next call.

use super::keys::{BUCKET_COUNT, BatchId, Bucket, FencingToken, blob_field, chunk_field, compute_ttl, index_entry_key};
use super::message::BatchNotification;
use super::node::Node;
use super::scripts::{APPEND, APPEND_WHILE_FULL, OPEN, RENEW, SAVE, prepare_invocation, prepare_release};
use super::shard::Shard;

use crate::store::contract::{Checkpoint, FORMAT_VERSION, Position, StoredConversation, Subscriber};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::snapshot_chunks::{ChunkHash, SplitSnapshot, join_snapshot, list_chunks, split_snapshot};
use crate::wire::Timestamp;
use futures::future::try_join_all;
use parking_lot::Mutex;
use redis::{ScriptInvocation, cmd};
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::oneshot;

/// An open conversation becomes due at this interval, which renews its keys' TTL.
const LEASE_DURATION: Duration = Duration::from_hours(1);
/// The limit on queued notifications, of up to 64 KiB each. Past it, the stream is read instead.
const MAX_QUEUED_NOTIFICATIONS: usize = 32;
/// A full Redis accepts appends up to this size. The node then closes its sockets, so these delete, expire or detach.
const MAX_APPEND_WHILE_FULL_BYTES: usize = 64 << 10;

/// The open subscriptions, by bucket.
pub(super) struct SubscriptionTable([Mutex<HashMap<Key, Arc<Subscription>>>; BUCKET_COUNT]);

impl SubscriptionTable {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    pub fn get(&self, key: Key) -> Option<Arc<Subscription>> {
        self.0[Bucket::of(key).0].lock().get(&key).cloned()
    }

    /// Adds a subscription to `key`. It replaces one whose subscriber was dropped without a close.
    pub fn insert(
        self: &Arc<Self>,
        node: &Node,
        key: Key,
        subscriber: Weak<dyn Subscriber>,
    ) -> Result<Arc<Subscription>, StoreError> {
        // Locked before the route is read, so that `fail_bucket` finds every subscription on the previous shard.
        let mut subscriptions = self.0[Bucket::of(key).0].lock();
        let shard = node.routes.get_shard(Bucket::of(key))?;
        let subscription =
            Arc::new(Subscription::new(key, node.issue_token(), shard, Arc::downgrade(self), subscriber));
        subscriptions.insert(key, subscription.clone());
        Ok(subscription)
    }

    /// Fails every subscription in `bucket`, whose route must be cleared already.
    pub fn fail_bucket(&self, node: &Node, bucket: Bucket, error: &StoreError) {
        let subscriptions = std::mem::take(&mut *self.0[bucket.0].lock());
        subscriptions.values().for_each(|subscription| subscription.fail(node, error.clone()));
    }

    fn remove(&self, subscription: &Subscription) {
        let mut subscriptions = self.0[Bucket::of(subscription.key).0].lock();
        if subscriptions.get(&subscription.key).is_some_and(|current| current.token == subscription.token) {
            subscriptions.remove(&subscription.key);
        }
    }
}

pub(super) struct Subscription {
    key: Key,
    pub token: FencingToken,
    shard: Arc<Shard>,
    table: Weak<SubscriptionTable>,
    /// Locked while the subscriber is called, and `None` once the subscription has failed.
    subscriber: Mutex<Option<Weak<dyn Subscriber>>>,
    state: Mutex<SubscriptionState>,
}

struct SubscriptionState {
    seen: BatchId,
    /// The positions of the batches from the last one saved to the last one seen.
    positions: VecDeque<Position>,
    /// The chunks of the snapshot that this node last read or saved.
    stored_chunks: Box<[ChunkHash]>,
    work: PendingWork,
    /// Whether a task is draining `work`.
    is_driven: bool,
    has_ended: bool,
}

impl SubscriptionState {
    fn saved_number(&self) -> u64 {
        self.seen.number + 1 - self.positions.len() as u64
    }
}

/// Operations to perform, in field order.
#[derive(Default)]
struct PendingWork {
    notifications: Vec<BatchNotification>,
    index_entries: Vec<(Key, Timestamp)>,
    batches: Vec<Vec<u8>>,
    pending_bytes_guard: Option<PendingBytesGuard>,
    must_read: bool,
    readers: Vec<oneshot::Sender<()>>,
    /// A requested close, with its due time.
    close: Option<Option<Timestamp>>,
    is_pending: bool,
}

/// Subtracts its byte count from the node's pending bytes when dropped.
struct PendingBytesGuard(Arc<AtomicUsize>, usize);

impl Drop for PendingBytesGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Subscription {
    fn new(
        key: Key,
        token: FencingToken,
        shard: Arc<Shard>,
        table: Weak<SubscriptionTable>,
        subscriber: Weak<dyn Subscriber>,
    ) -> Self {
        let (seen, positions) = (BatchId { number: 0, writer: token }, [Position(0)].into());
        // Work is only queued until `open` completes.
        let state = SubscriptionState {
            seen,
            positions,
            stored_chunks: Box::default(),
            work: PendingWork::default(),
            is_driven: true,
            has_ended: false,
        };
        Self { key, token, shard, table, subscriber: Mutex::new(Some(subscriber)), state: Mutex::new(state) }
    }

    pub async fn open(self: &Arc<Self>, node: &Arc<Node>) -> Result<StoredConversation, StoreError> {
        type Reply = (u64, Option<Vec<u8>>, Vec<Option<Vec<u8>>>, Vec<Vec<u8>>, Vec<u8>, String);
        let mut call = prepare_invocation(&OPEN, self.key, self.token);
        let (covers, root, chunks, batches, writer, followers): Reply =
            self.shard.invoke(add_lease_arguments(node.clock.now(), call.arg(FORMAT_VERSION))).await?;
        let seen = BatchId { number: covers + batches.len() as u64, writer: parse_writer(&writer)? };
        let (stored_chunks, mut chunks) = (list_chunks(root.as_deref().unwrap_or_default()).into(), chunks.into_iter());
        let snapshot = root.map(|root| join_snapshot(self.key, root, |_| Ok(chunks.next().flatten()))).transpose()?;
        let mut state = self.state.lock();
        if state.has_ended {
            return Err(subscription_ended(self.key));
        }
        let with_position = |bytes| (node.replication.assign_position(Bucket::of(self.key)), bytes);
        let stored = StoredConversation {
            snapshot: snapshot.map(with_position),
            batches: batches.into_iter().map(with_position).collect(),
        };
        state.positions[0] = stored.snapshot.as_ref().map_or(Position(0), |(position, _)| *position);
        state.positions.extend(stored.batches.iter().map(|(position, _)| *position));
        (state.seen, state.stored_chunks) = (seen, stored_chunks);
        node.due_queue.remove_failed(self.key);
        node.evict_unlisted_followers(self.key, &followers);
        tokio::spawn(self.clone().drain_work(node.clone()));
        Ok(stored)
    }

    /// Whether the subscriber still exists.
    pub fn has_subscriber(&self) -> bool {
        self.subscriber.lock().as_ref().is_some_and(|subscriber| subscriber.strong_count() > 0)
    }

    pub async fn renew_lease(&self, node: &Arc<Node>) -> Result<(), StoreError> {
        let followers: String = self
            .shard
            .invoke(add_lease_arguments(node.clock.now(), &mut prepare_invocation(&RENEW, self.key, self.token)))
            .await?;
        node.evict_unlisted_followers(self.key, &followers);
        Ok(())
    }

    pub fn append(self: &Arc<Self>, node: &Arc<Node>, batch: &[u8]) {
        self.add_work(node, |work| {
            node.pending_bytes.fetch_add(batch.len(), Relaxed);
            work.pending_bytes_guard.get_or_insert_with(|| PendingBytesGuard(node.pending_bytes.clone(), 0)).1 +=
                batch.len();
            work.batches.push(batch.to_vec());
        });
    }

    pub fn put_index_entry(self: &Arc<Self>, node: &Arc<Node>, lookup_key: Key, expires_at: Timestamp) {
        self.add_work(node, |work| work.index_entries.push((lookup_key, expires_at)));
    }

    /// With `None`, the stream is read instead.
    pub fn handle_notification(self: &Arc<Self>, node: &Arc<Node>, notification: Option<BatchNotification>) {
        self.add_work(node, |work| match notification {
            Some(notification) if work.notifications.len() < MAX_QUEUED_NOTIFICATIONS => {
                work.notifications.push(notification)
            }
            _ => work.must_read = true,
        });
    }

    pub async fn catch_up(self: &Arc<Self>, node: &Arc<Node>) -> Result<(), StoreError> {
        let (reader, read) = oneshot::channel();
        self.add_work(node, |work| work.readers.push(reader));
        read.await.map_err(|_| subscription_ended(self.key))
    }

    pub fn close(self: &Arc<Self>, node: &Arc<Node>, due: Option<Timestamp>) {
        self.table.upgrade().inspect(|table| table.remove(self));
        self.add_work(node, |work| work.close = Some(due));
    }

    pub async fn save_checkpoint(self: &Arc<Self>, node: &Arc<Node>, checkpoint: Checkpoint) -> Result<(), StoreError> {
        let (seen, covers, mut stored_chunks) = {
            let state = self.state.lock();
            let Ok(index) = state.positions.binary_search(&checkpoint.position) else { return Ok(()) };
            let stored_chunks: HashSet<ChunkHash> = state.stored_chunks.iter().copied().collect();
            (state.seen, state.saved_number() + index as u64, stored_chunks)
        };
        let SplitSnapshot { root, chunks } = split_snapshot(&checkpoint.snapshot);
        loop {
            let new_chunks: Vec<_> = chunks.iter().filter(|(hash, _)| !stored_chunks.contains(hash)).collect();
            let mut call = self.prepare_fenced(&SAVE, seen);
            call.arg(covers).arg(&*root).arg(1 + new_chunks.len() + checkpoint.puts.len());
            call.arg("expires").arg(checkpoint.expires_at.0);
            new_chunks.into_iter().for_each(|(hash, bytes)| _ = call.arg(chunk_field(hash)).arg(*bytes));
            checkpoint.puts.iter().for_each(|(id, bytes)| _ = call.arg(blob_field(*id)).arg(&bytes[..]));
            checkpoint.deletes.iter().for_each(|id| _ = call.arg(blob_field(*id)));
            match self.shard.invoke::<String>(&call).await?.as_str() {
                "saved" => break,
                // Another node's checkpoint has deleted a chunk.
                "incomplete" if !stored_chunks.is_empty() => stored_chunks.clear(),
                _ => {
                    self.handle_notification(node, None);
                    return Err(self.build_fencing_error());
                }
            }
        }
        let mut state = self.state.lock();
        state.stored_chunks = list_chunks(&root).into();
        let covered = covers.saturating_sub(state.saved_number()) as usize;
        state.positions.drain(..covered);
        state.positions.shrink_to_fit();
        Ok(())
    }

    /// Only this node knows that its sessions lost their sockets, so it must open the conversation again.
    fn fail(&self, node: &Node, error: StoreError) {
        let mut subscriber = self.subscriber.lock();
        self.end();
        if let Some(subscriber) = subscriber.take() {
            subscriber.upgrade().inspect(|subscriber| subscriber.on_error(error));
            node.due_queue.insert_failed(self.key);
        }
    }

    pub fn end(&self) {
        self.table.upgrade().inspect(|table| table.remove(self));
        let mut state = self.state.lock();
        (state.has_ended, state.work) = (true, PendingWork::default());
    }

    fn add_work(self: &Arc<Self>, node: &Arc<Node>, add: impl FnOnce(&mut PendingWork)) {
        let mut state = self.state.lock();
        if state.has_ended {
            return;
        }
        add(&mut state.work);
        state.work.is_pending = true;
        if !std::mem::replace(&mut state.is_driven, true) {
            tokio::spawn(self.clone().drain_work(node.clone()));
        }
    }

    async fn drain_work(self: Arc<Self>, node: Arc<Node>) {
        while let Some(work) = self.take_work() {
            if let Err(error) = self.perform_work(&node, work).await {
                self.fail(&node, error);
            }
        }
    }

    fn take_work(&self) -> Option<PendingWork> {
        let mut state = self.state.lock();
        state.is_driven = state.work.is_pending;
        state.is_driven.then(|| std::mem::take(&mut state.work))
    }

    async fn perform_work(&self, node: &Node, work: PendingWork) -> Result<(), StoreError> {
        let must_read =
            work.close.is_none() && (!self.deliver_notifications(node, work.notifications) || work.must_read);
        if !work.index_entries.is_empty() {
            try_join_all(
                work.index_entries
                    .iter()
                    .map(|(lookup_key, expires_at)| self.store_index_entry(node, *lookup_key, *expires_at)),
            )
            .await?;
        }
        if must_read || !work.batches.is_empty() || !work.readers.is_empty() {
            self.append_and_read(node, work.batches).await?;
        }
        work.readers.into_iter().for_each(|reader| _ = reader.send(()));
        if let Some(due) = work.close {
            self.end();
            let saved = self.state.lock().saved_number();
            self.shard.invoke::<()>(&prepare_release(self.key, self.token, Some(saved), due, node.clock.now())).await?;
        }
        Ok(())
    }

    /// Returns false if there is a gap between `notifications` and the last batch seen.
    fn deliver_notifications(&self, node: &Node, notifications: Vec<BatchNotification>) -> bool {
        let (mut seen, mut batches, mut is_contiguous) = (self.state.lock().seen, Vec::new(), true);
        for notification in notifications {
            let end = BatchId {
                number: notification.previous.number + notification.batches.len() as u64,
                writer: notification.writer,
            };
            if notification.previous == seen {
                batches.extend(notification.batches);
                seen = end;
            }
            is_contiguous &= end.number < seen.number || end == seen;
        }
        self.deliver_batches(node, batches, seen.writer);
        is_contiguous
    }

    async fn store_index_entry(&self, node: &Node, lookup_key: Key, expires_at: Timestamp) -> Result<(), StoreError> {
        let mut set = cmd("SET");
        set.arg(index_entry_key(lookup_key))
            .arg(self.key.to_string())
            .arg("PX")
            .arg(expires_at.0.saturating_sub(node.clock.now().0).max(1));
        node.routes.get_shard(Bucket::of(lookup_key))?.query(&set).await
    }

    /// Appends `own`, and delivers it after whatever other nodes had appended.
    async fn append_and_read(&self, node: &Node, own: Vec<Vec<u8>>) -> Result<(), StoreError> {
        let prepare_append = |script| {
            let mut call = self.prepare_fenced(script, self.state.lock().seen);
            own.iter().for_each(|batch| _ = call.arg(&batch[..]));
            call
        };
        let is_small = own.iter().map(Vec::len).sum::<usize>() <= MAX_APPEND_WHILE_FULL_BYTES;
        let reply: Option<(Vec<Vec<u8>>, Vec<u8>)> = match self.shard.invoke(&prepare_append(&APPEND)).await {
            // A full Redis refuses a script before it starts.
            Err(StoreError::Full(_)) if is_small => self.shard.invoke(&prepare_append(&APPEND_WHILE_FULL)).await?,
            reply => reply?,
        };
        let (mut batches, writer) = reply.ok_or_else(|| self.build_fencing_error())?;
        let writer = if own.is_empty() { parse_writer(&writer)? } else { self.token };
        batches.extend(own);
        self.deliver_batches(node, batches, writer);
        Ok(())
    }

    fn deliver_batches(&self, node: &Node, batches: Vec<Vec<u8>>, writer: FencingToken) {
        let subscriber = self.subscriber.lock();
        let Some(subscriber) = subscriber.as_ref().filter(|_| !batches.is_empty()) else { return };
        let with_position = |batch| (node.replication.assign_position(Bucket::of(self.key)), batch);
        let batches: Vec<(Position, Vec<u8>)> = batches.into_iter().map(with_position).collect();
        let mut state = self.state.lock();
        state.positions.extend(batches.iter().map(|(position, _)| *position));
        state.seen = BatchId { number: state.seen.number + batches.len() as u64, writer };
        let is_closing = state.work.close.is_some();
        drop(state);
        match subscriber.upgrade() {
            Some(subscriber) => subscriber.on_batches(batches),
            None if is_closing => {}
            // The subscriber was dropped without a close, and its follower would keep the stream from being trimmed.
            None => {
                self.end();
                node.due_queue.insert_failed(self.key);
            }
        }
    }

    fn build_fencing_error(&self) -> StoreError {
        let (key, number, token) = (self.key, self.state.lock().seen.number, String::from_utf8_lossy(&self.token.0));
        StoreError::Unavailable(format!(
            "fencing check failed for conversation {key} at batch {number}: the stream diverged, or follower {token} was evicted"
        ))
    }

    fn prepare_fenced(&self, script: &'static redis::Script, seen: BatchId) -> ScriptInvocation<'static> {
        let mut call = prepare_invocation(script, self.key, self.token);
        call.arg(seen.number).arg(&seen.writer.0[..]);
        call
    }
}

fn add_lease_arguments<'c>(now: Timestamp, call: &'c mut ScriptInvocation<'static>) -> &'c ScriptInvocation<'static> {
    call.arg((now + LEASE_DURATION).0).arg(compute_ttl(now, now + LEASE_DURATION))
}

fn parse_writer(bytes: &[u8]) -> Result<FencingToken, StoreError> {
    FencingToken::parse(bytes)
        .ok_or_else(|| StoreError::Corrupt("a conversation's `writer` field is not a fencing token".into()))
}

pub(super) fn subscription_ended(key: Key) -> StoreError {
    StoreError::Unavailable(format!("the subscription to conversation {key} has ended"))
}
