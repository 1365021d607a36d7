//! Retention by age and by size.

use super::*;

const SMALL_SIZE_LIMIT: [&str; 2] = ["--max-conversation-size", "128KiB"];

/// Sends 40 messages of 10 kB, each after `reader` has received the previous one. Returns their ids.
async fn exceed_size_limit(agent: &Peer, reader: &Peer) -> Vec<String> {
    let (before, mut ids) = (reader.frames_of_type("MESSAGE_END").len(), Vec::new());
    for count in 1..=40 {
        ids.push(agent.send_message("AGENT", &large_texts(10)).await);
        reader.wait_for_frame("MESSAGE_END", before + count).await;
    }
    ids
}

async fn wait_until_expired(gateway: &Gateway) {
    let status = async || send_request(gateway.http("GET", "/conversations/c", &empty_object())).await.0;
    wait_until(|| "the conversation to expire".into(), async || (status().await == 404).then_some(())).await;
}

#[tokio::test]
async fn a_conversation_expires_one_retention_period_after_its_last_frame() {
    let gateway = Gateway::start(&["--retention", "2s"]).await;
    post_run(&gateway, empty_object()).await;
    sleep(Duration::from_millis(700)).await;
    let (started_at, run) = (Instant::now(), post_run(&gateway, empty_object()).await);
    wait_until_expired(&gateway).await;
    assert_waited(started_at, 2000);
    assert_eq!(
        request_error(gateway.http("GET", &run_path(&run, "events"), &empty_object())).await,
        "404 run_not_found"
    );
}

#[tokio::test]
async fn a_conversation_that_expired_during_downtime_cannot_be_read_or_resumed() {
    let Fixture { mut gateway, client, .. } = Fixture::start(&["--retention", "3s"]).await;
    client.send_message("USER", &["short-lived"]).await;
    client.wait_for_ack().await;
    // A cluster detects a killed node only after a timeout, and until then treats its clients as connected.
    client.socket().drop_connection();
    wait_for_connections(&gateway, 1).await;
    assert_eq!(get_transcript(&gateway).await["messages"][0]["text"], "short-lived");
    gateway.kill().await;
    sleep(Duration::from_millis(3000)).await;
    gateway.restart().await;
    wait_until_expired(&gateway).await;
    client.reconnect(&gateway).await;
    client.send_hello(json!({"last_rx_seq": "1"}));
    client.expect_fatal_error("RESUME_FAILED").await;
}

#[tokio::test]
async fn a_connected_client_outlasts_the_retention_of_its_messages() {
    let gateway = Gateway::start(&["--retention", "1s"]).await;
    let client = Peer::client(&gateway, "conversation=c").await;
    for round in 1..=2 {
        client.send_message("USER", &["hi"]).await;
        client.wait_for_frame("RUN_FINISHED", round).await;
        wait_until(
            || "no messages".into(),
            async || (get_transcript(&gateway).await["messages"] == json!([])).then_some(()),
        )
        .await;
    }
    client.resume(&gateway).await;
    assert_eq!((client.text("AGENT"), client.frames_of_type("ERROR")), ("hihi".into(), vec![]));
}

#[tokio::test]
async fn past_the_size_limit_the_oldest_messages_are_trimmed_and_the_rest_stay_complete() {
    let Fixture { mut gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    let ids = exceed_size_limit(&agent, &client).await;
    agent.wait_for_ack().await;
    gateway.restart().await;
    let kept = get_transcript(&gateway).await["messages"].as_array().unwrap().clone();
    assert!((6..20).contains(&kept.len()), "{} messages", kept.len());
    for (message, id) in kept.iter().rev().zip(ids.iter().rev()) {
        let sender = json!({"role": "agent", "subject": "fleet"});
        assert!(*message == json!({"id": id, "role": "assistant", "text": large_texts(10).concat(), "sender": sender}));
    }
    let late_joiner = Peer::client(&gateway, "conversation=c").await;
    assert_eq!(late_joiner.capabilities()["history_frames"], 2 * kept.len());
    late_joiner.wait_for_frame("MESSAGE_END", kept.len()).await;
    assert!(late_joiner.text("AGENT") == large_texts(10).concat().repeat(kept.len()));
}

#[tokio::test]
async fn a_reader_that_needs_trimmed_frames_gets_an_error() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    let (paused, disconnected) =
        (Peer::client(&gateway, "conversation=c").await, Peer::client(&gateway, "conversation=c").await);
    paused.pause_channel("AGENT").await;
    disconnected.socket().drop_connection();
    wait_for_connections(&gateway, 3).await;
    let run = agent.start_run();
    agent.send_message_in_run(&run, "AGENT", &["trimmed"]).await;
    agent.finish_run(&run);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    let ids = exceed_size_limit(&agent, &client).await;

    paused.expect_fatal_error("RESUME_FAILED").await;
    assert_eq!(paused.error_codes(), ["RESUME_FAILED"]);
    disconnected.reconnect(&gateway).await;
    disconnected.send_hello(json!({"last_rx_seq": "1"}));
    disconnected.expect_fatal_error("RESUME_FAILED").await;
    let after = Peer::dial(&gateway, &format!("conversation=c&history=after:{}", ids[0]), empty_object()).await;
    after.send_hello(empty_object());
    after.expect_fatal_error("RESUME_FAILED").await;
    client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "2"}));
    client.wait_for_error("REPLAY_TOO_OLD").await;
    for cursor in ["events", "events?after=3"] {
        assert_eq!(
            request_error(gateway.http("GET", &run_path(&run, cursor), &empty_object())).await,
            "410 replay_unavailable"
        );
    }
}

