//! The outcomes of an opening `HAI`, and what each end retransmits.

use super::*;

/// A reconnected client that has lost all but its first `kept` frames, and the frames that it was originally sent.
async fn start_with_lost_frames(kept: usize) -> (Fixture, Vec<RecordedFrame>) {
    let fixture = Fixture::start(&[]).await;
    fixture.agent.send_message("AGENT", &numbered_strings(0..5)).await;
    fixture.client.wait_for_frame("MESSAGE_END", 1).await;
    fixture.client.socket().drop_connection();
    let sent = fixture.client.state().in_order.iter().map(without_ack).collect();
    fixture.client.state().in_order.truncate(kept);
    fixture.client.state().arrived.clear();
    fixture.client.reconnect(&fixture.gateway).await;
    (fixture, sent)
}

#[tokio::test]
async fn both_ends_retransmit_only_the_missing_frames() {
    let (Fixture { client, agent, gateway: _gateway, .. }, sent) = start_with_lost_frames(3).await;
    client.build_frame("USER", "TOOL_CALL", json!({"call_id": "c", "tool": "lost"}), &empty_object(), None);
    client.resume_handshake().await;
    client.wait_for_frame("HAI", 2).await;
    let arrived: Vec<RecordedFrame> = client.state().arrived.iter().map(without_ack).collect();
    assert_eq!((arrived[0].seq(), &arrived[0]["payload"]["last_rx_seq"]), (sent.len() + 1, &json!("1")));
    assert_eq!(arrived[1..=sent.len() - 3], sent[3..]);
    client.send_tool_call("USER", "new", &empty_object());
    agent.wait_for_frame("TOOL_CALL", 2).await;
    assert_eq!(agent.frame_summaries(), ["TOOL_CALL lost", "TOOL_CALL new"]);
}

#[tokio::test]
async fn a_last_rx_seq_of_zero_retransmits_every_frame() {
    let (fixture, sent) = start_with_lost_frames(0).await;
    fixture.client.resume_handshake().await;
    fixture.client.wait_for_frame("HAI", 2).await;
    assert_eq!(fixture.client.state().in_order.iter().map(without_ack).take(sent.len()).collect::<Vec<_>>(), sent);
}

#[tokio::test]
async fn without_last_rx_seq_frames_are_retransmitted_only_on_request() {
    let (fixture, sent) = start_with_lost_frames(3).await;
    assert_eq!(fixture.client.handshake(empty_object()).await.seq(), sent.len() + 1);
    fixture.client.wait_for_idle().await;
    assert_eq!(fixture.client.state().in_order.len(), 3);
    fixture.client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "4", "to_seq": sent.len()}));
    fixture.client.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(fixture.client.text("AGENT"), numbered_strings(0..5).concat());
}

#[tokio::test]
async fn a_resume_hai_is_processed_immediately_at_any_seq_distance() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let message = client.start_message("USER", &[""]).await;
    client.socket().drop_connection();
    for text in numbered_strings(0..1500) {
        client.send_part("USER", &message, &text);
    }
    client.resume(&gateway).await;
    client.end_message("USER", &message);
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(agent.text("USER"), numbered_strings(0..1500).concat());
}

#[tokio::test]
async fn seq_one_with_a_new_id_replaces_the_session_in_any_conversation() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    agent.send_message("AGENT", &["past"]).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    let mut older = client;
    for (query, history) in [("conversation=c", 2), ("conversation=d", 0)] {
        let newer = duplicate_session(&older, &gateway, query, empty_object()).await;
        assert_eq!(newer.handshake(empty_object()).await.seq(), 1);
        assert_eq!(newer.capabilities()["history_frames"], history);
        assert_eq!(older.socket().closed().await.0, 4001);
        older = newer;
    }
    older.state().query = "conversation=c".into();
    older.resume(&gateway).await;
    assert_eq!(older.capabilities()["conversation"]["name"], "d", "a resume ignores the `conversation` parameter");
}

