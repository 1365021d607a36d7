//! The handshake of a new session.

use super::*;

#[tokio::test]
async fn the_gateways_hai_describes_the_conversation_and_its_limits() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    let (hello, capabilities) = (client.wait_for_frame("HAI", 1).await, client.capabilities());
    assert_eq!((hello.seq(), &hello["channel"]), (1, &json!("SYSTEM")));
    assert_eq!(hello["payload"]["haip_version"], "1.1.2");
    let expected = json!({
        "binary_frames": true,
        "flow_control": {"initial_credit_messages": 50, "initial_credit_bytes": 512 << 10},
        "max_concurrent_runs": 4,
        "conversation": {"id": capabilities["conversation"]["id"].as_str().unwrap(), "name": "c", "subject": "ada"},
        "agent": {"name": "bot", "connected": capabilities["agent"]["connected"].as_bool().unwrap()},
        "history_frames": 0,
    });
    assert_eq!(capabilities, expected);
}

#[tokio::test]
async fn the_conversation_is_named_after_the_session_and_served_by_echo_by_default() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "").await;
    let capabilities = client.capabilities();
    assert_eq!(capabilities["conversation"]["name"], client.state().session);
    assert_eq!(capabilities["agent"], json!({"name": "echo", "connected": true}));
}

#[tokio::test]
async fn the_agent_is_fixed_when_the_conversation_is_created() {
    let gateway = Gateway::start(&["--default-agent", "bot"]).await;
    for query in ["conversation=c", "conversation=c&agent=bot"] {
        let client = Peer::client(&gateway, query).await;
        assert_eq!(client.capabilities()["agent"], json!({"name": "bot", "connected": false}));
    }
}

#[tokio::test]
async fn a_client_may_send_data_before_the_gateways_hai() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::dial(&gateway, "", empty_object()).await;
    client.send_hello(empty_object());
    client.send("USER", "MESSAGE_START", json!({"message_id": "m", "text": "eager"}));
    client.end_message("USER", "m");
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(client.text("AGENT"), "eager");
}

#[tokio::test]
async fn a_first_frame_that_is_not_a_hai_is_fatal() {
    let gateway = Gateway::start(&[]).await;
    let first_messages: [fn(&Peer); 4] = [
        |peer| drop(peer.send("SYSTEM", "PING", empty_object())),
        |peer| drop(peer.send_hello(json!({"accept_major": "1"}))),
        |peer| peer.socket().send("hello"),
        |peer| peer.socket().send(vec![1, 2, 3]),
    ];
    for send_first_message in first_messages {
        let client = Peer::dial(&gateway, "", empty_object()).await;
        send_first_message(&client);
        assert_eq!(client.expect_fatal_error("PROTOCOL_VIOLATION").await.seq(), 1);
    }
}

#[tokio::test]
async fn the_default_handshake_timeout_is_ten_seconds() {
    let (gateway, started_at) = (Gateway::start(&[]).await, Instant::now());
    Peer::dial(&gateway, "", empty_object()).await.expect_fatal_error("PROTOCOL_VIOLATION").await;
    assert_waited(started_at, 10_000);
}

#[tokio::test]
async fn an_incompatible_major_version_is_rejected_at_the_peers_next_seq() {
    let gateway = Gateway::start(&[]).await;
    for (last_rx, seq) in [(json!(null), 1), (json!("7"), 8)] {
        let client = Peer::dial(&gateway, "", empty_object()).await;
        client.send_hello(json!({"haip_version": "2.0.0", "accept_major": [2], "last_rx_seq": last_rx}));
        assert_eq!(client.expect_fatal_error("VERSION_INCOMPATIBLE").await.seq(), seq);
    }
    connect_client(&gateway, "", empty_object(), json!({"haip_version": "2.0.0", "accept_major": [1, 2]}))
        .await
        .ping()
        .await;
}

