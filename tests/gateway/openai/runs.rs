//! The model's requests, and the effect of cancels, disconnects and restarts on its answer.

use super::*;

async fn get_last_message(gateway: &Gateway) -> Value {
    let answer = gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap();
    answer.json::<Value>().await.unwrap()["messages"].as_array().unwrap().last().unwrap().clone()
}

/// Returns a client that has sent a prompt and received the answer's first part.
async fn start_partial_answer(fixture: &ModelFixture) -> Peer {
    let client = Peer::client(&fixture.gateway, "conversation=c").await;
    client.send_message("USER", &["hello"]).await;
    client.wait_for_frame("MESSAGE_PART", 1).await;
    client
}

#[tokio::test]
async fn requests_have_alternating_turns_also_after_a_restart() {
    let mut fixture =
        ModelFixture::start(vec![send_text("one"), send_raw(DONE)], &["--openai-system", "Be brief."]).await;
    let client = Peer::client(&fixture.gateway, "").await;
    send_prompt(&client, "first").await.assert_finished("one");
    fixture.mock.set_script(vec![Step::Status("401 Unauthorized".into())]);
    send_prompt(&client, "second").await.assert_failed("", UNAVAILABLE);
    send_prompt(&client, "third").await;
    fixture.gateway.restart().await;
    client.resume(&fixture.gateway).await;
    send_prompt(&client, "fourth").await;

    let requests = fixture.mock.requests();
    assert!(requests[0].head.starts_with("POST /v1/chat/completions "));
    assert_eq!((&requests[0].body["model"], &requests[0].body["stream"]), (&json!("small"), &json!(true)));
    assert_eq!(
        list_turns(&requests[2]),
        ["system: Be brief.", "user: first", "assistant: one", "user: second\n\nthird"]
    );
    assert_eq!(list_turns(&requests[3])[1..], ["user: first", "assistant: one", "user: second\n\nthird\n\nfourth"]);
}

#[tokio::test]
async fn the_oldest_turns_are_omitted_past_max_history() {
    let fixture = ModelFixture::start(vec![send_text("yes"), send_raw(DONE)], &["--openai-max-history", "10B"]).await;
    let client = Peer::client(&fixture.gateway, "").await;
    for prompt in ["one", "two", "a prompt that is longer than the limit"] {
        send_prompt(&client, prompt).await;
    }
    let expected = ["user: two", "assistant: yes", "user: a prompt that is longer than the limit"];
    assert_eq!(list_turns(&fixture.mock.requests()[2]), expected);
}

#[tokio::test]
async fn a_request_over_the_context_limit_is_repeated_with_less_history() {
    let fixture = ModelFixture::start(vec![Step::ContextLimit(3), send_text("yes"), send_raw(DONE)], &[]).await;
    let client = Peer::client(&fixture.gateway, "").await;
    for prompt in ["one", "two", "six"] {
        send_prompt(&client, prompt).await.assert_finished("yes");
    }
    assert_eq!(list_turns(&fixture.mock.requests()[3]), ["user: two", "assistant: yes", "user: six"]);

    fixture.mock.set_script(vec![Step::ContextLimit(0)]);
    send_prompt(&client, "ten").await.assert_rejected("", UNAVAILABLE);
    let lengths: Vec<_> = fixture.mock.requests()[4..].iter().map(|request| list_turns(request).len()).collect();
    assert_eq!(lengths, [7, 3, 1]);
}

#[tokio::test]
async fn a_cancel_aborts_the_request_and_keeps_the_partial_text_in_the_history() {
    let fixture = ModelFixture::start(vec![send_text("so far"), Step::Hang], &[]).await;
    let client = start_partial_answer(&fixture).await;
    let run = client.wait_for_frame("RUN_STARTED", 1).await;
    client.send("SYSTEM", "RUN_CANCEL", json!({"run_id": run["run_id"]}));
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await["payload"]["status"], "CANCELLED");
    fixture.mock.wait_for_disconnect().await;

    fixture.mock.set_script(vec![send_text("next"), send_raw(DONE)]);
    send_prompt(&client, "again").await.assert_finished("next");
    assert_eq!(list_turns(&fixture.mock.requests()[1]), ["user: hello", "assistant: so far", "user: again"]);
}

#[tokio::test]
async fn the_answer_continues_while_the_client_is_disconnected() {
    let fixture =
        ModelFixture::start(vec![send_text("so far"), Step::Pause, send_text(", and on"), send_raw(DONE)], &[]).await;
    let client = start_partial_answer(&fixture).await;
    client.socket().drop_connection();
    fixture.mock.resume_script();
    let is_complete = async || (get_last_message(&fixture.gateway).await["text"] == "so far, and on").then_some(());
    wait_until(|| "the rest of the answer".into(), is_complete).await;
    client.resume(&fixture.gateway).await;
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await["payload"]["status"], "OK");
    assert_eq!((&*client.text("AGENT"), fixture.mock.requests().len()), ("so far, and on", 1));
}

#[tokio::test]
async fn a_failure_or_a_restart_keeps_the_text_as_interrupted() {
    for code in ["MODEL_FAILED", "AGENT_LOST"] {
        let mut fixture = ModelFixture::start(vec![send_text("so far"), Step::Pause, Step::Disconnect], &[]).await;
        let client = start_partial_answer(&fixture).await;
        if code == "AGENT_LOST" {
            fixture.gateway.restart().await;
            client.resume(&fixture.gateway).await;
        }
        fixture.mock.resume_script();
        assert_eq!(client.wait_for_frame("RUN_ERROR", 1).await["payload"]["code"], code);
        let message = get_last_message(&fixture.gateway).await;
        assert_eq!((&message["text"], &message["interrupted"]), (&json!("so far"), &json!(true)));
        assert_eq!(fixture.mock.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_server_that_disconnects_before_responding_is_unavailable() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1?key=SECRET", listener.local_addr().unwrap());
    let gateway = Gateway::start(&["--openai-url", &url, "--openai-model", "small"]).await;
    let client = Peer::client(&gateway, "").await;
    let drop_connections = async {
        for _ in 0..MAX_ATTEMPTS {
            drop(listener.accept().await);
        }
    };
    let (outcome, ()) = tokio::join!(send_prompt(&client, "hello"), drop_connections);
    outcome.assert_failed("", UNAVAILABLE);
    let log = gateway.output();
    assert!(log.contains("cannot reach the upstream server") && !log.contains("SECRET"), "{log}");
}
