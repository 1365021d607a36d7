//! Fault definitions, and the conditions that trigger them.

use crate::testkit::Direction;
use crate::testkit::proxy::Verdict;
use crate::wire::{Kind, Seq};
use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

/// Longer than the gateway's 45 s timeout for an idle socket.
pub const DEFAULT_STALL: Duration = Duration::from_secs(60);

/// An action, and the frames that it applies to.
///
/// The first frame of a session on a socket, its opening `HAI`, is exempt unless `kind` or [`When::Nth`] selects it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    /// The action to inject.
    pub action: Action,
    /// Which of the matching frames trigger it.
    pub when: When,
    /// Match only frames in this direction.
    pub direction: Option<Direction>,
    /// Match only frames of this type.
    pub kind: Option<Kind>,
    /// Match only a frame that is the first to acknowledge one of this type.
    pub acks: Option<Kind>,
}

/// What happens to a frame. [`Verdict`] has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It is dropped.
    Drop,
    /// It arrives twice.
    Duplicate,
    /// The next one overtakes it.
    Reorder,
    /// It is delayed.
    Delay(Duration),
    /// The connection is dropped just before it.
    Cut,
    /// The fault's direction, or both if it has none, stalls just before it.
    Stall(Duration),
}

/// Which of the matching frames trigger a fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    /// Each, with this probability.
    Probability(f64),
    /// The match with this one-based number in each session, counted across its sockets.
    Nth(NonZeroU64),
    /// The next one, each time that this many have passed on a socket.
    After(NonZeroU64),
}

/// The properties of a frame that a fault matches on.
pub(super) struct FrameInfo {
    pub direction: Direction,
    pub kind: Option<Kind>,
    pub seq: Option<Seq>,
    pub ack: Option<Seq>,
    /// It is its session's first frame in this direction on this socket.
    pub is_opening: bool,
    /// Its zero-based index among its session's frames in this direction.
    pub position: u64,
}

/// The matching state of one fault in one session.
#[derive(Clone, Debug, Default)]
pub(super) struct MatchState {
    matched: u64,
    /// For each direction, the oldest frame whose `ack` the fault waits for.
    unacknowledged: [Option<Seq>; 2],
}

impl Fault {
    /// A fault for frames of any type, in both directions.
    pub fn new(action: Action, when: When) -> Self {
        Self { action, when, direction: None, kind: None, acks: None }
    }

    /// `passed_count` is the fault's count on this socket. `random_fraction` is in `0.0..1.0`.
    pub(super) fn should_inject(
        &self,
        frame: &FrameInfo,
        match_state: &mut MatchState,
        passed_count: &mut u64,
        random_fraction: f64,
    ) -> bool {
        if !self.matches(frame, match_state) {
            return false;
        }
        match self.when {
            When::Probability(probability) => random_fraction < probability,
            When::Nth(nth) => {
                match_state.matched += 1;
                match_state.matched == nth.get()
            }
            When::After(count) => {
                *passed_count = if *passed_count == count.get() { 0 } else { *passed_count + 1 };
                *passed_count == 0
            }
        }
    }

    fn matches(&self, frame: &FrameInfo, match_state: &mut MatchState) -> bool {
        if self.acks.is_some() {
            let own = &mut match_state.unacknowledged[frame.direction as usize];
            *own = own.or(frame.seq.filter(|_| frame.kind == self.acks));
            let awaited = &mut match_state.unacknowledged[frame.direction.reverse() as usize];
            if awaited.take_if(|seq| frame.ack >= Some(*seq)).is_none() {
                return false;
            }
        }
        let is_selected = self.kind == Some(Kind::Hai) || frame.position == 0 && matches!(self.when, When::Nth(_));
        (is_selected || !frame.is_opening)
            && self.direction.is_none_or(|direction| direction == frame.direction)
            && self.kind.is_none_or(|kind| Some(kind) == frame.kind)
    }

    pub(super) fn apply(&self, verdict: &mut Verdict) {
        match self.action {
            Action::Drop => verdict.drop = true,
            Action::Duplicate => verdict.duplicate = true,
            Action::Reorder => verdict.reorder = true,
            Action::Delay(delay) => verdict.delay += delay,
            Action::Cut => verdict.cut = true,
            Action::Stall(stall) => match self.direction {
                Some(direction) => verdict.stall[direction as usize] = stall,
                None => verdict.stall = [stall; 2],
            },
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drop => formatter.write_str("dropped"),
            Self::Duplicate => formatter.write_str("duplicated"),
            Self::Reorder => formatter.write_str("held back"),
            Self::Delay(delay) => write!(formatter, "added {delay:?} to"),
            Self::Cut => formatter.write_str("cut the socket before"),
            Self::Stall(stall) => write!(formatter, "went silent for {stall:?} before"),
        }
    }
}
