//! Text messages: ownership, duplicates and limits.

use super::*;

fn send_start(peer: &Peer, channel: &str, id: &str) -> RecordedFrame {
    peer.send(channel, "MESSAGE_START", json!({"message_id": id}))
}

#[tokio::test]
async fn a_part_or_end_needs_an_open_message_and_a_second_start_is_rejected() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    let mut rejected = vec![client.send_part("USER", "m", "early"), client.end_message("USER", "m")];
    send_start(&client, "USER", "m");
    rejected.push(send_start(&client, "USER", "m"));
    client.send_part("USER", "m", "kept");
    client.end_message("USER", "m");
    rejected.extend([client.send_part("USER", "m", "late"), client.end_message("USER", "m")]);
    client.ping().await;
    agent.wait_for_idle().await;
    assert_eq!(client.error_codes(), ["PROTOCOL_VIOLATION"; 5]);
    for (error, frame) in client.frames_of_type("ERROR").iter().zip(&rejected) {
        assert_eq!(error["payload"]["related_id"], frame["id"]);
    }
    assert_eq!(agent.frame_summaries(), ["MESSAGE_START", "MESSAGE_PART kept", "MESSAGE_END"]);
}

#[tokio::test]
async fn a_message_is_continued_only_by_the_side_and_sub_that_started_it() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let connect_member = async |sub: &str| {
        connect_client(&gateway, "agent=bot", json!({"sub": sub, "conversation": "c"}), empty_object()).await
    };
    let (ada, phone, bob) = (connect_member("ada").await, connect_member("ada").await, connect_member("bob").await);
    let agent = worker.session(0).await;
    let (question, reply) = (ada.start_message("USER", &["a"]).await, agent.start_message("AGENT", &["x"]).await);
    bob.wait_for_frame("MESSAGE_PART", 2).await;
    for (non_owner, channel, message) in
        [(&bob, "USER", &question), (&agent, "AGENT", &question), (&ada, "USER", &reply)]
    {
        non_owner.send_part(channel, message, "!");
        non_owner.end_message(channel, message);
        non_owner.ping().await;
        assert_eq!(non_owner.error_codes(), ["PROTOCOL_VIOLATION"; 2]);
    }
    phone.send_part("USER", &question, "b");
    phone.end_message("USER", &question);
    bob.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!([bob.text("USER"), bob.text("AGENT")], ["ab", "x"]);
}

#[tokio::test]
async fn a_messages_role_comes_from_its_side_not_its_author() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.send("SYSTEM", "MESSAGE_START", json!({"message_id": "1", "author": "assistant"}));
    client.ping().await;
    agent.send("SYSTEM", "MESSAGE_START", json!({"message_id": "2", "author": "user"}));
    agent.ping().await;
    let messages = &get_transcript(&gateway).await["messages"];
    assert_eq!([&messages[0]["role"], &messages[1]["role"]], ["user", "assistant"]);
}

#[tokio::test]
async fn a_duplicate_of_an_ended_message_is_dropped_with_one_error_even_after_a_restart() {
    let Fixture { mut gateway, worker, client, agent } = Fixture::start(&[]).await;
    let message = client.send_message("USER", &["once"]).await;
    client.wait_for_ack().await;
    gateway.restart().await;
    worker.resume(&gateway).await;
    let new_session = Peer::client(&gateway, "conversation=c").await;
    let duplicate = send_start(&new_session, "USER", &message);
    new_session.send_part("USER", &message, "once");
    new_session.end_message("USER", &message);
    new_session.send_message("USER", &[", then"]).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    new_session.ping().await;
    assert_eq!(
        (agent.text("USER"), new_session.error_codes()),
        ("once, then".into(), vec!["DUPLICATE_MESSAGE".into()])
    );
    assert_eq!(new_session.wait_for_error("DUPLICATE_MESSAGE").await["payload"]["related_id"], duplicate["id"]);
}

#[tokio::test]
async fn the_audio_of_a_duplicate_message_is_dropped() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    for _ in 0..2 {
        send_start(&client, "AUDIO_IN", "speech on AUDIO_IN");
        client.send_audio("AUDIO_IN", b"sound", &empty_object()).await;
        client.end_message("AUDIO_IN", "speech on AUDIO_IN");
    }
    client.send_tool_call("USER", "last", &empty_object());
    agent.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(agent.frame_summaries(), ["MESSAGE_START", "AUDIO_CHUNK", "MESSAGE_END", "TOOL_CALL last"]);
}

#[tokio::test]
async fn restarting_an_open_message_in_a_new_session_does_not_duplicate_its_text() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let message = client.start_message("USER", &["half"]).await;
    client.ping().await;
    let new_session = Peer::client(&gateway, "conversation=c").await;
    send_start(&new_session, "USER", &message);
    new_session.send_part("USER", &message, "half");
    new_session.send_tool_call("USER", "last", &empty_object());
    new_session.wait_for_error("PROTOCOL_VIOLATION").await;
    agent.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(agent.text("USER"), "half");
}

