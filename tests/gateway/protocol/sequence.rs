//! Order, gaps and acknowledgement.

use super::*;

/// Builds `count` tool calls with consecutive `seq` values, without sending them.
fn build_tool_calls(peer: &Peer, count: usize, padding: usize) -> Vec<RecordedFrame> {
    let payload = |number| json!({"call_id": "c", "tool": format!("{number}"), "params": {"pad": "x".repeat(padding)}});
    (0..count).map(|number| peer.build_frame("USER", "TOOL_CALL", payload(number), &empty_object(), None)).collect()
}

fn replay_range(from: usize, to: usize) -> Value {
    json!({"from_seq": from.to_string(), "to_seq": to.to_string()})
}

async fn assert_receives_calls(agent: &Peer, count: usize) {
    agent.wait_for_frame("TOOL_CALL", count).await;
    agent.wait_for_idle().await;
    assert_eq!(agent.frame_summaries(), (0..count).map(|number| format!("TOOL_CALL {number}")).collect::<Vec<_>>());
}

#[tokio::test]
async fn frames_are_reordered_and_duplicates_are_dropped_without_an_error() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let calls = build_tool_calls(&client, 5, 0);
    [3, 1, 3, 4, 0, 0, 1, 2, 4, 0].into_iter().for_each(|index| client.transmit(&calls[index]));
    assert_receives_calls(&agent, 5).await;
    client.ping().await;
    assert_eq!(client.frames_of_type("ERROR"), []);
}

#[tokio::test]
async fn the_newest_seq_with_another_id_is_an_error_and_an_older_one_is_not() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let calls = build_tool_calls(&client, 2, 0);
    calls.iter().for_each(|call| client.transmit(call));
    let ids = [new_id(), new_id()];
    for (call, id) in calls.iter().zip(&ids) {
        client.socket().send(merge_json(call.json.clone(), &json!({"id": id})).to_string());
    }
    client.ping().await;
    assert_eq!(client.error_codes(), ["SEQ_VIOLATION"]);
    assert_eq!(client.frames_of_type("ERROR")[0]["payload"]["related_id"], ids[1]);
    assert_receives_calls(&agent, 2).await;
}

#[tokio::test]
async fn a_gap_of_up_to_ten_frames_is_requested_after_half_a_second_and_then_each_second() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let (calls, started_at) = (build_tool_calls(&client, 10, 0), Instant::now());
    client.transmit(&calls[9]);
    assert_eq!(client.wait_for_frame("REPLAY_REQUEST", 1).await["payload"], replay_range(2, 10));
    assert_waited(started_at, 500);
    assert_eq!(client.wait_for_frame("REPLAY_REQUEST", 2).await["payload"], replay_range(2, 10));
    assert_waited(started_at, 1500);
    calls.iter().for_each(|call| client.transmit(call));
    assert_receives_calls(&agent, 10).await;
}

#[tokio::test]
async fn a_frame_more_than_ten_ahead_triggers_one_immediate_replay_request() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    build_tool_calls(&client, 10, 0);
    let started_at = Instant::now();
    client.wait_for_idle().await;
    assert_eq!(client.frames_of_type("REPLAY_REQUEST")[0]["payload"], replay_range(2, 11));
    client.wait_for_idle().await;
    assert!(client.frames_of_type("REPLAY_REQUEST").len() as u64 <= 1 + started_at.elapsed().as_secs());
}

#[tokio::test]
async fn missing_ranges_are_requested_one_at_a_time() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let calls = build_tool_calls(&client, 6, 0);
    [2, 5].into_iter().for_each(|index| client.transmit(&calls[index]));
    assert_eq!(client.wait_for_frame("REPLAY_REQUEST", 1).await["payload"], replay_range(2, 3));
    calls[..2].iter().for_each(|call| client.transmit(call));
    client
        .wait_until("a request", |s| {
            s.in_order.iter().any(|frame| frame["payload"] == replay_range(5, 6)).then_some(())
        })
        .await;
    calls[3..5].iter().for_each(|call| client.transmit(call));
    assert_receives_calls(&agent, 6).await;
}

#[tokio::test]
async fn out_of_order_frames_past_the_byte_quota_are_dropped_and_requested_again() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let calls = build_tool_calls(&client, 6, 400 << 10);
    calls[1..].iter().chain(&calls[..1]).for_each(|call| client.transmit(call));
    client
        .wait_until("a request", |s| {
            s.in_order.iter().any(|frame| frame["payload"] == replay_range(6, 7)).then_some(())
        })
        .await;
    calls[4..].iter().for_each(|call| client.transmit(call));
    assert_receives_calls(&agent, 6).await;
}

