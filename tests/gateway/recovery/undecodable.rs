//! A conversation whose stored data has valid checksums, and does not decode.

use crate::support::*;
use haip_gateway::store::{EmbeddedStore, Key, LogStore};

/// Appends an undecodable batch to the conversation `c`, and restarts the gateway.
async fn corrupt_and_restart(gateway: &mut Gateway) {
    gateway.kill().await;
    let store = EmbeddedStore::open(&gateway.data_dir(), false).unwrap();
    let position = store.append(Key::from_parts(&["conversation", "ada", "c"]), &[0xff; 32]).unwrap();
    store.sync(position).await.unwrap();
    drop(store);
    gateway.restart().await;
}

async fn ping(peer: &Peer) {
    let payload = json!({"nonce": new_id()});
    peer.send("SYSTEM", "PING", payload.clone());
    peer.wait_until("the PONG", |state| state.arrived.iter().any(|frame| frame["payload"] == payload).then_some(()))
        .await;
}

async fn get_status(gateway: &Gateway, method: &str) -> u16 {
    gateway.http(method, "/conversations/c", &json!({})).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn it_costs_a_worker_that_session_alone_and_can_be_deleted() {
    let Fixture { mut gateway, worker, agent, .. } = Fixture::start(&[]).await;
    let _other_client = Peer::client(&gateway, "agent=bot&conversation=other").await;
    let other_agent = worker.session(1).await;
    ping(&agent).await;
    ping(&other_agent).await;
    corrupt_and_restart(&mut gateway).await;

    let new_worker = Worker::connect(&gateway, "bot").await;
    let _new_client = Peer::client(&gateway, "agent=bot&conversation=new").await;
    let new_agent = new_worker.session(0).await;
    for session in [&agent, &other_agent] {
        session.attach(new_agent.socket());
        new_worker.sessions.lock().push(session.clone());
    }
    agent.send_hello(json!({"last_rx_seq": "1"}));
    let error =
        agent.wait_until("an error", |state| state.arrived.iter().find(|frame| frame.kind() == "ERROR").cloned());
    let payload = error.await["payload"].clone();
    assert_eq!(payload["code"], "RESUME_FAILED");
    assert!(payload["message"].as_str().unwrap().contains("corrupt"), "{payload}");
    other_agent.resume_handshake().await;
    ping(&other_agent).await;
    ping(&new_agent).await;

    assert_eq!(get_status(&gateway, "GET").await, 410);
    assert_eq!(get_status(&gateway, "DELETE").await, 204);
    assert_eq!(get_status(&gateway, "GET").await, 404);
}

#[tokio::test]
async fn it_expires_like_any_other() {
    let mut gateway = Gateway::start(&["--retention", "3s"]).await;
    let client = Peer::client(&gateway, "conversation=c").await;
    client.send_message("USER", &["hello"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    corrupt_and_restart(&mut gateway).await;
    assert_eq!(get_status(&gateway, "GET").await, 410);
    let has_expired = async || (get_status(&gateway, "GET").await == 404).then_some(());
    wait_until(|| "the conversation to expire".into(), has_expired).await;
}
