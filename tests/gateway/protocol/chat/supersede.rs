use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

#[tokio::test]
async fn an_edit_replaces_turns_in_history_rest_and_a_plain_workers_context() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (agent, mut runs) = (worker.session(0).await, Vec::new());
    for prompt in ["one", "two", "three"] {
        runs.push(client.send_turn(empty_object(), prompt).await);
        agent.answer_turn(runs.last().unwrap(), &prompt.to_uppercase()).await;
    }
    let earlier_reader = connect_chat_client(&gateway, "compact").await;
    earlier_reader.wait_for_frame("RUN_FINISHED", 3).await;

    let edit = client.send_turn(json!({"base": runs[0]["run_id"], "supersedes": runs[1]["run_id"]}), "edited").await;
    agent.wait_for_error("SESSION_ENDED").await;
    let successor = worker.session(1).await;
    assert_eq!(
        summarize_messages(&successor.capabilities()["conversation"]["messages"]),
        ["user: one", "assistant: ONE"]
    );
    successor.answer_turn(&edit, "EDITED").await;
    assert_eq!((agent.text("USER"), successor.text("USER")), ("onetwothree".into(), "edited".into()));

    assert_eq!(read_transcript(&gateway).await, ["user: one", "assistant: ONE", "user: edited", "assistant: EDITED"]);
    let first_answer_id = client.frames_of_type("MESSAGE_END")[0]["payload"]["message_id"].clone();
    let after = format!("after:{}", first_answer_id.as_str().unwrap());
    for (history, text, run_count) in
        [("compact", "ONEEDITED", 2), (&after, "TWOTHREEEDITED", 4), ("all", "ONETWOTHREEEDITED", 4)]
    {
        let reader = connect_chat_client(&gateway, history).await;
        reader.wait_for_frame("RUN_FINISHED", run_count).await;
        assert_eq!(reader.text("AGENT"), text);
    }
    assert_eq!(read_events(&gateway, &runs[1], "").await.last().unwrap()["result"]["summary"], "TWO");
    assert_full_replay(&earlier_reader).await;
}

#[tokio::test]
async fn a_regeneration_cancels_the_open_run_that_it_supersedes() {
    let gateway = Gateway::start(&["--max-concurrent-runs", "1"]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let mut run = client.send_turn(empty_object(), "prompt").await;
    for index in 0..3 {
        let agent = worker.session(index).await;
        agent.wait_for_frame("MESSAGE_END", 1).await;
        agent.start_message_with("AGENT", &["partial"], &run).await;
        agent.ping().await;
        run = client.send_turn(json!({"supersedes": run["run_id"]}), "prompt").await;
        assert_eq!(client.wait_for_frame("RUN_FINISHED", index + 1).await["payload"]["status"], "CANCELLED");
    }
    let agent = worker.session(3).await;
    agent.answer_turn(&run, "answer").await;
    assert_eq!(agent.capabilities()["conversation"]["messages"], json!([]));
    assert_eq!(read_transcript(&gateway).await, ["user: prompt", "assistant: answer"]);
    assert_eq!(read_history(&gateway, "compact", empty_object()).await.len(), 6);
}

#[tokio::test]
async fn an_earlier_open_run_survives_and_keeps_its_agent() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let agent = worker.session(0).await;
    let (earlier, replaced) =
        (client.send_turn(empty_object(), "earlier").await, client.send_turn(empty_object(), "replaced").await);
    agent.wait_for_frame("MESSAGE_END", 2).await;
    agent.send_message_in_run(&earlier, "AGENT", &["in the range"]).await;
    agent.ping().await;
    let edit = client.send_turn(json!({"supersedes": replaced["run_id"]}), "edited").await;
    agent.finish_run(&earlier);
    agent.answer_turn(&edit, "answer").await;

    client.send_turn(empty_object(), "next").await;
    let context = worker.session(1).await.capabilities()["conversation"]["messages"].clone();
    assert_eq!(
        summarize_messages(&context),
        ["user: earlier", "assistant: in the range", "user: edited", "assistant: answer"]
    );
}

