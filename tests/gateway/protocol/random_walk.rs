//! A seeded random walk of joins, pauses, tiny credit, cancels, disconnects and kills, checked against what was sent.

use super::*;
use rand::prelude::*;
use std::collections::{HashMap, HashSet};

const CHANNELS: [&str; 4] = ["AGENT", "AUDIO_OUT", "SYSTEM", "USER"];
const STEP_COUNT: usize = 400;

struct Reader {
    peer: Peer,
    /// Whether it joined before the first data frame, and so must also receive all audio.
    is_first_reader: bool,
    /// The total frame credit of each channel on the current socket.
    credit_limits: HashMap<&'static str, u64>,
}

struct RandomWalk {
    random: StdRng,
    gateway: Gateway,
    worker: Worker,
    agent: Peer,
    readers: Vec<Reader>,
    /// The agent's open runs, each with its open message.
    open_runs: Vec<(Value, String)>,
    cancelled: HashSet<Value>,
}

impl RandomWalk {
    async fn start(seed: u64) -> Self {
        let gateway = Gateway::start(&["--agent-grace", "5m", "--replay-window", "300ms"]).await;
        let worker = Worker::connect(&gateway, "bot").await;
        let reader = Reader::connect(&gateway, "compact", 2, true).await;
        let (agent, random) = (worker.session(0).await, StdRng::seed_from_u64(seed));
        agent.ping().await;
        Self { random, gateway, worker, agent, readers: vec![reader], open_runs: Vec::new(), cancelled: HashSet::new() }
    }

    async fn step(&mut self, step: usize) {
        let (index, amount) = (self.random.random_range(0..self.readers.len()), self.random.random_range(1..6));
        let channel = *CHANNELS.choose(&mut self.random).unwrap();
        let reader = &mut self.readers[index];
        match self.random.random_range(0..100) {
            0..45 => self.agent_step(step).await,
            45..65 => reader.grant_credit(channel, amount),
            65..70 => drop(reader.peer.send("SYSTEM", "PAUSE_CHANNEL", json!({"channel": channel}))),
            70..78 => reader.peer.resume_channel(channel),
            78..83 => drop(reader.peer.send_message("USER", &[format!("q{step},"), "?".into()]).await),
            83..85 => {
                if let Some((run, _)) = self.open_runs.choose(&mut self.random) {
                    self.agent.ping().await;
                    reader.peer.cancel_run(run);
                    self.cancelled.insert(run["run_id"].clone());
                }
            }
            85..90 => reader.reconnect(&self.gateway, amount).await,
            90..92 => self.worker.resume(&self.gateway).await,
            92..93 => {
                self.gateway.restart().await;
                self.worker.resume(&self.gateway).await;
                for reader in &mut self.readers {
                    reader.reconnect(&self.gateway, amount).await;
                }
            }
            93..95 if self.readers.len() < 5 => {
                let mode = ["compact", "all"].choose(&mut self.random).unwrap();
                self.readers.push(Reader::connect(&self.gateway, mode, amount, false).await);
            }
            _ => sleep(Duration::from_millis(amount * 4)).await,
        }
        tokio::task::yield_now().await;
    }

    async fn agent_step(&mut self, step: usize) {
        if self.open_runs.is_empty() || self.open_runs.len() < 3 && self.random.random_bool(0.1) {
            let run = self.agent.start_run();
            let message = self.agent.start_message_with("AGENT", &[format!("a{step},")], &run).await;
            return self.open_runs.push((run, message));
        }
        let index = self.random.random_range(0..self.open_runs.len());
        let ((run, message), size) = (&self.open_runs[index], *[1, 10, 6000].choose(&mut self.random).unwrap());
        match self.random.random_range(0..10) {
            0..5 => drop(self.agent.send_part("AGENT", message, &format!("{step:.>size$},"))),
            5..8 => drop(self.agent.send_audio("AUDIO_OUT", &vec![step as u8; size], run).await),
            8 => drop(self.agent.send_tool_call("SYSTEM", &step.to_string(), run)),
            _ => self.finish_run(index),
        }
    }

    fn finish_run(&mut self, index: usize) {
        let (run, message) = self.open_runs.remove(index);
        self.agent.end_message("AGENT", &message);
        self.agent.finish_run(&run);
    }

    /// Ends every run, unblocks every channel, and waits until every peer has received every frame.
    async fn drain(&mut self) {
        while !self.open_runs.is_empty() {
            self.finish_run(0);
        }
        for reader in &mut self.readers {
            for channel in CHANNELS {
                reader.peer.resume_channel(channel);
                reader.grant_credit(channel, 1_000_000);
            }
            reader.peer.ping().await;
            reader.peer.send_message("USER", &["bye"]).await;
            reader.peer.wait_for_ack().await;
        }
        let last = self.agent.send_tool_call("SYSTEM", "last", &empty_object());
        for reader in &self.readers {
            reader
                .peer
                .wait_until("the last frame", |s| s.in_order.iter().any(|f| f["id"] == last["id"]).then_some(()))
                .await;
        }
        self.agent.wait_for_idle().await;
    }

