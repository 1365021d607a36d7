//! Runs: exactly one start and one terminal frame, including under races.

use super::*;

fn terminal_payloads(peer: &Peer, run: &Value) -> Vec<Value> {
    let is_terminal = |frame: &RecordedFrame| {
        matches!(frame.kind(), "RUN_FINISHED" | "RUN_ERROR") && frame["run_id"] == run["run_id"]
    };
    peer.data_frames().into_iter().filter(is_terminal).map(|terminal_frame| terminal_frame["payload"].clone()).collect()
}

#[tokio::test]
async fn either_side_opens_a_run_and_at_most_four_are_open() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let runs = [client.start_run(), client.start_run(), agent.start_run(), agent.start_run()];
    for peer in [&client, &agent] {
        peer.wait_for_frame("RUN_STARTED", 2).await;
    }
    for peer in [&client, &agent] {
        peer.start_run();
        let error = peer.wait_for_error("RUN_LIMIT_EXCEEDED").await;
        assert_eq!(error["payload"]["related_id"], peer.state().sent.last().unwrap()["id"]);
    }
    client.finish_run(&runs[0]);
    let fifth = client.start_run();
    assert_eq!(agent.wait_for_frame("RUN_STARTED", 3).await["run_id"], fifth["run_id"]);
}

#[tokio::test]
async fn a_run_needs_an_id_and_an_unknown_one_is_not_found() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let other_conversation = Peer::client(&gateway, "conversation=d").await;
    let foreign_run = other_conversation.start_run();
    other_conversation.ping().await;
    client.send("SYSTEM", "RUN_STARTED", empty_object());
    client.cancel_run(&foreign_run);
    client.finish_run(&foreign_run);
    client.ping().await;
    agent.wait_for_idle().await;
    assert_eq!(client.error_codes(), ["PROTOCOL_VIOLATION", "RUN_NOT_FOUND", "RUN_NOT_FOUND"]);
    assert_eq!(agent.data_frames(), []);
}

#[tokio::test]
async fn only_the_agent_or_the_session_that_opened_a_run_ends_it() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let other = Peer::client(&gateway, "conversation=c").await;
    let (first, second) = (client.start_run(), client.start_run());
    other.wait_for_frame("RUN_STARTED", 2).await;
    other.finish_run(&first);
    other.wait_for_error("UNAUTHORIZED").await;
    client.resume(&gateway).await;
    client.finish_run(&first);
    agent.wait_for_frame("RUN_FINISHED", 1).await;
    agent.send_with("SYSTEM", "RUN_ERROR", json!({"code": "FAILED", "message": "model failure"}), &second, None);
    other.wait_for_frame("RUN_ERROR", 1).await;
    assert_eq!(other.frame_summaries()[2..], ["RUN_FINISHED OK", "RUN_ERROR FAILED"]);
}

#[tokio::test]
async fn frames_after_a_runs_terminal_frame_are_dropped_without_an_error() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let run = agent.start_run();
    let message = agent.start_message_with("AGENT", &["partial"], &run).await;
    agent.finish_run(&run);
    agent.send_part("AGENT", &message, "late");
    agent.end_message("AGENT", &message);
    agent.send_message_in_run(&run, "AGENT", &["later"]).await;
    agent.send_tool_call("AGENT", "late", &run);
    agent.send_audio("AUDIO_OUT", b"late", &run).await;
    agent.send_with("SYSTEM", "RUN_STARTED", empty_object(), &run, None);
    agent.send_with("SYSTEM", "RUN_ERROR", json!({"code": "LATE", "message": "late"}), &run, None);
    agent.send_tool_call("AGENT", "last", &empty_object());
    client.wait_for_frame("TOOL_CALL", 1).await;
    agent.ping().await;
    let expected =
        ["RUN_STARTED", "MESSAGE_START", "MESSAGE_PART partial", "MESSAGE_END", "RUN_FINISHED OK", "TOOL_CALL last"];
    assert_eq!((client.frame_summaries(), agent.frames_of_type("ERROR")), (expected.map(String::from).into(), vec![]));
}

