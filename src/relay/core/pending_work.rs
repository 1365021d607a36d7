//! The processing steps that inputs have made necessary.

use crate::conversation::SessionEpoch;

/// The sessions that a step covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// From the first to the last. Concurrent joins have adjacent numbers.
    Range(SessionEpoch, SessionEpoch),
    All,
}

impl Scope {
    pub fn from_session(session_epoch: SessionEpoch) -> Self {
        Self::Range(session_epoch, session_epoch)
    }

    fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Range(first, last), Self::Range(other_first, other_last)) => {
                Self::Range(first.min(other_first), last.max(other_last))
            }
            _ => Self::All,
        }
    }
}

/// One step of processing. The commands that a step proposes are appended before the next step runs, and if applying
/// them changes the conversation, processing starts again.
pub(super) enum Step {
    /// Propose a due tick, check other nodes, and look for an agent.
    Maintain,
    /// Encode the frames that sessions may be sent.
    Transmit(Scope),
    /// Start checkpoints and syncs, and compute the deadline.
    Finish(Scope),
}

#[derive(Default)]
pub(super) struct PendingWork {
    needs_maintenance: bool,
    transmit: Option<Scope>,
    finish: Option<Scope>,
    /// The cost of the output encoded since processing began.
    transmit_cost: usize,
}

impl PendingWork {
    pub fn request(&mut self, scope: Scope) {
        if self.finish.is_none() {
            self.transmit_cost = 0;
        }
        self.needs_maintenance |= scope == Scope::All;
        for pending in [&mut self.transmit, &mut self.finish] {
            *pending = Some(pending.map_or(scope, |pending| pending.merge(scope)));
        }
    }

    pub fn take_step(&mut self) -> Option<Step> {
        if std::mem::take(&mut self.needs_maintenance) {
            return Some(Step::Maintain);
        }
        self.transmit.take().map(Step::Transmit).or_else(|| self.finish.take().map(Step::Finish))
    }

    pub fn transmit_cost(&self) -> usize {
        self.transmit_cost
    }

    pub fn set_transmit_cost(&mut self, cost: usize) {
        self.transmit_cost = cost;
    }
}
