//! `POST /conversations/NAME/messages`.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

fn build_post(gateway: &Gateway, body: &Value) -> reqwest::RequestBuilder {
    build_service_request(gateway, "POST", "/conversations/c/messages?subject=ada").json(body)
}

#[tokio::test]
async fn message_is_stored_once_and_delivered_live_without_a_run() {
    let mut gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "conversation=c").await;
    let other = connect_client(&gateway, "conversation=c", json!({"sub": "bob"}), json!({})).await;
    let message = json!({"id": "job-1", "role": "assistant", "text": "done \"now\""});
    let responses = futures::future::join_all((0..4).map(|_| fetch_json(build_post(&gateway, &message)))).await;
    assert_eq!(responses.iter().map(|response| response["stored"].as_u64().unwrap()).sum::<u64>(), 1);
    fetch_json(build_post(&gateway, &json!({"id": "note", "role": "user", "text": "no prompt"}))).await;
    client.wait_for_frame("MESSAGE_END", 2).await;
    client.wait_for_idle().await;
    assert_eq!((client.text("AGENT"), client.text("USER")), ("done \"now\"".into(), "no prompt".into()));
    assert!(client.frames_of_type("RUN_STARTED").is_empty());
    other.wait_for_idle().await;
    assert!(other.data_frames().is_empty());

    gateway.restart().await;
    assert_eq!(fetch_json(build_post(&gateway, &message)).await, json!({"stored": 0, "duplicates": 1}));
    assert_eq!(read_texts(&gateway, "c", json!({})).await, ["done \"now\"", "no prompt"]);
}

#[tokio::test]
async fn list_imports_a_chat_that_the_agent_gets_as_context() {
    let gateway = Gateway::start(&[]).await;
    let messages = json!([
        {"id": "1", "role": "user", "text": "question"},
        {"id": "2", "role": "assistant", "text": "answer"},
        {"id": "1", "role": "user", "text": "repeated"},
    ]);
    let request = build_service_request(&gateway, "POST", "/conversations/c/messages?subject=ada&agent=bot");
    assert_eq!(fetch_json(request.json(&messages)).await, json!({"stored": 2, "duplicates": 1}));
    let worker = Worker::connect(&gateway, "bot").await;
    post_run(&gateway, json!({})).await;
    let context = worker.session(0).await.capabilities()["conversation"]["messages"].clone();
    assert_eq!(collect_field(&context, "text"), ["question", "answer"]);
    assert_eq!(collect_field(&context, "role"), ["user", "assistant"]);
}

#[tokio::test]
async fn invalid_list_stores_nothing() {
    let gateway = Gateway::start(&["--max-message-size", "10"]).await;
    let valid = json!({"id": "1", "role": "user", "text": "short"});
    for (overrides, expected) in [
        (json!({"id": ""}), "400 invalid_request"),
        (json!({"id": "x".repeat(129)}), "400 invalid_request"),
        (json!({"id": 2}), "400 invalid_request"),
        (json!({"role": "system"}), "400 invalid_request"),
        (json!({"text": null}), "400 invalid_request"),
        (json!({"id": "2", "text": "over ten bytes"}), "413 too_large"),
    ] {
        let body = json!([valid, merge_json(valid.clone(), &overrides)]);
        assert_eq!(request_error(build_post(&gateway, &body)).await, expected, "{overrides}");
    }
    for body in [json!([]), json!("text"), json!(vec![valid; 1001])] {
        assert_eq!(request_error(build_post(&gateway, &body)).await, "400 invalid_request");
    }
    assert_eq!(request_error(gateway.http("GET", "/conversations/c", &json!({}))).await, "404 conversation_not_found");
}
