//! Retransmission in response to `REPLAY_REQUEST`.

use super::*;

/// A fixture whose client has received several blocks of text, audio and control frames.
async fn start_with_traffic(flags: &[&str]) -> Fixture {
    let fixture = Fixture::start(flags).await;
    for round in 1..=3 {
        fixture.agent.send_audio("AUDIO_OUT", &[round; 20_000], &empty_object()).await;
        fixture.agent.send_message("AGENT", &large_texts(30)).await;
        fixture.client.wait_for_frame("MESSAGE_END", round.into()).await;
        fixture.client.send_part("USER", "never started", "x");
        fixture.client.ping().await;
    }
    fixture
}

#[tokio::test]
async fn a_replay_gives_the_same_frames_whether_or_not_they_were_acknowledged() {
    let Fixture { gateway: _gateway, client, .. } = start_with_traffic(&[]).await;
    let newest = client.state().in_order.len().to_string();
    client.send_with("SYSTEM", "PONG", empty_object(), &json!({"ack": newest}), None);
    assert_full_replay(&client).await;
}

#[tokio::test]
async fn a_replay_gives_the_same_frames_after_garbage_collection_and_a_restart() {
    let Fixture { mut gateway, client, .. } = start_with_traffic(&["--replay-window", "250ms"]).await;
    sleep(Duration::from_millis(1000)).await;
    assert_full_replay(&client).await;
    gateway.restart().await;
    client.resume(&gateway).await;
    client.wait_for_idle().await;
    assert_full_replay(&client).await;
}

#[tokio::test]
async fn a_range_is_inclusive_and_to_seq_is_clamped_to_the_newest_frame() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    agent.send_message("AGENT", &numbered_strings(0..4)).await;
    assert_eq!(client.wait_for_frame("MESSAGE_END", 1).await.seq(), 7);
    for (to, expected) in [(json!(5), 3..6), (json!("3"), 3..4), (json!("999"), 3..8), (json!(null), 3..8)] {
        let replayed = client.request_replay(json!({"from_seq": 3, "to_seq": to}), expected.len()).await;
        assert_eq!(replayed.iter().map(RecordedFrame::seq).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }
    let arrived_count = client.state().arrived.len();
    client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "900"}));
    client.wait_for_idle().await;
    assert!(client.state().arrived[arrived_count..].iter().all(|frame| frame.kind() == "PONG"));
}

#[tokio::test]
async fn a_replay_needs_and_costs_no_credit_and_ignores_a_pause() {
    let Fixture { gateway: _gateway, client, agent, .. } =
        Fixture::with_hello(&[], hello_with_credit(3, 1 << 20)).await;
    agent.send_message("AGENT", &numbered_strings(0..9)).await;
    client.wait_for_data(3).await;
    client.pause_channel("AGENT").await;
    client.grant_credit("AGENT", 2, 0);
    assert_full_replay(&client).await;
    client.resume_channel("AGENT");
    client.wait_for_data(5).await;
    client.wait_for_idle().await;
    assert_eq!(client.data_frames().len(), 5);
}

#[tokio::test]
async fn overlapping_pending_requests_are_merged() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    agent.send_message("AGENT", &large_texts(600)).await;
    let last = client.wait_for_frame("MESSAGE_END", 1).await;
    for from in 1..=10 {
        client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": from}));
    }
    agent.send_tool_call("AGENT", "after the replay", &empty_object());
    let count_copies = |state: &PeerState| state.arrived.iter().filter(|frame| frame["id"] == last["id"]).count();
    client.wait_until("the replay", |state| (count_copies(state) > 1).then_some(())).await;
    client.wait_for_frame("TOOL_CALL", 1).await;
    client.wait_for_idle().await;
    assert_eq!(count_copies(&client.state()), 2);
}

#[tokio::test]
async fn everything_within_the_window_can_be_replayed() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    agent.send_message("AGENT", &numbered_strings(0..1800)).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    assert_full_replay(&client).await;
}

#[tokio::test]
async fn past_the_window_only_the_last_thousand_frames_are_guaranteed() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&["--replay-window", "250ms"]).await;
    agent.send_message("AGENT", &numbered_strings(0..1800)).await;
    let newest = client.wait_for_frame("MESSAGE_END", 1).await.seq();
    let is_too_old = async || {
        client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "1", "to_seq": "1"}));
        sleep(Duration::from_millis(200)).await;
        client.frames_of_type("ERROR").pop()
    };
    let error = &wait_until(|| "the replay window to expire".into(), is_too_old).await["payload"];
    let oldest: usize = error["detail"]["oldest_seq"].as_str().unwrap().parse().unwrap();
    assert!(error["code"] == "REPLAY_TOO_OLD" && oldest > 1, "{error}");

    client.wait_for_idle().await;
    let arrived_count = client.state().arrived.len();
    client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": oldest - 1}));
    client.wait_for_idle().await;
    assert!(client.state().arrived[arrived_count..].iter().all(|frame| frame.seq() > newest), "nothing is replayed");
    let from = client.state().in_order.len() - 999;
    assert_eq!(client.request_replay(json!({"from_seq": from}), 1000).await[0].seq(), from);

    let stale = duplicate_session(&client, &gateway, "", empty_object()).await;
    stale.send_hello(json!({"last_rx_seq": "1"}));
    assert_eq!(stale.expect_fatal_error("RESUME_FAILED").await.seq(), 2);
    client.ping().await;
}

#[tokio::test]
async fn concurrent_replay_requests_are_all_answered_completely() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    let clients = futures::future::join_all((0..24).map(|_| Peer::client(&gateway, "conversation=c"))).await;
    agent.send_message("AGENT", &large_texts(30)).await;
    let replay = async |client: &Peer| {
        client.wait_for_frame("MESSAGE_END", 1).await;
        assert_full_replay(client).await;
    };
    futures::future::join_all(clients.iter().map(replay)).await;
}

#[tokio::test]
async fn repeated_requests_for_the_same_frames_are_rate_limited() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    let started_at = Instant::now();
    for _ in 0..200 {
        client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "1", "to_seq": "1"}));
        sleep(Duration::from_millis(2)).await;
    }
    client.wait_for_idle().await;
    let response_count = client.state().arrived.iter().filter(|frame| frame.seq() == 1).count() as f64 - 1.0;
    assert!(
        (1.0..=10.0 + 12.0 * started_at.elapsed().as_secs_f64()).contains(&response_count),
        "{response_count} answers"
    );
}