#[tokio::test]
async fn a_part_of_an_interrupted_message_is_rejected_with_an_error() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    let message = client.start_message("USER", &["half"]).await;
    client.ping().await;
    let replacement = duplicate_session(&client, &gateway, "conversation=c", empty_object()).await;
    replacement.handshake(empty_object()).await;
    replacement.send_part("USER", &message, " and half");
    replacement.ping().await;
    assert_eq!(replacement.error_codes(), ["PROTOCOL_VIOLATION"]);
}

#[tokio::test]
async fn a_clients_unfinished_message_never_gets_an_end() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&["--session-ttl", "200ms"]).await;
    let (observer, run) = (Peer::client(&gateway, "conversation=c").await, client.start_run());
    client.start_message_with("USER", &["interrupted by a cancel"], &run).await;
    client.cancel_run(&run);
    client.start_message("USER", &["interrupted by a disconnect"]).await;
    client.ping().await;
    client.socket().drop_connection();
    let is_interrupted = async || (get_transcript(&gateway).await["messages"][1]["interrupted"] == true).then_some(());
    wait_until(|| "the session to expire".into(), is_interrupted).await;
    let late_joiner = Peer::client(&gateway, "conversation=c").await;
    observer.start_run();
    for reader in [agent, late_joiner] {
        reader.wait_for_frame("RUN_STARTED", 2).await;
        assert_eq!((reader.frames_of_type("MESSAGE_START").len(), reader.frames_of_type("MESSAGE_END")), (2, vec![]));
    }
}

#[tokio::test]
async fn open_messages_per_session_are_limited() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&["--max-open-messages", "2"]).await;
    for id in ["1", "2", "3"] {
        send_start(&client, "USER", id);
        client.send_part("USER", id, id);
    }
    client.end_message("USER", "1");
    client.send_message("USER", &["4"]).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    client.ping().await;
    assert_eq!((agent.text("USER"), client.error_codes()), ("124".into(), vec!["LIMIT_EXCEEDED".into()]));
    assert!(client.frames_of_type("ERROR")[0]["payload"]["message"].as_str().unwrap().contains("2 open messages"));
}

#[tokio::test]
async fn an_agents_oversized_message_is_ended_directly_before_the_error() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&["--max-message-size", "10B"]).await;
    agent.send_message("AGENT", &["12345", "678901", "2"]).await;
    agent.ping().await;
    let reason = client.wait_for_error("LIMIT_EXCEEDED").await;
    assert_eq!(client.frame_summaries(), ["MESSAGE_START", "MESSAGE_PART 12345", "MESSAGE_END"]);
    assert_eq!(client.frames_of_type("MESSAGE_END")[0].seq() + 1, reason.seq());
    assert_eq!(agent.error_codes(), ["LIMIT_EXCEEDED"]);
    assert_eq!(get_transcript(&gateway).await["messages"][0]["interrupted"], true);
}

#[tokio::test]
async fn a_clients_oversized_message_stays_unfinished_and_has_no_gap() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&["--max-message-size", "10B"]).await;
    client.send_message("USER", &["12345", "678901", "2"]).await;
    client.send_tool_call("USER", "last", &empty_object());
    assert!(client.wait_for_error("LIMIT_EXCEEDED").await["payload"]["message"].as_str().unwrap().contains("10 bytes"));
    agent.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(agent.frame_summaries(), ["MESSAGE_START", "MESSAGE_PART 12345", "TOOL_CALL last"]);
}

#[tokio::test]
async fn a_part_past_the_json_depth_limit_truncates_its_message() {
    for (flags, limit) in [(&[][..], 64), (&["--max-json-depth", "3"], 3)] {
        let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(flags).await;
        let nested = |levels: usize| (1..levels).fold(json!(0), |inner, _| json!([inner]));
        let id = agent.start_message("AGENT", &["a"]).await;
        for (text, levels) in [("b", limit), ("c", limit + 1), ("d", 1)] {
            agent.send("AGENT", "MESSAGE_PART", json!({"message_id": id, "text": text, "more": nested(levels)}));
        }
        agent.send("AGENT", "TOOL_DONE", json!({"call_id": "c", "result": nested(limit + 1)}));
        agent.ping().await;
        let reason = client.wait_for_error("LIMIT_EXCEEDED").await;
        assert!(reason["payload"]["message"].as_str().unwrap().contains(&format!("{limit} levels")));
        client.wait_for_idle().await;
        assert_eq!(client.frame_summaries(), ["MESSAGE_START", "MESSAGE_PART a", "MESSAGE_PART b", "MESSAGE_END"]);
        assert_eq!(agent.error_codes(), ["LIMIT_EXCEEDED"; 2]);
    }
}
