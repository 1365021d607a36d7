//! One subject does everything that costs memory at once.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;
use futures::future::join_all;
use tokio_util::sync::CancellationToken;

const MEMORY_CAP: usize = 1 << 30;

/// Returns a peer that retains none of the frames that `send` sent.
async fn connect_and_send(gateway: &Gateway, send: impl FnOnce(&Peer)) -> Peer {
    let peer = connect_client(gateway, "", empty_object(), json!({"accept_events": ["HAI", "PONG", "ERROR"]})).await;
    send(&peer);
    peer.state().sent.iter_mut().for_each(|frame| frame.audio = None);
    peer
}

#[tokio::test(flavor = "multi_thread")]
async fn under_a_cap_of_1_gib_the_gateway_survives_and_another_subject_loses_nothing() {
    // The flag has its default for this cap, which is set after the start.
    let Fixture { gateway, agent, .. } = start_fixture(&["--max-memory=512MiB"]).await;
    let (process_id, cap) = (gateway.process.id().unwrap() as i32, MEMORY_CAP as u64);
    rlimit::prlimit(process_id, rlimit::Resource::DATA, Some((cap, cap)), None).unwrap();
    let run = agent.start_run();
    send_large_message(&agent, &generate_text(30 * MIB), &run).await;
    agent.finish_run(&run);
    agent.wait_for_ack().await;

    let (other, is_done) =
        (connect_client(&gateway, "", json!({"sub": "bob"}), empty_object()).await, CancellationToken::new());
    let chat = async {
        let mut prompts = Vec::new();
        while !is_done.is_cancelled() {
            prompts.push(format!("prompt {} of the other subject,", prompts.len()));
            other.send_message("USER", &prompts[prompts.len() - 1..]).await;
            other.wait_for_frame("RUN_FINISHED", prompts.len()).await;
            sleep(Duration::from_millis(50)).await;
        }
        prompts
    };
    let abuse = async {
        let summary_path = run_path(&run, "events?after=62");
        let open_gaps = async {
            let mut peers = Vec::new();
            for _ in 0..20 {
                peers.push(connect_and_send(&gateway, |peer| send_audio_behind_gap(peer, 3, 4 * MIB)).await);
                sleep(Duration::from_millis(100)).await;
            }
            peers
        };
        let send_large_frame = |peer: &Peer| {
            let payload = json!({"message_id": "speech", "mime": "audio/pcm"});
            peer.send_with("AUDIO_IN", "AUDIO_CHUNK", payload, &empty_object(), Some(vec![1; 3 * MIB]));
        };
        let held = tokio::join!(
            open_unread_responses(&gateway, "/conversations/c", 30),
            open_unread_responses(&gateway, &summary_path, 30),
            join_all((0..30).map(|_| connect_raw_client(&gateway, &MESSAGE_TYPES))),
            join_all((0..30).map(|_| send_unfinished_body(&gateway))),
            join_all((0..10).map(|_| connect_and_send(&gateway, send_large_frame))),
            open_gaps,
        );
        wait_for_metric(&gateway, "memory_pressure_total", "connections", |count| count >= 10).await;
        is_done.cancel();
        held
    };
    let (prompts, _held) = tokio::join!(chat, abuse);

    assert_eq!((other.text("AGENT"), other.error_codes()), (prompts.concat(), Vec::new()));
    other.ping().await;
    let peak_bytes = read_memory_bytes(&gateway, "VmHWM:");
    println!("peak of {} MiB, with {} prompts answered", peak_bytes / MIB, prompts.len());
    assert!(peak_bytes < MEMORY_CAP / 2, "the peak was {peak_bytes} bytes");
}
