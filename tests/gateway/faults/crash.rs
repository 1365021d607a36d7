use super::{get_ready_status, list_segments, read_scale, terminate};
use crate::properties::journal;
use crate::support::*;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::collections::HashMap;

/// One side's endless stream of text messages and audio. It can be stopped between any two frames.
struct Stream {
    peer: Peer,
    text: &'static str,
    audio: &'static str,
    count: usize,
}

impl Stream {
    async fn stream_forever(&mut self) {
        loop {
            self.send_next_frame().await;
            if self.count.is_multiple_of(8) {
                sleep(Duration::from_millis(1)).await;
            }
        }
    }

    async fn send_next_frame(&mut self) {
        let (count, id) = (self.count, format!("{}-{}", self.text, self.count / 30));
        let (channel, kind, payload) = match count % 30 {
            0 => (self.text, "MESSAGE_START", json!({"message_id": id})),
            29 => (self.text, "MESSAGE_END", json!({"message_id": id})),
            _ if count % 3 == 1 => (self.audio, "AUDIO_CHUNK", json!({"message_id": "voice", "mime": "audio/pcm"})),
            _ => (self.text, "MESSAGE_PART", json!({"message_id": id, "text": format!("{count} é,")})),
        };
        let audio = (channel == self.audio).then(|| count.to_le_bytes().repeat(80));
        self.peer.send_with_credit(channel, kind, payload, &json!({}), audio).await;
        self.count += 1;
    }
}

/// A client and its agent, both streaming.
struct Load {
    fixture: Fixture,
    up: Stream,
    down: Stream,
}

impl Load {
    async fn start() -> Self {
        let fixture = Fixture::start(&["--agent-grace=5m"]).await;
        let up = Stream { peer: fixture.client.clone(), text: "USER", audio: "AUDIO_IN", count: 0 };
        let down = Stream { peer: fixture.agent.clone(), text: "AGENT", audio: "AUDIO_OUT", count: 0 };
        Self { fixture, up, down }
    }

    async fn run_for(&mut self, millis: u64) {
        let streams = futures::future::join(self.up.stream_forever(), self.down.stream_forever());
        _ = tokio::time::timeout(Duration::from_millis(millis), streams).await;
    }

    /// Resuming also checks that the gateway still has all that it had acknowledged.
    async fn restart(&mut self) {
        let Fixture { gateway, worker, client, .. } = &mut self.fixture;
        gateway.restart().await;
        tokio::join!(client.resume(gateway), worker.resume(gateway));
    }

    /// Returns the number of data frames checked.
    async fn check(&self) -> usize {
        assert_delivered(&self.up, &self.down.peer).await;
        assert_delivered(&self.down, &self.up.peer).await;
        self.up.count + self.down.count
    }
}

async fn assert_delivered(stream: &Stream, receiver: &Peer) {
    let filter_data =
        |frames: &[RecordedFrame]| frames.iter().filter(|frame| frame.is_data()).cloned().collect::<Vec<_>>();
    let has_all =
        |state: &PeerState| state.in_order.iter().filter(|frame| frame.is_data()).nth(stream.count - 1).map(drop);
    receiver.wait_until("every frame", has_all).await;
    let (sent, received) = (filter_data(&stream.peer.state().sent), filter_data(&receiver.state().in_order));
    let content =
        |frame: &RecordedFrame| (["id", "type", "payload"].map(|field| frame[field].clone()), frame.audio.clone());
    assert_eq!(sent.len(), received.len());
    for channel in [stream.text, stream.audio] {
        let on_channel = |frame: &&RecordedFrame| frame["channel"] == channel;
        for (sent, received) in sent.iter().filter(on_channel).zip(received.iter().filter(on_channel)) {
            assert_eq!(content(sent), content(received));
        }
    }
    let mut by_seq = HashMap::new();
    for frame in &receiver.state().arrived {
        assert_ne!(frame.kind(), "ERROR", "{}", frame.json);
        assert_eq!(*by_seq.entry(frame.seq()).or_insert_with(|| content(frame)), content(frame), "one seq, two frames");
    }
}

#[tokio::test]
async fn kills_at_random_times_lose_and_duplicate_no_frame() {
    let (kills, mut random) =
        (read_scale("HAIP_TEST_KILLS", 12), StdRng::seed_from_u64(read_scale("HAIP_TEST_SEED", 1)));
    let mut load = Load::start().await;
    for kill in 0..kills {
        // Some processes run long enough to checkpoint the journal into the archive.
        load.run_for(if kill % 20 == 5 { 1300 } else { random.random_range(1..100) }).await;
        if kill % 4 == 3 {
            // Some are killed during recovery.
            load.fixture.gateway.restart().await;
            sleep(Duration::from_millis(random.random_range(0..30))).await;
        }
        load.restart().await;
    }
    println!("{} frames checked across {} kills", load.check().await, kills + kills / 4);
}

#[tokio::test]
async fn sigterm_drains_and_a_restart_under_load_loses_nothing() {
    let mut load = Load::start().await;
    for _ in 0..2 {
        load.run_for(150).await;
        let Load { fixture: Fixture { gateway, client, agent, .. }, up, down } = &mut load;
        assert_eq!(get_ready_status(gateway).await, Some(200));
        tokio::select! {
            _ = futures::future::join(up.stream_forever(), down.stream_forever()) => {}
            () = terminate(gateway) => {}
        }
        assert_eq!((client.socket().closed().await.0, agent.socket().closed().await.0), (1012, 1012));
        assert_ne!(get_ready_status(gateway).await, Some(200));
        for segment in list_segments(gateway).iter().map(|path| std::fs::read(path).unwrap()) {
            assert_eq!(journal::synced_length(&segment), segment.len());
        }
        load.restart().await;
    }
    load.check().await;
}