#[tokio::test]
async fn every_tool_frame_passes_in_both_directions() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let frames = [
        ("TOOL_LIST", json!({"tools": [{"name": "t"}]})),
        ("TOOL_SCHEMA", json!({"tool": "t", "schema": {}})),
        ("TOOL_CALL", json!({"call_id": "c", "tool": "t", "params": {"a": 1}})),
        ("TOOL_UPDATE", json!({"call_id": "c", "status": "RUNNING", "progress": 0.5, "partial": [1]})),
        ("TOOL_CANCEL", json!({"call_id": "c", "reason": "no"})),
        ("TOOL_DONE", json!({"call_id": "c", "status": "CANCELLED", "result": null})),
    ];
    for (sender, channel, receiver) in [(&client, "USER", &agent), (&agent, "AGENT", &client)] {
        for (kind, payload) in &frames {
            sender.send(channel, kind, payload.clone());
            assert_eq!(receiver.wait_for_frame(kind, 1).await["payload"], *payload);
        }
    }
}

#[tokio::test]
async fn a_cancel_from_any_client_ends_the_run_for_all_and_reaches_the_agent_unchanged() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let (other, run) = (Peer::client(&gateway, "conversation=c").await, client.start_run());
    agent.wait_for_frame("RUN_STARTED", 1).await;
    let message = agent.start_message_with("AGENT", &["so far"], &run).await;
    other.wait_for_frame("MESSAGE_PART", 1).await;
    let cancel = merge_json(run.clone(), &json!({"played_ms": 1234}));
    other.send("SYSTEM", "RUN_CANCEL", cancel.clone());
    assert_eq!(agent.wait_for_frame("RUN_CANCEL", 1).await["payload"], cancel);
    for peer in [&client, &other] {
        let terminal_frame = peer.wait_for_frame("RUN_FINISHED", 1).await;
        assert_eq!(terminal_payloads(peer, &run), [json!({"status": "CANCELLED"})]);
        let end = &peer.frames_of_type("MESSAGE_END")[0];
        assert_eq!((end.seq() + 1, &end["payload"]["message_id"]), (terminal_frame.seq(), &json!(message)));
    }
}

#[tokio::test]
async fn a_cancel_needs_no_agent() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=absent").await;
    client.cancel_run(&client.start_run());
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(client.frame_summaries(), ["RUN_FINISHED CANCELLED"]);
}

#[tokio::test]
async fn a_cancel_discards_its_runs_unsent_audio_for_every_client_and_no_other_audio() {
    let Fixture { gateway, client, agent, .. } = Fixture::with_hello(&[], hello_with_credit(3, 1 << 20)).await;
    let disconnected = Peer::client(&gateway, "conversation=c").await;
    disconnected.socket().drop_connection();
    wait_for_connections(&gateway, 2).await;
    let (run, other_run) = (agent.start_run(), agent.start_run());
    for _ in 0..100 {
        agent.send_audio("AUDIO_OUT", &[1; 1000], &run).await;
    }
    agent.send_audio("AUDIO_OUT", &[2], &other_run).await;
    agent.ping().await;
    client.wait_for_frame("AUDIO_CHUNK", 3).await;
    client.cancel_run(&run);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    client.grant_credit("AUDIO_OUT", 100, 0);
    assert_eq!(client.wait_for_frame("AUDIO_CHUNK", 4).await.audio, Some(vec![2]));
    disconnected.resume(&gateway).await;
    assert_eq!(disconnected.wait_for_frame("AUDIO_CHUNK", 1).await.audio, Some(vec![2]));
    assert_full_replay(&client).await;
}

