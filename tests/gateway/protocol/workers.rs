//! Workers: dispatch, many sessions on a socket, loss and handover.

use super::*;

const SHORT_GRACE: [&str; 2] = ["--agent-grace", "500ms"];

/// The role and text of the messages in the `HAI` that opened an agent's session.
fn context_messages(agent: &Peer) -> Vec<String> {
    let summary =
        |message: &Value| format!("{}: {}", message["role"].as_str().unwrap(), message["text"].as_str().unwrap());
    agent.capabilities()["conversation"]["messages"].as_array().unwrap().iter().map(summary).collect()
}

/// Connects a new worker, and returns its session once it has received a final marker frame from `client`.
async fn connect_successor(gateway: &Gateway, client: &Peer) -> Peer {
    let agent = Worker::connect(gateway, "bot").await.session(0).await;
    client.send_tool_call("USER", "last", &empty_object());
    wait_until(
        || "the last frame".into(),
        async || agent.frame_summaries().pop().filter(|summary| summary == "TOOL_CALL last"),
    )
    .await;
    agent
}

#[tokio::test]
async fn a_session_opens_as_soon_as_a_client_attaches_and_one_serves_all_its_clients() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&[]).await;
    let conversation = merge_json(client.capabilities()["conversation"].clone(), &json!({"messages": []}));
    assert_eq!(agent.capabilities()["conversation"], conversation);
    assert_ne!(agent.state().session, client.state().session);
    let other = Peer::client(&gateway, "conversation=c").await;
    assert_eq!(other.capabilities()["agent"], json!({"name": "bot", "connected": true}));
    other.send_message("USER", &["hi"]).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(worker.sessions.lock().len(), 1);
}

#[tokio::test]
async fn the_least_loaded_worker_of_that_name_is_picked() {
    let Fixture { gateway, worker: first, .. } = Fixture::start(&[]).await;
    Peer::client(&gateway, "agent=bot").await;
    first.session(1).await;
    let (second, unrelated) = (Worker::connect(&gateway, "bot").await, Worker::connect(&gateway, "other").await);
    wait_for_connections(&gateway, 5).await;
    for index in 0..2 {
        Peer::client(&gateway, "agent=bot").await;
        second.session(index).await;
    }
    assert_eq!([first, second, unrelated].map(|worker| worker.sessions.lock().len()), [2, 2, 0]);
}

#[tokio::test]
async fn sessions_on_one_socket_have_their_own_seq_credit_and_pauses() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&[]).await;
    let (other_client, other_agent) = (Peer::client(&gateway, "agent=bot").await, worker.session(1).await);
    agent.pause_channel("USER").await;
    agent.build_frame("SYSTEM", "PING", empty_object(), &empty_object(), None);
    agent.send_tool_call("AGENT", "behind a gap", &empty_object());
    client.send_message("USER", &["blocked"]).await;
    other_client.send_message("USER", &numbered_strings(0..200)).await;
    other_agent.send_message("AGENT", &["free"]).await;
    other_agent.wait_for_frame("MESSAGE_END", 1).await;
    other_client.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(
        [other_agent.text("USER"), other_client.text("AGENT")],
        [numbered_strings(0..200).concat(), "free".into()]
    );
    assert_eq!((agent.data_frames(), client.data_frames()), (vec![], vec![]));
}

#[tokio::test]
async fn a_fatal_error_detaches_only_its_session_which_can_resume_on_the_same_socket() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&[]).await;
    let (_other_client, other_agent) = (Peer::client(&gateway, "agent=bot").await, worker.session(1).await);
    agent.send_with("SYSTEM", "PING", empty_object(), &json!({"ack": "999"}), None);
    agent.state().sent.pop();
    agent.wait_for_error("SEQ_VIOLATION").await;
    agent.send_tool_call("AGENT", "while detached", &empty_object());
    other_agent.wait_for_idle().await;
    assert_eq!(client.data_frames(), []);
    agent.attach(agent.socket());
    agent.resume_handshake().await;
    client.wait_for_frame("TOOL_CALL", 1).await;
}

#[tokio::test]
async fn a_takeover_moves_only_its_session() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&[]).await;
    let (_other_client, other_agent) = (Peer::client(&gateway, "agent=bot").await, worker.session(1).await);
    agent.ping().await;
    let (old_socket, new_worker) = (agent.socket(), Worker::connect(&gateway, "bot").await);
    new_worker.sessions.lock().push(agent.clone());
    new_worker.resume(&gateway).await;
    let stale =
        agent.build_frame("AGENT", "TOOL_CALL", json!({"call_id": "c", "tool": "stale"}), &empty_object(), None);
    agent.state().sent.pop();
    old_socket.send(stale.json.to_string());
    other_agent.wait_for_idle().await;
    agent.send_tool_call("AGENT", "current", &empty_object());
    client.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(client.frame_summaries(), ["TOOL_CALL current"]);
}

