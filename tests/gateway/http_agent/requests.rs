//! What a route receives.

use super::*;

#[tokio::test]
async fn the_body_is_rebuilt_byte_for_byte_after_a_restart() {
    let mut fixture = RouteFixture::start_default().await;
    let page = fixture.open_page().await;
    let first = r#"{"role":"user","id":"1","n":[1.0,1e400,12345678901234567890123],"parts":[{"text":"\ud83d"}]}"#;
    let format_body = |list: &str| format!(r#"{{"z":{{"messages":null}},"messages":{list},"a":0.10}}"#);
    let format_request =
        |items: &str| format!(r#"{{"protocol":"ai-sdk","body":{},"messages":{items}}}"#, format_body("null"));
    let base = page.send_raw_turn(None, Some("one"), &format_request(&format!("[{first}]"))).await;
    page.wait_for_run(&base).await.assert_finished();
    assert_eq!(fixture.route.last_request().raw_body, format_body(&format!("[{first}]")));

    fixture.gateway.restart().await;
    let page = fixture.open_page().await;
    let continuation = page.send_raw_turn(Some(&base), None, &format_request(r#"[[0,1],{"id":"2"}]"#)).await;
    page.wait_for_run(&continuation).await.assert_finished();
    assert_eq!(fixture.route.last_request().raw_body, format_body(&format!(r#"[{first},{{"id":"2"}}]"#)));
    assert_eq!(fixture.route.requests().len(), 2);
}

#[tokio::test]
async fn a_plain_prompt_follows_the_pages_list_and_the_later_messages() {
    let fixture = RouteFixture::start_default().await;
    let imported = [build_ui_message("0", "assistant", "welcome"), build_ui_message("1", "user", "from the page")];
    fixture.open_page().await.run_turn(None, Some("from the page"), json!(imported)).await.assert_finished();
    let client = fixture.connect_plain_client().await;
    client.send_message("USER", &["second"]).await;
    client.wait_for_frame("RUN_FINISHED", 2).await;
    let id = client.send_message("USER", &["third"]).await;
    client.wait_for_frame("RUN_FINISHED", 3).await;

    let request = fixture.route.last_request();
    assert_eq!(list_texts(&request), ["welcome", "from the page", "hello", "second", "hello", "third"]);
    assert_eq!(request.body["messages"][5], build_ui_message(&id, "user", "third"));
    assert_eq!((&request.body["id"], &request.body["trigger"]), (&json!("c"), &json!("submit-message")));
}

#[tokio::test]
async fn a_queued_plain_prompt_gets_the_earlier_answer_and_no_later_prompt() {
    let fixture = RouteFixture::start_default().await;
    fixture.route.queue_script([vec![Step::Pause], build_answer("answer 1")].concat());
    let client = fixture.connect_plain_client().await;
    for text in ["one", "two", "three"] {
        client.send_message("USER", &[text]).await;
    }
    client.send("SYSTEM", "PING", json!({}));
    client.wait_for_frame("PONG", 1).await;
    fixture.route.resume_script();
    client.wait_for_frame("RUN_FINISHED", 3).await;
    assert_eq!(list_texts(&fixture.route.requests()[1]), ["one", "answer 1", "two"]);
}

#[tokio::test]
async fn a_plain_prompt_becomes_an_ag_ui_input() {
    let fixture = RouteFixture::start("ag-ui", vec![send_event(json!({"type": "RUN_FINISHED"}))], "", &[]).await;
    let client = fixture.connect_plain_client().await;
    let id = client.send_message("USER", &["say \"hi\""]).await;
    let run_id = client.wait_for_frame("RUN_FINISHED", 1).await["run_id"].clone();
    let messages = json!([{"id": id, "role": "user", "content": "say \"hi\""}]);
    let expected = json!({"threadId": "c", "runId": run_id, "state": {}, "messages": messages, "tools": [], "context": [], "forwardedProps": {}});
    assert_eq!(fixture.route.last_request().body, expected);
}

#[tokio::test]
async fn an_invalid_request_fails_its_run_and_is_not_posted() {
    let fixture = RouteFixture::start_default().await;
    let page = fixture.open_page().await;
    let invalid = page.run_turn(None, Some("hi"), json!([[0, 3]])).await;
    assert_eq!(invalid.outcome()["code"], "PROTOCOL_VIOLATION");
    let dependent = page.run_turn(Some(&invalid.run_id), Some("hi"), json!([])).await;
    assert_eq!(dependent.outcome()["code"], "BASE_UNAVAILABLE");
    let ag_ui_page = Page::open(&fixture.gateway, "ag-ui", json!({})).await;
    ag_ui_page.run_prompt("hi").await.assert_failed("the request's protocol is ag-ui, but the agent's is ai-sdk");
    assert!(fixture.route.requests().is_empty());
    page.run_prompt("hi").await.assert_finished();
}

#[tokio::test]
async fn a_crash_repeats_no_request_and_loses_no_queued_turn() {
    let mut fixture = RouteFixture::start_default().await;
    fixture.route.queue_script(vec![Step::Hang]);
    let page = fixture.open_page().await;
    let (first, second) = (page.send_prompt("first").await, page.send_prompt("second").await);
    page.peer.wait_until("the ack", |state| (state.acked == state.sent.len()).then_some(())).await;
    wait_until(|| "a request".into(), async || fixture.route.requests().pop()).await;
    fixture.gateway.restart().await;

    let page = fixture.open_page().await;
    assert_eq!(page.wait_for_run(&first).await.outcome()["code"], "AGENT_LOST");
    page.wait_for_run(&second).await.assert_finished();
    assert_eq!(fixture.route.requests().iter().map(list_texts).collect::<Vec<_>>(), [["first"], ["second"]]);
}