#[tokio::test]
async fn a_reloaded_page_resumes_with_its_own_seq_reset() {
    let Fixture { mut gateway, worker, client, agent } = Fixture::start(&[]).await;
    client.send_message("USER", &["before, "]).await;
    client.wait_for_ack().await;
    client.socket().drop_connection();
    agent.send_message("AGENT", &["missed"]).await;
    let page = duplicate_session(&client, &gateway, "", empty_object()).await;
    page.state().in_order = client.state().in_order.clone();
    page.resume_handshake().await;
    let hello = page.wait_for_frame("HAI", 2).await;
    assert_eq!(hello["payload"]["last_rx_seq"], "1");
    assert!(page.state().acked <= 1, "an ack of the old count would make the page discard unsent frames");
    page.send_message("USER", &["after"]).await;
    gateway.restart().await;
    worker.resume(&gateway).await;
    page.resume(&gateway).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    page.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!([agent.text("USER"), page.text("AGENT")], ["before, after", "missed"]);
}

#[tokio::test]
async fn an_unknown_session_with_last_rx_seq_zero_is_one_whose_first_hai_was_lost() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::dial(&gateway, "", empty_object()).await;
    client.socket().drop_connection();
    client.send_hello(empty_object());
    client.send("USER", "MESSAGE_START", json!({"message_id": "m", "text": "hello"}));
    client.end_message("USER", "m");
    client.resume(&gateway).await;
    assert_eq!(client.wait_for_frame("HAI", 1).await["payload"]["last_rx_seq"], "0");
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!((client.text("AGENT"), client.frames_of_type("HAI").len()), ("hello".into(), 1));
}

#[tokio::test]
async fn any_other_hai_fails_without_affecting_the_live_socket_or_its_seq() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    client.wait_for_idle().await;
    let first = client.state().sent[0].clone();
    let cases = [
        ("an unknown session", json!({"session": "other", "seq": "1"}), json!("1"), 2),
        ("an unknown session with a seq above 1", json!({"session": "other", "seq": "2"}), json!(null), 1),
        ("a seq that the gateway has", json!({"seq": "3"}), json!("2"), 3),
        ("the first HAI again", json!({"seq": "1", "id": first["id"]}), json!(null), 1),
        ("a frame that was never sent", json!({"seq": "4"}), json!("4"), 5),
    ];
    for (case, envelope, last_rx, seq) in cases {
        let other = duplicate_session(&client, &gateway, "conversation=c", empty_object()).await;
        let payload = merge_json(first["payload"].clone(), &json!({"last_rx_seq": last_rx}));
        other.send_with("SYSTEM", "HAI", payload, &envelope, None);
        assert_eq!(other.expect_fatal_error("RESUME_FAILED").await.seq(), seq, "{case}");
    }
    client.ping().await;
    assert_eq!((client.wait_for_frame("PONG", 3).await.seq(), client.frames_of_type("ERROR")), (4, vec![]));
}

#[tokio::test]
async fn a_session_expires_only_after_its_socket_closes_and_its_conversation_is_retained() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&["--session-ttl", "300ms"]).await;
    client.send_message("USER", &["kept"]).await;
    sleep(Duration::from_millis(600)).await;
    client.ping().await;
    let started_at = Instant::now();
    client.socket().drop_connection();
    agent.wait_for_error("SESSION_ENDED").await;
    assert_waited(started_at, 300);
    client.reconnect(&gateway).await;
    client.send_hello(json!({"last_rx_seq": "1"}));
    client.expect_fatal_error("RESUME_FAILED").await;
    let fresh = Peer::client(&gateway, "conversation=c").await;
    fresh.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(fresh.text("USER"), "kept");
}

#[tokio::test]
async fn both_ends_resume_after_a_kill_in_mid_message() {
    let Fixture { mut gateway, worker, client, agent } = Fixture::start(&[]).await;
    let message = agent.start_message("AGENT", &numbered_strings(0..300)).await;
    client.send_message("USER", &["before"]).await;
    gateway.restart().await;
    client.resume(&gateway).await;
    worker.resume(&gateway).await;
    agent.end_message("AGENT", &message);
    client.wait_for_frame("MESSAGE_END", 1).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!((client.text("AGENT"), agent.text("USER")), (numbered_strings(0..300).concat(), "before".into()));
}

#[tokio::test]
async fn a_rejection_is_delivered_once_across_a_disconnect() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    for round in 1..=10 {
        client.send_part("USER", "never started", "x");
        client.send_tool_call("USER", "t", &empty_object());
        tokio::task::yield_now().await;
        client.socket().drop_connection();
        client.resume(&gateway).await;
        agent.wait_for_frame("TOOL_CALL", round).await;
    }
    client.ping().await;
    client.wait_for_frame("ERROR", 10).await;
    assert_eq!(client.error_codes(), ["PROTOCOL_VIOLATION"; 10]);
}
