//! The model's messages for an AI SDK or AG-UI page.

use super::*;
use crate::http_agent::page::*;

const IMAGE_URL: &str = "data:image/png;base64,iVBORw0KGgo=";

async fn open_page(protocol: &'static str) -> (ModelFixture, Page) {
    let fixture = ModelFixture::start(vec![send_text("ok"), send_raw(DONE)], &[]).await;
    let page = Page::open_with_query(&fixture.gateway, protocol, json!({}), "").await;
    (fixture, page)
}

fn build_file_message(id: &str, media_type: &str) -> Value {
    let file = json!({"type": "file", "mediaType": media_type, "filename": "report", "url": IMAGE_URL});
    json!({"id": id, "role": "user", "parts": [file]})
}

fn build_tool_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

#[tokio::test]
async fn a_tool_call_reaches_the_page_and_its_result_reaches_the_model() {
    let (fixture, page) = open_page("ai-sdk").await;
    let call = merge_json(build_tool_call("upstream", "locate", "{\"exact\":true}"), &json!({"index": 0}));
    fixture.mock.queue_script(vec![send_delta(json!({"tool_calls": [call]})), send_raw(DONE)]);
    let run = page.run_turn(None, Some(""), json!([build_file_message("1", "image/png")])).await;
    run.assert_finished();
    let call_id = run.list_payloads("TOOL_CALL")[0]["call_id"].as_str().unwrap().to_owned();
    assert_eq!(run.list_payloads("EVENT"), [json!({"call_id": call_id})]);

    let parts = json!([
        {"type": "step-start"},
        {"type": "reasoning", "text": "hmm"},
        {"type": "text", "text": "Checking."},
        {"type": "tool-locate", "toolCallId": call_id, "state": "output-available", "input": {"exact": true}, "output": {"x": 1}},
        {"type": "tool-locate", "toolCallId": "unanswered", "state": "input-available", "input": {}},
        {"type": "step-start"},
        {"type": "dynamic-tool", "toolName": "pay", "toolCallId": "2", "state": "output-error", "errorText": "declined"},
    ]);
    let answer = json!({"id": "2", "role": "assistant", "parts": parts});
    page.run_turn(Some(&run.run_id), None, json!([[0, 1], answer])).await.assert_finished();
    let expected = json!([
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE_URL}}]},
        {"role": "assistant", "content": "Checking.", "tool_calls": [build_tool_call(&call_id, "locate", "{\"exact\":true}")]},
        {"role": "tool", "tool_call_id": call_id, "content": "{\"x\":1}"},
        {"role": "assistant", "content": null, "tool_calls": [build_tool_call("2", "pay", "{}")]},
        {"role": "tool", "tool_call_id": "2", "content": "declined"},
    ]);
    assert_eq!(fixture.mock.last_request().body["messages"], expected);
}

#[tokio::test]
async fn ag_ui_messages_are_converted_and_cannot_set_the_system_prompt() {
    let (fixture, page) = open_page("ag-ui").await;
    let image = json!({"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": "iVBORw0KGgo="}});
    let calls = [build_tool_call("a", "locate", "{}"), build_tool_call("unanswered", "locate", "{}")];
    let messages = json!([
        {"id": "0", "role": "system", "content": "Be brief."},
        {"id": "1", "role": "user", "content": [{"type": "text", "text": "where?"}, image]},
        {"id": "2", "role": "reasoning", "content": "hmm"},
        {"id": "3", "role": "assistant", "toolCalls": calls},
        {"id": "4", "role": "user", "content": "well?"},
        {"id": "5", "role": "tool", "toolCallId": "a", "content": "Oslo"},
    ]);
    page.run_turn(None, None, messages).await.assert_finished();
    let expected = json!([
        {"role": "user", "content": [{"type": "text", "text": "Be brief.\n\nwhere?"}, {"type": "image_url", "image_url": {"url": IMAGE_URL}}]},
        {"role": "assistant", "content": null, "tool_calls": [calls[0]]},
        {"role": "tool", "tool_call_id": "a", "content": "Oslo"},
        {"role": "user", "content": "well?"},
    ]);
    assert_eq!(fixture.mock.last_request().body["messages"], expected);
}

#[tokio::test]
async fn a_rejected_file_or_image_does_not_fail_later_turns() {
    let (fixture, page) = open_page("ai-sdk").await;
    fixture.mock.set_script(vec![Step::RejectText("image_url"), send_text("ok"), send_raw(DONE)]);
    let earlier = [build_ui_message("1", "user", "one"), build_ui_message("2", "assistant", "ok")];
    let pdf = page
        .run_turn(None, Some(""), json!([earlier[0], earlier[1], build_file_message("3", "application/pdf")]))
        .await;
    assert_eq!(pdf.outcome()["message"], "the model agent accepts only images as files, and cannot read \"report\"");
    assert!(fixture.mock.requests().is_empty());
    let image = page.run_turn(Some(&pdf.run_id), Some(""), json!([[0, 3], build_file_message("4", "image/png")])).await;
    assert_eq!(image.outcome()["code"], "MODEL_FAILED");

    let request_count = fixture.mock.requests().len();
    let items = json!([[0, 4], build_ui_message("5", "user", "two")]);
    page.run_turn(Some(&image.run_id), Some("two"), items).await.assert_finished();
    assert_eq!(fixture.mock.last_turns(), ["user: one", "assistant: ok", "user: two"]);
    assert_eq!(fixture.mock.requests().len(), request_count + 1);
}

#[tokio::test]
async fn an_earlier_image_that_the_model_rejects_is_omitted() {
    let (fixture, page) = open_page("ai-sdk").await;
    fixture.mock.set_script(vec![Step::RejectText("image_url"), send_text("ok"), send_raw(DONE)]);
    let items = json!([build_file_message("1", "image/png"), build_ui_message("2", "user", "two")]);
    page.run_turn(None, Some("two"), items).await.assert_finished();
    assert_eq!(fixture.mock.last_turns(), ["user: two"]);
}
