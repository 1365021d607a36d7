//! A built-in agent's session. It has no link: its output and its cursor are stored in one batch, so after a crash
//! each client frame is either unread or answered.

use super::handshake::{describe_conversation, read_agent_context};
use super::log_view::LogView;
use super::replica::SessionContext;
use super::session_driver::{LinkProgress, SessionDriver, submit_frame};
use crate::agent::Output;
use crate::conversation::{Command, Conversation, Cursor, DecodeError, Entry, EntrySink, Offset, Session, SinkStatus};
use crate::wire::{Channel, ConversationInfo, Frame, FrameTypeSet, Kind, Seq};
use std::sync::Arc;

/// How much an agent reads in one step.
const MAX_READ_BYTES: usize = 1 << 20;
const FRAME_OVERHEAD_BYTES: usize = 256;

/// The result of a built-in agent's read.
pub(crate) enum LocalInput {
    /// The agent no longer has the conversation, and must stop.
    Detached,
    /// The context is being loaded.
    Loading,
    /// The conversation and its past messages, from which the agent starts.
    Context(ConversationInfo),
    Frames {
        /// Client frames, each with the offset at which its text message starts.
        frames: Vec<(Frame<'static>, Option<Offset>)>,
        /// The messages that are still open, once the agent has read the whole log.
        open_messages: Option<Vec<Offset>>,
    },
}

pub(super) struct LocalSession {
    driver: SessionDriver,
    /// The cursor in the newest `Progress` command, if there is one.
    recorded_cursor: Option<Cursor>,
}

impl LocalSession {
    pub fn new(session: &Session) -> Self {
        Self { driver: SessionDriver::new(session), recorded_cursor: None }
    }

    pub fn driver(&self) -> &SessionDriver {
        &self.driver
    }

    /// `message_capacity` is how many more finished messages the agent can queue, or `None` until it has its context.
    pub fn read_input(&mut self, message_capacity: Option<usize>, log: LogView<'_>) -> Result<LocalInput, DecodeError> {
        let (conversation, miss_count) = (log.conversation, log.miss_count());
        let Some(session) = self.driver.find_session(conversation) else { return Ok(LocalInput::Detached) };
        let input = if let Some(message_capacity) = message_capacity {
            let mut collector =
                FrameCollector { conversation, session, frames: Vec::new(), byte_count: 0, message_capacity };
            self.driver.read_log(session, log, &mut collector)?;
            let is_at_end = self.driver.cursor().min_offset() == conversation.log().end();
            let open_messages = is_at_end.then(|| conversation.open_messages());
            LocalInput::Frames { frames: collector.frames, open_messages }
        } else {
            let describe = |messages| LocalInput::Context(describe_conversation(conversation, Some(messages)));
            read_agent_context(session, log).map_or(LocalInput::Loading, describe)
        };
        self.driver.track_cache_misses(log, miss_count);
        Ok(input)
    }

    /// Proposes `outputs` together with the cursor that they follow. Returns whether there was anything to propose.
    pub fn submit_outputs(&mut self, outputs: Vec<Output>, context: &mut SessionContext<'_>) -> bool {
        let session_epoch = self.driver.session_epoch();
        let has_moved = |recorded: &Cursor| recorded != self.driver.cursor() && context.log.conversation.has_backlog();
        let (has_progress, has_outputs) = (self.recorded_cursor.as_ref().is_none_or(has_moved), !outputs.is_empty());
        for output in outputs {
            match output {
                Output::Answering(message) => {
                    context.pending.push(context.now, &Command::StartResponse { session_epoch, message });
                }
                Output::Frame(mut frame) => {
                    frame.ts = context.wall_time;
                    submit_frame(session_epoch, Seq(0), 0, &frame, context);
                }
            }
        }
        if has_progress {
            self.recorded_cursor = Some(self.driver.cursor().clone());
            self.driver.record_progress(LinkProgress::default(), context);
        }
        has_progress || has_outputs
    }
}

struct FrameCollector<'a> {
    conversation: &'a Conversation,
    session: &'a Session,
    frames: Vec<(Frame<'static>, Option<Offset>)>,
    byte_count: usize,
    message_capacity: usize,
}

impl EntrySink for FrameCollector<'_> {
    fn accepts(&self) -> FrameTypeSet {
        FrameTypeSet::ALL
    }

    /// Cancels and audio reach an agent whose message queue is full.
    fn is_open(&mut self, channel: Channel) -> bool {
        self.message_capacity > 0 || channel == Channel::SYSTEM || channel == Channel::AUDIO_IN
    }

    fn take(&mut self, entry: &Entry<'_>) -> SinkStatus {
        if self.byte_count >= MAX_READ_BYTES {
            return SinkStatus::Full;
        }
        self.byte_count += FRAME_OVERHEAD_BYTES + entry.frame.size();
        if entry.frame.kind == Kind::MessageEnd && entry.message.is_some() {
            self.message_capacity = self.message_capacity.saturating_sub(1);
        }
        let mut frame = entry.frame.unpack().into_owned();
        frame.sender = self.conversation.get_sender(entry, self.session).map(|sender| Arc::new(sender.into()));
        self.frames.push((frame, entry.message));
        SinkStatus::Accepted
    }
}