#[tokio::test]
async fn types_outside_accept_events_are_omitted_without_a_gap() {
    let hello = json!({"accept_events": ["MESSAGE_START", "MESSAGE_PART", "MESSAGE_END"]});
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::with_hello(&[], hello).await;
    client.send("USER", "MESSAGE_START", json!({"message_id": "m"}));
    client.end_message("USER", "m");
    let run = agent.start_run();
    agent.send_tool_call("AGENT", "search", &run);
    agent.send_audio("AUDIO_OUT", b"sound", &run).await;
    agent.finish_run(&run);
    agent.send_message("AGENT", &["text"]).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    client.send_part("USER", "never started", "x");
    client.wait_for_idle().await;
    assert_eq!(client.frame_summaries(), ["MESSAGE_START", "MESSAGE_PART text", "MESSAGE_END"]);
    assert_eq!(
        (client.frames_of_type("FLOW_UPDATE"), client.error_codes()),
        (vec![], vec!["PROTOCOL_VIOLATION".into()])
    );
}

#[tokio::test]
async fn only_the_first_hai_on_a_socket_is_a_handshake() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.send_hello(json!({"last_rx_seq": "0", "accept_events": []}));
    client.wait_for_idle().await;
    agent.send_tool_call("AGENT", "still accepted", &empty_object());
    client.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(client.state().arrived.iter().filter(|frame| frame.kind() == "HAI").count(), 1);
}

#[tokio::test]
async fn sessions_per_conversation_are_limited() {
    let Fixture { gateway, client, .. } = Fixture::start(&["--max-sessions-per-conversation", "1"]).await;
    let second = Peer::dial(&gateway, "conversation=c", empty_object()).await;
    second.send_hello(empty_object());
    let error = second.expect_fatal_error("LIMIT_EXCEEDED").await;
    assert!(error["payload"]["message"].as_str().unwrap().contains("1 sessions"));
    client.resume(&gateway).await;
    duplicate_session(&client, &gateway, "conversation=c", empty_object()).await.handshake(empty_object()).await;
}

#[tokio::test]
async fn the_documented_first_exchange_matches_the_gateway() {
    let (gateway, manual) = (Gateway::start(&[]).await, include_str!("../../../docs/protocol.md"));
    let client = Peer::new("s1", "", empty_object());
    client.reconnect(&gateway).await;
    for line in manual.lines().filter(|line| line.starts_with(r#"{"id""#)) {
        client.state().sent.push(RecordedFrame { json: serde_json::from_str(line).unwrap(), audio: None });
        client.socket().send(line);
    }
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await.seq(), 7);
    for frame in client.data_frames() {
        let row = format!("| {} | `{}` | `{}` |", frame.seq(), frame["channel"].as_str().unwrap(), frame.kind());
        assert!(manual.contains(&row), "{row}");
    }
    client.state().in_order.truncate(4);
    client.resume(&gateway).await;
    assert_eq!((client.wait_for_frame("HAI", 2).await.seq(), client.text("AGENT")), (8, "hello there".into()));
}

#[tokio::test]
async fn the_handshake_timeout_is_configurable() {
    let (gateway, started_at) = (Gateway::start(&["--handshake-timeout", "300ms"]).await, Instant::now());
    let error = Peer::dial(&gateway, "", empty_object()).await.expect_fatal_error("PROTOCOL_VIOLATION").await;
    assert_eq!(error["payload"]["message"], "no HAI came within 300ms");
    assert_waited(started_at, 300);
}

#[tokio::test]
async fn a_fatal_error_in_a_resume_hai_does_not_reuse_the_seq_of_a_missed_frame() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.wait_for_idle().await;
    let last_rx = client.state().in_order.len();
    agent.send_message("AGENT", &["missed"]).await;
    let newest = client.wait_for_frame("MESSAGE_END", 1).await.seq();
    let other = duplicate_session(&client, &gateway, "", empty_object()).await;
    let mut hello = client.state().sent[0]["payload"].clone();
    hello["last_rx_seq"] = last_rx.to_string().into();
    other.send_with("SYSTEM", "HAI", hello, &json!({"ack": "900"}), None);
    let error = other.expect_fatal_error("SEQ_VIOLATION").await;
    assert_eq!([other.state().gateway_hello.as_ref().unwrap().seq(), error.seq()], [newest + 1, newest + 2]);
}
