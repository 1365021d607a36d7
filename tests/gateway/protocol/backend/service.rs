//! The role `service`, and the deletion of a subject.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

#[tokio::test]
async fn service_acts_only_for_the_subject_that_it_names() {
    let gateway = Gateway::start(&[]).await;
    let request = |method: &str, path: &str| build_service_request(&gateway, method, path);
    let body = json!({"sessionId": "c", "prompt": "hi", "agent": "bot"});
    let (status, accepted) = send_request(request("POST", "/runs?subject=ada").json(&body)).await;
    assert_eq!(status, 202, "{accepted}");
    let run = format!("/runs/{}", accepted["runId"].as_str().unwrap());
    assert_eq!(read_texts(&gateway, "c", json!({})).await, ["hi"]);

    for (method, path, code) in [
        ("GET", "/conversations/c".into(), "conversation"),
        ("DELETE", "/conversations/c".into(), "conversation"),
        ("GET", format!("{run}/events"), "run"),
        ("POST", format!("{run}/cancel"), "run"),
    ] {
        for query in ["subject=bob", "subject=backend", "conversation=c"] {
            assert_eq!(
                request_error(request(method, &format!("{path}?{query}"))).await,
                format!("404 {code}_not_found")
            );
        }
    }
    assert_eq!(fetch_json(request("GET", "/conversations?subject=bob")).await["conversations"], json!([]));
    assert_eq!(fetch_json(request("GET", "/conversations?subject=ada")).await["conversations"][0]["name"], "c");
    let transcript = fetch_json(request("GET", "/conversations/c?subject=ada")).await;
    assert_eq!(transcript["messages"][0]["sender"]["subject"], "ada");
    assert_eq!(fetch_json(request("POST", &format!("{run}/cancel?subject=ada"))).await["cancelled"], true);
    let events = request("GET", &format!("{run}/events?subject=ada")).send().await.unwrap().text().await.unwrap();
    assert_eq!(parse_events(&events).len(), 1);
    assert_eq!(send_request(request("DELETE", "/conversations/c?subject=ada")).await.0, 204);

    for path in ["/conversations", "/conversations?subject=", "/conversations?subject=a&subject=b", "/runs/r/events"] {
        assert_eq!(request_error(request("GET", path)).await, "400 invalid_request", "{path}");
    }
}

#[tokio::test]
async fn an_agent_gets_the_claims_of_the_user_that_a_service_acts_for() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", json!({"capabilities": {"extensions": ["sender"]}})).await;
    let body = json!({"sessionId": "c", "prompt": "hi", "agent": "bot"});
    send_request(build_service_request(&gateway, "POST", "/runs?subject=ada").json(&body)).await;
    let start = worker.session(0).await.wait_for_frame("MESSAGE_START", 1).await;
    assert_eq!(start["sender"]["claims"], json!({"sub": "ada", "act": {"sub": "backend"}}));
}

#[tokio::test]
async fn other_roles_are_refused_subject_and_the_routes_of_a_service() {
    let gateway = Gateway::start(&[]).await;
    post_message(&gateway, "bob", "c", "private").await;
    for role in ["user", "agent", "admin"] {
        for (method, path) in [
            ("GET", "/conversations?subject=bob"),
            ("GET", "/conversations?subject=ada"),
            ("GET", "/conversations/c?subject=bob"),
            ("DELETE", "/conversations/c?subject=bob"),
            ("POST", "/conversations/c/messages?subject=bob"),
            ("POST", "/conversations/c/messages"),
            ("POST", "/runs?subject=bob"),
            ("GET", "/runs/r/events?subject=bob"),
            ("POST", "/runs/r/cancel?subject=bob"),
            ("DELETE", "/subjects/bob"),
            ("DELETE", "/subjects/ada"),
        ] {
            let request = gateway.http(method, path, &json!({"role": role}));
            assert_eq!(request_error(request).await, "403 forbidden", "{role} {method} {path}");
        }
    }
    for (query, claims) in [("subject=bob", json!({})), ("", json!({"role": "service"}))] {
        assert_eq!(Peer::dial(&gateway, query, claims).await.socket().closed().await.0, 1008);
    }
    assert_eq!(read_texts(&gateway, "c", json!({"sub": "bob"})).await, ["private"]);
}

#[tokio::test]
async fn service_reaches_shared_conversations() {
    let gateway = Gateway::start(&[]).await;
    let request = |method: &str, path: &str| build_service_request(&gateway, method, path);
    let post = |path: &str, id: &str| request("POST", path).json(&json!({"id": id, "role": "assistant", "text": id}));
    assert_eq!(request_error(post("/conversations/room/messages", "0")).await, "400 invalid_request");
    fetch_json(post("/conversations/room/messages?conversation=room", "1")).await;
    fetch_json(post("/conversations/room/messages", "2")).await;
    post_message(&gateway, "ada", "room", "private").await;
    assert_eq!(read_texts(&gateway, "room", json!({"conversation": "room"})).await, ["1", "2"]);
    assert_eq!(collect_field(&fetch_json(request("GET", "/conversations/room")).await["messages"], "id"), ["1", "2"]);
    let run = request("POST", "/runs?conversation=room").json(&json!({"sessionId": "room", "prompt": "hi"}));
    let cancel = format!("/runs/{}/cancel?conversation=room", send_request(run).await.1["runId"].as_str().unwrap());
    fetch_json(request("POST", &cancel)).await;

    let confined = json!({"role": "service", "conversation": "other"});
    for path in ["/conversations/room", "/conversations/room?subject=ada", "/conversations/room?conversation=room"] {
        assert_eq!(request_error(gateway.http("GET", path, &confined)).await, "404 conversation_not_found");
    }
    assert_eq!(request_error(gateway.http("DELETE", "/subjects/ada", &confined)).await, "403 forbidden");
    assert_eq!(send_request(request("DELETE", "/conversations/room")).await.0, 204);
    assert_eq!(read_texts(&gateway, "room", json!({})).await, ["private"]);
}

#[tokio::test]
async fn deleting_a_subject_erases_all_of_its_conversations_and_no_other() {
    let mut gateway = Gateway::start(&[]).await;
    let names: Vec<String> = (0..260).map(|index| format!("c{index}")).collect();
    for chunk in names.chunks(52) {
        futures::future::join_all(chunk.iter().map(|name| post_message(&gateway, "ada", name, "text"))).await;
    }
    post_message(&gateway, "bob", "c0", "kept").await;
    let client = Peer::client(&gateway, "conversation=c0").await;
    let response = fetch_json(build_service_request(&gateway, "DELETE", "/subjects/ada")).await;
    assert_eq!(response, json!({"deletedConversations": 260}));
    client.wait_for_error("SESSION_ENDED").await;
    assert_eq!(list_names(&gateway, json!({})).await, [""; 0]);
    gateway.restart().await;
    assert_eq!(request_error(gateway.http("GET", "/conversations/c7", &json!({}))).await, "404 conversation_not_found");
    assert_eq!(read_texts(&gateway, "c0", json!({"sub": "bob"})).await, ["kept"]);
}
