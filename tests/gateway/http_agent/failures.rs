//! Errors, stalls and retries.

use super::*;

const UNAVAILABLE: &str = "the agent is not available";

#[tokio::test]
async fn only_a_request_that_was_not_executed_is_retried() {
    let fixture = RouteFixture::start_default().await;
    let page = fixture.open_page().await;
    for status in ["429 Too Many Requests", "503 Unavailable\r\nretry-after: 0"] {
        fixture.route.queue_script(vec![Step::Status(status.into())]);
        page.run_prompt("hi").await.assert_finished();
    }
    assert_eq!(fixture.route.requests().len(), 4);
    let statuses = ["500 Error", "502 Bad Gateway", "503 Unavailable", "504 Timeout", "307 Moved\r\nlocation: /other"];
    for status in statuses {
        fixture.route.queue_script(vec![Step::Status(status.into()), send_raw("SECRET")]);
        let run = page.run_prompt("hi").await;
        run.assert_failed(UNAVAILABLE);
        assert_eq!(run.frames.len(), 1);
    }
    assert_eq!(fixture.route.requests().len(), 4 + statuses.len());
}

#[tokio::test]
async fn a_connection_that_closes_before_its_response_is_not_retried() {
    let fixture = RouteFixture::start_default().await;
    fixture.route.queue_script(vec![Step::CloseWithoutResponse]);
    fixture.open_page().await.run_prompt("hi").await.assert_failed(UNAVAILABLE);
    assert_eq!(fixture.route.requests().len(), 1);
}

#[tokio::test]
async fn a_4xx_body_reaches_the_page_without_the_key() {
    // The test's gateway has this variable, so it stands in for a key.
    let fixture = RouteFixture::start("ai-sdk", vec![], "key_env = 'HAIP_JWT_SECRET'", &[]).await;
    let page = fixture.open_page().await;
    let body = send_raw(format!("Upgrade your Plan ({SECRET})"));
    fixture.route.set_script(vec![Step::Status("402 Payment Required".into()), body.clone()]);
    let run = page.run_prompt("hi").await;
    run.assert_failed("the agent rejected the request with HTTP status 402");
    let expected = json!({"protocol": "ai-sdk", "http_status": 402, "data": "Upgrade your Plan ([redacted])"});
    assert_eq!(run.list_payloads("EVENT"), [expected]);
    assert_eq!(fixture.route.last_request().get_header("authorization"), Some(&*format!("Bearer {SECRET}")));

    fixture.route.set_script(vec![Step::Status("401 Unauthorized".into()), body]);
    let run = page.run_prompt("hi").await;
    run.assert_failed(UNAVAILABLE);
    assert_eq!(run.frames.len(), 1);
    assert!(!fixture.gateway.output().contains("Upgrade"));
}

#[tokio::test]
async fn an_error_event_passes_through_and_fails_the_run() {
    let errors = [
        ("ai-sdk", json!({"type": "error", "errorText": "quota exceeded"})),
        ("ag-ui", json!({"type": "RUN_ERROR", "message": "quota exceeded", "code": "q"})),
    ];
    for (protocol, error) in errors {
        let fixture = RouteFixture::start(protocol, vec![send_event(error.clone()), send_raw(DONE)], "", &[]).await;
        let run = fixture.open_page().await.run_prompt("hi").await;
        run.assert_failed("quota exceeded");
        assert_eq!(run.decode_events(), [error]);
    }
}

#[tokio::test]
async fn a_response_that_is_not_an_event_stream_is_named_in_the_log() {
    let fixture = RouteFixture::start("ai-sdk", vec![send_raw("plain text\n")], "", &[]).await;
    fixture.open_page().await.run_prompt("hi").await.assert_failed("the agent failed while answering");
    assert!(fixture.gateway.output().contains("no server-sent event"), "{}", fixture.gateway.output());
}

#[tokio::test]
async fn a_stream_must_end_with_finish_or_done() {
    let fixture = RouteFixture::start("ai-sdk", vec![], "stall_timeout = '1s'", &[]).await;
    let page = fixture.open_page().await;
    let cases = [
        (vec![send_raw(DONE)], None),
        (vec![send_event(json!({"type": "finish"}))], None),
        (vec![send_event(json!({"type": "abort"})), Step::Disconnect], None),
        (vec![], Some("the agent's answer was cut off")),
        (vec![send_raw("data: {\"type\":\"text-de"), Step::Disconnect], Some("the agent's answer was cut off")),
        (vec![send_raw("data: <html>\n\n"), send_raw(DONE)], Some("the agent failed while answering")),
        (vec![Step::Hang], Some("the agent stopped responding")),
    ];
    for (end, expected_error) in cases.clone() {
        fixture.route.set_script([vec![send_text_delta("so far")], end].concat());
        let run = page.run_prompt("hi").await;
        expected_error.map_or_else(|| run.assert_finished(), |message| run.assert_failed(message));
        assert_eq!(run.decode_events()[0]["delta"], "so far");
    }
    assert_eq!(fixture.route.requests().len(), cases.len());
}
