//! Turns the frames that a session's link delivers into commands.

use super::pending_batches::BatchNumber;
use super::replica::SessionContext;
use super::session_driver::submit_frame;
use crate::conversation::{Command, RefusedFrame, Session};
use crate::link::FrameSink;
use crate::wire::{Channel, Credit, Fault, Frame, PeerRole, Seq};
use smallvec::SmallVec;

/// The credit cost of a session's frames in each batch that has not been applied yet.
pub(super) type UnappliedCosts = SmallVec<(BatchNumber, Channel, Credit), 1>;

pub(super) struct CommandSink<'a, 'c> {
    pub session: &'a Session,
    pub unapplied: &'a mut UnappliedCosts,
    pub context: &'a mut SessionContext<'c>,
}

impl FrameSink for CommandSink<'_, '_> {
    fn unconsumed(&self, channel: Channel) -> Credit {
        let backlog = match self.session.role {
            PeerRole::Client => self.context.log.conversation.backlog_size(channel),
            PeerRole::Agent => Credit::default(),
        };
        self.unapplied.iter().filter(|item| item.1 == channel).fold(backlog, |total, (.., cost)| total + *cost)
    }

    fn oldest_retained(&self) -> Seq {
        self.session.sent_log.oldest()
    }

    fn deliver(&mut self, seq: Seq, frame: Frame<'_>, cost: Credit) {
        let size = u32::try_from(cost.bytes).unwrap_or(u32::MAX);
        let session_epoch = self.session.session_epoch();
        match self.context.storage_status.check_frame(&frame, cost.bytes as u64) {
            Err(error) if self.session.role == PeerRole::Client => {
                let (run_id, topic) = (frame.run_id.as_deref().map(Into::into), frame.topic().into());
                let fault = Fault::from(error).with_related_id(&frame.id);
                let refused = RefusedFrame { session_epoch, seq, kind: frame.kind, run_id, topic, fault };
                self.context.pending.push(self.context.now, &Command::RefuseFrame(Box::new(refused)));
                self.context.pending.add_waiter(session_epoch);
            }
            _ => submit_frame(session_epoch, seq, size, &frame, self.context),
        }
        let (batch, channel) = (self.context.pending.newest(), frame.channel);
        match self.unapplied.iter_mut().find(|item| (item.0, item.1) == (batch, channel)) {
            Some((.., total)) => *total += cost,
            None => self.unapplied.push((batch, channel, cost)),
        }
    }

    fn handle_error(&mut self, _: Fault) {
        tracing::debug!(session = ?self.session.id, "received an ERROR frame from the peer");
    }
}
