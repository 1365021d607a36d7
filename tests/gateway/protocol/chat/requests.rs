use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

#[tokio::test]
async fn a_request_reaches_only_peers_with_the_extension() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let (client, other) =
        (connect_chat_client(&gateway, "compact").await, connect_chat_client(&gateway, "compact").await);
    let plain = Peer::client(&gateway, QUERY).await;
    let run = client.send_turn(empty_object(), "one;").await;
    let agent = worker.session(0).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    agent.answer_turn(&run, "answer").await;
    for (peer, expected) in [(&other, "one;request one;"), (&plain, "one;")] {
        peer.wait_for_frame("RUN_FINISHED", 1).await;
        assert_eq!(peer.text("USER"), expected);
    }
    assert_eq!(agent.text("USER"), "one;request one;");
    assert_eq!(read_transcript(&gateway).await, ["user: one;", "assistant: answer"]);

    let late = connect_chat_client(&gateway, "compact").await;
    let request = late.wait_for_frame("MESSAGE_START", 2).await;
    assert_eq!((&request["payload"]["kind"], &request["payload"]["text"]), (&json!("request"), &json!("request one;")));
    assert!(!read_history(&gateway, "compact", empty_object()).await.concat().contains("request"));
}

#[tokio::test]
async fn a_late_worker_gets_the_whole_turn() {
    let gateway = Gateway::start(&[]).await;
    let client = connect_chat_client(&gateway, "compact").await;
    client.send_turn(empty_object(), "one;").await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let agent = worker.session(0).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    assert_eq!(agent.data_frames()[0]["payload"], json!({"chat": {"has_prompt": true}}));
    assert_eq!(agent.text("USER"), "one;request one;");
}

#[tokio::test]
async fn a_request_outlives_a_run_that_a_plain_worker_finishes() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let agent = worker.session(0).await;

    let first = client.start_turn(empty_object());
    client.send_message_in_run(&first, "USER", &["one;"]).await;
    let request_id = client.start_request(&first);
    client.ping().await;
    agent.answer_turn(&first, "answer").await;
    client.send_part("USER", &request_id, "ended late;");
    client.end_message("USER", &request_id);

    let second = client.start_turn(json!({"base": first["run_id"]}));
    client.send_message_in_run(&second, "USER", &["two;"]).await;
    agent.answer_turn(&second, "answer").await;
    client.send_request_message(&second, "started late;");

    let third = client.send_turn(json!({"base": second["run_id"]}), "three;").await;
    agent.answer_turn(&third, "answer").await;
    assert_eq!((client.error_codes(), agent.text("USER")), (vec![], "one;two;three;".into()));
    let late = connect_chat_client(&gateway, "compact").await;
    late.wait_for_frame("RUN_FINISHED", 3).await;
    assert_eq!(late.text("USER"), "one;ended late;two;started late;three;request three;");
}

#[tokio::test]
async fn a_turn_without_a_prompt_fails_for_a_plain_worker() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let run = client.start_turn(json!({"has_prompt": false}));
    client.send_request_message(&run, "request");
    assert_eq!(client.wait_for_frame("RUN_ERROR", 1).await["payload"]["code"], "UNSUPPORTED_TYPE");
    let agent = worker.session(0).await;
    agent.wait_for_idle().await;
    assert_eq!(agent.frame_summaries(), [""; 0]);
}

#[tokio::test]
async fn a_turn_has_one_request_from_its_own_subject() {
    let gateway = Gateway::start(&[]).await;
    let (ada, bob) = (connect_member(&gateway, "ada").await, connect_member(&gateway, "bob").await);
    let run = ada.start_turn(empty_object());
    ada.ping().await;
    bob.send_request_message(&run, "from another subject");
    bob.wait_for_idle().await;
    assert_eq!(bob.error_codes(), ["PROTOCOL_VIOLATION"]);

    ada.send_request_message(&run, "first");
    ada.send_request_message(&run, "second");
    ada.send_request_message(&ada.start_run(), "in a plain run");
    ada.send_request_message(&empty_object(), "in no run");
    ada.start_turn(json!({"base": 5}));
    ada.wait_for_idle().await;
    assert_eq!(ada.error_codes(), ["PROTOCOL_VIOLATION"; 4]);
    bob.wait_for_idle().await;
    assert_eq!(bob.text("USER"), "first");
}

#[tokio::test]
async fn an_unusable_base_is_one_error_and_its_turn_is_dropped() {
    let gateway = Gateway::start(&["--max-concurrent-runs", "16"]).await;
    let client = connect_chat_client(&gateway, "compact").await;
    let superseded = client.send_turn(empty_object(), "superseded").await;
    let current = client.send_turn(json!({"supersedes": superseded["run_id"]}), "current").await;
    let (incomplete, plain) = (client.start_turn(empty_object()), client.start_run());
    let refused_turns = [
        json!({"base": "unknown"}),
        json!({"base": superseded["run_id"]}),
        json!({"base": incomplete["run_id"]}),
        json!({"base": plain["run_id"]}),
        json!({"base": current["run_id"], "supersedes": current["run_id"]}),
    ];
    for chat in refused_turns {
        client.send_turn(chat, "dropped").await;
    }
    client.send_turn(json!({"base": current["run_id"]}), "accepted").await;
    assert_eq!(client.error_codes(), ["BASE_UNAVAILABLE"; 5]);
    assert_eq!(read_transcript(&gateway).await, ["user: current", "user: accepted"]);
}

#[tokio::test]
async fn a_base_is_unavailable_once_the_root_of_its_chain_is_trimmed() {
    let gateway = Gateway::start(&["--max-conversation-size", "100000"]).await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (agent, answer) = (worker.session(0).await, "~".repeat(20_000));
    let (mut chat, mut turn_count) = (empty_object(), 0);
    loop {
        let run = client.send_turn(chat, "prompt").await;
        if !client.error_codes().is_empty() {
            break;
        }
        agent.answer_turn(&run, &answer).await;
        (chat, turn_count) = (json!({"base": run["run_id"]}), turn_count + 1);
        assert!(turn_count < 12, "the chain's root must be trimmed");
    }
    assert!(turn_count >= 4, "refused after {turn_count} turns");
    let root = client.send_turn(empty_object(), "all literals").await;
    client.send_turn(json!({"base": root["run_id"]}), "delta").await;
    assert_eq!(client.error_codes(), ["BASE_UNAVAILABLE"]);
}

#[tokio::test]
async fn an_oversized_request_ends_its_run() {
    let gateway = Gateway::start(&["--max-message-size", "1000"]).await;
    let _worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (in_part, in_start, text) =
        (client.start_turn(empty_object()), client.start_turn(empty_object()), "~".repeat(1001));
    client.send_request_message(&in_part, &text);
    client.send_with(
        "USER",
        "MESSAGE_START",
        json!({"message_id": "m", "kind": "request", "text": text}),
        &in_start,
        None,
    );
    for (count, run) in [(1, in_part), (2, in_start)] {
        let ending = client.wait_for_frame("RUN_ERROR", count).await;
        assert_eq!((&ending["run_id"], &ending["payload"]["code"]), (&run["run_id"], &json!("LIMIT_EXCEEDED")));
    }
}
