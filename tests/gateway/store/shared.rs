use super::*;
use haip_gateway::internal::clock;

async fn open_on_two_nodes(redis: &Redis) -> (Arc<TestSubscriber>, Arc<TestSubscriber>) {
    (
        TestSubscriber::open(&connect_store(redis).await, "c").await.0,
        TestSubscriber::open(&connect_store(redis).await, "c").await.0,
    )
}

async fn list_keys(redis: &Redis, name: &str) -> Vec<String> {
    redis.query(&format!("KEYS *{}*", make_key(name))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_append_and_save_at_once_see_one_order() {
    let redis = Redis::start().await;
    let (first, second) = open_on_two_nodes(&redis).await;
    // Some batches are too large to come in a notice.
    let text =
        |node: &str, number: usize| format!("{node}{number}{}", " ".repeat(usize::from(number % 50 == 7) * 70_000));
    let write = async |subscriber: &TestSubscriber, node| {
        for number in 0..300 {
            subscriber.append(&text(node, number));
            if number % 10 == 9 {
                subscriber.save(subscriber.wait_for_batch(&text(node, number - 5)).await, "", &[], &[]).await;
            }
        }
    };
    tokio::join!(write(&first, "a"), write(&second, "b"));
    for node in ["a", "b"] {
        first.wait_for_batch(&text(node, 299)).await;
        second.wait_for_batch(&text(node, 299)).await;
        let own = first.texts().into_iter().filter(|text| text.starts_with(node));
        assert!(own.eq((0..300).map(|number| text(node, number))));
    }
    assert!(first.texts() == second.texts());
}

#[tokio::test]
async fn the_stream_is_trimmed_only_as_far_as_every_follower_has_saved() {
    let redis = Redis::start().await;
    let (first, second) = open_on_two_nodes(&redis).await;
    let log = list_keys(&redis, "c").await.into_iter().find(|key| key.ends_with(":log")).unwrap();
    let length = async || redis.query::<usize>(&format!("XLEN {log}")).await;
    first.write("a").await;
    first.save(first.write("b").await, "ab", &[], &[]).await;
    assert_eq!(length().await, 2);
    second.save(second.wait_for_batch("a").await, "a", &[], &[]).await;
    assert_eq!(length().await, 1);
    second.store.close(second.key, None);
    wait_until(|| "the trim".into(), async || (length().await == 0).then_some(())).await;
    assert_eq!(get_snapshot_text(&TestSubscriber::open(&second.store, "c").await.1), Some("ab"));
}

#[tokio::test]
async fn a_stream_that_diverged_after_a_rollback_fails_its_subscriptions() {
    let redis = Redis::with("enable-debug-command yes").await;
    let (subscriber, _) = TestSubscriber::open(&connect_store(&redis).await, "c").await;
    subscriber.write("kept").await;
    redis.query::<()>("SAVE").await;
    subscriber.write("gone").await;
    // It takes the data back and keeps every connection.
    redis.query::<()>("DEBUG RELOAD NOSAVE").await;

    let (other, stored) = TestSubscriber::open(&connect_store(&redis).await, "c").await;
    assert_eq!(decode_texts(&stored.batches), ["kept"]);
    other.append("in its place");
    other.write("and more").await;
    subscriber.append("built on what is gone");
    subscriber.wait_for_error().await;
    other.store.catch_up(other.key).await.unwrap();
    assert_eq!(subscriber.texts(), ["kept", "gone"]);
    assert_eq!(other.texts(), ["in its place", "and more"]);
    wait_until_due(&subscriber.store, "c").await;
}

#[tokio::test]
async fn no_batch_is_stored_after_a_refused_one() {
    let redis = Redis::start().await;
    let (first, second) = open_on_two_nodes(&redis).await;
    first.write("a").await;
    redis.query::<()>("SCRIPT FLUSH").await;
    first.write("b").await;
    redis.query::<()>("CONFIG SET maxmemory 1").await;
    first.append(&"too large for a full Redis".repeat(4000));
    first.wait_for_error().await;
    redis.query::<()>("CONFIG SET maxmemory 0").await;
    first.append("after the hole");
    second.write("c").await;
    assert_eq!(second.texts(), ["a", "b", "c"]);
}

#[tokio::test]
async fn flushall_fails_every_subscription() {
    let redis = Redis::start().await;
    let (first, second) = open_on_two_nodes(&redis).await;
    redis.query::<()>("FLUSHALL").await;
    let (reopened, _) = TestSubscriber::open(&connect_store(&redis).await, "c").await;
    first.append("into another stream of the same length");
    first.wait_for_error().await;
    assert!(second.store.catch_up(second.key).await.is_err());
    reopened.write("a").await;
    assert_eq!(reopened.texts(), ["a"]);
}

#[tokio::test]
async fn only_the_last_follower_can_remove_a_conversation_and_only_if_it_has_saved_all() {
    let redis = Redis::start().await;
    let (first, second) = open_on_two_nodes(&redis).await;
    first.save(first.write("erased").await, "nothing", &[], &[]).await;
    second.save(second.write("founded again").await, "something", &[], &[]).await;
    second.store.close(second.key, Some(clock::now() + Duration::from_hours(1)));
    let state = list_keys(&redis, "c").await.into_iter().min().unwrap();
    let followers = async || redis.query::<String>(&format!("HGET {state} followers")).await.split_whitespace().count();
    wait_until(|| "the close".into(), async || (followers().await == 1).then_some(())).await;
    first.store.close(first.key, None);

    tokio::select! {
        _ = wait_until_due(&first.store, "c") => {}
        _ = wait_until_due(&second.store, "c") => {}
    }
    let (last, stored) = TestSubscriber::open(&first.store, "c").await;
    assert_eq!(get_snapshot_text(&stored), Some("something"));
    last.store.close(last.key, None);
    wait_until(|| "the keys to go".into(), async || list_keys(&redis, "c").await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_conversation_goes_to_the_node_with_the_least_loaded_worker() {
    let redis = Redis::start().await;
    let (here, busy, idle) = (connect_store(&redis).await, connect_store(&redis).await, connect_store(&redis).await);
    assert!(idle.is_node_alive(here.node_id()) && here.is_node_alive(idle.node_id()));
    busy.publish_worker_load("bot", Some(900));
    idle.publish_worker_load("bot", Some(3));
    wait_until(
        || "the loads".into(),
        async || here.request_remote_dispatch(make_key("c"), "bot", Some(4)).then_some(()),
    )
    .await;
    assert_eq!(wait_until_due(&idle, "c").await, [make_key("c")]);
    assert!(
        !here.request_remote_dispatch(make_key("d"), "bot", Some(3))
            && !here.request_remote_dispatch(make_key("d"), "other", None)
    );
}

#[tokio::test]
async fn another_nodes_batch_is_synced_only_once_a_replica_has_it() {
    let primary = Redis::start().await;
    let replica = primary.start_replica().await;
    let (first, second) = open_on_two_nodes(&primary).await;
    first.write("confirmed").await;
    send_signal(&replica.process, "STOP").await;
    first.append("held");
    let position = second.wait_for_batch("held").await;
    assert!(second.store.sync(position).await.is_err());
    assert!(second.store.synced_position() < position && second.store.check_health().is_err());
    send_signal(&replica.process, "CONT").await;
    wait_until(|| "the replica".into(), async || second.store.sync(position).await.ok()).await;
}

#[tokio::test]
async fn pending_bytes_for_an_unresponsive_redis_are_bounded_and_then_released() {
    let redis = Redis::start().await;
    let store = connect_store(&redis).await;
    let (subscriber, _) = TestSubscriber::open(&store, "c").await;
    let position = subscriber.write("a").await;
    send_signal(&redis.process, "STOP").await;
    let megabyte = "m".repeat(1 << 20);
    let appended = (0..100).take_while(|_| !store.is_backpressured()).inspect(|_| subscriber.append(&megabyte)).count();
    assert_eq!(appended, 17);
    subscriber.wait_for_error().await;
    wait_until(
        || "the bytes to go".into(),
        async || (store.check_health().is_err() && !store.is_backpressured()).then_some(()),
    )
    .await;
    send_signal(&redis.process, "CONT").await;
    wait_until_due(&store, "c").await;
    assert!(store.sync(position).await.is_err());
}

#[tokio::test]
async fn a_conversation_of_another_format_or_with_a_gap_is_not_read() {
    let redis = Redis::start().await;
    let (first, second) = open_on_two_nodes(&redis).await;
    first.write("a").await;
    let (state, store) = (list_keys(&redis, "c").await.into_iter().min().unwrap(), connect_store(&redis).await);
    let open = async || store.open(make_key("c"), Arc::<TestSubscriber>::downgrade(&second)).await.unwrap_err();
    redis.query::<()>(&format!("XDEL {state}:log 1-0")).await;
    assert!(matches!(open().await, StoreError::Corrupt(_)));
    redis.query::<()>(&format!("HSET {state} format 999")).await;
    assert!(open().await.to_string().contains("holds data of format 999, and"));
}

#[tokio::test]
async fn every_node_adopts_the_store_time() {
    let (redis, step) = (Redis::start().await, Duration::from_hours(48));
    let (first, second) = (connect_store(&redis).await, connect_store(&redis).await);
    let store_time = clock::now() + step;
    first.clock().advance_to(store_time);
    wait_until(|| "the second node's clock".into(), async || (second.clock().now() >= store_time).then_some(())).await;
    drop((first, second));
    let resumed = connect_store(&redis).await.clock().now();
    assert!(resumed.0.abs_diff(store_time.0) < 60_000, "{resumed:?} after {store_time:?}");
}
