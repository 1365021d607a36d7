//! Flow control in both directions.

use super::*;

fn sum_grants(peer: &Peer, channel: &str, field: &str) -> u64 {
    let hello_seq = peer.state().gateway_hello.as_ref().unwrap().seq();
    let grants = peer
        .frames_of_type("FLOW_UPDATE")
        .into_iter()
        .filter(|f| f.seq() > hello_seq && f["payload"]["channel"] == channel);
    grants.filter_map(|grant| grant["payload"][field].as_u64()).sum()
}

fn send_tool_calls(peer: &Peer, channel: &str, range: std::ops::Range<usize>) {
    for name in numbered_strings(range) {
        peer.send_tool_call(channel, &name, &empty_object());
    }
}

async fn assert_data_frame_count(peer: &Peer, count: usize) {
    peer.wait_for_data(count).await;
    peer.wait_for_idle().await;
    assert_eq!(peer.data_frames().len(), count);
}

#[tokio::test]
async fn a_channel_is_raised_to_its_own_quota_once_it_is_used() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=absent").await;
    for (channel, frames, bytes) in [("USER", 100, 1 << 20), ("AUDIO_IN", 1000, 10 << 20), ("SYSTEM", 50, 512 << 10)] {
        client.send_tool_call(channel, "first", &empty_object());
        client.wait_for_idle().await;
        assert_eq!(50 + sum_grants(&client, channel, "add_messages"), frames);
        assert_eq!((512 << 10) + sum_grants(&client, channel, "add_bytes"), bytes);
    }
}

#[tokio::test]
async fn credit_is_withheld_until_queued_frames_reach_the_agent() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=bot").await;
    let message = client.start_message("USER", &numbered_strings(0..99)).await;
    client.wait_for_ack().await;
    client.send_tool_call("SYSTEM", "another channel", &empty_object());
    client.wait_for_idle().await;
    assert_eq!(sum_grants(&client, "USER", "add_messages"), 50);
    let worker = Worker::connect(&gateway, "bot").await;
    client.send_with_credit("USER", "MESSAGE_END", json!({"message_id": message}), &empty_object(), None).await;
    let agent = worker.session(0).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(agent.text("USER"), numbered_strings(0..99).concat());
}

#[tokio::test]
async fn frames_queued_for_the_agent_count_across_sockets_and_restarts() {
    let mut gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=absent").await;
    send_tool_calls(&client, "USER", 0..100);
    client.wait_for_ack().await;
    gateway.restart().await;
    client.resume(&gateway).await;
    send_tool_calls(&client, "USER", 100..150);
    client.wait_for_ack().await;
    assert_eq!(sum_grants(&client, "USER", "add_messages"), 0);
    send_tool_calls(&client, "USER", 150..151);
    client.expect_fatal_error("FLOW_CONTROL_VIOLATION").await;
}

#[tokio::test]
async fn exceeding_credit_for_one_second_is_fatal_and_a_resume_loses_nothing() {
    let gateway = Gateway::start(&[]).await;
    let (client, started_at) = (Peer::client(&gateway, "agent=bot").await, Instant::now());
    send_tool_calls(&client, "USER", 0..130);
    let error = client.expect_fatal_error("FLOW_CONTROL_VIOLATION").await;
    assert_waited(started_at, 1000);
    assert_eq!(error["payload"]["related_id"], client.state().sent[101]["id"]);
    client.resume(&gateway).await;
    assert_eq!(client.wait_for_frame("HAI", 2).await["payload"]["last_rx_seq"], "101");
    client.wait_for_ack().await;
    let agent = Worker::connect(&gateway, "bot").await.session(0).await;
    agent.wait_for_data(130).await;
    assert_eq!(
        agent.frame_summaries(),
        numbered_strings(0..130).iter().map(|name| format!("TOOL_CALL {name}")).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn byte_credit_is_enforced_but_admits_one_large_frame() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=absent").await;
    client.send_audio("USER", &vec![0; 2 << 20], &empty_object()).await;
    client.wait_for_ack().await;
    client.send_tool_call("USER", "one too many", &empty_object());
    client.expect_fatal_error("FLOW_CONTROL_VIOLATION").await;
}

#[tokio::test]
async fn a_burst_that_ignores_credit_is_accepted_while_the_agent_keeps_up() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    send_tool_calls(&client, "USER", 0..1000);
    agent.wait_for_data(1000).await;
    send_tool_calls(&agent, "AGENT", 0..1000);
    client.wait_for_data(1000).await;
    assert_eq!(
        (client.frame_summaries(), client.frames_of_type("ERROR"), agent.frames_of_type("ERROR")),
        (agent.frame_summaries(), vec![], vec![])
    );
}

#[tokio::test]
async fn a_slow_or_absent_client_slows_neither_the_agent_nor_another_client() {
    let Fixture { gateway, client: slow, agent, .. } = Fixture::with_hello(&[], hello_with_credit(1, 1)).await;
    Peer::client(&gateway, "conversation=c").await.socket().drop_connection();
    let fast = Peer::client(&gateway, "conversation=c").await;
    agent.send_message("AGENT", &large_texts(1200)).await;
    fast.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(slow.data_frames().len(), 1);
    slow.grant_credit("AGENT", 2000, 10 << 20);
    slow.wait_for_frame("MESSAGE_END", 1).await;
    assert!(slow.text("AGENT") == large_texts(1200).concat());
}

