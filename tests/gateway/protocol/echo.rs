//! The built-in `echo`.

use super::*;

#[tokio::test]
async fn echo_answers_each_finished_message_in_a_run_of_its_own_or_the_clients() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "").await;
    client.start_message("USER", &["never finished"]).await;
    let run = client.start_run();
    client.send_message_in_run(&run, "USER", &["one ", "two\n"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert!(client.data_frames().iter().all(|frame| frame["run_id"] == run["run_id"] && frame.kind() != "RUN_STARTED"));
    for text in numbered_strings(0..60) {
        client.send_message("USER", &[text]).await;
    }
    client.wait_for_frame("RUN_FINISHED", 61).await;
    assert_eq!(client.text("AGENT"), format!("one two\n{}", numbered_strings(0..60).concat()));
    assert_eq!((client.frames_of_type("RUN_STARTED").len(), client.frames_of_type("ERROR")), (60, vec![]));
}

#[tokio::test]
async fn echo_returns_every_chunk_once_across_a_kill() {
    let mut gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "").await;
    let chunks: Vec<Vec<u8>> = (0..200).map(|number| vec![number; 640]).collect();
    for (index, bytes) in chunks.iter().enumerate() {
        client.send_audio("AUDIO_IN", bytes, &empty_object()).await;
        if index == 120 {
            client.wait_for_frame("AUDIO_CHUNK", 1).await;
            gateway.restart().await;
            client.resume(&gateway).await;
        }
    }
    client.end_message("AUDIO_IN", "speech on AUDIO_IN");
    client.wait_for_frame("MESSAGE_END", 1).await;
    let echoed = client.frames_of_type("AUDIO_CHUNK");
    assert!(
        echoed.iter().all(|received| received["channel"] == "AUDIO_OUT" && received["payload"]["mime"] == "audio/opus")
    );
    assert!(echoed.into_iter().map(|received| received.audio.unwrap()).eq(chunks));
}

#[tokio::test]
async fn across_kills_each_message_gets_one_run_and_each_run_one_terminal_frame() {
    let mut gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "").await;
    for (index, text) in numbered_strings(0..60).into_iter().enumerate() {
        client.send_message("USER", &[text]).await;
        if index % 20 == 15 {
            client.wait_for_frame("RUN_STARTED", index - 10).await;
            gateway.restart().await;
            client.resume(&gateway).await;
        }
    }
    let count_terminal_frames =
        || client.frames_of_type("RUN_FINISHED").len() + client.frames_of_type("RUN_ERROR").len();
    wait_until(
        || format!("60 terminal frames, not {}", count_terminal_frames()),
        async || (count_terminal_frames() >= 60).then_some(()),
    )
    .await;
    client.wait_for_idle().await;
    assert_eq!((client.frames_of_type("RUN_STARTED").len(), count_terminal_frames()), (60, 60));
    let echoed: Vec<usize> = client.text("AGENT").split_terminator(',').map(|n| n.parse().unwrap()).collect();
    assert!(
        echoed.is_sorted_by(|a, b| a < b) && echoed.len() >= client.frames_of_type("RUN_FINISHED").len(),
        "{echoed:?}"
    );
}

#[tokio::test]
async fn the_prompt_of_a_rejected_run_is_not_answered() {
    let gateway = Gateway::start(&["--max-concurrent-runs", "1"]).await;
    let client = Peer::client(&gateway, "").await;
    let (accepted, refused) = (client.start_run(), client.start_run());
    client.send_message_in_run(&refused, "USER", &["refused"]).await;
    client.send_message_in_run(&accepted, "USER", &["accepted"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    client.ping().await;
    assert_eq!(client.text("AGENT"), "accepted");
    assert_eq!(client.error_codes(), ["RUN_LIMIT_EXCEEDED", "RUN_NOT_FOUND"]);
}
