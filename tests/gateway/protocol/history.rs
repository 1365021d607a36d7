//! The history that a new session receives.

use super::*;

const MODES: [&str; 4] = ["compact", "all", "none", "after:first"];

/// A finished run with a tool call and audio, then an open run with an open message.
async fn start_with_history(flags: &[&str]) -> (Fixture, Value, String) {
    let fixture = Fixture::start(flags).await;
    let Fixture { client, agent, .. } = &fixture;
    client.send("USER", "MESSAGE_START", json!({"message_id": "first", "text": "ques", "author": "ada"}));
    client.send_part("USER", "first", "tion");
    client.end_message("USER", "first");
    agent.wait_for_frame("MESSAGE_END", 1).await;
    let done = agent.start_run();
    agent.send_tool_call("AGENT", "search", &done);
    agent.send_audio("AUDIO_OUT", b"sound", &done).await;
    agent.send_message_in_run(&done, "AGENT", &["ans", "wer"]).await;
    agent.finish_run(&done);
    let open = agent.start_run();
    let message = agent.start_message_with("AGENT", &["so ", "far"], &open).await;
    agent.ping().await;
    (fixture, open, message)
}

/// Joins, and waits for as many frames as the gateway's `HAI` announces.
async fn join_with_history(gateway: &Gateway, mode: &str) -> Peer {
    let peer = Peer::client(gateway, &format!("conversation=c&history={mode}")).await;
    let count = peer.capabilities()["history_frames"].as_u64().unwrap() as usize;
    peer.wait_for_data(count).await;
    peer.wait_for_idle().await;
    assert_eq!(peer.data_frames().len(), count, "history={mode}");
    peer
}

const COMPACT: [&str; 9] = [
    "MESSAGE_START question",
    "MESSAGE_END",
    "RUN_STARTED",
    "TOOL_CALL search",
    "MESSAGE_START answer",
    "MESSAGE_END",
    "RUN_FINISHED OK",
    "RUN_STARTED",
    "MESSAGE_START so far",
];

#[tokio::test]
async fn compact_history_is_the_default_and_has_each_message_in_one_frame_and_no_audio() {
    let (Fixture { gateway, agent, .. }, open, message) = start_with_history(&[]).await;
    let reader = Peer::client(&gateway, "conversation=c").await;
    assert_eq!(reader.capabilities()["history_frames"], COMPACT.len());
    agent.send_part("AGENT", &message, ", so good");
    let data = reader.wait_for_data(COMPACT.len() + 1).await;
    assert_eq!(reader.frame_summaries(), [&COMPACT[..], &["MESSAGE_PART , so good"]].concat());
    assert_eq!(data[0]["payload"], json!({"message_id": "first", "text": "question", "author": "ada"}));
    assert_eq!((&data[0]["channel"], &data[8]["run_id"]), (&json!("USER"), &open["run_id"]));
}

#[tokio::test]
async fn history_after_a_message_starts_with_the_next_frame() {
    let (Fixture { gateway, client, .. }, _, open_message) = start_with_history(&[]).await;
    assert_eq!(join_with_history(&gateway, "after:first").await.frame_summaries(), COMPACT[2..]);
    let answer = client.wait_for_frame("MESSAGE_END", 1).await["payload"]["message_id"].clone();
    assert_eq!(
        join_with_history(&gateway, &format!("after:{}", answer.as_str().unwrap())).await.frame_summaries(),
        COMPACT[6..]
    );
    assert_eq!(
        join_with_history(&gateway, &format!("after:{open_message}")).await.frame_summaries(),
        COMPACT[7..],
        "an open message is sent from its start"
    );
    assert_eq!(
        join_with_history(&gateway, "after:unknown").await.frame_summaries(),
        COMPACT,
        "an unknown id selects the full history"
    );
}

#[tokio::test]
async fn history_none_has_only_what_is_still_open() {
    let (Fixture { gateway, agent, .. }, open, _) = start_with_history(&[]).await;
    assert_eq!(join_with_history(&gateway, "none").await.frame_summaries(), COMPACT[7..]);
    agent.send_tool_call("AGENT", "answered", &open);
    agent.send_with("AGENT", "TOOL_DONE", json!({"call_id": "answered"}), &open, None);
    agent.send_tool_call("AGENT", "waiting", &open);
    agent.ping().await;
    assert_eq!(
        join_with_history(&gateway, "none").await.frame_summaries(),
        [&COMPACT[7..], &["TOOL_CALL waiting"]].concat()
    );
    agent.finish_run(&open);
    agent.ping().await;
    assert_eq!(join_with_history(&gateway, "none").await.data_frames(), []);
}

