//! Generates seeded random batches, valid and invalid, from the current state of a conversation.

use crate::conversation::{
    Attach, Batch, Block, BlockSource, Command, Conversation, ConversationLimits, ConversationMetadata, CreateRun,
    Entry, EntrySink, NodeId, Offset, PeerHello, RequestId, SentBatch, Session, SinkStatus,
};
use crate::wire::{
    Capabilities, Channel, Control, Credit, ErrorCode, ExtensionSet, Fault, Frame, FrameTypeSet, Hello, History, Kind,
    PeerRole, Seq, Timestamp,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use std::time::Duration;

pub struct Workload {
    rng: StdRng,
    now: Timestamp,
    /// Ids are drawn from a window that starts here, so that they repeat.
    first_id: u32,
    sealed_blocks: Vec<(Offset, Block)>,
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        let now = Timestamp(1_700_000_000_000);
        Self { rng: StdRng::seed_from_u64(seed), now, first_id: 0, sealed_blocks: Vec::new() }
    }

    /// Generates a batch, applies it to `conversation`, and returns it.
    pub fn apply_next_batch(&mut self, conversation: &mut Conversation) -> Vec<u8> {
        self.now.0 += if self.rng.random_ratio(1, 100) { self.rng.random_range(0..40_000) } else { 20 };
        self.first_id += u32::from(self.rng.random_ratio(1, 8));
        let mut batch = Vec::new();
        for _ in 0..self.rng.random_range(1..5) {
            let command = self.generate_command(conversation);
            Batch::push(&mut batch, 1, self.now, &command);
        }
        conversation.apply(Batch::open(&batch).unwrap()).unwrap();
        let sealed = std::mem::take(&mut conversation.pending_writes().sealed);
        self.sealed_blocks.extend(sealed.into_iter().map(|(info, block)| (info.end, block)));
        batch
    }

    fn generate_id(&mut self, prefix: &str) -> String {
        format!("{prefix}{}", self.first_id + self.rng.random_range(0..2))
    }

    fn generate_command(&mut self, conversation: &Conversation) -> Command<'static> {
        let Some(session) = conversation.sessions().choose(&mut self.rng) else { return self.generate_attach(None) };
        let session_epoch = session.session_epoch();
        match self.rng.random_range(0..1000) {
            0 if self.rng.random_bool(0.5) => Command::Erase(RequestId(1)),
            0..3 => Command::ReplaceSession { subject: "alice", id: "session1" },
            3..10 => Command::SetLimits(self.generate_limits().into()),
            10..25 => Command::Tick,
            25..45 => Command::Detach(session_epoch),
            45..60 => self.generate_attach(None),
            60..80 => self.generate_attach(Some(session)),
            80..110 => {
                let (subject, id) =
                    (self.rng.random_bool(0.7).then(|| "worker".into()), self.generate_id("agent").into());
                let attach = Attach { node: NodeId(1), role: PeerRole::Agent, subject, id, hello: None, join: None };
                Command::Attach(RequestId(2), Box::new(attach))
            }
            110..125 => {
                let (run_id, message_id) = (self.generate_id("run").into(), self.generate_id("prompt").into());
                let key = self.rng.random_bool(0.5).then(|| self.generate_id("key").into());
                let request = CreateRun {
                    metadata: build_metadata(),
                    run_id,
                    message_id,
                    prompt: "a \"prompt\"".into(),
                    key,
                    claims: Some("{}".into()),
                };
                Command::CreateRun(RequestId(3), Box::new(request))
            }
            125..130 => Command::CancelRun(RequestId(4), self.generate_id("run").leak(), "alice"),
            130..160 => {
                let message = Offset(conversation.log().end().0.saturating_sub(self.rng.random_range(2..6)));
                Command::StartResponse { session_epoch, message }
            }
            160..350 => self.generate_progress(conversation, session),
            _ => {
                let mut frame = self.generate_frame(session.role);
                (frame.id, frame.ts) = (format!("frame{}", self.rng.random::<u16>()).into(), self.now);
                let size = frame.payload().len() as u32;
                Command::Frame { session_epoch, seq: session.received.next(), size, frame: frame.into() }
            }
        }
    }

    fn generate_limits(&mut self) -> ConversationLimits {
        ConversationLimits {
            session_ttl: Duration::from_secs(self.rng.random_range(1..60)),
            replay_window: Duration::from_secs(self.rng.random_range(0..20)),
            agent_grace: Duration::from_millis(self.rng.random_range(100..8000)),
            retention: Duration::from_secs(self.rng.random_range(1..200)),
            max_size: *[4 << 10, 16 << 10, 64 << 20].choose(&mut self.rng).unwrap(),
            max_audio_size: *[2 << 10, 64 << 20].choose(&mut self.rng).unwrap(),
            max_message_size: self.rng.random_range(1000..20_000),
            max_json_depth: self.rng.random_range(2..6),
            max_open_messages: self.rng.random_range(1..8),
            max_runs: self.rng.random_range(1..5),
            max_sessions: self.rng.random_range(1..5),
        }
    }

    fn generate_attach(&mut self, resumed: Option<&Session>) -> Command<'static> {
        let histories = [History::Compact, History::All, History::None, History::After(self.generate_id("user"))];
        let subject = if self.rng.random_ratio(1, 4) { "bob" } else { "alice" };
        let mut attach = Attach {
            node: NodeId(self.rng.random_range(1..3)),
            role: PeerRole::Client,
            subject: Some(subject.into()),
            id: format!("session{}", self.rng.random_range(0..3)).into(),
            hello: Some(PeerHello {
                seq: Seq(1),
                id: self.generate_id("hello").into(),
                last_rx: self.rng.random_ratio(1, 5).then_some(Seq(0)),
                extensions: ExtensionSet::NONE,
                claims: None,
            }),
            join: Some((build_metadata(), histories.choose(&mut self.rng).unwrap().clone())),
        };
        if let Some(session) = resumed {
            let seq = *[Seq(1), session.received, session.received.next()].choose(&mut self.rng).unwrap();
            let last_rx = Seq(self.rng.random_range(0..session.sent_log.sent().0 + 2));
            (attach.role, attach.subject, attach.id) =
                (session.role, Some(session.subject.clone()), session.id.clone());
            attach.hello = Some(PeerHello {
                seq,
                id: self.generate_id("hello").into(),
                last_rx: Some(last_rx),
                extensions: ExtensionSet::NONE,
                claims: None,
            });
        }
        Command::Attach(RequestId(5), Box::new(attach))
    }

    fn generate_frame(&mut self, role: PeerRole) -> Frame<'static> {
        let (channel, audio_channel, prefix) = match role {
            PeerRole::Client => (Channel::USER, Channel::AUDIO_IN, "user"),
            PeerRole::Agent => (Channel::AGENT, Channel::AUDIO_OUT, "answer"),
        };
        let (message_id, run_id) = (self.generate_id(prefix), self.generate_id("run"));
        let frame = match self.rng.random_range(0..100) {
            0..6 => return Frame::run_started(&run_id),
            6..9 => return Frame::run_finished(&run_id, "OK"),
            9 => return Frame::run_error(&run_id, &Fault::custom("FAILED", "the agent failed")),
            10 => return Frame::run_cancel(&run_id, None),
            11..15 => {
                let payload = json!({"call_id": message_id, "tool": "search", "params": {"terms": [["nested"]]}});
                Frame::new(Channel::intern("CUSTOM").unwrap(), Kind::ToolCall, &payload).unwrap()
            }
            15..25 => Frame::audio_chunk(audio_channel, &self.generate_id("audio"), "audio/pcm", vec![7; 300]),
            25..27 => Frame::message_end(audio_channel, &self.generate_id("audio")),
            27..45 => Frame::message_start(channel, &message_id),
            45..50 => Frame::message_end(channel, &message_id),
            _ => {
                let text = "wörd\n".repeat(if self.rng.random_ratio(1, 20) { 500 } else { 1 });
                Frame::message_parts(channel, &message_id, &text).next().unwrap()
            }
        };
        frame.in_run(self.rng.random_bool(0.5).then_some(&run_id))
    }

    fn generate_progress(&mut self, conversation: &Conversation, session: &Session) -> Command<'static> {
        let blocked_channel = *[Channel::AGENT, Channel::USER, Channel::AUDIO_OUT].choose(&mut self.rng).unwrap();
        let mut sink = RecordingSink { blocked_channel, sends: SentBatch::default() };
        let controls = [
            Control::Hello(Box::new(Hello::new(&Capabilities::default(), Some(session.received)))),
            Control::Ping("{}".into()),
            Control::Pong("{}".into()),
            Fault::new(ErrorCode::LimitExceeded, "a limit").with_related_id("frame").into(),
            Control::Replay(Seq(1), Some(Seq(2))),
            Control::Grant(Channel::USER, Credit::new(3, 4000)),
            Control::Pause(Channel::AGENT),
            Control::Resume(Channel::AUDIO_OUT),
        ];
        let control_count = if self.rng.random_ratio(1, 100) { 600 } else { self.rng.random_range(0..2) };
        (0..control_count)
            .for_each(|_| sink.sends.push_control(self.now, controls.choose(&mut self.rng).unwrap().clone()));
        let (mut cursor, source) = (session.cursor.clone(), RawBlocks(&self.sealed_blocks, conversation));
        conversation.scan((session, &mut cursor), conversation.log().end(), &source, &mut sink).unwrap();
        sink.sends.close();
        let (session_epoch, received) = (session.session_epoch(), session.received);
        let rejections_sent_through = Seq(received.0.saturating_sub(2));
        Command::Progress { session_epoch, received, rejections_sent_through, cursor, sends: sink.sends }
    }
}

pub fn build_metadata() -> ConversationMetadata {
    ConversationMetadata {
        name: "chat".into(),
        subject: "alice".into(),
        is_shared: false,
        agent: "echo".into(),
        seed: 7,
        is_agent_required: false,
    }
}

struct RawBlocks<'a>(&'a [(Offset, Block)], &'a Conversation);

impl BlockSource for RawBlocks<'_> {
    fn block_at(&self, _: &Session, offset: Offset) -> Option<(&Block, Offset)> {
        let sealed = self.0.iter().find(|(end, _)| *end > offset).map(|(end, block)| (block, *end));
        sealed.or(Some((self.1.log().tail(), self.1.log().end())))
    }
}

struct RecordingSink {
    blocked_channel: Channel,
    sends: SentBatch<'static>,
}

impl EntrySink for RecordingSink {
    fn accepts(&self) -> FrameTypeSet {
        FrameTypeSet::ALL
    }

    fn is_open(&mut self, channel: Channel) -> bool {
        channel != self.blocked_channel
    }

    fn take(&mut self, entry: &Entry<'_>) -> SinkStatus {
        self.sends.push_entry(entry.offset);
        SinkStatus::Accepted
    }
}
