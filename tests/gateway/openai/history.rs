//! Which earlier messages a request has, both from the agent's memory and from the store.

use super::*;

const CONTEXT: [&str; 2] = ["user: my order is 17", "assistant: noted"];

fn build_answer(text: &str) -> Vec<Step> {
    vec![send_text(text), send_raw(DONE)]
}

/// Returns a conversation that has the messages of `CONTEXT`.
async fn start_conversation() -> (ModelFixture, Peer) {
    let fixture = ModelFixture::start(build_answer("noted"), &[]).await;
    let client = Peer::client(&fixture.gateway, "conversation=c").await;
    send_prompt(&client, "my order is 17").await.assert_finished("noted");
    (fixture, client)
}

/// Asserts that the next prompt, "q", takes one request with `expected` as its turns, and that the prompt after a
/// restart has the same history.
async fn assert_next_turns(fixture: &mut ModelFixture, client: &Peer, expected: &[&str]) {
    fixture.mock.set_script(build_answer("a"));
    let request_count = fixture.mock.requests().len();
    send_prompt(client, "q").await.assert_finished("a");
    assert_eq!(fixture.mock.last_turns(), expected);

    fixture.gateway.restart().await;
    client.resume(&fixture.gateway).await;
    send_prompt(client, "q").await.assert_finished("a");
    assert_eq!(fixture.mock.last_turns(), [expected, &["assistant: a", "user: q"]].concat());
    assert_eq!(fixture.mock.requests().len(), request_count + 2);
}

#[tokio::test]
async fn blank_prompts_and_answers_are_omitted() {
    let (mut fixture, client) = start_conversation().await;
    fixture.mock.set_script(build_answer(" \n"));
    for prompt in ["", " \t", "still there?"] {
        send_prompt(&client, prompt).await.assert_finished(" \n");
    }
    assert_next_turns(&mut fixture, &client, &[CONTEXT[0], CONTEXT[1], "user: still there?\n\nq"]).await;
}

#[tokio::test]
async fn rejected_prompts_are_omitted_and_evict_nothing() {
    let (mut fixture, client) = start_conversation().await;
    let rejections = [
        vec![Step::Status("400 Bad Request".into())],
        vec![Step::Status("413 Content Too Large".into())],
        vec![Step::Status("429 Too Many Requests".into()), send_raw("Request too large for gpt-4o")],
        vec![Step::Status("403 Forbidden".into()), send_raw("Your input was flagged")],
    ];
    // Together they exceed the limit of the history.
    let paste = "x".repeat(100_000);
    for script in rejections {
        fixture.mock.set_script(script);
        send_prompt(&client, &paste).await.assert_rejected("", UNAVAILABLE);
    }
    fixture.mock.set_script(vec![send_raw("data: {\"error\":{\"code\":\"context_length_exceeded\"}}\n\n")]);
    send_prompt(&client, &paste).await.assert_rejected("", "the model failed while answering");
    assert_next_turns(&mut fixture, &client, &[CONTEXT[0], CONTEXT[1], "user: q"]).await;
}

#[tokio::test]
async fn a_filtered_answer_and_its_prompt_are_omitted_but_stay_visible_to_clients() {
    let (mut fixture, client) = start_conversation().await;
    fixture.mock.set_script(vec![send_text("half"), send_finish("content_filter")]);
    send_prompt(&client, "filtered").await.assert_rejected("half", "the model withheld the rest of its answer");
    assert_next_turns(&mut fixture, &client, &[CONTEXT[0], CONTEXT[1], "user: q"]).await;

    let response = fixture.gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap();
    let messages = response.json::<Value>().await.unwrap()["messages"].take();
    assert_eq!([&messages[2]["text"], &messages[3]["text"]], ["filtered", "half"]);
}

#[tokio::test]
async fn a_message_over_the_history_limit_evicts_nothing() {
    let (mut fixture, client) = start_conversation().await;
    fixture.mock.set_script(vec![Step::Status("401 Unauthorized".into())]);
    send_prompt(&client, &"x".repeat(300_000)).await.assert_failed("", UNAVAILABLE);
    assert_next_turns(&mut fixture, &client, &[CONTEXT[0], CONTEXT[1], "user: q"]).await;
}

#[tokio::test]
async fn an_unanswered_prompt_is_omitted_before_any_answered_one() {
    let (fixture, client) = start_conversation().await;
    fixture.mock.set_script(vec![Step::Status("401 Unauthorized".into())]);
    send_prompt(&client, "forbidden").await.assert_failed("", UNAVAILABLE);
    fixture.mock.set_script([vec![Step::RejectText("forbidden")], build_answer("a")].concat());
    for prompt in ["q1", "q2"] {
        send_prompt(&client, prompt).await.assert_finished("a");
    }
    assert_eq!(fixture.mock.last_turns(), [CONTEXT[0], CONTEXT[1], "user: q1", "assistant: a", "user: q2"]);
}

#[tokio::test]
async fn queued_and_cancelled_prompts_keep_their_stored_order() {
    let (mut fixture, client) = start_conversation().await;
    fixture.mock.queue_script([vec![Step::Pause], build_answer("a1")].concat());
    fixture.mock.queue_script(build_answer("a3"));
    client.send_message("USER", &["q1"]).await;
    let in_run = json!({"run_id": new_id()});
    client.send_with("SYSTEM", "RUN_STARTED", json!({}), &in_run, None);
    let message_id = client.start_message_with("USER", &["q2"], &in_run).await;
    client.send_with("USER", "MESSAGE_END", json!({"message_id": message_id}), &in_run, None);
    client.send_message("USER", &["q3"]).await;
    client.send("SYSTEM", "RUN_CANCEL", in_run);
    client.wait_for_frame("RUN_FINISHED", 2).await;
    fixture.mock.resume_script();
    client.wait_for_frame("RUN_FINISHED", 4).await;

    let expected = [CONTEXT[0], CONTEXT[1], "user: q1\n\nq2\n\nq3", "assistant: a1\n\na3", "user: q"];
    assert_next_turns(&mut fixture, &client, &expected).await;
}

#[tokio::test]
async fn idle_agents_past_their_share_of_memory_drop_their_history_and_load_it_for_the_next_prompt() {
    // The subject's share is 256 KiB, and the histories have 1 MB together.
    let flags = ["--max-memory=2MiB", "--max-text-size=64KiB", "--max-binary-size=64KiB"];
    let (fixture, mut clients) = (ModelFixture::start(build_answer("noted"), &flags).await, Vec::new());
    let list_prompts = |index: usize| ["a", "b", "c", "d"].map(|name| format!("{index}{}", name.repeat(21_000)));
    for index in 0..12 {
        let client = Peer::client(&fixture.gateway, "").await;
        for prompt in list_prompts(index) {
            send_prompt(&client, &prompt).await.assert_finished("noted");
        }
        clients.push(client);
    }
    let is_within_share = async || {
        let stats = fixture.gateway.http("GET", "/stats", &json!({"role": "admin"})).send().await.unwrap();
        let stats: Value = stats.json().await.unwrap();
        (stats["memory_bytes"]["conversations"].as_u64().unwrap() <= 256 << 10).then_some(())
    };
    wait_until(|| "the histories to be dropped".into(), is_within_share).await;
    for (index, client) in clients.iter().enumerate() {
        send_prompt(client, "q").await.assert_finished("noted");
        let turns =
            list_prompts(index).into_iter().flat_map(|prompt| [format!("user: {prompt}"), "assistant: noted".into()]);
        assert!(fixture.mock.last_turns() == turns.chain(["user: q".into()]).collect::<Vec<_>>(), "client {index}");
    }
}
