//! What clients receive from a route's events.

use super::*;

#[tokio::test]
async fn ai_sdk_chunks_reach_a_page_unchanged_live_and_from_history() {
    let chunks = [
        json!({"type": "start", "messageId": "m"}),
        json!({"type": "reasoning-delta", "id": "r", "delta": "hmm"}),
        json!({"type": "text-start", "id": "t"}),
        json!({"type": "text-delta", "id": "t", "delta": "Let me "}),
        json!({"type": "data-progress", "data": 1, "transient": true}),
        json!({"type": "text-delta", "id": "t", "delta": "check.", "providerMetadata": {"a": {}}}),
        json!({"type": "text-end", "id": "t"}),
        json!({"type": "tool-input-available", "toolCallId": "1", "toolName": "weather", "input": {"city": "Oslo"}}),
        json!({"type": "tool-output-available", "toolCallId": "1", "output": 3}),
        json!({"type": "file", "url": "é".repeat(1 << 20)}),
        json!({"type": "unknown", "delta": {"id": 1}}),
        json!({"type": "finish"}),
        json!({"type": "data-after-finish"}),
    ];
    let script = chunks.iter().cloned().map(send_event).chain([send_raw(DONE)]).collect();
    let mut fixture = RouteFixture::start("ai-sdk", script, "", &[]).await;
    let client = fixture.connect_plain_client().await;
    let run = fixture.open_page().await.run_prompt("weather?").await;
    run.assert_finished();
    assert!(run.decode_events() == chunks);

    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!((client.text("USER"), client.text("AGENT")), ("weather?".into(), "Let me check.".into()));
    let (call, done) = (client.wait_for_frame("TOOL_CALL", 1).await, client.wait_for_frame("TOOL_DONE", 1).await);
    let call_id = &call["payload"]["call_id"];
    assert_eq!(call["payload"], json!({"call_id": call_id, "tool": "weather", "params": {"city": "Oslo"}}));
    assert_eq!(done["payload"], json!({"call_id": call_id, "status": "OK", "result": 3}));
    assert!(client.state().in_order.iter().all(|frame| frame.kind() != "EVENT"));

    fixture.gateway.restart().await;
    assert!(fixture.open_page().await.wait_for_run(&run.run_id).await.decode_events() == chunks);
}

#[tokio::test]
async fn ag_ui_events_reach_a_page_unchanged_and_an_interrupt_finishes_the_run() {
    let events = [
        json!({"type": "RUN_STARTED", "threadId": "c", "runId": "r"}),
        json!({"type": "STATE_SNAPSHOT", "snapshot": {"count": 1}}),
        json!({"type": "TEXT_MESSAGE_START", "messageId": "m"}),
        json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "a", "timestamp": 1}),
        json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "b", "timestamp": 2}),
        json!({"type": "TEXT_MESSAGE_END", "messageId": "m"}),
        json!({"type": "RUN_FINISHED", "outcome": {"type": "interrupt", "interrupts": [{"id": "i"}]}}),
    ];
    // The route leaves its stream open.
    let script = events.iter().cloned().map(send_event).chain([Step::Hang]).collect();
    let fixture = RouteFixture::start("ag-ui", script, "", &[]).await;
    let run = fixture.open_page().await.run_prompt("hi").await;
    run.assert_finished();
    assert_eq!(run.decode_events(), events);
    assert_eq!(run.list_payloads("EVENT")[0]["protocol"], "ag-ui");
    let transcript = fixture.gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap();
    let transcript: Value = transcript.json().await.unwrap();
    let texts: Vec<&Value> =
        transcript["messages"].as_array().unwrap().iter().map(|message| &message["text"]).collect();
    assert_eq!(texts, ["hi", "ab"]);
}

#[tokio::test]
async fn a_cancel_aborts_the_request() {
    let fixture = RouteFixture::start("ai-sdk", vec![send_text_delta("so far"), Step::Hang], "", &[]).await;
    let page = fixture.open_page().await;
    let run_id = page.send_prompt("hi").await;
    page.peer.wait_for_frame("MESSAGE_PART", 1).await;
    page.peer.send("SYSTEM", "RUN_CANCEL", json!({"run_id": run_id}));
    assert_eq!(page.wait_for_run(&run_id).await.outcome()["status"], "CANCELLED");
    fixture.route.wait_for_disconnect().await;
}
