//! Runs whose prompt is never finished, and the end of history.

use super::fixture::*;
use crate::protocol::*;

#[tokio::test]
async fn a_run_ends_once_its_prompt_can_no_longer_be_finished() {
    let Fixture { gateway, client, agent, .. } = &Fixture::start(&["--session-ttl", "200ms"]).await;
    let observer = Peer::client(gateway, "conversation=c").await;
    let complete = start_prompted_run(client).await;
    let abandoned = client.start_run();
    client.start_message_with("USER", &["half"], &abandoned).await;
    client.ping().await;
    client.socket().drop_connection();

    let error = observer.wait_for_frame("RUN_ERROR", 1).await;
    assert_eq!((&error["run_id"], &error["payload"]["code"]), (&abandoned["run_id"], &json!("CLIENT_LOST")));
    assert_eq!(agent.wait_for_frame("RUN_CANCEL", 1).await["payload"], abandoned);
    assert_eq!(get_transcript(gateway).await["activeRun"]["runId"], complete["run_id"]);
}

#[tokio::test]
async fn an_interrupted_prompt_blocks_no_run_and_can_still_be_finished() {
    let Fixture { gateway, client, agent, .. } = &Fixture::start(&["--max-concurrent-runs", "1"]).await;
    let run = client.start_run();
    let id = client.start_message_with("USER", &["half"], &run).await;
    client.ping().await;
    assert_eq!(request_error(build_run_request(gateway, empty_object())).await, "409 run_conflict");
    client.socket().drop_connection();
    let is_accepted = async || (send_request(build_run_request(gateway, empty_object())).await.0 == 202).then_some(());
    wait_until(|| "POST /runs to be accepted".into(), is_accepted).await;

    client.resume(gateway).await;
    client.end_message("USER", &id);
    assert_eq!(agent.wait_for_frame("MESSAGE_END", 2).await["payload"]["message_id"], id);
    agent.finish_run(&run);
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await["payload"]["status"], "OK");
}

#[tokio::test]
async fn a_new_session_can_resend_the_prompt_of_the_one_that_it_replaces() {
    let Fixture { gateway, client, agent, .. } = &Fixture::start(&[]).await;
    let (resent, abandoned) = (client.start_run(), client.start_run());
    for run in [&resent, &abandoned] {
        client.start_message_with("USER", &["half"], run).await;
    }
    client.ping().await;
    let successor = duplicate_session(client, gateway, "conversation=c", empty_object()).await;
    successor.handshake(empty_object()).await;
    successor.start_message_with("USER", &["again"], &resent).await;
    assert_eq!(agent.wait_for_frame("RUN_CANCEL", 1).await["payload"], abandoned);
    assert_eq!(get_transcript(gateway).await["activeRun"]["runId"], resent["run_id"]);
}

fn list_types(peer: &Peer) -> Vec<String> {
    let is_listed = |frame: &&RecordedFrame| frame.is_data() || frame.kind() == "HISTORY_END";
    peer.state().in_order.iter().filter(is_listed).map(|frame| frame.kind().into()).collect()
}

#[tokio::test]
async fn history_end_comes_once_even_without_history() {
    let hello = hello_with_extensions(&["history_end"]);
    let Fixture { mut gateway, worker, client, agent } = Fixture::with_hello(&[], hello.clone()).await;
    client.wait_for_frame("HISTORY_END", 1).await;
    assert_full_replay(&client).await;
    gateway.restart().await;
    worker.resume(&gateway).await;
    client.reconnect(&gateway).await;
    client.resume_handshake_with(hello).await;
    agent.send_tool_call("AGENT", "live", &empty_object());
    client.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(list_types(&client), ["HISTORY_END", "TOOL_CALL"]);
}

#[tokio::test]
async fn history_ends_after_a_cancel_discards_part_of_it() {
    let Fixture { gateway, client, agent, .. } = &Fixture::start(&[]).await;
    let run = agent.start_run();
    for _ in 0..5 {
        agent.send_audio("AUDIO_OUT", b"speech", &run).await;
    }
    client.wait_for_frame("AUDIO_CHUNK", 5).await;
    let mut hello = hello_with_credit(3, 1 << 20);
    hello["capabilities"]["extensions"] = json!(["history_end"]);
    let reader = connect_client(gateway, "conversation=c&history=all", empty_object(), hello).await;
    reader.wait_for_frame("AUDIO_CHUNK", 3).await;
    client.cancel_run(&run);
    reader.wait_for_frame("RUN_FINISHED", 1).await;
    let chunk = "AUDIO_CHUNK";
    assert_eq!(list_types(&reader), ["RUN_STARTED", chunk, chunk, chunk, "HISTORY_END", "RUN_CANCEL", "RUN_FINISHED"]);
}
