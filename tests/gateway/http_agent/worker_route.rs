//! `GET /haip/agent/request`.

use super::*;

#[tokio::test]
async fn only_the_conversations_worker_reads_a_rebuilt_request() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", json!({"capabilities": {"extensions": ["chat"]}})).await;
    let page = Page::open(&gateway, "ai-sdk", json!({})).await;
    let messages = [build_ui_message("1", "user", "one"), build_ui_message("2", "user", "two")];
    let first = page.send_turn(None, Some("one"), json!([messages[0]])).await;
    let custom = json!({"protocol": "ai-sdk", "body": {"message": "two"}, "messages": [[0, 1], messages[1]]});
    let second = page.send_raw_turn(Some(&first), Some("two"), &custom.to_string()).await;
    let invalid = page.send_raw_turn(None, None, "{}").await;
    let dependent = page.send_turn(Some(&invalid), None, json!([])).await;
    let agent = worker.session(0).await;
    agent.wait_for_frame("MESSAGE_END", 6).await;

    let session = agent.state().session.clone();
    let get_request = async |claims: &Value, session: &str, run_id: &str| {
        let path = format!("/haip/agent/request?session={session}&run={run_id}");
        let response = gateway.http("GET", &path, claims).send().await.unwrap();
        (response.status().as_u16(), response.json::<Value>().await.unwrap())
    };
    let fleet = json!({"sub": "fleet", "role": "agent"});
    let expected = json!({"protocol": "ai-sdk", "body": {"id": "c", "messages": [messages[0]]}, "subjects": ["ada"]});
    assert_eq!(get_request(&fleet, &session, &first).await, (200, expected));
    let expected =
        json!({"protocol": "ai-sdk", "body": {"message": "two"}, "messages": messages, "subjects": ["ada", "ada"]});
    assert_eq!(get_request(&fleet, &session, &second).await, (200, expected));

    let refusals = [
        (json!({"sub": "fleet"}), &*session, &*first, 401),
        (json!({"sub": "other", "role": "agent"}), &session, &first, 404),
        (merge_json(fleet.clone(), &json!({"agents": ["other"]})), &session, &first, 404),
        (fleet.clone(), "unknown", &first, 404),
        (fleet.clone(), &session, "unknown", 404),
        (fleet.clone(), &session, &invalid, 400),
        (fleet.clone(), &session, &dependent, 410),
    ];
    for (claims, session, run_id, expected_status) in refusals {
        assert_eq!(get_request(&claims, session, run_id).await.0, expected_status, "{claims} {session} {run_id}");
    }
}
