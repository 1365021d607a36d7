use super::*;

#[tokio::test]
async fn a_frozen_node_that_wakes_up_writes_nothing_to_a_session_that_has_moved() {
    let redis = Redis::start().await;
    let fixture = CrossNodeFixture::start(&["--store", &redis.url()]).await;
    let CrossNodeFixture { client_node, worker_node, client, agent, .. } = &fixture;
    fixture.exchange_messages("before,", 1).await;
    let (stale, stale_peer) = (client.socket(), Peer::new(&client.state().session.clone(), "", json!({})));
    send_signal(&client_node.process, "STOP").await;

    // The frozen node will read these as the session's next frames.
    stale_peer.state().sent = client.state().sent.clone();
    stale_peer.attach(stale.clone());
    stale_peer.send("USER", "MESSAGE_START", json!({"message_id": "stale", "text": "stale,"}));
    client.resume(worker_node).await;
    fixture.exchange_messages("moved,", 2).await;
    send_signal(&client_node.process, "CONT").await;
    assert!([4001, 1013].contains(&stale.closed().await.0));

    fixture.exchange_messages("after", 3).await;
    fixture.assert_both_have("before,moved,after");
    for peer in [client, agent] {
        let state = peer.state();
        assert!(state.arrived.iter().all(|frame| frame["id"] == state.in_order[frame.seq() - 1]["id"]));
    }
}

#[tokio::test]
async fn a_node_that_missed_its_heartbeat_timeout_closes_its_sockets_and_recovers() {
    let redis = Redis::start().await;
    let fixture = CrossNodeFixture::start(&["--store", &redis.url()]).await;
    let CrossNodeFixture { client_node, worker_node, client, agent, .. } = &fixture;
    fixture.exchange_messages("before,", 1).await;
    send_signal(&client_node.process, "STOP").await;
    wait_until(
        || worker_node.output(),
        async || worker_node.output().contains("a node missed its heartbeat timeout").then_some(()),
    )
    .await;
    tokio::join!(client.send_message("USER", &["meanwhile"]), agent.send_message("AGENT", &["meanwhile"]));
    send_signal(&client_node.process, "CONT").await;
    assert_eq!(client.socket().closed().await.0, 1013);
    client.resume(worker_node).await;
    tokio::join!(client.wait_for_frame("MESSAGE_END", 2), agent.wait_for_frame("MESSAGE_END", 2));
    fixture.assert_both_have("before,meanwhile");
    wait_for_readiness(client_node, 200).await;
    wait_until(
        || client_node.output(),
        async || {
            let body = json!({"sessionId": "new", "prompt": "hi"});
            client_node.http("POST", "/runs", &json!({})).json(&body).send().await.ok().filter(|it| it.status() == 202)
        },
    )
    .await;
}

#[tokio::test]
async fn a_run_whose_node_and_worker_died_ends_with_no_client_attached() {
    let redis = Redis::start().await;
    let flags = ["--store", &redis.url(), "--agent-grace", "500ms"];
    let (mut failing_node, other) = tokio::join!(Gateway::start(&flags), Gateway::start(&flags));
    let worker = Worker::connect(&failing_node, "bot").await;
    let client = Peer::client(&failing_node, "agent=bot").await;
    let agent = worker.session(0).await;
    agent.send_with("AGENT", "RUN_STARTED", json!({}), &json!({"run_id": "r"}), None);
    client.wait_for_frame("RUN_STARTED", 1).await;
    failing_node.kill().await;

    // Asking a node would open the conversation there, so Redis is asked.
    wait_until(|| other.output(), async || contains_text_in_dump(&redis, "AGENT_LOST").await.then_some(())).await;
    client.resume(&other).await;
    assert_eq!(client.wait_for_frame("RUN_ERROR", 1).await["payload"]["code"], "AGENT_LOST");
}

#[tokio::test]
async fn a_built_in_agent_runs_on_one_node_and_moves_when_that_dies() {
    let redis = Redis::start().await;
    let flags = ["--store", &redis.url()];
    let (mut first, second) = tokio::join!(Gateway::start(&flags), Gateway::start(&flags));
    let phone = Peer::client(&first, "conversation=c").await;
    assert_echoed(&phone, "one,", 1).await;
    let laptop = Peer::client(&second, "conversation=c").await;
    assert_echoed(&laptop, "two,", 2).await;
    first.kill().await;
    assert_echoed(&laptop, "three", 3).await;
    phone.resume(&second).await;
    phone.wait_for_frame("RUN_FINISHED", 3).await;
    assert_eq!([phone.text("AGENT"), laptop.text("AGENT")], ["one,two,three"; 2]);
}

#[tokio::test]
async fn every_key_expires_and_deleted_text_leaves_redis() {
    let redis = Redis::start().await;
    let fixture = CrossNodeFixture::start(&["--store", &redis.url()]).await;
    fixture.exchange_messages(&"secret text ".repeat(5000), 1).await;
    fixture.exchange_messages("secret text", 2).await;
    assert!(contains_text_in_dump(&redis, "secret text").await);
    for key in redis.query::<Vec<String>>("KEYS *").await {
        assert_ne!(redis.query::<i64>(&format!("PTTL {key}")).await, -1, "{key}");
    }

    let deleted = fixture.client_node.http("DELETE", "/conversations/c", &json!({})).send().await.unwrap();
    assert_eq!(deleted.status(), 204);
    assert_eq!(fixture.worker_node.http("GET", "/conversations/c", &json!({})).send().await.unwrap().status(), 404);
    wait_until(
        || "the text to go".into(),
        async || (!contains_text_in_dump(&redis, "secret text").await).then_some(()),
    )
    .await;
    assert!(!fixture.client_node.data_dir().exists());
}

/// Whether the text is anywhere in what Redis would write to disk.
async fn contains_text_in_dump(redis: &Redis, text: &str) -> bool {
    redis.query::<()>("CONFIG SET rdbcompression no").await;
    let mut dumps = Vec::new();
    for key in redis.query::<Vec<String>>("KEYS *").await {
        dumps.extend(redis.query::<Option<Vec<u8>>>(&format!("DUMP {key}")).await);
    }
    sleep(Duration::from_millis(50)).await;
    dumps.iter().any(|dump| String::from_utf8_lossy(dump).contains(text))
}
