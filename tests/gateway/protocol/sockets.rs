//! Close codes, and that a session survives every kind of close.

use super::*;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

#[tokio::test]
async fn text_over_the_limit_gets_1009_and_a_ping_takes_its_seq() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let message = client.start_message("USER", &["a"]).await;
    let mut largest =
        client.build_frame("USER", "MESSAGE_PART", json!({"message_id": message, "text": ""}), &empty_object(), None);
    let text = "b".repeat((1 << 20) - largest.json.to_string().len());
    largest.json["payload"]["text"] = text.clone().into();
    client.transmit(&largest);
    agent.wait_for_frame("MESSAGE_PART", 2).await;
    let oversized = client.send_part("USER", &message, &format!("{text}b"));
    assert_eq!(client.socket().closed().await.0, 1009);

    client.state().sent.truncate(oversized.seq() - 1);
    client.build_frame("SYSTEM", "PING", empty_object(), &empty_object(), None);
    client.resume(&gateway).await;
    client.end_message("USER", &message);
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert!(agent.text("USER") == format!("a{text}"));
}

#[tokio::test]
async fn binary_over_the_limit_gets_1009_and_takes_no_seq() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    client.send_audio("AUDIO_IN", &vec![0; (4 << 20) + 1], &empty_object()).await;
    assert_eq!(client.socket().closed().await.0, 1009);
    client.reconnect(&gateway).await;
    assert_eq!(client.handshake(json!({"last_rx_seq": "1"})).await["payload"]["last_rx_seq"], "1");
}

#[tokio::test]
async fn a_shutdown_closes_with_1012_and_both_ends_resume() {
    let Fixture { mut gateway, worker, client, agent } = Fixture::start(&[]).await;
    let run = agent.start_run();
    client.wait_for_frame("RUN_STARTED", 1).await;
    let id = gateway.process.id().unwrap().to_string();
    assert!(std::process::Command::new("kill").args(["-TERM", &id]).status().unwrap().success());
    assert_eq!((client.socket().closed().await.0, agent.socket().closed().await.0), (1012, 1012));
    gateway.process.wait().await.unwrap();
    gateway.restart().await;
    worker.resume(&gateway).await;
    client.resume(&gateway).await;
    agent.finish_run(&run);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(client.frame_summaries(), ["RUN_STARTED", "RUN_FINISHED OK"]);
}

#[tokio::test]
async fn a_resume_closes_the_older_socket_with_4001() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    let older = client.socket();
    client.resume(&gateway).await;
    assert_eq!(older.closed().await.0, 4001);
    client.ping().await;
}

#[tokio::test]
async fn a_clean_close_leaves_the_session_resumable() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.socket().send(Message::Close(None));
    client.socket().closed().await;
    agent.send_message("AGENT", &["while disconnected"]).await;
    client.resume(&gateway).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(client.text("AGENT"), "while disconnected");
}

#[tokio::test]
async fn an_invalid_close_code_gets_1002_and_a_valid_one_gets_1000() {
    let gateway = Gateway::start(&[]).await;
    for (code, expected) in [(999, 1002), (1005, 1002), (1016, 1002), (5000, 1002), (1001, 1000), (4000, 1000)] {
        let socket = Peer::client(&gateway, "").await.socket();
        socket.send(Message::Close(Some(CloseFrame { code: code.into(), reason: "".into() })));
        assert_eq!(socket.closed().await.0, expected, "the reply to {code}");
    }
}

#[tokio::test]
async fn a_gap_outlasts_its_timeout_while_the_missing_frame_is_arriving() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let message = client.start_message("USER", &[""]).await;
    let payload = json!({"message_id": message, "text": "x".repeat(10_000)});
    let slow_frame = client.build_frame("USER", "MESSAGE_PART", payload, &empty_object(), None).json.to_string();
    client.end_message("USER", &message);
    // 60 fragments in 12 s, against a gap timeout of 10 s.
    let fragments: Vec<&[u8]> = slow_frame.as_bytes().chunks(slow_frame.len().div_ceil(60)).collect();
    for (index, fragment) in fragments.iter().enumerate() {
        let opcode = OpCode::Data(if index == 0 { Data::Text } else { Data::Continue });
        client.socket().send(Message::Frame(Frame::message(fragment.to_vec(), opcode, index + 1 == fragments.len())));
        sleep(Duration::from_millis(200)).await;
    }
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!((agent.text("USER").len(), client.frames_of_type("ERROR")), (10_000, vec![]));
}

#[tokio::test]
async fn a_socket_that_answers_no_pings_is_dropped_and_one_that_does_is_kept() {
    let gateway = Gateway::start(&["--ping-interval", "1s"]).await;
    let idle_client = Peer::client(&gateway, "").await;
    let path = format!("/haip/agent?name=bot&token={}", sign_token(&json!({"role": "agent"})));
    let _never_read = tokio_tungstenite::connect_async(build_upgrade_request(&gateway, &path, &[])).await.unwrap();
    wait_for_connections(&gateway, 2).await;
    wait_for_connections(&gateway, 1).await;
    idle_client.ping().await;
}

#[tokio::test]
async fn a_pong_echoes_the_payload_after_earlier_frames_are_applied() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    let payload = json!({"nonce": "n", "more": [1, {"deep": null}]});
    client.send_part("USER", "never started", "x");
    client.send("SYSTEM", "PING", payload.clone());
    let pong = client.wait_for_frame("PONG", 1).await;
    assert_eq!(pong["payload"], payload);
    assert!(client.frames_of_type("ERROR")[0].seq() < pong.seq());
}

#[tokio::test]
async fn a_burst_of_pings_and_rejected_frames_is_answered_completely() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    for _ in 0..400 {
        client.send("SYSTEM", "PING", empty_object());
        client.send_part("USER", "never started", "x");
    }
    client.wait_for_frame("PONG", 400).await;
    client.wait_for_idle().await;
    assert_eq!(client.error_codes(), ["PROTOCOL_VIOLATION"; 400]);
}
