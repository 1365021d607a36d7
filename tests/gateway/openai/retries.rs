//! Retries of requests that fail before the response stream begins.

use super::*;

async fn start_fixture() -> (ModelFixture, Peer) {
    let fixture = ModelFixture::start(vec![send_text("ok"), send_raw(DONE)], &[]).await;
    let client = Peer::client(&fixture.gateway, "").await;
    (fixture, client)
}

#[tokio::test]
async fn transient_statuses_are_retried_with_the_same_body() {
    let (fixture, client) = start_fixture().await;
    for status in ["429 Too Many Requests", "500 Internal Server Error", "529 Overloaded"] {
        fixture.mock.queue_script(vec![Step::Status(status.into())]);
    }
    send_prompt(&client, "hello").await.assert_finished("ok");
    let turns: Vec<_> = fixture.mock.requests().iter().map(list_turns).collect();
    assert_eq!(turns, [["user: hello"]; MAX_ATTEMPTS]);
}

#[tokio::test]
async fn retries_are_bounded_and_other_statuses_get_none() {
    let (fixture, _) = start_fixture().await;
    for (status, expected_count) in [("503 Busy", MAX_ATTEMPTS), ("429 Wait\r\nretry-after: 3600", 1), ("404 None", 1)]
    {
        let request_count = fixture.mock.requests().len();
        fixture.run_script(vec![Step::Status(status.into())]).await.assert_failed("", UNAVAILABLE);
        assert_eq!(fixture.mock.requests().len() - request_count, expected_count, "{status}");
    }
}

#[tokio::test]
async fn a_retry_waits_for_retry_after() {
    let (fixture, client) = start_fixture().await;
    fixture.mock.queue_script(vec![Step::Status("429 Wait\r\nretry-after: 1".into())]);
    send_prompt(&client, "hello").await.assert_finished("ok");
    let requests = fixture.mock.requests();
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_cancel_ends_the_wait_for_a_retry() {
    let (fixture, client) = start_fixture().await;
    // Longer than `TEST_TIMEOUT`.
    fixture.mock.queue_script(vec![Step::Status("503 Busy\r\nretry-after: 50".into())]);
    client.send_message("USER", &["first"]).await;
    wait_until(|| "the retry delay".into(), async || fixture.gateway.output().contains("retrying").then_some(())).await;
    let run = client.wait_for_frame("RUN_STARTED", 1).await;
    client.send("SYSTEM", "RUN_CANCEL", json!({"run_id": run["run_id"]}));
    client.wait_for_frame("RUN_FINISHED", 1).await;
    send_prompt(&client, "second").await.assert_finished("ok");
    assert_eq!((fixture.mock.requests().len(), fixture.mock.last_turns()), (2, vec!["user: first\n\nsecond".into()]));
}

#[tokio::test]
async fn a_429_for_a_request_that_is_too_large_gets_less_history() {
    let (fixture, client) = start_fixture().await;
    for prompt in ["one", "two"] {
        send_prompt(&client, prompt).await;
    }
    let body = json!({"error": {"message": "Request too large for gpt-4o on tokens per min (TPM)"}});
    fixture.mock.queue_script(vec![Step::Status("429 Wait\r\nretry-after: 50".into()), send_raw(body.to_string())]);
    send_prompt(&client, "six").await.assert_finished("ok");
    assert_eq!(fixture.mock.last_turns(), ["user: two", "assistant: ok", "user: six"]);
}

#[tokio::test]
async fn a_prompt_that_causes_an_ambiguous_error_does_not_fail_later_prompts() {
    let (fixture, _) = start_fixture().await;
    let failures = [
        (Step::Status("403 Forbidden".into()), 1, UNAVAILABLE),
        (Step::Status("451 Unavailable For Legal Reasons".into()), 1, UNAVAILABLE),
        (Step::Status("500 Internal Server Error".into()), MAX_ATTEMPTS, UNAVAILABLE),
        (send_raw("data: {\"error\":{\"code\":400}}\n\n"), 1, "the model failed while answering"),
    ];
    for (failure, attempt_count, expected_message) in failures {
        let fail_request = || (0..attempt_count).for_each(|_| fixture.mock.queue_script(vec![failure.clone()]));
        let client = Peer::client(&fixture.gateway, "").await;
        send_prompt(&client, "one").await.assert_finished("ok");
        // Without an unanswered prompt, the error costs no history.
        fail_request();
        send_prompt(&client, "bad").await.assert_failed("", expected_message);
        fail_request();
        send_prompt(&client, "two").await.assert_finished("ok");
        assert_eq!(fixture.mock.last_turns(), ["user: one", "assistant: ok", "user: two"]);
    }
}
