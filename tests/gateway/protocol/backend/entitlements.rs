//! The `agents` claim of a user's token, and requests that name another agent than the conversation's.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

fn build_run(gateway: &Gateway, claims: &Value, name: &str, agent: Option<&str>) -> reqwest::RequestBuilder {
    gateway.http("POST", "/runs", claims).json(&json!({"sessionId": name, "prompt": "hi", "agent": agent}))
}

async fn expect_unauthorized(gateway: &Gateway, query: &str, claims: &Value) {
    let peer = Peer::dial(gateway, query, claims.clone()).await;
    peer.send_hello(json!({}));
    peer.expect_fatal_error("UNAUTHORIZED").await;
}

#[tokio::test]
async fn agents_claim_limits_new_existing_and_resumed_conversations() {
    let (gateway, claims) = (Gateway::start(&[]).await, json!({"agents": ["demo"]}));
    assert_eq!(fetch_json(gateway.http("GET", "/agents", &claims)).await, json!({"agents": [{"name": "demo"}]}));
    let unrestricted = Peer::client(&gateway, "conversation=existing").await;
    for (name, agent) in [("new", Some("echo")), ("new", None), ("existing", None)] {
        assert_eq!(request_error(build_run(&gateway, &claims, name, agent)).await, "403 forbidden");
    }
    assert_eq!(Peer::dial(&gateway, "agent=echo", claims.clone()).await.socket().closed().await.0, 1008);
    expect_unauthorized(&gateway, "conversation=new", &claims).await;
    expect_unauthorized(&gateway, "conversation=existing", &claims).await;
    let resumed = duplicate_session(&unrestricted, &gateway, "agent=demo", claims.clone()).await;
    resumed.send_hello(json!({"last_rx_seq": "1"}));
    resumed.expect_fatal_error("UNAUTHORIZED").await;

    assert_eq!(send_request(build_run(&gateway, &claims, "new", Some("demo"))).await.0, 202);
    let client = connect_client(&gateway, "conversation=new", claims, json!({})).await;
    assert_eq!(client.capabilities()["agent"]["name"], "demo");
    assert_eq!(request_error(gateway.http("GET", "/agents", &json!({"agents": 3}))).await, "401 unauthorized");
}

#[tokio::test]
async fn another_agent_than_the_conversations_is_an_error() {
    let gateway = Gateway::start(&[]).await;
    let _creator = Peer::client(&gateway, "conversation=c&agent=demo").await;
    expect_unauthorized(&gateway, "conversation=c&agent=echo", &json!({})).await;
    assert_eq!(request_error(build_run(&gateway, &json!({}), "c", Some("echo"))).await, "409 agent_conflict");
    assert_eq!(Peer::client(&gateway, "conversation=c").await.capabilities()["agent"]["name"], "demo");
    assert_eq!(send_request(build_run(&gateway, &json!({}), "c", None)).await.0, 202);
}

#[tokio::test]
async fn only_one_of_two_racing_creators_succeeds() {
    let gateway = Gateway::start(&[]).await;
    for name in 0..20 {
        let post = |agent: &str| {
            let path = format!("/conversations/{name}/messages?subject=ada&agent={agent}");
            let message = json!({"id": agent, "role": "user", "text": agent});
            send_request(build_service_request(&gateway, "POST", &path).json(&message))
        };
        let (first, second) = tokio::join!(post("echo"), post("demo"));
        assert_eq!((first.0.min(second.0), first.0.max(second.0)), (200, 409));
    }
}