#[tokio::test]
async fn a_cancel_of_an_ended_run_keeps_its_status_but_discards_audio_and_notifies_the_agent() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.pause_channel("AUDIO_OUT").await;
    let run = agent.start_run();
    agent.send_audio("AUDIO_OUT", b"unsent", &run).await;
    agent.finish_run(&run);
    agent.ping().await;
    client.cancel_run(&run);
    agent.wait_for_frame("RUN_CANCEL", 1).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    client.resume_channel("AUDIO_OUT");
    client.wait_for_idle().await;
    assert_eq!(client.frame_summaries(), ["RUN_STARTED", "RUN_FINISHED OK"]);
    assert_eq!(client.frames_of_type("ERROR"), []);
}

#[tokio::test]
async fn cancels_that_race_a_finish_produce_the_same_single_terminal_frame_for_all_peers() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let (other, mut runs) = (Peer::client(&gateway, "conversation=c").await, Vec::new());
    for round in 1..=24 {
        let run = agent.start_run();
        other.wait_for_frame("RUN_STARTED", round).await;
        let by_request = gateway.http("POST", &run_path(&run, "cancel"), &empty_object());
        let by_sockets = async {
            for index in round..round + 3 {
                match index % 3 {
                    0 => agent.finish_run(&run),
                    1 => client.cancel_run(&run),
                    _ => other.cancel_run(&run),
                };
                tokio::task::yield_now().await;
            }
        };
        let ((_, reply), ()) = tokio::join!(send_request(by_request), by_sockets);
        runs.push((run, reply["cancelled"] == true));
    }
    agent.send_tool_call("SYSTEM", "last", &empty_object());
    client.wait_for_frame("TOOL_CALL", 1).await;
    other.wait_for_frame("TOOL_CALL", 1).await;
    for (run, was_cancelled_by_request) in runs {
        let (terminal, streamed) = (terminal_payloads(&client, &run), read_events(&gateway, &run, "").await);
        assert_eq!((terminal.len(), streamed.len(), &terminal), (1, 1, &terminal_payloads(&other, &run)));
        let is_cancelled = terminal[0]["status"] == "CANCELLED";
        assert_eq!(streamed[0]["kind"] == "cancelled", is_cancelled);
        assert!(is_cancelled || !was_cancelled_by_request);
    }
}

#[tokio::test]
async fn a_kill_during_a_built_in_agents_run_gives_one_terminal_frame_and_keeps_the_text() {
    let mut gateway = Gateway::start(&[]).await;
    let (client, first) = (Peer::client(&gateway, "agent=demo&conversation=c").await, "MESSAGE_PART");
    client.send_message("USER", &["talk"]).await;
    let run = json!({"run_id": client.wait_for_frame(first, 2).await["run_id"]});
    for _ in 0..2 {
        gateway.restart().await;
        client.resume(&gateway).await;
        client.wait_for_frame("RUN_ERROR", 1).await;
    }
    client.wait_for_idle().await;
    assert!(client.frame_summaries().ends_with(&["MESSAGE_END".into(), "RUN_ERROR AGENT_LOST".into()]));
    assert_eq!((terminal_payloads(&client, &run).len(), client.frames_of_type("RUN_STARTED").len()), (1, 1));
    let kept = &get_transcript(&gateway).await["messages"][1];
    assert_eq!((&kept["text"], &kept["interrupted"]), (&json!(client.text("AGENT")), &json!(true)));
}

#[tokio::test]
async fn a_run_whose_worker_does_not_resume_after_a_kill_ends_with_no_peer_connected() {
    let Fixture { mut gateway, client, agent, .. } = Fixture::start(&["--agent-grace", "500ms"]).await;
    agent.ping().await;
    let run = agent.start_run();
    agent.start_message_with("AGENT", &["so far"], &run).await;
    agent.wait_for_ack().await;
    gateway.restart().await;
    assert_eq!(read_events(&gateway, &run, "").await.last().unwrap()["error"]["code"], "AGENT_LOST");
    client.resume(&gateway).await;
    client.wait_for_frame("RUN_ERROR", 1).await;
    assert_eq!(client.frame_summaries()[2..], ["MESSAGE_PART so far", "MESSAGE_END", "RUN_ERROR AGENT_LOST"]);
}
