//! The `Store` contract: what every store must do, and what a shared one must do besides.

mod contract;
mod erasure;
mod shared;
mod snapshots;
mod summaries;

use crate::support::*;
use haip_gateway::internal::conversation::BlobId;
use haip_gateway::store::{
    Checkpoint, Key, Position, RedisOptions, RedisStore, Store, StoreError, StoredConversation, Subscriber,
};
use parking_lot::Mutex;
use std::sync::Arc;

/// One node's replica of a conversation.
struct TestSubscriber {
    store: Arc<dyn Store>,
    key: Key,
    batches: Mutex<Vec<(Position, Vec<u8>)>>,
    error: Mutex<Option<StoreError>>,
}

impl Subscriber for TestSubscriber {
    fn on_batches(&self, batches: Vec<(Position, Vec<u8>)>) {
        self.batches.lock().extend(batches);
    }

    fn on_error(&self, error: StoreError) {
        *self.error.lock() = Some(error);
    }
}

impl TestSubscriber {
    async fn open(store: &Arc<dyn Store>, name: &str) -> (Arc<Self>, StoredConversation) {
        let subscriber = Arc::new(Self {
            store: store.clone(),
            key: make_key(name),
            batches: Mutex::default(),
            error: Mutex::default(),
        });
        let stored = store.open(subscriber.key, Arc::<Self>::downgrade(&subscriber)).await.unwrap();
        (subscriber, stored)
    }

    fn append(&self, text: &str) {
        if let Some(position) = self.store.append(self.key, text.as_bytes()) {
            self.on_batches(vec![(position, text.into())]);
        }
    }

    /// Appends a batch, and returns its position once it is synced.
    async fn write(&self, text: &str) -> Position {
        self.append(text);
        let position = self.wait_for_batch(text).await;
        self.store.sync(position).await.unwrap();
        position
    }

    async fn wait_for_batch(&self, text: &str) -> Position {
        let find = async || Some(self.batches.lock().iter().find(|(_, batch)| batch == text.as_bytes())?.0);
        wait_until(|| format!("the batch {text:.20}; lost: {:?}", self.error.lock()), find).await
    }

    /// The batches that have come since it was opened, whose positions must rise.
    fn texts(&self) -> Vec<String> {
        let batches = self.batches.lock();
        assert!(batches.is_sorted_by(|before, after| before.0 < after.0));
        decode_texts(&batches)
    }

    async fn save(&self, position: Position, snapshot: &str, puts: &[(u64, &str)], deletes: &[u64]) {
        let puts = puts.iter().map(|(id, text)| (BlobId(*id), text.to_string().into())).collect();
        let deletes = deletes.iter().copied().map(BlobId).collect();
        self.store
            .save_checkpoint(
                self.key,
                Checkpoint { position, snapshot: snapshot.into(), puts, deletes, ..Checkpoint::default() },
            )
            .await
            .unwrap();
    }

    async fn wait_for_error(&self) {
        wait_until(|| "the subscription to fail".into(), async || self.error.lock().clone()).await;
    }
}

fn make_key(name: &str) -> Key {
    Key::from_parts(&[name])
}

fn decode_texts(batches: &[(Position, Vec<u8>)]) -> Vec<String> {
    batches.iter().map(|(_, batch)| String::from_utf8(batch.clone()).unwrap()).collect()
}

fn get_snapshot_text(stored: &StoredConversation) -> Option<&str> {
    stored.snapshot.as_ref().map(|(_, bytes)| str::from_utf8(bytes).unwrap())
}

async fn wait_until_due(store: &Arc<dyn Store>, name: &str) -> Vec<Key> {
    let mut due = Vec::new();
    while !due.contains(&make_key(name)) {
        due.extend(
            tokio::time::timeout(TEST_TIMEOUT, store.wait_for_due())
                .await
                .expect("the conversation did not become due"),
        );
    }
    due
}

async fn connect_store(redis: &Redis) -> Arc<dyn Store> {
    Arc::new(RedisStore::connect(&RedisOptions { urls: vec![redis.url()], ..RedisOptions::default() }).await.unwrap())
}