#[tokio::test]
async fn a_peers_credit_is_per_channel_and_grants_add_to_it() {
    let Fixture { gateway: _gateway, client, agent, .. } =
        Fixture::with_hello(&[], hello_with_credit(2, 1 << 20)).await;
    send_tool_calls(&agent, "AGENT", 0..10);
    send_tool_calls(&agent, "SYSTEM", 10..20);
    agent.ping().await;
    assert_data_frame_count(&client, 4).await;
    client.grant_credit("AGENT", 1, 0);
    client.send("SYSTEM", "FLOW_UPDATE", json!({"channel": "AGENT", "add_messages": 2}));
    client.send("SYSTEM", "FLOW_UPDATE", json!({"channel": "SYSTEM", "add_bytes": 1000}));
    assert_data_frame_count(&client, 7).await;
    assert_eq!(client.frame_summaries()[4..], ["TOOL_CALL 2,", "TOOL_CALL 3,", "TOOL_CALL 4,"]);
}

#[tokio::test]
async fn audio_costs_its_decoded_length_and_is_sent_while_byte_credit_is_positive() {
    for binary_frames in [true, false] {
        let mut hello = hello_with_credit(100, 1001);
        hello["capabilities"]["binary_frames"] = binary_frames.into();
        let Fixture { client, agent, gateway: _gateway, .. } = Fixture::with_hello(&[], hello).await;
        for _ in 0..4 {
            agent.send_audio("AUDIO_OUT", &[7; 1000], &empty_object()).await;
        }
        agent.ping().await;
        assert_data_frame_count(&client, 2).await;
        client.grant_credit("AUDIO_OUT", 0, 999);
        assert_data_frame_count(&client, 2).await;
        client.grant_credit("AUDIO_OUT", 0, 1);
        assert_data_frame_count(&client, 3).await;
    }
}

#[tokio::test]
async fn any_other_frame_costs_its_length_as_sent() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::with_hello(&[], hello_with_credit(100, 1)).await;
    send_tool_calls(&agent, "AGENT", 0..3);
    agent.ping().await;
    let length = client.wait_for_data(1).await[0].json.to_string().len() as u64;
    client.grant_credit("AGENT", 0, length - 1);
    assert_data_frame_count(&client, 1).await;
    client.grant_credit("AGENT", 0, 1);
    assert_data_frame_count(&client, 2).await;
}

#[tokio::test]
async fn credit_resets_on_each_socket_and_retransmissions_cost_none() {
    let Fixture { gateway, client, agent, .. } = Fixture::with_hello(&[], hello_with_credit(3, 1 << 20)).await;
    send_tool_calls(&agent, "AGENT", 0..20);
    client.wait_for_data(3).await;
    client.grant_credit("SYSTEM", 50, 0);
    client.ping().await;
    client.socket().drop_connection();
    client.state().in_order.truncate(1);
    client.grant_credit("AGENT", 50, 0);
    client.send("SYSTEM", "PAUSE_CHANNEL", json!({"channel": "SYSTEM"}));
    client.reconnect(&gateway).await;
    client.resume_handshake_with(hello_with_credit(2, 1 << 20)).await;
    client.ping().await;
    send_tool_calls(&agent, "SYSTEM", 0..20);
    agent.ping().await;
    assert_data_frame_count(&client, 3 + 2 + 2).await;
}

#[tokio::test]
async fn a_peer_that_never_grants_credit_gets_one_credit_exhausted_error() {
    let Fixture { gateway, client, agent, .. } = Fixture::with_hello(&[], hello_with_credit(1, 1 << 20)).await;
    let (granting, started_at) = (
        connect_client(&gateway, "conversation=c", empty_object(), hello_with_credit(1, 1 << 20)).await,
        Instant::now(),
    );
    granting.grant_credit("AGENT", 1, 0);
    granting.ping().await;
    send_tool_calls(&agent, "AGENT", 0..3);
    let error = client.wait_for_error("CREDIT_EXHAUSTED").await;
    assert_waited(started_at, 2000);
    assert!(error["payload"]["message"].as_str().unwrap().contains("FLOW_UPDATE"));
    send_tool_calls(&agent, "SYSTEM", 0..3);
    sleep(Duration::from_millis(2200)).await;
    client.grant_credit("AGENT", 2, 0);
    assert_data_frame_count(&client, 4).await;
    assert_eq!((client.frames_of_type("ERROR").len(), granting.frames_of_type("ERROR")), (1, vec![]));
}

#[tokio::test]
async fn client_frames_stay_in_the_log_until_the_worker_grants_credit() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::with_hello(&gateway, "bot", hello_with_credit(2, 1 << 20)).await;
    let client = Peer::client(&gateway, "agent=bot").await;
    send_tool_calls(&client, "USER", 0..102);
    let agent = worker.session(0).await;
    client.ping().await;
    assert_data_frame_count(&agent, 2).await;
    agent.grant_credit("USER", 100, 0);
    assert_data_frame_count(&agent, 102).await;
}

#[tokio::test]
async fn credit_is_returned_for_rejected_and_dropped_frames() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "agent=absent").await;
    let ended = client.start_run();
    client.finish_run(&ended);
    for _ in 0..120 {
        client.send_with_credit("USER", "TOOL_CALL", json!({"call_id": "c", "tool": "dropped"}), &ended, None).await;
        client
            .send_with_credit("USER", "MESSAGE_END", json!({"message_id": "never started"}), &empty_object(), None)
            .await;
        client.send_with_credit("USER", "MESSAGE_PART", empty_object(), &empty_object(), None).await;
    }
    client.ping().await;
    assert_eq!(client.error_codes(), ["PROTOCOL_VIOLATION"; 240]);
}
