//! A client that was offline while its conversation was deleted.

use super::*;

/// Deletes the conversation of a disconnected client, and restarts the gateway. Returns that client.
async fn delete_while_offline(gateway: &mut Gateway) -> Peer {
    let client = Peer::client(gateway, "conversation=c").await;
    client.send_message("USER", &["hi"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    client.socket().drop_connection();
    wait_for_connections(gateway, 0).await;
    assert_eq!(send_request(gateway.http("DELETE", "/conversations/c", &empty_object())).await.0, 204);
    gateway.restart().await;
    client
}

async fn assert_resume_is_refused(client: &Peer, gateway: &Gateway) {
    for (query, last_rx_seq) in [("conversation=c", "0"), ("conversation=c", "1"), ("conversation=other", "0")] {
        let resumed = duplicate_session(client, gateway, query, empty_object()).await;
        resumed.send_hello(json!({"last_rx_seq": last_rx_seq}));
        resumed.expect_fatal_error("SESSION_ENDED").await;
    }
}

#[tokio::test]
async fn its_resume_gets_session_ended_and_does_not_recreate_the_conversation() {
    let mut gateway = Gateway::start(&[]).await;
    let client = delete_while_offline(&mut gateway).await;
    assert_resume_is_refused(&client, &gateway).await;
    let error = request_error(gateway.http("GET", "/conversations/c", &empty_object())).await;
    assert_eq!(error, "404 conversation_not_found");
}

#[tokio::test]
async fn its_resume_gets_session_ended_after_the_name_is_reused() {
    let mut gateway = Gateway::start(&[]).await;
    let client = delete_while_offline(&mut gateway).await;
    let other = Peer::client(&gateway, "conversation=c").await;
    assert_resume_is_refused(&client, &gateway).await;
    other.send_message("USER", &["new"]).await;
    other.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(other.text("AGENT"), "new");
}