#[tokio::test]
async fn a_session_is_resumed_only_by_the_same_sub_for_the_same_agent() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    for (name, sub) in [("bot", "someone else"), ("other", "fleet")] {
        let other_worker = Peer::new(&agent.state().session, "", empty_object());
        let path = format!("/haip/agent?name={name}&token={}", sign_token(&json!({"sub": sub, "role": "agent"})));
        let receiver = other_worker.clone();
        other_worker.attach(
            Socket::open(build_upgrade_request(&gateway, &path, &[]), move |frame, _| receiver.receive(frame)).await,
        );
        other_worker.send_hello(json!({"last_rx_seq": "1"}));
        assert_eq!(other_worker.wait_for_error("RESUME_FAILED").await.seq(), 2);
    }
    agent.ping().await;
}

#[tokio::test]
async fn within_the_grace_period_a_worker_resumes_and_no_other_gets_its_conversation() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&["--agent-grace", "5m"]).await;
    let standby = Worker::connect(&gateway, "bot").await;
    let run = agent.start_run();
    let message = agent.start_message_with("AGENT", &["before "], &run).await;
    agent.ping().await;
    worker.drop_connection();
    wait_for_connections(&gateway, 2).await;
    agent.send_part("AGENT", &message, "and during");
    client.send_message("USER", &["meanwhile"]).await;
    client.wait_for_ack().await;
    worker.resume(&gateway).await;
    agent.finish_run(&run);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!([client.text("AGENT"), agent.text("USER")], ["before and during", "meanwhile"]);
    assert!(standby.sessions.lock().is_empty());
}

#[tokio::test]
async fn after_the_grace_period_another_worker_gets_the_conversation_and_the_first_cannot_resume() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&SHORT_GRACE).await;
    let standby = Worker::connect(&gateway, "bot").await;
    agent.start_message("AGENT", &["interrupted"]).await;
    agent.ping().await;
    let started_at = Instant::now();
    worker.drop_connection();
    let next = standby.session(0).await;
    assert_waited(started_at, 500);
    assert_ne!(next.state().session, agent.state().session);
    let error = client.wait_for_error("AGENT_LOST").await;
    assert_eq!(client.wait_for_frame("MESSAGE_END", 1).await.seq() + 1, error.seq());
    agent.attach(next.socket());
    standby.sessions.lock().push(agent.clone());
    agent.send_hello(json!({"last_rx_seq": "1"}));
    agent.wait_for_error("RESUME_FAILED").await;
    next.ping().await;
}

#[tokio::test]
async fn frames_are_queued_without_a_worker_and_those_of_an_ended_run_are_omitted() {
    let gateway = Gateway::start(&["--agent-grace", "5m"]).await;
    let client = Peer::client(&gateway, "agent=bot").await;
    let cancelled = client.start_run();
    client.send_message_in_run(&cancelled, "USER", &["cancelled prompt"]).await;
    client.cancel_run(&cancelled);
    let run = client.start_run();
    client.send_message_in_run(&run, "USER", &["pending"]).await;
    client.send_audio("AUDIO_IN", b"sound", &run).await;
    client.ping().await;
    let agent = connect_successor(&gateway, &client).await;
    let expected =
        ["RUN_STARTED", "MESSAGE_START", "MESSAGE_PART pending", "MESSAGE_END", "AUDIO_CHUNK", "TOOL_CALL last"];
    assert_eq!(agent.frame_summaries(), expected);
    assert_eq!(context_messages(&agent), ["user: cancelled prompt"]);
}

#[tokio::test]
async fn a_successor_gets_unanswered_messages_as_frames_and_the_rest_as_context() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&SHORT_GRACE).await;
    let answered = client.send_message("USER", &["answered"]).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    agent.send_message("AGENT", &["ans", "wer"]).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    client.send_tool_call("USER", "already sent", &empty_object());
    client.send_message("USER", &["ignored"]).await;
    let run = client.start_run();
    client.send_message_in_run(&run, "USER", &["in a lost run"]).await;
    let half = client.start_message("USER", &["half"]).await;
    agent.wait_for_frame("MESSAGE_PART", 4).await;
    worker.drop_connection();
    client.wait_for_frame("RUN_ERROR", 1).await;
    client.send_part("USER", &half, " and half");
    client.end_message("USER", &half);
    let next = connect_successor(&gateway, &client).await;
    let (start, end) = ("MESSAGE_START", "MESSAGE_END");
    let parts = ["MESSAGE_PART ignored", "MESSAGE_PART half", "MESSAGE_PART  and half"];
    assert_eq!(next.frame_summaries(), [start, parts[0], end, start, parts[1], parts[2], end, "TOOL_CALL last"]);
    assert_eq!(context_messages(&next), ["user: answered", "assistant: answer", "user: in a lost run"]);
    assert_eq!(next.capabilities()["conversation"]["messages"][0]["id"], answered);
}

