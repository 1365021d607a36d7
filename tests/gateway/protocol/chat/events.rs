use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

/// The `data` of each event and the text between events, in order.
fn list_stream_items(peer: &Peer) -> Vec<String> {
    let mut items = vec![String::new()];
    for frame in peer.data_frames().iter().filter(|frame| frame["channel"] == "AGENT") {
        match frame["payload"]["data"].as_str() {
            Some(data) => items.extend([data.into(), String::new()]),
            None => items.last_mut().unwrap().push_str(frame["payload"]["text"].as_str().unwrap_or_default()),
        }
    }
    items
}

#[tokio::test]
async fn events_keep_their_order_with_text_through_compaction() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (run, agent) = (client.send_turn(empty_object(), "prompt").await, worker.session(0).await);
    let id = agent.start_message_with("AGENT", &[""; 0], &run).await;
    let mut expected = Vec::new();
    // Enough frames for several sealed blocks.
    for index in 0..20 {
        for _ in 0..30 {
            let part = json!({"message_id": id, "text": format!("{index},")});
            agent.send_with_credit("AGENT", "MESSAGE_PART", part, &run, None).await;
        }
        agent.send_with_credit("AGENT", "EVENT", json!({"data": format!("event {index}")}), &run, None).await;
        expected.extend([format!("{index},").repeat(30), format!("event {index}")]);
    }
    expected.push(String::new());
    agent.ping().await;

    let mut readers = vec![client];
    for history in ["compact", "none", "all"] {
        readers.push(connect_chat_client(&gateway, history).await);
    }
    agent.end_message("AGENT", &id);
    agent.finish_run(&run);
    for reader in &readers {
        reader.wait_for_frame("RUN_FINISHED", 1).await;
        assert_eq!(list_stream_items(reader), expected);
    }
    assert_eq!(readers[1].frames_of_type("MESSAGE_PART").len(), 19);
    assert_full_replay(&readers[1]).await;

    let text: String = expected.iter().step_by(2).map(String::as_str).collect();
    let plain_history = read_history(&gateway, "compact", empty_object()).await;
    assert_eq!(plain_history[3..], [format!("MESSAGE_START {text}"), "MESSAGE_END".into(), "RUN_FINISHED OK".into()]);
    assert_eq!(read_transcript(&gateway).await[1], format!("assistant: {text}"));
    let events = read_events(&gateway, &run, "").await;
    assert_eq!((events.len(), &events[602]["result"]["summary"]), (603, &json!(text)));
}

#[tokio::test]
async fn partial_history_has_the_request_and_events_of_open_runs_only() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let client = connect_chat_client(&gateway, "compact").await;
    let agent = worker.session(0).await;
    let open = client.send_turn(empty_object(), "open").await;
    agent.send_event(&open, "in the open run");
    let finished = client.send_turn(empty_object(), "finished").await;
    agent.send_event(&finished, "in the finished run");
    agent.answer_turn(&finished, "answer").await;
    let newest_id = client.wait_for_frame("MESSAGE_END", 1).await["payload"]["message_id"].clone();
    for history in ["none".into(), format!("after:{}", newest_id.as_str().unwrap())] {
        let reader = connect_chat_client(&gateway, &history).await;
        reader.wait_for_frame("EVENT", 1).await;
        reader.wait_for_idle().await;
        assert_eq!(reader.text("USER"), "request open");
        assert_eq!(list_stream_items(&reader), ["", "in the open run", ""]);
    }
}

#[tokio::test]
async fn an_event_needs_the_agent_its_channel_and_a_run() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", chat_hello()).await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (run, agent) = (client.send_turn(empty_object(), "prompt").await, worker.session(0).await);
    client.send_with("USER", "EVENT", json!({"data": "{}"}), &run, None);
    client.wait_for_error("UNAUTHORIZED").await;
    agent.send_with("SYSTEM", "EVENT", json!({"data": "{}"}), &run, None);
    agent.send_event(&empty_object(), "{}");
    agent.send_with("AGENT", "EVENT", json!({"data": {}}), &run, None);
    agent.send_event(&json!({"run_id": "unknown"}), "{}");
    agent.finish_run(&run);
    agent.send_event(&run, "after the end");
    agent.wait_for_idle().await;
    assert_eq!(
        agent.error_codes(),
        ["PROTOCOL_VIOLATION", "PROTOCOL_VIOLATION", "PROTOCOL_VIOLATION", "RUN_NOT_FOUND"]
    );
    client.wait_for_idle().await;
    assert_eq!(client.frame_summaries(), ["RUN_FINISHED OK"]);
}

#[tokio::test]
async fn tool_frames_keep_their_order_with_text_for_a_chat_client() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (run, agent) = (client.send_turn(empty_object(), "prompt").await, worker.session(0).await);
    // Enough parts for the block to be stored compacted.
    let id = agent.start_message_with("AGENT", &["a"; 30], &run).await;
    agent.send_tool_call("AGENT", "search", &run);
    agent.send_part("AGENT", &id, "b");
    agent.send_with("AGENT", "TOOL_DONE", json!({"call_id": "search"}), &run, None);
    agent.send_part("AGENT", &id, "c");
    agent.ping().await;

    let start = format!("MESSAGE_START {}", "a".repeat(30));
    let expected = [&start, "TOOL_CALL search", "MESSAGE_PART b", "TOOL_DONE", "MESSAGE_PART c"];
    assert_eq!(read_history(&gateway, "compact", chat_hello()).await[5..], expected);
    let expected = [&format!("{start}bc"), "TOOL_CALL search", "TOOL_DONE"];
    assert_eq!(read_history(&gateway, "compact", empty_object()).await[3..], expected);
}