#[tokio::test]
async fn history_all_has_the_original_frames() {
    let (Fixture { gateway, client, agent, .. }, ..) = start_with_history(&[]).await;
    let summarize = |frame: &RecordedFrame| (frame["id"].clone(), frame["payload"].clone(), frame.audio.clone());
    let sent = [client, agent].map(|peer| peer.state().sent.clone()).concat();
    let expected: Vec<_> = sent.iter().filter(|frame| frame.is_data()).map(summarize).collect();
    assert_eq!(
        join_with_history(&gateway, "all").await.data_frames().iter().map(summarize).collect::<Vec<_>>(),
        expected
    );
}

#[tokio::test]
async fn history_is_counted_without_the_types_that_the_reader_does_not_accept() {
    let (Fixture { gateway, .. }, ..) = start_with_history(&[]).await;
    let reader =
        connect_client(&gateway, "conversation=c", empty_object(), json!({"accept_events": ["MESSAGE_START"]})).await;
    assert_eq!(reader.capabilities()["history_frames"], 3);
    reader.wait_for_data(3).await;
    assert_eq!(reader.frame_summaries(), [COMPACT[0], COMPACT[4], COMPACT[8]]);
}

#[tokio::test]
async fn interleaved_messages_are_joined_each_to_its_own_start_across_blocks() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    for (id, text) in [("a", json!(null)), ("b", json!(""))] {
        agent.send("AGENT", "MESSAGE_START", json!({"message_id": id, "text": text}));
    }
    for text in numbered_strings(0..600) {
        agent.send_part("AGENT", "a", &text);
        agent.send_part("AGENT", "b", "\"");
    }
    agent.end_message("AGENT", "a");
    agent.ping().await;
    let joined =
        [format!("MESSAGE_START {}", numbered_strings(0..600).concat()), format!("MESSAGE_START {}", "\"".repeat(600))];
    assert_eq!(join_with_history(&gateway, "compact").await.frame_summaries(), [&joined[0], &joined[1], "MESSAGE_END"]);
    assert_eq!(join_with_history(&gateway, "after:a").await.frame_summaries(), joined[1..]);
}

#[tokio::test]
async fn joining_while_the_agent_streams_causes_no_gap_or_duplicate_in_any_mode() {
    let (Fixture { gateway, agent, .. }, open, message) = start_with_history(&[]).await;
    let stream = async {
        for (index, text) in numbered_strings(0..1200).into_iter().enumerate() {
            agent
                .send_with_credit("AGENT", "MESSAGE_PART", json!({"message_id": message, "text": text}), &open, None)
                .await;
            if index % 20 == 0 {
                sleep(Duration::from_millis(1)).await;
            }
        }
    };
    let joining = async {
        let mut readers = Vec::new();
        for mode in MODES.repeat(2) {
            readers.push((mode, Peer::client(&gateway, &format!("conversation=c&history={mode}")).await));
        }
        readers
    };
    let ((), readers) = tokio::join!(stream, joining);
    agent.send_tool_call("AGENT", "last", &empty_object());
    for (mode, reader) in readers {
        reader.wait_for_frame("TOOL_CALL", if mode == "none" { 1 } else { 2 }).await;
        let before = if mode == "none" { "" } else { "answer" };
        assert_eq!(reader.text("AGENT"), format!("{before}so far{}", numbered_strings(0..1200).concat()), "{mode}");
    }
}

#[tokio::test]
async fn history_is_replayed_unchanged_after_more_frames_garbage_collection_and_a_restart() {
    let (Fixture { mut gateway, agent, .. }, open, message) = start_with_history(&["--replay-window", "250ms"]).await;
    let mut readers = Vec::new();
    for mode in MODES {
        readers.push(join_with_history(&gateway, mode).await);
    }
    for text in large_texts(80) {
        agent.send_part("AGENT", &message, &text);
    }
    agent.cancel_run(&open);
    agent.send_tool_call("AGENT", "last", &open);
    agent.finish_run(&open);
    agent.wait_for_ack().await;
    sleep(Duration::from_millis(600)).await;
    gateway.restart().await;
    for reader in readers {
        reader.resume(&gateway).await;
        reader.wait_for_frame("HAI", 2).await;
        assert_full_replay(&reader).await;
    }
}