#[tokio::test]
async fn an_unanswered_message_is_redelivered_completely_from_disk_after_each_worker_loss() {
    let flags = [SHORT_GRACE, ["--replay-window", "250ms"]].concat();
    let Fixture { mut gateway, client, agent, .. } = Fixture::start(&flags).await;
    client.send_message("USER", &large_texts(80)).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    for _ in 0..2 {
        gateway.restart().await;
        client.resume(&gateway).await;
        let next = connect_successor(&gateway, &client).await;
        assert!(next.text("USER") == large_texts(80).concat());
        assert_eq!((context_messages(&next), next.frames_of_type("TOOL_CALL").len()), (vec![], 1));
    }
}

#[tokio::test]
async fn the_context_is_the_newest_quarter_mebibyte_of_messages() {
    let Fixture { gateway, worker, client, agent } = Fixture::start(&SHORT_GRACE).await;
    let texts: Vec<String> = (0..8).map(|number| format!("{number:x>50000}")).collect();
    for text in &texts {
        agent.send_message("AGENT", &[text]).await;
    }
    agent.ping().await;
    worker.drop_connection();
    let expected: Vec<String> = texts[3..].iter().map(|text| format!("assistant: {text}")).collect();
    assert!(context_messages(&connect_successor(&gateway, &client).await) == expected);
}

#[tokio::test]
async fn a_conversation_with_no_session_and_no_run_is_released_and_its_frames_are_dropped() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let run = post_run(&gateway, json!({"agent": "bot"})).await;
    let agent = worker.session(0).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    agent.send_message_in_run(&run, "AGENT", &["answer"]).await;
    let ending = agent.finish_run(&run);
    let release = agent.wait_for_error("SESSION_ENDED").await;
    assert_eq!((&release["ack"], agent.frames_of_type("ERROR")), (&ending["seq"], vec![release.clone()]));
    agent.send("AGENT", "MESSAGE_START", json!({"message_id": "dropped"}));

    post_run(&gateway, json!({"prompt": "again"})).await;
    let next = worker.session(1).await;
    next.wait_for_frame("MESSAGE_END", 1).await;
    next.ping().await;
    assert_eq!(
        (next.text("USER"), context_messages(&next).join("; ")),
        ("again".into(), "user: hi; assistant: answer".into())
    );
    assert_eq!(get_transcript(&gateway).await["messages"].as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn a_posted_run_waits_for_a_worker_across_a_restart() {
    let mut gateway = Gateway::start(&["--agent-grace", "5m"]).await;
    let run = post_run(&gateway, json!({"agent": "bot"})).await;
    gateway.restart().await;
    let agent = Worker::connect(&gateway, "bot").await.session(0).await;
    assert_eq!(agent.wait_for_frame("MESSAGE_END", 1).await["run_id"], run["run_id"]);
    assert_eq!((agent.data_frames()[0].kind(), agent.text("USER")), ("RUN_STARTED", "hi".into()));
}

#[tokio::test]
async fn a_worker_that_disconnects_before_its_hai_is_skipped_without_losing_the_run() {
    let gateway = Gateway::start(&[]).await;
    let path = format!("/haip/agent?name=bot&token={}", sign_token(&json!({"role": "agent"})));
    let _failing_worker =
        Socket::open(build_upgrade_request(&gateway, &path, &[]), |_, socket| socket.drop_connection()).await;
    wait_for_connections(&gateway, 1).await;
    let run = post_run(&gateway, json!({"agent": "bot"})).await;
    let agent = Worker::connect(&gateway, "bot").await.session(0).await;
    assert_eq!(agent.wait_for_frame("MESSAGE_END", 1).await["run_id"], run["run_id"]);
}

#[tokio::test]
async fn a_workers_malformed_or_unroutable_message_closes_no_session() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    agent.socket().send("not JSON");
    agent.socket().send(vec![1]);
    let unknown_session = Peer::new("unknown", "", empty_object());
    unknown_session.attach(agent.socket());
    unknown_session.send_with(
        "AUDIO_OUT",
        "AUDIO_CHUNK",
        json!({"message_id": "m", "mime": "a/b"}),
        &empty_object(),
        Some(vec![1]),
    );
    agent.send_tool_call("AGENT", "unaffected", &empty_object());
    agent.ping().await;
    assert_eq!(agent.error_codes(), ["PROTOCOL_VIOLATION", "BINARY_FRAME_ERROR"]);
    assert_eq!(client.wait_for_data(1).await[0].kind(), "TOOL_CALL");
}