#[tokio::test]
async fn a_ping_and_a_replay_request_are_processed_once_even_behind_a_gap() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    let lost = build_tool_calls(&client, 1, 0);
    client.ping().await;
    assert_eq!(client.request_replay(replay_range(1, 1), 1).await[0].kind(), "HAI");
    let early = client.state().sent[2..].to_vec();
    early.iter().chain(&lost).chain(&early).for_each(|frame| client.transmit(frame));
    client.wait_for_idle().await;
    assert_eq!(client.frames_of_type("PONG").len(), 3);
    assert_eq!(client.state().arrived.iter().filter(|frame| frame.kind() == "HAI").count(), 2);
}

#[tokio::test]
async fn a_frame_over_a_thousand_ahead_is_fatal() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    client.send_with("SYSTEM", "PING", empty_object(), &json!({"seq": "1001"}), None);
    client.wait_for_frame("PONG", 1).await;
    client.send_with("SYSTEM", "PING", empty_object(), &json!({"seq": "1002"}), None);
    client.expect_fatal_error("SEQ_VIOLATION").await;
}

#[tokio::test]
async fn a_gap_with_no_progress_in_ten_seconds_is_fatal_and_a_resume_fills_it() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let calls = build_tool_calls(&client, 3, 0);
    client.transmit(&calls[2]);
    client.wait_for_frame("REPLAY_REQUEST", 1).await;
    let started_at = Instant::now();
    client.transmit(&calls[0]);
    client.expect_fatal_error("SEQ_VIOLATION").await;
    assert_waited(started_at, 10_000);
    client.resume(&gateway).await;
    assert_receives_calls(&agent, 3).await;
}

#[tokio::test]
async fn an_ack_of_an_unsent_seq_is_fatal() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    client.send_with("SYSTEM", "PING", empty_object(), &json!({"ack": "2"}), None);
    assert_eq!(client.expect_fatal_error("SEQ_VIOLATION").await.seq(), 2);
}

#[tokio::test]
async fn an_unsolicited_ack_is_sent_on_a_flow_update_and_stops_at_a_gap() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    client.start_message("USER", &["streamed"]).await;
    client.wait_for_ack().await;
    assert_eq!(client.state().arrived.last().unwrap().kind(), "FLOW_UPDATE");
    client.transmit(&build_tool_calls(&client, 2, 0)[1]);
    assert_eq!(client.wait_for_frame("REPLAY_REQUEST", 1).await["ack"], "3");
}

#[tokio::test]
async fn acknowledged_frames_survive_a_kill() {
    let mut gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=bot&conversation=c").await;
    client.start_message("USER", &numbered_strings(0..40)).await;
    client.wait_for_ack().await;
    gateway.restart().await;
    assert_eq!(get_transcript(&gateway).await["messages"][0]["text"], numbered_strings(0..40).concat());
}

#[tokio::test]
async fn the_gateway_probes_for_tail_loss_and_stops_probing_after_ack() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.send_with("SYSTEM", "PONG", empty_object(), &json!({"ack": "1"}), None);
    agent.send_tool_call("AGENT", "never acknowledged", &empty_object());
    let probe = client.wait_for_frame("PING", 1).await;
    assert_eq!(probe.seq(), client.wait_for_frame("TOOL_CALL", 1).await.seq() + 1);
    client.send_with("SYSTEM", "PONG", probe["payload"].clone(), &json!({"ack": probe["seq"]}), None);
    client.ping().await;
    let arrived_count = client.state().arrived.len();
    sleep(Duration::from_millis(2500)).await;
    assert_eq!(client.state().arrived[arrived_count..], []);
}

#[tokio::test]
async fn an_idle_session_whose_peer_never_acks_receives_no_frames() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&["--replay-window", "300ms"]).await;
    client.send_message("USER", &["question"]).await;
    agent.send_message("AGENT", &["answer"]).await;
    for peer in [&client, &agent] {
        peer.wait_for_ack().await;
        peer.wait_for_frame("MESSAGE_END", 1).await;
        peer.wait_for_idle().await;
    }
    let counts = || [&client, &agent].map(|peer| peer.state().arrived.len());
    let before = counts();
    sleep(Duration::from_millis(2000)).await;
    assert_eq!(counts(), before);
}
