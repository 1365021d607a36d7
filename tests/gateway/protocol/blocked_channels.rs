//! Channels that are blocked by a pause or by exhausted credit.

use super::*;

#[tokio::test]
async fn a_paused_channel_blocks_no_other_and_leaves_no_gap() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.pause_channel("AGENT").await;
    agent.send_message("AGENT", &["blocked"]).await;
    agent.send_audio("AUDIO_OUT", b"sound", &empty_object()).await;
    client.wait_for_frame("AUDIO_CHUNK", 1).await;
    client.resume_channel("AGENT");
    client.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(client.frame_summaries(), ["AUDIO_CHUNK", "MESSAGE_START", "MESSAGE_PART blocked", "MESSAGE_END"]);
    assert_full_replay(&client).await;
}

#[tokio::test]
async fn unblocked_frames_keep_log_order_across_channels() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.socket().drop_connection();
    let channels = ["AGENT", "SYSTEM", "AUDIO_OUT"].into_iter().cycle();
    let sent: Vec<Value> =
        channels.take(600).map(|channel| agent.send_tool_call(channel, "t", &empty_object())["id"].clone()).collect();
    agent.ping().await;
    client.resume(&gateway).await;
    assert_eq!(client.wait_for_data(600).await.iter().map(|frame| frame["id"].clone()).collect::<Vec<_>>(), sent);
}

#[tokio::test]
async fn control_frames_pass_a_paused_system_channel_that_has_no_credit() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::with_hello(&[], hello_with_credit(0, 0)).await;
    client.pause_channel("SYSTEM").await;
    client.send_part("USER", "never started", "x");
    client.wait_for_error("PROTOCOL_VIOLATION").await;
    client.wait_for_frame("FLOW_UPDATE", 1).await;
}

#[tokio::test]
async fn a_pause_blocks_one_session_and_ends_with_its_socket() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let other = Peer::client(&gateway, "conversation=c").await;
    client.pause_channel("AGENT").await;
    agent.send_message("AGENT", &large_texts(100)).await;
    other.wait_for_frame("MESSAGE_END", 1).await;
    client.wait_for_idle().await;
    assert_eq!(client.data_frames(), []);
    client.resume(&gateway).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    assert!(client.text("AGENT") == large_texts(100).concat());
}

#[tokio::test]
async fn a_runs_frames_wait_for_its_start() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.pause_channel("SYSTEM").await;
    agent.send_tool_call("AGENT", "outside", &empty_object());
    let run = agent.start_run();
    agent.send_tool_call("AGENT", "inside", &run);
    agent.send_audio("AUDIO_OUT", b"sound", &run).await;
    agent.finish_run(&run);
    agent.ping().await;
    client.wait_for_idle().await;
    assert_eq!(client.frame_summaries(), ["TOOL_CALL outside"]);
    client.resume_channel("SYSTEM");
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(client.frame_summaries()[1..], ["RUN_STARTED", "TOOL_CALL inside", "AUDIO_CHUNK", "RUN_FINISHED OK"]);
}

#[tokio::test]
async fn a_terminal_frame_waits_for_its_runs_frames_and_blocks_no_other_run() {
    let Fixture { mut gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.pause_channel("AUDIO_OUT").await;
    let audio_run = agent.start_run();
    agent.send_audio("AUDIO_OUT", b"sound", &audio_run).await;
    agent.finish_run(&audio_run);
    let text_run = agent.start_run();
    agent.send_tool_call("AGENT", "quick", &text_run);
    agent.finish_run(&text_run);
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await["run_id"], text_run["run_id"]);
    gateway.restart().await;
    client.resume(&gateway).await;
    client.wait_for_frame("RUN_FINISHED", 2).await;
    assert_eq!(client.frame_summaries()[4..], ["AUDIO_CHUNK", "RUN_FINISHED OK"]);
}

#[tokio::test]
async fn a_terminal_frame_waits_for_frames_that_are_blocked_on_credit() {
    let Fixture { gateway: _gateway, client, agent, .. } =
        Fixture::with_hello(&[], hello_with_credit(2, 1 << 20)).await;
    let run = agent.start_run();
    agent.send_message_in_run(&run, "AGENT", &numbered_strings(0..3)).await;
    agent.finish_run(&run);
    agent.ping().await;
    for count in 3..6 {
        client.wait_for_data(count).await;
        client.wait_for_idle().await;
        assert_eq!(client.data_frames().len(), count);
        client.grant_credit("AGENT", 1, 0);
    }
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(client.frame_summaries()[5..], ["MESSAGE_END", "RUN_FINISHED OK"]);
}

#[tokio::test]
async fn a_terminal_frame_does_not_wait_for_frames_that_are_not_for_this_reader() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.pause_channel("USER").await;
    Peer::client(&gateway, "conversation=c").await.send_message("USER", &["blocked"]).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    let run = client.start_run();
    client.send_message_in_run(&run, "USER", &["its own prompt"]).await;
    agent.wait_for_frame("MESSAGE_END", 2).await;
    agent.finish_run(&run);
    agent.ping().await;
    client.wait_for_idle().await;
    assert_eq!(client.frame_summaries(), ["RUN_FINISHED OK"]);
}

#[tokio::test]
async fn a_worker_can_pause_a_channel_and_still_receive_a_cancel() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    agent.pause_channel("USER").await;
    let run = agent.start_run();
    client.wait_for_frame("RUN_STARTED", 1).await;
    client.send_tool_call("USER", "blocked", &empty_object());
    client.cancel_run(&run);
    agent.wait_for_frame("RUN_CANCEL", 1).await;
    agent.resume_channel("USER");
    agent.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(agent.frame_summaries(), ["RUN_CANCEL", "TOOL_CALL blocked"]);
}
