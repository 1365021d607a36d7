//! History is read in segments, and sent in slices of text.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

async fn wait_for_history(reader: &Peer) -> Vec<RecordedFrame> {
    let count = reader.capabilities()["history_frames"].as_u64().unwrap() as usize;
    reader.wait_for_data(count).await;
    reader.wait_for_idle().await;
    let frames = reader.data_frames();
    assert_eq!(frames.len(), count);
    frames
}

fn list_contents(frames: &[RecordedFrame], channel: &str) -> Vec<Value> {
    let frames = frames.iter().filter(|frame| frame["channel"] == channel);
    frames.map(|frame| json!([frame["id"], frame["ts"], frame["run_id"], frame["payload"]])).collect()
}

#[tokio::test]
async fn history_has_at_most_64_kib_of_text_in_a_frame_and_is_the_same_after_a_resume_inside_an_entry() {
    let Fixture { mut gateway, client, agent, .. } = start_fixture(&[]).await;
    let (question, run) = ("é\"😀\n\u{1}\\".repeat(20_000), client.start_run());
    client.send_with("USER", "MESSAGE_START", json!({"message_id": "q", "text": question, "author": "a"}), &run, None);
    client.end_message("USER", "q");
    client.ping().await;
    let (large_part, small_parts) = (generate_text(MIB), large_texts(400));
    send_large_message(&agent, &large_part, &run).await;
    agent.send_message_in_run(&run, "AGENT", &small_parts).await;
    agent.finish_run(&run);
    agent.wait_for_ack().await;

    let fast = Peer::client(&gateway, "conversation=c").await;
    let frames = wait_for_history(&fast).await;
    assert!(fast.text("USER") == question && fast.text("AGENT") == large_part + &small_parts.concat());
    assert!(frames.iter().all(|frame| frame["payload"]["text"].to_string().len() <= (64 << 10) + 2));
    assert!(frames.len() < 50, "{} frames", frames.len());
    let ids: std::collections::HashSet<String> = frames.iter().map(|frame| frame["id"].to_string()).collect();
    assert_eq!((ids.len(), &frames[1]["payload"]["author"]), (frames.len(), &json!("a")));
    assert!(fast.frames_of_type("MESSAGE_PART").iter().all(|part| part["run_id"] == run["run_id"]));

    let slow = connect_client(&gateway, "conversation=c", empty_object(), hello_with_credit(3, 1 << 30)).await;
    slow.wait_for_data(7).await;
    gateway.restart().await;
    slow.resume(&gateway).await;
    slow.wait_for_frame("RUN_FINISHED", 1).await;
    for channel in ["USER", "AGENT", "SYSTEM"] {
        assert!(list_contents(&slow.data_frames(), channel) == list_contents(&frames, channel), "{channel}");
    }
    fast.resume(&gateway).await;
    assert_full_replay(&fast).await;
    assert_full_replay(&slow).await;
}

#[tokio::test]
async fn history_is_replayed_unchanged_after_its_first_blocks_are_evicted() {
    let Fixture { gateway, agent, .. } = start_fixture(&["--max-conversation-size", "1MiB"]).await;
    let send_messages = async |count| {
        for _ in 0..count {
            agent.send_message("AGENT", &large_texts(40)).await;
        }
        agent.ping().await;
    };
    send_messages(15).await;
    let anchor = agent.send_message("AGENT", &["anchor"]).await;
    send_messages(8).await;
    let reader = Peer::client(&gateway, &format!("conversation=c&history=after:{anchor}")).await;
    wait_for_history(&reader).await;
    let first_id = get_transcript(&gateway).await["messages"][0]["id"].clone();
    send_messages(10).await;
    assert_ne!(get_transcript(&gateway).await["messages"][0]["id"], first_id);
    // Each replay must rebuild its segments.
    wait_for_metric(&gateway, "memory_bytes", "conversations", |bytes| bytes == 0).await;
    assert_full_replay(&reader).await;
}

#[tokio::test]
async fn a_tool_call_that_completed_in_a_later_segment_is_not_shown_as_pending() {
    let Fixture { gateway, agent, .. } = start_fixture(&[]).await;
    let run = agent.start_run();
    agent.send_tool_call("AGENT", "search", &run);
    send_large_message(&agent, &generate_text(MIB), &run).await;
    agent.send_with("AGENT", "TOOL_DONE", json!({"call_id": "search"}), &run, None);
    agent.ping().await;
    let reader = Peer::client(&gateway, "conversation=c&history=none").await;
    wait_for_history(&reader).await;
    assert_eq!(reader.frame_summaries(), ["RUN_STARTED", "TOOL_CALL search", "TOOL_DONE"]);
}

#[tokio::test]
async fn joiners_that_do_not_read_hold_little_memory() {
    let Fixture { mut gateway, agent, .. } = start_fixture(&[]).await;
    send_large_message(&agent, &generate_text(8 * MIB), &empty_object()).await;
    gateway.restart().await;
    let baseline = read_memory_bytes(&gateway, "VmHWM:");
    let _joiners = futures::future::join_all((0..30).map(|_| connect_raw_client(&gateway, &MESSAGE_TYPES))).await;
    let growth = read_memory_bytes(&gateway, "VmHWM:") - baseline;
    assert!(growth < 96 * MIB, "the peak grew by {growth} bytes");
}
