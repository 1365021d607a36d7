use super::*;
use haip_gateway::internal::clock;
use haip_gateway::store::EmbeddedStore;

/// Where data outlives a store.
pub(super) enum Backend {
    Directory(tempfile::TempDir),
    Redis(Box<Redis>),
}

impl Backend {
    pub async fn start(&self) -> Arc<dyn Store> {
        match self {
            Self::Directory(directory) => Arc::new(EmbeddedStore::open(directory.path(), false).unwrap()),
            Self::Redis(redis) => connect_store(redis).await,
        }
    }
}

macro_rules! on_both_stores {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            use super::*;

            #[tokio::test]
            async fn embedded() {
                $case(Backend::Directory(tempfile::tempdir().unwrap())).await;
            }

            #[tokio::test]
            async fn redis() {
                $case(Backend::Redis(Box::new(Redis::start().await))).await;
            }
        }
    )+};
}

pub(super) use on_both_stores;

on_both_stores!(
    batches_keep_their_order_and_outlive_the_node,
    a_checkpoint_replaces_the_batches_before_it,
    a_checkpoint_puts_and_deletes_blobs_unless_it_is_stale,
    a_closed_conversation_becomes_due_at_its_due_time,
    the_conversations_of_a_dead_node_become_due,
    an_index_entry_maps_to_its_latest_conversation,
    the_synced_position_advances_without_a_sync_request,
    a_quarantined_conversation_is_erased_at_its_expiry_or_when_discarded,
);

async fn batches_keep_their_order_and_outlive_the_node(backend: Backend) {
    let mut written = numbered_strings(0..500);
    written.push("large".repeat(400_000));
    {
        let store = backend.start().await;
        let ((subscriber, stored), (other, _)) =
            (TestSubscriber::open(&store, "c").await, TestSubscriber::open(&store, "other").await);
        assert!(stored.snapshot.is_none() && stored.batches.is_empty());
        for text in &written {
            subscriber.append(text);
            other.append("not this one's");
        }
        store.sync(subscriber.wait_for_batch(&written[500]).await).await.unwrap();
        assert!(subscriber.texts() == written);
    }
    let (subscriber, stored) = TestSubscriber::open(&backend.start().await, "c").await;
    assert!(decode_texts(&stored.batches) == written);
    assert!(subscriber.write("next").await > stored.batches[500].0);
}

async fn a_checkpoint_replaces_the_batches_before_it(backend: Backend) {
    {
        let (subscriber, _) = TestSubscriber::open(&backend.start().await, "c").await;
        let (_, second, _) = (subscriber.write("a").await, subscriber.write("b").await, subscriber.write("c").await);
        subscriber.save(second, "ab", &[], &[]).await;
    }
    let (_, stored) = TestSubscriber::open(&backend.start().await, "c").await;
    assert_eq!((get_snapshot_text(&stored), decode_texts(&stored.batches)), (Some("ab"), vec!["c".into()]));
    assert!(stored.snapshot.unwrap().0 < stored.batches[0].0);
}

async fn a_checkpoint_puts_and_deletes_blobs_unless_it_is_stale(backend: Backend) {
    let store = backend.start().await;
    let (subscriber, _) = TestSubscriber::open(&store, "c").await;
    let (first, second, third) =
        (subscriber.write("a").await, subscriber.write("b").await, subscriber.write("c").await);
    subscriber.save(first, "a", &[(1, "one"), (2, "two")], &[]).await;
    subscriber.save(third, "abc", &[(3, "three"), (99, "last")], &[1, 3]).await;
    subscriber.save(second, "ab", &[(3, "three")], &[2]).await;

    let blobs = store.read_blobs(subscriber.key, (0..100).rev().map(BlobId).collect()).await.unwrap();
    let found: Vec<_> = blobs.iter().enumerate().filter_map(|(index, blob)| Some((index, blob.as_deref()?))).collect();
    assert_eq!((blobs.len(), found), (100, vec![(0, &b"last"[..]), (97, &b"two"[..])]));
    store.close(subscriber.key, Some(clock::now() + TEST_TIMEOUT));
    assert_eq!(get_snapshot_text(&TestSubscriber::open(&store, "c").await.1), Some("abc"));
}

