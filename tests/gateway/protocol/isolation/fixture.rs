//! A shared conversation with two members.

use crate::protocol::*;

/// `HAI` payload fields that request `extensions`.
pub fn hello_with_extensions(extensions: &[&str]) -> Value {
    json!({"capabilities": {"binary_frames": true, "extensions": extensions}})
}

pub fn build_member_claims(subject: &str) -> Value {
    json!({"sub": subject, "conversation": "c"})
}

pub async fn connect_member(gateway: &Gateway, subject: &str, extensions: &[&str]) -> Peer {
    connect_client(gateway, "agent=bot", build_member_claims(subject), hello_with_extensions(extensions)).await
}

pub struct SharedFixture {
    pub gateway: Gateway,
    pub ada: Peer,
    pub bob: Peer,
    /// It has the `sender` extension.
    pub agent: Peer,
    _worker: Worker,
}

impl SharedFixture {
    /// Both members request `extensions`.
    pub async fn start(flags: &[&str], extensions: &[&str]) -> Self {
        let gateway = Gateway::start(flags).await;
        let worker = Worker::with_hello(&gateway, "bot", hello_with_extensions(&["sender"])).await;
        let ada = connect_member(&gateway, "ada", extensions).await;
        let bob = connect_member(&gateway, "bob", extensions).await;
        Self { agent: worker.session(0).await, gateway, ada, bob, _worker: worker }
    }
}

/// Starts a run with a complete prompt, and waits until the gateway has applied it.
pub async fn start_prompted_run(client: &Peer) -> Value {
    let run = client.start_run();
    client.send_message_in_run(&run, "USER", &["hi"]).await;
    client.ping().await;
    run
}

pub fn send_tool_result(peer: &Peer, call_id: &str, run: &Value) -> RecordedFrame {
    peer.send_with("SYSTEM", "TOOL_DONE", json!({"call_id": call_id}), run, None)
}
