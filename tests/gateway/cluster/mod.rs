//! Several gateways on real Redis servers.

mod nodes;
mod outages;
mod setups;
mod shards;
mod soak;

use crate::support::*;

/// A client on one node and its worker on another.
struct CrossNodeFixture {
    client_node: Gateway,
    worker_node: Gateway,
    worker: Worker,
    client: Peer,
    agent: Peer,
}

impl CrossNodeFixture {
    async fn start(flags: &[&str]) -> Self {
        let (client_node, worker_node) = tokio::join!(Gateway::start(flags), Gateway::start(flags));
        let worker = Worker::connect(&worker_node, "bot").await;
        let client = Peer::client(&client_node, "agent=bot&conversation=c").await;
        let agent = worker.session(0).await;
        Self { client_node, worker_node, worker, client, agent }
    }

    /// Each side sends `text`, and sees it acknowledged and delivered as the other's `count`th message.
    async fn exchange_messages(&self, text: &str, count: usize) {
        self.client.send_message("USER", &[text]).await;
        self.agent.send_message("AGENT", &[text]).await;
        for peer in [&self.client, &self.agent] {
            peer.wait_for_frame("MESSAGE_END", count).await;
            wait_for_ack(peer).await;
        }
    }

    /// Resumes both sides once their sockets have been closed and their nodes are ready again.
    async fn recover(&self) {
        assert_eq!(self.client.socket().closed().await.0, 1013);
        assert_eq!(self.agent.socket().closed().await.0, 1013);
        tokio::join!(wait_for_readiness(&self.client_node, 200), wait_for_readiness(&self.worker_node, 200));
        self.client.resume(&self.client_node).await;
        self.worker.resume(&self.worker_node).await;
    }

    fn assert_both_have(&self, text: &str) {
        assert_eq!((self.client.text("AGENT"), self.agent.text("USER")), (text.into(), text.into()));
    }
}

async fn wait_for_ack(peer: &Peer) {
    peer.wait_until("the ack", |state| (state.acked == state.sent.len()).then_some(())).await;
}

async fn wait_for_readiness(gateway: &Gateway, status: u16) {
    let probe = async || gateway.http("GET", "/ready", &json!({})).send().await.ok().filter(|it| it.status() == status);
    wait_until(|| format!("/ready to give {status}: {}", gateway.output()), probe).await;
}

async fn assert_echoed(client: &Peer, text: &str, count: usize) {
    client.send_message("USER", &[text]).await;
    client.wait_for_frame("RUN_FINISHED", count).await;
    assert!(client.text("AGENT").ends_with(text));
}
