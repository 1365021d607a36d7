use super::*;

#[tokio::test]
async fn nothing_is_acknowledged_during_a_redis_outage_and_peers_resume_after_it() {
    let mut redis = Redis::with("appendonly yes\nappendfsync always").await;
    let fixture = CrossNodeFixture::start(&["--store", &redis.url()]).await;
    fixture.exchange_messages("before,", 1).await;
    let acked = fixture.client.state().acked;
    redis.kill().await;
    fixture.client.send_message("USER", &["during,"]).await;
    fixture.agent.send_message("AGENT", &["during,"]).await;
    tokio::join!(wait_for_readiness(&fixture.client_node, 503), wait_for_readiness(&fixture.worker_node, 503));
    fixture.client.socket().closed().await;
    assert_eq!(fixture.client.state().acked, acked);

    redis.restart().await;
    fixture.recover().await;
    fixture.exchange_messages("after", 3).await;
    fixture.assert_both_have("before,during,after");
}

#[tokio::test]
async fn resumes_fail_explicitly_when_redis_restarts_with_data_loss() {
    let mut redis = Redis::start().await;
    let fixture = CrossNodeFixture::start(&["--store", &redis.url()]).await;
    let CrossNodeFixture { client_node, client, .. } = &fixture;
    fixture.exchange_messages("kept", 1).await;
    redis.query::<()>("SAVE").await;
    fixture.exchange_messages("lost", 2).await;
    redis.kill().await;
    wait_for_readiness(client_node, 503).await;
    client.socket().closed().await;
    redis.restart().await;
    wait_for_readiness(client_node, 200).await;

    // The conversation grows past its old length before the session comes back.
    let new_peer = Peer::client(client_node, "conversation=c").await;
    for _ in 0..10 {
        new_peer.send_message("USER", &["more"]).await;
        new_peer.send("SYSTEM", "PING", json!({}));
    }
    new_peer.wait_for_frame("PONG", 10).await;
    assert_eq!(new_peer.text("AGENT"), "kept");

    let (arrived, last_rx) = client.wait_until("", |state| Some((state.arrived.len(), state.in_order.len()))).await;
    client.reconnect(client_node).await;
    client.send_hello(json!({"last_rx_seq": last_rx.to_string()}));
    assert_eq!(client.socket().closed().await, (1008, "RESUME_FAILED".into()));
    let since: Vec<_> = client.state().arrived[arrived..].iter().map(|it| (it.kind().to_owned(), it.seq())).collect();
    assert_eq!(since, [("ERROR".into(), last_rx + 1)]);
}

#[tokio::test]
async fn frames_are_delivered_at_once_but_acknowledged_only_when_a_replica_has_them() {
    let primary = Redis::start().await;
    let replica = primary.start_replica().await;
    let fixture = CrossNodeFixture::start(&["--store", &primary.url()]).await;
    fixture.exchange_messages("confirmed", 1).await;
    let acked = fixture.client.state().acked;
    send_signal(&replica.process, "STOP").await;
    fixture.client.send_message("USER", &["held"]).await;
    fixture.agent.wait_for_frame("MESSAGE_END", 2).await;
    wait_until(
        || fixture.client_node.output(),
        async || fixture.client_node.output().contains("acks are delayed").then_some(()),
    )
    .await;
    assert_eq!(fixture.client.state().acked, acked);
    send_signal(&replica.process, "CONT").await;
    wait_for_ack(&fixture.client).await;
}

#[tokio::test]
async fn a_sentinel_failover_loses_nothing_that_was_acknowledged() {
    let mut primary = Redis::start().await;
    let replica = primary.start_replica().await;
    let monitor_settings =
        format!("sentinel monitor chat 127.0.0.1 {} 1\nsentinel down-after-milliseconds chat 2000", primary.port);
    let sentinel = Redis::with(&format!("{monitor_settings}\nsentinel failover-timeout chat 4000")).await;
    let is_known =
        async || sentinel.query::<Vec<Vec<String>>>("SENTINEL REPLICAS chat").await.concat().contains(&"ok".into());
    wait_until(|| "the sentinel to find the replica".into(), async || is_known().await.then_some(())).await;
    sentinel.query::<()>("ACL SETUSER default >watchword").await;
    let mut dead = Redis::start().await;
    dead.kill().await;

    let urls = format!("{},{}", dead.url(), sentinel.url());
    let flags = ["--store", &urls, "--store-sentinel", "chat", "--store-sentinel-password", "watchword"];
    let fixture = CrossNodeFixture::start(&flags).await;
    fixture.exchange_messages("before,", 1).await;
    // The frames that carried the acks must be on the replica too, or their sessions would rightly fail to resume.
    primary.wait_for_replication(&replica).await;
    primary.kill().await;
    fixture.client.send_message("USER", &["during,"]).await;
    fixture.agent.send_message("AGENT", &["during,"]).await;
    tokio::join!(wait_for_readiness(&fixture.client_node, 503), wait_for_readiness(&fixture.worker_node, 503));
    fixture.recover().await;
    fixture.exchange_messages("after", 3).await;
    fixture.assert_both_have("before,during,after");
}

#[tokio::test]
async fn a_conversation_that_has_lost_its_stream_is_reported_and_can_be_deleted() {
    let redis = Redis::start().await;
    let mut gateway = Gateway::start(&["--store", &redis.url()]).await;
    assert_echoed(&Peer::client(&gateway, "conversation=c").await, "before", 1).await;
    gateway.kill().await;
    redis.query::<()>(&format!("DEL {}", redis.query::<Vec<String>>("KEYS *:log").await.concat())).await;

    gateway.restart().await;
    let status = async |method| gateway.http(method, "/conversations/c", &json!({})).send().await.unwrap().status();
    assert_eq!([status("GET").await, status("DELETE").await, status("GET").await], [410, 204, 404]);
    assert_echoed(&Peer::client(&gateway, "conversation=c").await, "anew", 1).await;
}

#[tokio::test]
async fn an_idle_timeout_in_redis_interrupts_no_session() {
    let shards = Redis::start_cluster().await;
    let fixture = CrossNodeFixture::start(&["--store", &shards[0].url()]).await;
    for shard in &shards {
        shard.query::<()>("CONFIG SET timeout 1").await;
    }
    sleep(Duration::from_millis(3500)).await;
    fixture.exchange_messages("after the timeout", 1).await;
    assert!(!fixture.client_node.output().contains("WARN"), "{}", fixture.client_node.output());
}

#[tokio::test]
async fn readiness_does_not_flap_while_redis_is_nearly_full() {
    let redis = Redis::start().await;
    let gateway = Gateway::start(&["--store", &redis.url()]).await;
    redis.query::<()>("SETRANGE filler 8000000 x").await;
    let used: u64 = redis.query::<redis::InfoDict>("INFO memory").await.get("used_memory").unwrap();
    redis.query::<()>(&format!("CONFIG SET maxmemory {}", used - 500_000)).await;
    wait_for_readiness(&gateway, 503).await;
    // As when closed sessions free a little memory: small writes succeed again.
    redis.query::<()>(&format!("CONFIG SET maxmemory {}", used + 500_000)).await;
    for _ in 0..25 {
        sleep(Duration::from_millis(100)).await;
        assert_eq!(gateway.http("GET", "/ready", &json!({})).send().await.unwrap().status(), 503);
    }
    redis.query::<()>("DEL filler").await;
    wait_for_readiness(&gateway, 200).await;
    assert_echoed(&Peer::client(&gateway, "").await, "recovered", 1).await;
}