#[tokio::test]
async fn a_reader_of_history_gets_an_error_when_that_history_is_trimmed() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    agent.send_message("AGENT", &["first"]).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    let slow = connect_client(&gateway, "conversation=c", empty_object(), hello_with_credit(1, 1 << 20)).await;
    exceed_size_limit(&agent, &client).await;
    slow.expect_fatal_error("RESUME_FAILED").await;
    assert_eq!(slow.frame_summaries(), ["MESSAGE_START first"]);
}

#[tokio::test]
async fn an_open_message_stays_complete_when_its_parts_exceed_the_size_limit() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    let message = agent.start_message("AGENT", &[""]).await;
    for round in 0..20 {
        numbered_strings(round * 100..round * 100 + 100)
            .iter()
            .for_each(|text| drop(agent.send_part("AGENT", &message, text)));
        client.wait_for_frame("MESSAGE_PART", round * 100 + 101).await;
    }
    let late_joiner = Peer::client(&gateway, "conversation=c").await;
    agent.end_message("AGENT", &message);
    late_joiner.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(
        (late_joiner.text("AGENT"), late_joiner.frames_of_type("ERROR")),
        (numbered_strings(0..2000).concat(), vec![])
    );
}

#[tokio::test]
async fn a_message_that_alone_exceeds_the_size_limit_is_truncated_with_an_error() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    let message = agent.start_message("AGENT", &[""]).await;
    while client.frames_of_type("MESSAGE_END").is_empty() {
        assert!(client.text("AGENT").len() < 1 << 20, "the message was not truncated");
        agent.send_part("AGENT", &message, &"x".repeat(10_000));
        agent.ping().await;
        client.wait_for_idle().await;
    }
    client.wait_for_error("LIMIT_EXCEEDED").await;
    agent.send_part("AGENT", &message, "more");
    agent.ping().await;
    assert_eq!(agent.error_codes(), ["LIMIT_EXCEEDED"], "the sender must be notified");
}

#[tokio::test]
async fn audio_does_not_count_toward_the_size_limit() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    client.pause_channel("AUDIO_OUT").await;
    agent.send_message("AGENT", &["kept"]).await;
    for number in 0..20 {
        agent.send_audio("AUDIO_OUT", &[number; 50_000], &empty_object()).await;
    }
    agent.ping().await;
    client.resume_channel("AUDIO_OUT");
    client.wait_for_frame("AUDIO_CHUNK", 20).await;
    assert_eq!(get_transcript(&gateway).await["messages"][0]["text"], "kept");
}

#[tokio::test]
async fn audio_past_its_size_limit_is_trimmed_and_a_reader_that_needs_it_gets_an_error() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&["--max-audio-size", "256KiB"]).await;
    let paused = Peer::client(&gateway, "conversation=c").await;
    paused.pause_channel("AUDIO_OUT").await;
    for count in 1..=12 {
        agent.send_audio("AUDIO_OUT", &[0; 50_000], &empty_object()).await;
        client.wait_for_frame("AUDIO_CHUNK", count).await;
    }
    paused.expect_fatal_error("RESUME_FAILED").await;
    client.ping().await;
    agent.ping().await;
}

#[tokio::test]
async fn a_burst_larger_than_the_size_limit_reaches_a_reader_that_keeps_up() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&SMALL_SIZE_LIMIT).await;
    let text = "x".repeat(200_000);
    agent.send("AGENT", "TOOL_DONE", json!({"call_id": "c", "result": text}));
    agent.ping().await;
    client.wait_for_idle().await;
    assert!(client.wait_for_frame("TOOL_DONE", 1).await["payload"]["result"] == text);
}
