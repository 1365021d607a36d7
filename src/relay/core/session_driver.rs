//! The part of an attached session that is the same for a connected peer and a built-in agent: reading the log,
//! submitting frames, recording progress and detaching.

use super::log_view::LogView;
use super::replica::SessionContext;
use crate::conversation::{
    Command, Conversation, Cursor, DecodeError, EntrySink, Offset, SentBatch, Session, SessionEpoch,
};
use crate::relay::buffer_pool;
use crate::wire::{EncodedFrame, Frame, PeerRole, Seq};

pub(super) struct SessionDriver {
    session_epoch: SessionEpoch,
    /// Ahead of the conversation's cursor for this session until the next `Progress` command is applied.
    cursor: Cursor,
    /// The cursor's minimum offset in the newest `Progress` command.
    recorded_offset: Offset,
    is_waiting_for_load: bool,
}

/// What a `Progress` command records beside the cursor. A built-in agent has no seqs, and uses the default.
#[derive(Default)]
pub(super) struct LinkProgress {
    pub received: Seq,
    pub rejections_sent_through: Seq,
    pub sent: SentBatch<'static>,
}

impl SessionDriver {
    pub fn new(session: &Session) -> Self {
        Self {
            session_epoch: session.session_epoch(),
            cursor: session.cursor.clone(),
            recorded_offset: session.cursor.min_offset(),
            is_waiting_for_load: false,
        }
    }

    pub fn session_epoch(&self) -> SessionEpoch {
        self.session_epoch
    }

    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// The session's state, unless it has been detached, resumed elsewhere or removed.
    pub fn find_session<'c>(&self, conversation: &'c Conversation) -> Option<&'c Session> {
        conversation.session(self.session_epoch.number).filter(|session| session.epoch == self.session_epoch.epoch)
    }

    /// Passes `sink` the entries that are new to the session.
    pub fn read_log(
        &mut self,
        session: &Session,
        log: LogView<'_>,
        sink: &mut impl EntrySink,
    ) -> Result<(), DecodeError> {
        let conversation = log.conversation;
        // A client distinguishes history from live frames by their order, so no live frame may overtake history.
        let is_in_history =
            |cursor: &Cursor| session.role == PeerRole::Client && cursor.min_offset() < session.join_offset;
        if is_in_history(&self.cursor) {
            conversation.scan((session, &mut self.cursor), session.join_offset, &log, sink)?;
        }
        if !is_in_history(&self.cursor) {
            if std::mem::take(&mut self.cursor.awaits_history_end) {
                sink.end_history();
            }
            conversation.scan((session, &mut self.cursor), conversation.log().end(), &log, sink)?;
        }
        Ok(())
    }

    /// Records whether the session has missed the cache since `log`'s miss count was `miss_count`.
    pub fn track_cache_misses(&mut self, log: LogView<'_>, miss_count: u32) {
        self.is_waiting_for_load = log.miss_count() != miss_count;
    }

    pub fn is_waiting_for_load(&self) -> bool {
        self.is_waiting_for_load
    }

    /// Whether the cursor must be recorded though nothing was sent: it returns credit to clients, or has passed a
    /// sealed block.
    pub fn has_significant_progress(&self, session: &Session, context: &SessionContext<'_>) -> bool {
        let conversation = context.log.conversation;
        let returns_credit =
            || session.role == PeerRole::Agent && conversation.has_backlog() && self.cursor != session.cursor;
        self.recorded_offset < conversation.log().tail_start().min(self.cursor.min_offset())
            || context.pending.is_empty() && returns_credit()
    }

    pub fn record_progress(&mut self, progress: LinkProgress, context: &mut SessionContext<'_>) {
        let LinkProgress { received, rejections_sent_through, sent: mut sends } = progress;
        sends.close();
        let (session_epoch, cursor) = (self.session_epoch, self.cursor.clone());
        let command = Command::Progress { session_epoch, received, rejections_sent_through, cursor, sends };
        context.pending.push(context.now, &command);
        context.pending.add_waiter(session_epoch);
        self.recorded_offset = self.cursor.min_offset();
    }

    pub fn detach(&self, context: &mut SessionContext<'_>) {
        context.pending.push(context.now, &Command::Detach(self.session_epoch));
    }
}

/// Proposes a data frame of the session `session_epoch`. `size` is what it cost in credit.
pub(super) fn submit_frame(
    session_epoch: SessionEpoch,
    seq: Seq,
    size: u32,
    frame: &Frame<'_>,
    context: &mut SessionContext<'_>,
) {
    let mut buffer = buffer_pool::take();
    let frame = EncodedFrame::new(frame, &mut buffer);
    context.pending.push(context.now, &Command::Frame { session_epoch, seq, size, frame });
    context.pending.add_waiter(session_epoch);
    buffer_pool::recycle(buffer);
}
