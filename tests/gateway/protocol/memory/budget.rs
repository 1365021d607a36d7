//! What `--max-memory` does to the subject that exceeds its share, and to the others.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;
use futures::SinkExt;
use tokio::io::AsyncReadExt;

/// Each pool has 4 MiB, and a subject's share of it is 1 MiB.
const SMALL_BUDGET: [&str; 3] = ["--max-memory=8MiB", "--max-text-size=256KiB", "--max-binary-size=256KiB"];

#[tokio::test]
async fn the_heaviest_socket_of_a_subject_is_closed_with_1013_and_resumes_with_nothing_lost() {
    let Fixture { gateway, client: heavy, agent, .. } = Fixture::start(&SMALL_BUDGET).await;
    let (light, other) = (Peer::client(&gateway, "").await, Peer::dial(&gateway, "", json!({"sub": "bob"})).await);
    other.handshake(empty_object()).await;
    send_audio_behind_gap(&light, 1, 100_000);
    send_audio_behind_gap(&other, 3, 250_000);
    wait_for_metric(&gateway, "memory_bytes", "connections", |bytes| bytes >= 800_000).await;
    send_audio_behind_gap(&heavy, 6, 250_000);
    assert_eq!(heavy.socket().closed().await.0, 1013);
    // Frames that follow a resume's `HAI` in order are not buffered.
    heavy.resume(&gateway).await;
    agent.wait_for_frame("AUDIO_CHUNK", 6).await;
    let received: Vec<_> = agent.frames_of_type("AUDIO_CHUNK").into_iter().map(|frame| frame.audio.unwrap()).collect();
    assert!(received == (0..6).map(|index| vec![index; 250_000]).collect::<Vec<_>>());
    for (peer, count) in [(&light, 1), (&other, 3)] {
        let missing = peer.state().sent[1].clone();
        peer.transmit(&missing);
        peer.wait_for_frame("AUDIO_CHUNK", count).await;
    }
    assert_eq!(read_metric(&gateway, "memory_pressure_total", "connections").await, 1);
    wait_for_metric(&gateway, "memory_bytes", "connections", |bytes| bytes == 0).await;
}

#[tokio::test]
async fn unfinished_websocket_messages_count_against_the_share() {
    let gateway = Gateway::start(&SMALL_BUDGET).await;
    let mut sockets = Vec::new();
    for _ in 0..12 {
        use tokio_tungstenite::tungstenite::protocol::frame::{Frame, coding};
        let mut socket = connect_raw_client(&gateway, &MESSAGE_TYPES).await;
        let fragment = Frame::message(vec![b' '; 250_000], coding::OpCode::Data(coding::Data::Text), false);
        socket.send(Message::Frame(fragment)).await.unwrap();
        sockets.push(socket);
    }
    wait_for_connections(&gateway, 4).await;
}

#[tokio::test]
async fn unfinished_request_bodies_past_the_share_get_429() {
    let gateway = Gateway::start(&["--max-memory=32MiB", "--max-binary-size=1MiB"]).await;
    let mut streams = Vec::new();
    for _ in 0..8 {
        streams.push(send_unfinished_body(&gateway).await);
    }
    let read_status = streams.iter_mut().map(|stream| {
        Box::pin(async move {
            let mut status = [0; 12];
            stream.read_exact(&mut status).await.map(|_| status)
        })
    });
    assert_eq!(&futures::future::select_ok(read_status).await.unwrap().0, b"HTTP/1.1 429");
    let request = gateway.http("POST", "/runs", &json!({"sub": "bob"}));
    assert_eq!(send_request(request.json(&json!({"sessionId": "c", "prompt": "x".repeat(900_000)}))).await.0, 202);
}

#[tokio::test]
async fn unread_responses_past_the_share_are_closed() {
    let Fixture { gateway, agent, .. } = start_fixture(&SMALL_BUDGET).await;
    for _ in 0..10 {
        agent.send_message("AGENT", &[generate_text(250_000)]).await;
        agent.ping().await;
    }
    let unread = open_unread_responses(&gateway, "/conversations/c", 40).await;
    wait_for_metric(&gateway, "memory_pressure_total", "connections", |count| count > 0).await;
    wait_for_metric(&gateway, "memory_bytes", "connections", |bytes| bytes <= MIB).await;
    drop(unread);
    wait_for_metric(&gateway, "memory_bytes", "connections", |bytes| bytes == 0).await;
}

#[tokio::test]
async fn a_subject_has_no_more_sockets_than_its_share_can_hold() {
    let gateway = Gateway::start(&SMALL_BUDGET).await;
    let mut peers = Vec::new();
    for _ in 0..64 {
        peers.push(Peer::dial(&gateway, "", empty_object()).await);
    }
    assert_eq!(Peer::dial(&gateway, "", empty_object()).await.socket().closed().await.0, 1013);
    connect_client(&gateway, "", json!({"sub": "bob"}), empty_object()).await;
}

#[tokio::test]
async fn a_socket_returns_to_its_idle_size_after_a_large_message_in_each_direction() {
    let gateway = Gateway::start(&[]).await;
    let mut peers = Vec::new();
    let mut echo_large_message = async || {
        let peer = Peer::client(&gateway, "").await;
        peer.send_audio("AUDIO_IN", &vec![7; 3 * MIB], &empty_object()).await;
        assert_eq!(peer.wait_for_frame("AUDIO_CHUNK", 1).await.audio.unwrap().len(), 3 * MIB);
        peers.push(peer);
    };
    let baseline = read_memory_bytes(&gateway, "VmRSS:");
    for _ in 0..30 {
        echo_large_message().await;
    }
    wait_for_metric(&gateway, "memory_bytes", "connections", |bytes| bytes == 0).await;
    // The allowance is for the store's buffers. The sockets would retain 90 MiB.
    let get_growth = || read_memory_bytes(&gateway, "VmRSS:").saturating_sub(baseline);
    let describe = || format!("the release of {} bytes", get_growth());
    wait_until(describe, async || (get_growth() < 45 * MIB).then_some(())).await;
    for peer in peers {
        peer.ping().await;
    }
}

#[tokio::test]
async fn built_in_agents_past_the_share_read_one_message_at_a_time_and_answer_them_all() {
    let gateway = Gateway::start(&SMALL_BUDGET).await;
    let (mut clients, part) = (Vec::new(), generate_text(200_000));
    for _ in 0..20 {
        let client = Peer::client(&gateway, "").await;
        let id = client.start_message("USER", &[&part; 3]).await;
        client.wait_for_ack().await;
        clients.push((client, id));
    }
    wait_for_metric(&gateway, "memory_pressure_total", "conversations", |count| count > 0).await;
    // The open messages have 12 MB.
    wait_for_metric(&gateway, "memory_bytes", "conversations", |bytes| (MIB..3 * MIB).contains(&bytes)).await;
    for (subject, text) in [("bob", part.as_str()), ("ada", "a short message")] {
        let client = connect_client(&gateway, "", json!({"sub": subject}), empty_object()).await;
        client.send_message("USER", &[text]).await;
        client.wait_for_frame("RUN_FINISHED", 1).await;
    }
    for (client, id) in &clients {
        client.end_message("USER", id);
    }
    for (client, _) in clients {
        client.wait_for_frame("RUN_FINISHED", 1).await;
        assert!(client.text("AGENT") == part.repeat(3));
    }
}