#[tokio::test]
async fn a_message_id_can_be_superseded_and_an_unknown_id_is_ignored() {
    let gateway = Gateway::start(&[]).await;
    let client = connect_chat_client(&gateway, "compact").await;
    client.send_message("USER", &["kept"]).await;
    let id = client.send_message("USER", &["replaced"]).await;
    client.send_turn(json!({"supersedes": id}), "edited").await;
    client.send_turn(json!({"supersedes": "unknown"}), "next").await;
    assert_eq!(read_transcript(&gateway).await, ["user: kept", "user: edited", "user: next"]);
    let worker = Worker::connect(&gateway, "bot").await;
    let agent = worker.session(0).await;
    agent.wait_for_frame("MESSAGE_END", 3).await;
    assert_eq!(agent.text("USER"), "kepteditednext");
}

#[tokio::test]
async fn nobody_supersedes_another_subjects_messages() {
    let gateway = Gateway::start(&[]).await;
    let (ada, bob) = (connect_member(&gateway, "ada").await, connect_member(&gateway, "bob").await);
    let first = ada.send_turn(empty_object(), "ada 1").await;
    let second = bob.send_turn(empty_object(), "bob").await;
    let third = ada.send_turn(empty_object(), "ada 2").await;
    for (member, run) in [(&ada, &first), (&ada, &second), (&bob, &second), (&bob, &third)] {
        member.send_turn(json!({"supersedes": run["run_id"]}), "refused").await;
    }
    ada.send_turn(json!({"supersedes": third["run_id"]}), "ada 3").await;
    assert_eq!([ada.error_codes(), bob.error_codes()], [["UNAUTHORIZED"; 2]; 2]);
    let (_, transcript) = send_request(gateway.http("GET", "/conversations/c", &json!({"conversation": "c"}))).await;
    assert_eq!(summarize_messages(&transcript["messages"]), ["user: ada 1", "user: bob", "user: ada 3"]);
}

#[tokio::test]
async fn a_run_posted_by_another_subject_cannot_be_superseded() {
    let gateway = Gateway::start(&[]).await;
    let ada = connect_member(&gateway, "ada").await;
    let request = gateway.http("POST", "/runs", &json!({"sub": "bob", "conversation": "c"}));
    let (_, created) = send_request(request.json(&json!({"sessionId": "c", "prompt": "from bob"}))).await;
    ada.send_turn(json!({"supersedes": created["runId"].as_str().unwrap()}), "refused").await;
    assert_eq!(ada.error_codes(), ["UNAUTHORIZED"]);
}

#[tokio::test]
async fn a_built_in_agent_answers_an_edit_and_turns_survive_a_kill() {
    let mut gateway = Gateway::start(&[]).await;
    let client = connect_client(&gateway, "conversation=c", empty_object(), chat_hello()).await;
    let first = client.send_turn(empty_object(), "one").await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    let second = client.send_turn(json!({"base": first["run_id"]}), "two").await;
    client.wait_for_frame("RUN_FINISHED", 2).await;
    let edit = client.send_turn(json!({"base": first["run_id"], "supersedes": second["run_id"]}), "edited").await;
    client.wait_for_frame("RUN_FINISHED", 3).await;
    client.ping().await;
    client.wait_for_ack().await;
    let expected = ["user: one", "assistant: one", "user: edited", "assistant: edited"];
    assert_eq!(read_transcript(&gateway).await, expected);

    gateway.restart().await;
    assert_eq!(read_transcript(&gateway).await, expected);
    client.reconnect(&gateway).await;
    client.resume_handshake_with(chat_hello()).await;
    client.send_turn(json!({"base": second["run_id"]}), "refused").await;
    client.send_turn(json!({"base": edit["run_id"]}), "three").await;
    client.wait_for_frame("RUN_FINISHED", 4).await;
    assert_eq!(
        (client.error_codes(), client.text("AGENT")),
        (vec!["BASE_UNAVAILABLE".into()], "onetwoeditedthree".into())
    );
}