#[tokio::test]
async fn a_resume_during_history_continues_at_its_position_after_a_restart() {
    let (Fixture { mut gateway, agent, .. }, open, message) = start_with_history(&[]).await;
    let mut readers = Vec::new();
    for mode in MODES {
        let slow = connect_client(
            &gateway,
            &format!("conversation=c&history={mode}"),
            empty_object(),
            hello_with_credit(1, 1 << 20),
        )
        .await;
        slow.wait_for_data(1).await;
        readers.push((slow, join_with_history(&gateway, mode).await));
    }
    for text in large_texts(50) {
        agent.send_part("AGENT", &message, &text);
    }
    agent.finish_run(&open);
    agent.send_tool_call("SYSTEM", "last", &empty_object());
    agent.wait_for_ack().await;
    gateway.restart().await;
    for (slow, fast) in readers {
        slow.state().in_order.truncate(1);
        for reader in [&slow, &fast] {
            reader.resume(&gateway).await;
            wait_until(
                || "the last frame".into(),
                async || reader.frame_summaries().pop().filter(|l| l == "TOOL_CALL last"),
            )
            .await;
        }
        for channel in ["USER", "AGENT", "SYSTEM", "AUDIO_OUT"] {
            let frames_on_channel = |peer: &Peer| -> Vec<Value> {
                peer.data_frames()
                    .iter()
                    .filter(|f| f["channel"] == channel)
                    .map(|f| json!([f["id"], f["payload"]]))
                    .collect()
            };
            let (mut slow, mut fast) = (frames_on_channel(&slow), frames_on_channel(&fast));
            if channel == "SYSTEM" {
                // The next `RUN_STARTED` may overtake a terminal frame that waits for its run's frames.
                slow.sort_by_key(Value::to_string);
                fast.sort_by_key(Value::to_string);
            }
            assert_eq!(slow, fast, "{channel}");
        }
    }
}

#[tokio::test]
async fn history_reads_the_same_from_memory_from_sealed_blocks_and_after_a_restart() {
    let (Fixture { mut gateway, .. }, ..) =
        start_with_history(&["--replay-window", "250ms", "--agent-grace", "5m"]).await;
    let mut first = Vec::new();
    for mode in MODES {
        first.push(join_with_history(&gateway, mode).await.frame_summaries());
    }
    sleep(Duration::from_millis(600)).await;
    gateway.restart().await;
    for (mode, summaries) in MODES.into_iter().zip(first) {
        assert_eq!(join_with_history(&gateway, mode).await.frame_summaries(), summaries, "{mode}");
    }
}

#[tokio::test]
async fn no_live_frame_overtakes_history_that_waits_for_credit() {
    let (Fixture { gateway, agent, .. }, ..) = start_with_history(&[]).await;
    let reader = connect_client(&gateway, "conversation=c", empty_object(), hello_with_credit(3, 1 << 20)).await;
    agent.send_audio("AUDIO_OUT", b"live", &empty_object()).await;
    agent.ping().await;
    reader.wait_for_data(7).await;
    reader.grant_credit("AGENT", 9, 0);
    assert_eq!(reader.wait_for_data(COMPACT.len() + 1).await[COMPACT.len()].kind(), "AUDIO_CHUNK");
}

#[tokio::test]
async fn a_cancel_during_history_ends_the_run_without_credit_for_the_discarded_audio() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    let run = agent.start_run();
    for _ in 0..10 {
        agent.send_audio("AUDIO_OUT", b"sound", &run).await;
    }
    agent.ping().await;
    let reader =
        connect_client(&gateway, "conversation=c&history=all", empty_object(), hello_with_credit(3, 1 << 20)).await;
    reader.wait_for_frame("AUDIO_CHUNK", 3).await;
    reader.cancel_run(&run);
    reader.ping().await;
    reader.wait_for_idle().await;
    assert_eq!(reader.frame_summaries().last().unwrap(), "RUN_FINISHED CANCELLED");
}
