use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

#[tokio::test]
async fn the_gateway_grants_only_the_known_extensions_that_a_client_requests() {
    let gateway = Gateway::start(&[]).await;
    for (requested, granted) in [
        (json!(["unknown", "chat"]), json!(["chat"])),
        (json!(["unknown"]), Value::Null),
        (json!({"chat": true}), Value::Null),
        (Value::Null, Value::Null),
    ] {
        let hello = json!({"capabilities": {"extensions": requested}});
        let client = connect_client(&gateway, "", empty_object(), hello).await;
        assert_eq!(client.capabilities()["extensions"], granted);
    }
}

#[tokio::test]
async fn a_session_keeps_its_extensions_across_a_resume() {
    let gateway = Gateway::start(&[]).await;
    let (chat, plain) = (connect_chat_client(&gateway, "compact").await, Peer::client(&gateway, QUERY).await);
    for (client, granted) in [(&chat, json!(["chat"])), (&plain, Value::Null)] {
        client.reconnect(&gateway).await;
        client.resume_handshake_with(chat_hello()).await;
        assert_eq!(client.capabilities()["extensions"], granted);
    }
    chat.reconnect(&gateway).await;
    let last_rx_seq = chat.state().in_order.len().to_string();
    chat.send_hello(json!({"last_rx_seq": last_rx_seq}));
    chat.expect_fatal_error("RESUME_FAILED").await;
}

#[tokio::test]
async fn a_peer_without_the_extension_cannot_use_it() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = Peer::client(&gateway, QUERY).await;
    let agent = worker.session(0).await;
    assert!(agent.capabilities()["extensions"].as_array().unwrap().contains(&json!("chat")));
    let run = client.start_run();
    client.start_turn(empty_object());
    client.start_request(&run);
    client.send_import(&run, "m", "user", "text");
    client.send("USER", "TOOL_ASSIGN", json!({"call_id": "c"}));
    client.send("SYSTEM", "HISTORY_END", empty_object());
    client.wait_for_idle().await;
    assert_eq!(client.error_codes(), ["UNSUPPORTED_TYPE"; 5]);
    agent.send_event(&run, "{}");
    agent.wait_for_error("UNSUPPORTED_TYPE").await;
    assert_eq!(read_history(&gateway, "all", chat_hello()).await, ["RUN_STARTED"]);
}

/// The envelope fields, payload members and types of HAIP 1.1.2 that a turn can involve.
#[track_caller]
fn assert_standard_frames(peer: &Peer) {
    let envelope_fields = ["id", "session", "seq", "ack", "ts", "channel", "type", "run_id", "payload"];
    for frame in &peer.state().in_order {
        let has_only =
            |object: &Value, names: &[&str]| object.as_object().unwrap().keys().all(|key| names.contains(&&**key));
        assert!(has_only(&frame.json, &envelope_fields), "{frame:?}");
        let is_standard = |name: &str| haip_gateway::wire::Kind::from_name(name).unwrap().extension().is_none();
        assert!(is_standard(frame.kind()), "{frame:?}");
        if frame.kind().starts_with("MESSAGE_") {
            assert!(has_only(&frame["payload"], &["message_id", "text"]), "{frame:?}");
        }
        let mut accepted_types = frame["payload"]["accept_events"].as_array().into_iter().flatten();
        assert!(accepted_types.all(|name| is_standard(name.as_str().unwrap())), "{frame:?}");
    }
}

#[tokio::test]
async fn a_client_without_extensions_gets_only_standard_frames() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    // Listing an extension's type does not request the extension.
    let hello =
        json!({"accept_events": haip_gateway::wire::Kind::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>()});
    let live = connect_client(&gateway, QUERY, empty_object(), hello.clone()).await;
    let client = connect_chat_client(&gateway, "compact").await;
    worker.session(0).await;
    let run = client.start_turn(empty_object());
    client.send_import(&run, &new_id(), "assistant", "earlier");
    client.send_message_in_run(&run, "USER", &["prompt"]).await;
    client.send_request_message(&run, "request");
    let agent = worker.session(1).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    agent.send_event(&run, "{}");
    agent.send_tool_call("AGENT", "search", &run);
    agent.answer_turn(&run, "answer").await;
    let compact = connect_client(&gateway, QUERY, empty_object(), hello.clone()).await;
    let all = connect_client(&gateway, &format!("{QUERY}&history=all"), empty_object(), hello).await;
    for peer in [live, compact, all] {
        peer.wait_for_frame("RUN_FINISHED", 1).await;
        assert_eq!((peer.text("USER"), peer.text("AGENT")), ("prompt".into(), "earlieranswer".into()));
        assert_standard_frames(&peer);
    }
}
