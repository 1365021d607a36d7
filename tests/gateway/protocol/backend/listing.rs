//! `GET /conversations`.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

async fn wait_for_first_item(gateway: &Gateway, matches: impl Fn(&Value) -> bool) -> Value {
    let probe = async || {
        let page = fetch_json(gateway.http("GET", "/conversations", &json!({}))).await;
        Some(page["conversations"][0].clone()).filter(&matches)
    };
    wait_until(|| "the listing to change".into(), probe).await
}

#[tokio::test]
async fn pages_have_each_own_conversation_once_with_the_most_recent_first() {
    let gateway = Gateway::start(&[]).await;
    for (index, name) in ["a", "b", "c", "d", "b"].into_iter().enumerate() {
        post_message(&gateway, "ada", name, &format!("text-{index}")).await;
        // Activity is ordered by the millisecond.
        sleep(Duration::from_millis(2)).await;
    }
    post_message(&gateway, "bob", "e", "private").await;
    let first = fetch_json(gateway.http("GET", "/conversations?limit=2", &json!({}))).await;
    assert_eq!(collect_field(&first["conversations"], "name"), ["b", "d"]);
    assert_eq!(collect_field(&first["conversations"], "preview"), ["text-4", "text-3"]);
    assert_eq!(collect_field(&first["conversations"], "agent"), ["echo", "echo"]);
    humantime::parse_rfc3339(first["conversations"][0]["updatedAt"].as_str().unwrap()).unwrap();
    let path = format!("/conversations?limit=2&cursor={}", first["nextCursor"].as_str().unwrap());
    let second = fetch_json(gateway.http("GET", &path, &json!({}))).await;
    assert_eq!(collect_field(&second["conversations"], "name"), ["c", "a"]);
    assert!(second.get("nextCursor").is_none());

    assert_eq!(list_names(&gateway, json!({"sub": "bob"})).await, ["e"]);
    assert_eq!(fetch_json(gateway.http("GET", &path, &json!({"sub": "eve"}))).await, json!({"conversations": []}));
    for query in ["limit=0", "limit=1001", "limit=x", "cursor=x", "cursor=", "limit=1&limit=2"] {
        let request = gateway.http("GET", &format!("/conversations?{query}"), &json!({}));
        assert_eq!(request_error(request).await, "400 invalid_request", "{query}");
    }
}

#[tokio::test]
async fn token_for_a_shared_conversation_lists_only_that() {
    let gateway = Gateway::start(&[]).await;
    post_message(&gateway, "ada", "private", "text").await;
    let member = json!({"conversation": "room"});
    assert_eq!(list_names(&gateway, member.clone()).await, [""; 0]);
    let run = gateway.http("POST", "/runs", &member).json(&json!({"sessionId": "room", "prompt": "hi"}));
    assert_eq!(send_request(run).await.0, 202);
    assert_eq!(list_names(&gateway, member).await, ["room"]);
    assert_eq!(list_names(&gateway, json!({})).await, ["private"]);
}

#[tokio::test]
async fn item_has_the_active_run_and_the_start_of_the_newest_message() {
    let Fixture { mut gateway, agent, worker: _worker, client: _client } = Fixture::start(&[]).await;
    let run = post_run(&gateway, json!({"prompt": "question"})).await;
    let item = wait_for_first_item(&gateway, |item| item["preview"] == "question").await;
    assert_eq!((&item["agent"], &item["activeRun"]["runId"]), (&json!("bot"), &run["run_id"]));

    // The answer's start is sealed into a block long before its end.
    let parts: Vec<String> = ["\"😀".into()].into_iter().chain(large_texts(100)).collect();
    agent.wait_for_frame("MESSAGE_END", 1).await;
    agent.send_message_in_run(&run, "AGENT", &parts).await;
    agent.finish_run(&run);
    let item = wait_for_first_item(&gateway, |item| item.get("activeRun").is_none()).await;
    assert_eq!(item["preview"], format!("\"😀{}", "~".repeat(118)));
    agent.wait_for_ack().await;
    gateway.restart().await;
    wait_for_first_item(&gateway, |listed| listed["preview"] == item["preview"]).await;

    assert_eq!(send_request(gateway.http("DELETE", "/conversations/c", &json!({}))).await.0, 204);
    assert_eq!(list_names(&gateway, json!({})).await, [""; 0]);
    let _client = Peer::client(&gateway, "conversation=c").await;
    assert_eq!(wait_for_first_item(&gateway, |item| item["name"] == "c").await["preview"], "");
}
