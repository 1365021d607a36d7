//! Drives one conversation on virtual time.

use super::workload::build_metadata;
use crate::conversation::{
    Attach, Batch, Command, Conversation, Effect, NodeId, Outcome, PeerHello, RequestId, SessionEpoch,
};
use crate::wire::{Channel, ExtensionSet, Frame, History, Kind, PeerRole, Seq, Timestamp};
use std::time::Duration;

pub struct Fixture {
    pub conversation: Conversation,
    pub now: Timestamp,
}

impl Fixture {
    pub fn new() -> Self {
        Self { conversation: Conversation::default(), now: Timestamp(1_700_000_000_000) }
    }

    /// Applies `command` to a restored snapshot, so that every test also checks that its state is stored.
    pub fn apply(&mut self, command: Command<'_>) -> Vec<Effect> {
        let mut batch = Vec::new();
        Batch::push(&mut batch, 1, self.now, &command);
        self.conversation = Conversation::restore(&self.conversation.snapshot()).unwrap();
        self.conversation.apply(Batch::open(&batch).unwrap()).unwrap();
        self.conversation.take_effects()
    }

    pub fn request<'a>(&mut self, build_command: impl FnOnce(RequestId) -> Command<'a>) -> Outcome {
        let outcome = self.apply(build_command(RequestId(1))).into_iter().find_map(|effect| match effect {
            Effect::RequestCompleted(_, outcome) => Some(outcome),
            _ => None,
        });
        outcome.unwrap()
    }

    /// Applies a tick at each deadline within `duration`.
    pub fn advance_time(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(deadline) = self.conversation.deadline().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            self.apply(Command::Tick);
        }
        self.now = end;
    }

    /// Returns the session, or the code of the error.
    pub fn send_hello(&mut self, id: &str, seq: u64, last_rx: Option<u64>) -> Result<SessionEpoch, String> {
        self.attach(Attach {
            node: NodeId(1),
            role: PeerRole::Client,
            subject: Some("alice".into()),
            id: id.into(),
            hello: Some(PeerHello {
                seq: Seq(seq),
                id: format!("hello{seq}").into(),
                last_rx: last_rx.map(Seq),
                extensions: ExtensionSet::NONE,
                claims: None,
            }),
            join: Some((build_metadata(), History::All)),
        })
    }

    pub fn join_client(&mut self, id: &str) -> SessionEpoch {
        self.send_hello(id, 1, None).unwrap()
    }

    pub fn assign_worker(&mut self) -> Result<SessionEpoch, String> {
        let (subject, id) = (Some("worker".into()), "agent".into());
        self.attach(Attach { node: NodeId(1), role: PeerRole::Agent, subject, id, hello: None, join: None })
    }

    fn attach(&mut self, attach: Attach) -> Result<SessionEpoch, String> {
        match self.request(|request_id| Command::Attach(request_id, Box::new(attach))) {
            Outcome::Attached { session_epoch, .. } => Ok(session_epoch),
            Outcome::Rejected(fault) => Err(fault.code),
            outcome => panic!("unexpected outcome {outcome:?}"),
        }
    }

    /// Returns the code of the error, if the frame is rejected.
    pub fn send_frame(&mut self, session_epoch: SessionEpoch, frame: Frame<'static>) -> Option<String> {
        let seq = self.conversation.session(session_epoch.number).unwrap().received.next();
        let effects = self.apply(Command::Frame { session_epoch, seq, size: 1, frame: frame.into() });
        effects.into_iter().find_map(|effect| match effect {
            Effect::FrameRejected(_, _, fault) => Some(fault.code),
            _ => None,
        })
    }

    pub fn send_message(&mut self, session_epoch: SessionEpoch, id: &str, text: &str) {
        Frame::message(Channel::USER, id, text)
            .for_each(|frame| assert_eq!(self.send_frame(session_epoch, frame), None));
    }

    pub fn tail_kinds(&self) -> Vec<Kind> {
        self.conversation.log().tail().entries().map(|entry| entry.unwrap().frame.kind).collect()
    }
}