async fn a_closed_conversation_becomes_due_at_its_due_time(backend: Backend) {
    let (store, due_at) = (backend.start().await, clock::now() + Duration::from_millis(700));
    for (name, due) in [("never", None), ("later", Some(due_at + Duration::from_hours(1))), ("soon", Some(due_at))] {
        let (subscriber, _) = TestSubscriber::open(&store, name).await;
        subscriber.save(subscriber.write("a").await, "a", &[], &[]).await;
        store.close(subscriber.key, due);
    }
    assert_eq!(wait_until_due(&store, "soon").await, [make_key("soon")]);
    assert!(clock::now() >= due_at);
}

async fn the_conversations_of_a_dead_node_become_due(backend: Backend) {
    let dead_node = {
        let store = backend.start().await;
        TestSubscriber::open(&store, "c").await.0.write("a").await;
        store.node_id()
    };
    let store = backend.start().await;
    wait_until_due(&store, "c").await;
    assert!(!store.is_node_alive(dead_node) && store.is_node_alive(store.node_id()));
}

async fn an_index_entry_maps_to_its_latest_conversation(backend: Backend) {
    {
        let store = backend.start().await;
        for conversation in ["first", "second"] {
            let (subscriber, _) = TestSubscriber::open(&store, conversation).await;
            store.put_index_entry(make_key("name"), subscriber.key, clock::now() + Duration::from_hours(1));
            subscriber.write("a").await;
            assert_eq!(store.get_index_entry(make_key("name")).await.unwrap(), Some(subscriber.key));
        }
    }
    let store = backend.start().await;
    assert_eq!(store.get_index_entry(make_key("name")).await.unwrap(), Some(make_key("second")));
    assert_eq!(store.get_index_entry(make_key("unbound")).await.unwrap(), None);
}

async fn the_synced_position_advances_without_a_sync_request(backend: Backend) {
    let store = backend.start().await;
    let (subscriber, _) = TestSubscriber::open(&store, "c").await;
    subscriber.append("a");
    let position = subscriber.wait_for_batch("a").await;
    wait_until(|| "the sync".into(), async || (store.synced_position() >= position).then_some(())).await;
    store.check_health().unwrap();
}

async fn a_quarantined_conversation_is_erased_at_its_expiry_or_when_discarded(backend: Backend) {
    let (store, expires_at) = (backend.start().await, clock::now() + Duration::from_secs(2));
    let reopen = async |name| {
        let result = store.open(make_key(name), std::sync::Weak::<TestSubscriber>::new()).await;
        result.is_ok_and(|stored| stored.snapshot.is_none() && stored.batches.is_empty())
    };
    for name in ["expired", "discarded"] {
        let (subscriber, _) = TestSubscriber::open(&store, name).await;
        let (position, puts) = (subscriber.write("a").await, vec![(BlobId(1), "text".into())]);
        let checkpoint = Checkpoint { position, snapshot: b"a".into(), puts, deletes: Vec::new(), expires_at };
        store.save_checkpoint(subscriber.key, checkpoint).await.unwrap();
        subscriber.write("undecodable").await;
        store.quarantine(subscriber.key, expires_at + Duration::from_hours(1));
    }
    let has_blob = async |name| store.read_blobs(make_key(name), vec![BlobId(1)]).await.unwrap()[0].is_some();
    store.discard(make_key("discarded")).await.unwrap();
    assert!(!has_blob("discarded").await && reopen("discarded").await);

    wait_until_due(&store, "expired").await;
    assert!(clock::now() >= expires_at && has_blob("expired").await && !reopen("expired").await);
    store.quarantine(make_key("expired"), expires_at + Duration::from_hours(1));
    wait_until(|| "the erasure".into(), async || (!has_blob("expired").await).then_some(())).await;
    assert!(reopen("expired").await);
}
