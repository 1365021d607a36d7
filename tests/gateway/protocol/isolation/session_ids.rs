//! A session id that is reused in another conversation.

use super::fixture::*;
use crate::protocol::*;

#[tokio::test]
async fn a_confined_token_cannot_affect_a_session_elsewhere() {
    let mut gateway = Gateway::start(&[]).await;
    let private = Peer::client(&gateway, "conversation=notes").await;
    let mut peers = vec![("notes", private)];
    for name in ["first", "second"] {
        let confined = duplicate_session(&peers[0].1, &gateway, "", json!({"conversation": name})).await;
        confined.handshake(empty_object()).await;
        peers.push((name, confined));
    }
    for (_, peer) in &peers {
        peer.send_message("USER", &["hi"]).await;
        peer.wait_for_ack().await;
    }
    gateway.restart().await;
    for (name, peer) in &peers {
        peer.state().query.clear();
        peer.resume(&gateway).await;
        assert_eq!(peer.capabilities()["conversation"]["name"], *name);
    }
}

#[tokio::test]
async fn a_confined_token_cannot_resume_a_private_session() {
    let gateway = Gateway::start(&[]).await;
    let private = Peer::client(&gateway, "conversation=c").await;
    let confined = duplicate_session(&private, &gateway, "", build_member_claims("ada")).await;
    confined.send_hello(json!({"last_rx_seq": "1"}));
    confined.expect_fatal_error("RESUME_FAILED").await;
    private.ping().await;
}

#[tokio::test]
async fn a_reused_id_resumes_in_its_latest_conversation_after_a_restart() {
    let mut gateway = Gateway::start(&[]).await;
    let mut peers = Vec::new();
    for index in 0..5 {
        let replaced = Peer::client(&gateway, &format!("conversation=old{index}")).await;
        replaced.send_message("USER", &["hi"]).await;
        replaced.wait_for_ack().await;
        let peer = duplicate_session(&replaced, &gateway, &format!("conversation=new{index}"), empty_object()).await;
        peer.handshake(empty_object()).await;
        peer.send_message("USER", &["hi"]).await;
        peer.wait_for_ack().await;
        peers.push(peer);
    }
    gateway.restart().await;
    for (index, peer) in peers.iter().enumerate() {
        // The old conversation is replayed last, and the resume has only the index to go by.
        for name in [format!("new{index}"), format!("old{index}")] {
            assert_eq!(
                send_request(gateway.http("GET", &format!("/conversations/{name}"), &empty_object())).await.0,
                200
            );
        }
        peer.state().query.clear();
        peer.resume(&gateway).await;
        assert_eq!(peer.capabilities()["conversation"]["name"], format!("new{index}"));
    }
}
