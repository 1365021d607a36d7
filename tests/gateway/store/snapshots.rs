use super::contract::{Backend, on_both_stores};
use super::*;
use rand::{SeedableRng, distr::Alphanumeric, distr::SampleString, rngs::StdRng};

on_both_stores!(a_small_change_to_a_large_snapshot_writes_only_that_change);

fn generate_text(seed: u64, size: usize) -> String {
    Alphanumeric.sample_string(&mut StdRng::seed_from_u64(seed), size)
}

async fn save_snapshot(subscriber: &TestSubscriber, snapshot: &str) {
    subscriber.save(subscriber.write(&new_id()).await, snapshot, &[], &[]).await;
}

/// Returns the bytes written to the store while `snapshot` is saved, and the number of chunks that it then has.
async fn measure_save(backend: &Backend, subscriber: &TestSubscriber, snapshot: &str) -> (u64, u64) {
    match backend {
        Backend::Directory(directory) => {
            let archive = rusqlite::Connection::open(directory.path().join("archive.sqlite")).unwrap();
            let query = |statement| archive.query_row(statement, [], |row| row.get::<_, i64>(0)).unwrap() as u64;
            archive.execute_batch("CREATE TEMP TABLE before AS SELECT rowid AS id, hash FROM snapshot_chunks").unwrap();
            save_snapshot(subscriber, snapshot).await;
            let written = "SELECT coalesce(sum(length(bytes)), 0) + (SELECT length(snapshot) FROM conversations)
                           FROM snapshot_chunks WHERE (rowid, hash) NOT IN (SELECT id, hash FROM before)";
            (query(written), query("SELECT count(*) FROM snapshot_chunks"))
        }
        Backend::Redis(redis) => {
            let read_input_bytes = async || {
                redis.query::<redis::InfoDict>("INFO stats").await.get::<u64>("total_net_input_bytes").unwrap()
            };
            let before = read_input_bytes().await;
            save_snapshot(subscriber, snapshot).await;
            let written = read_input_bytes().await - before;
            let keys: Vec<String> = redis.query(&format!("KEYS *:{}", subscriber.key)).await;
            let fields: Vec<Vec<u8>> = redis.query(&format!("HKEYS {}", keys[0])).await;
            (written, fields.iter().filter(|field| field.starts_with(b"chunk:")).count() as u64)
        }
    }
}

async fn a_small_change_to_a_large_snapshot_writes_only_that_change(backend: Backend) {
    let (mut snapshot, store) = (generate_text(1, 2 << 20), backend.start().await);
    let subscriber = TestSubscriber::open(&store, "c").await.0;
    let (written, chunk_count) = measure_save(&backend, &subscriber, &snapshot).await;
    assert!(written > 2 << 20, "{written}");
    drop((subscriber, store));

    let store = backend.start().await;
    let (subscriber, stored) = TestSubscriber::open(&store, "c").await;
    assert!(get_snapshot_text(&stored) == Some(&snapshot));
    [2 << 20, 1 << 20, 10].into_iter().for_each(|index| snapshot.insert_str(index, "one more turn"));
    let (written, new_chunk_count) = measure_save(&backend, &subscriber, &snapshot).await;
    assert!(written < 100 << 10 && new_chunk_count.abs_diff(chunk_count) < 4, "{written}, {new_chunk_count}");
    drop((subscriber, store));

    let store = backend.start().await;
    let (subscriber, stored) = TestSubscriber::open(&store, "c").await;
    assert!(get_snapshot_text(&stored) == Some(&snapshot));
    assert_eq!(measure_save(&backend, &subscriber, "erased").await.1, 0);
}

#[tokio::test]
async fn a_chunk_that_another_node_has_deleted_is_written_again() {
    let redis = Redis::start().await;
    let first = TestSubscriber::open(&connect_store(&redis).await, "c").await.0;
    let second = TestSubscriber::open(&connect_store(&redis).await, "c").await.0;
    let snapshots = [1, 2].map(|seed| generate_text(seed, 100 << 10));
    save_snapshot(&first, &snapshots[0]).await;
    save_snapshot(&second, &snapshots[1]).await;
    save_snapshot(&first, &snapshots[0]).await;
    let stored = TestSubscriber::open(&connect_store(&redis).await, "c").await.1;
    assert!(get_snapshot_text(&stored) == Some(&snapshots[0]));
}

#[tokio::test]
async fn a_changed_chunk_is_reported_as_corruption() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("archive.sqlite");
    let store = Backend::Directory(directory);
    let subscriber = TestSubscriber::open(&store.start().await, "c").await.0;
    save_snapshot(&subscriber, &generate_text(1, 100 << 10)).await;
    let archive = rusqlite::Connection::open(path).unwrap();
    archive.execute("UPDATE snapshot_chunks SET bytes = zeroblob(length(bytes)) WHERE rowid = 3", []).unwrap();
    let opened = subscriber.store.open(subscriber.key, Arc::<TestSubscriber>::downgrade(&subscriber)).await;
    assert!(matches!(opened, Err(StoreError::Corrupt(_))));
}