    async fn check(&self) {
        let sent = |peer: &Peer| peer.state().sent.iter().filter(|frame| frame.is_data()).cloned().collect::<Vec<_>>();
        let by_agent = sent(&self.agent);
        let by_clients: Vec<RecordedFrame> = self.readers.iter().flat_map(|reader| sent(&reader.peer)).collect();
        self.agent.wait_for_data(by_clients.len()).await;
        assert_eq!(
            (self.agent.data_frames().len(), collect_texts(&self.agent.data_frames())),
            (by_clients.len(), collect_texts(&by_clients))
        );

        let stored = get_transcript(&self.gateway).await["messages"].as_array().unwrap().clone();
        let stored: HashMap<Value, String> =
            stored.iter().map(|message| (message["id"].clone(), message["text"].as_str().unwrap().into())).collect();
        let sent_texts = collect_texts(&[by_agent.clone(), by_clients].concat());
        let is_not_cancelled = |frame: &&RecordedFrame| !self.cancelled.contains(&frame["run_id"]);
        for start in by_agent.iter().filter(is_not_cancelled).filter(|frame| frame.kind() == "MESSAGE_START") {
            let id = &start["payload"]["message_id"];
            assert!(stored[id] == sent_texts[id], "message {id} differs");
        }
        assert!(stored.iter().all(|(id, text)| sent_texts[id].starts_with(text)));

        let runs = by_agent.iter().filter(|frame| frame.kind() == "RUN_STARTED").count();
        for Reader { peer, is_first_reader, .. } in &self.readers {
            assert!(
                collect_texts(&[peer.data_frames(), sent(peer)].concat()) == stored,
                "a client's messages differ from the log's"
            );
            assert_eq!(count_ordered_runs(&peer.data_frames()), runs);
            assert!(
                peer.error_codes().iter().all(|code| code == "CREDIT_EXHAUSTED"),
                "{:?}",
                peer.frames_of_type("ERROR")
            );
            for kind in ["TOOL_CALL", "AUDIO_CHUNK"].into_iter().take(1 + usize::from(*is_first_reader)) {
                let summarize = |frames: &[RecordedFrame]| -> Vec<_> {
                    let frames = frames.iter().filter(is_not_cancelled).filter(|frame| frame.kind() == kind);
                    frames.map(|frame| (frame["id"].clone(), frame.audio.clone())).collect()
                };
                assert!(
                    summarize(&peer.data_frames()) == summarize(&by_agent),
                    "a client's {kind} frames differ from the agent's"
                );
            }
            let state = peer.state();
            assert!(
                state.arrived.iter().all(|frame| without_ack(frame) == without_ack(&state.in_order[frame.seq() - 1]))
            );
        }
        assert_eq!(self.agent.frames_of_type("ERROR"), []);
    }
}

impl Reader {
    async fn connect(gateway: &Gateway, mode: &str, messages: u64, is_first_reader: bool) -> Self {
        let query = format!("agent=bot&conversation=c&history={mode}");
        let peer = connect_client(gateway, &query, empty_object(), hello_with_credit(messages, 1 << 40)).await;
        Self { peer, is_first_reader, credit_limits: CHANNELS.map(|channel| (channel, messages)).into() }
    }

    fn grant_credit(&mut self, channel: &'static str, messages: u64) {
        self.check_credit();
        self.peer.grant_credit(channel, messages, 0);
        *self.credit_limits.get_mut(channel).unwrap() += messages;
    }

    /// Drops the connection and the last `messages - 1` received frames, and resumes with a credit of `messages`.
    async fn reconnect(&mut self, gateway: &Gateway, messages: u64) {
        self.check_credit();
        self.peer.socket().drop_connection();
        let kept = self.peer.state().in_order.len().saturating_sub(messages as usize - 1);
        self.peer.state().in_order.truncate(kept);
        self.peer.reconnect(gateway).await;
        self.peer.resume_handshake_with(hello_with_credit(messages, 1 << 40)).await;
        self.credit_limits = CHANNELS.map(|channel| (channel, messages)).into();
    }

    fn check_credit(&self) {
        let state = self.peer.state();
        let charged = state.in_order.iter().skip(state.gateway_hello.as_ref().unwrap().seq()).filter(|f| f.is_data());
        for (channel, limit) in &self.credit_limits {
            assert!(charged.clone().filter(|frame| frame["channel"] == *channel).count() as u64 <= *limit);
        }
    }
}

/// The text of each message among `frames`.
fn collect_texts(frames: &[RecordedFrame]) -> HashMap<Value, String> {
    let mut texts = HashMap::<Value, String>::new();
    for frame in frames.iter().filter(|frame| frame.kind().starts_with("MESSAGE_")) {
        let id = &frame["payload"]["message_id"];
        assert_eq!(frame.kind() == "MESSAGE_START", !texts.contains_key(id), "{frame:?}");
        texts.entry(id.clone()).or_default().push_str(frame["payload"]["text"].as_str().unwrap_or_default());
    }
    texts
}

/// Checks that each run has its start, then its frames, then one terminal frame. A cancel may arrive at any time.
fn count_ordered_runs(frames: &[RecordedFrame]) -> usize {
    let mut is_open = HashMap::new();
    for frame in frames.iter().filter(|frame| frame["run_id"].is_string() && frame.kind() != "RUN_CANCEL") {
        let before = is_open.insert(&frame["run_id"], frame.kind() != "RUN_FINISHED");
        assert_eq!(before, (frame.kind() != "RUN_STARTED").then_some(true), "{frame:?}");
    }
    assert!(is_open.values().all(|is_open| !is_open));
    is_open.len()
}

/// `HAIP_WALK_SEEDS=100` runs more seeds.
#[tokio::test]
async fn every_peer_receives_every_frame_once_and_in_order_under_random_operations() {
    for seed in 0..std::env::var("HAIP_WALK_SEEDS").map_or(4, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let mut walk = RandomWalk::start(seed).await;
        for step in 0..STEP_COUNT {
            walk.step(step).await;
        }
        walk.drain().await;
        walk.check().await;
    }
}
