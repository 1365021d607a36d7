//! Audio as binary messages and as base64.

use super::*;
use base64::prelude::{BASE64_STANDARD, Engine};

fn chunk_payload() -> Value {
    json!({"message_id": "speech", "mime": "audio/x-unknown", "duration_ms": "20"})
}

fn generate_bytes(length: usize) -> Vec<u8> {
    (0..=255).cycle().take(length).collect()
}

#[tokio::test]
async fn each_receiver_gets_its_negotiated_audio_encoding() {
    let Fixture { gateway, client: binary_client, agent, .. } = Fixture::start(&[]).await;
    let base64_client = connect_client(&gateway, "conversation=c", empty_object(), json!({"capabilities": null})).await;
    let bytes = generate_bytes(1000);
    let inline = merge_json(chunk_payload(), &json!({"data": BASE64_STANDARD.encode(&bytes)}));
    agent.send_with("AUDIO_OUT", "AUDIO_CHUNK", chunk_payload(), &empty_object(), Some(bytes.clone()));
    agent.send("AUDIO_OUT", "AUDIO_CHUNK", inline.clone());
    for received in binary_client.wait_for_data(2).await {
        assert_eq!(
            (&received["payload"], &received["bin_len"], &received.audio),
            (&chunk_payload(), &json!(1000), &Some(bytes.clone()))
        );
    }
    for received in base64_client.wait_for_data(2).await {
        assert_eq!((&received["payload"], received.get("bin_len")), (&inline, None));
    }
}

#[tokio::test]
async fn the_smallest_and_the_largest_chunk_pass_even_as_text() {
    let gateway = Gateway::start(&[]).await;
    let client = connect_client(&gateway, "", empty_object(), json!({"capabilities": {"binary_frames": false}})).await;
    for (index, length) in [0, 4 << 20].into_iter().enumerate() {
        client.send_audio("AUDIO_IN", &generate_bytes(length), &empty_object()).await;
        let echoed = client.wait_for_frame("AUDIO_CHUNK", index + 1).await;
        assert!(BASE64_STANDARD.decode(echoed["payload"]["data"].as_str().unwrap()).unwrap() == generate_bytes(length));
    }
}

#[tokio::test]
async fn a_clients_audio_goes_to_the_agent_only_and_an_end_may_close_it_with_no_start() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let other = Peer::client(&gateway, "conversation=c").await;
    client.send_with("AUDIO_IN", "AUDIO_CHUNK", chunk_payload(), &empty_object(), Some(vec![1]));
    client.send_with("USER", "AUDIO_CHUNK", chunk_payload(), &empty_object(), Some(vec![2]));
    client.end_message("AUDIO_IN", "speech");
    client.send_tool_call("USER", "last", &empty_object());
    agent.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(agent.frame_summaries(), ["AUDIO_CHUNK", "AUDIO_CHUNK", "MESSAGE_END", "TOOL_CALL last"]);
    agent.send_tool_call("AGENT", "from the agent", &empty_object());
    for reader in [other, Peer::client(&gateway, "conversation=c&history=all").await] {
        reader.wait_for_frame("TOOL_CALL", 1).await;
        assert_eq!(reader.frame_summaries(), ["TOOL_CALL from the agent"]);
    }
}

#[tokio::test]
async fn binary_must_directly_follow_its_envelope_and_match_bin_len() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.socket().send(vec![1, 2, 3]);
    let too_short =
        client.send_with("AUDIO_IN", "AUDIO_CHUNK", chunk_payload(), &json!({"bin_len": 4}), Some(vec![1, 2, 3]));
    let without_binary = client.send_with("AUDIO_IN", "AUDIO_CHUNK", chunk_payload(), &json!({"bin_len": 4}), None);
    client.send_tool_call("USER", "processed normally", &empty_object());
    agent.wait_for_frame("TOOL_CALL", 1).await;
    client.ping().await;
    assert_eq!(client.error_codes(), ["BINARY_FRAME_ERROR"; 3]);
    let related: Vec<Value> =
        client.frames_of_type("ERROR").iter().map(|error| error["payload"]["related_id"].clone()).collect();
    assert_eq!(related, [Value::Null, too_short["id"].clone(), without_binary["id"].clone()]);
    assert_eq!(agent.frame_summaries(), ["TOOL_CALL processed normally"]);
}

#[tokio::test]
async fn the_binary_of_a_rejected_or_duplicate_envelope_is_discarded() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.send_audio("AUDIO_OUT", b"wrong side", &empty_object()).await;
    client.send("AUDIO_IN", "AUDIO_CHUNK", merge_json(chunk_payload(), &json!({"data": "not base64!"})));
    client.send("AUDIO_IN", "AUDIO_CHUNK", chunk_payload());
    let [first, second] = [1, 2]
        .map(|byte| client.build_frame("AUDIO_IN", "AUDIO_CHUNK", chunk_payload(), &empty_object(), Some(vec![byte])));
    [&second, &second, &first, &first].into_iter().for_each(|frame| client.transmit(frame));
    client.wait_for_idle().await;
    assert_eq!(client.error_codes(), ["UNAUTHORIZED", "PROTOCOL_VIOLATION", "PROTOCOL_VIOLATION"]);
    assert_eq!(
        agent.wait_for_data(2).await.into_iter().map(|received| received.audio.unwrap()).collect::<Vec<_>>(),
        [[1], [2]]
    );
}

#[tokio::test]
async fn a_cancel_reaches_a_client_on_a_slow_link_with_little_audio_before_it() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let mut slow = connect_raw_client(&gateway, &["AUDIO_CHUNK", "RUN_FINISHED"]).await;
    let run = agent.start_run();
    for _ in 0..150 {
        agent.send_audio("AUDIO_OUT", &[0; 20_000], &run).await;
    }
    agent.ping().await;
    client.cancel_run(&run);
    client.ping().await;
    let mut chunk_count = 0;
    while !read_text(&mut slow).await.contains("RUN_FINISHED") {
        chunk_count += 1;
    }
    assert!(chunk_count < 50, "{chunk_count} of 150 chunks were delivered despite the cancel");
}
