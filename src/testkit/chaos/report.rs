//! Events and statistics for faults and recovery. They contain no credential and no message text.

use super::Action;
use crate::testkit::Direction;
use crate::wire::{Kind, Seq};
use std::fmt;
use std::time::Duration;

/// An injected fault or a step of recovery. `Display` formats it as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultEvent {
    /// A fault was injected at this frame.
    Injected(FrameLocation, Action),
    /// A lost frame was delivered after this duration.
    Recovered(FrameLocation, Recovery, Duration),
    /// The receiver has not requested this lost frame.
    NeverRequested(FrameLocation),
    /// The session with this number was resumed by a peer that has frames up to this one.
    Resumed(u64, Seq),
}

/// The frame that a [`FaultEvent`] refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameLocation {
    /// Sessions are numbered from 1, as they first appear.
    pub session: u64,
    /// Its direction.
    pub direction: Direction,
    /// Its `seq`, if that can be read.
    pub seq: Option<Seq>,
    /// Its type, if it is a valid frame.
    pub kind: Option<Kind>,
}

/// What caused the retransmission of a lost frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// A `REPLAY_REQUEST`.
    Replay,
    /// The `last_rx_seq` of a `HAI`.
    Resume,
    /// Its sender retransmitted it without a request.
    Unrequested,
}

/// The statistics for one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FaultStats {
    /// Frames that reached the proxy.
    pub frames: u64,
    /// Frames dropped.
    pub dropped: u64,
    /// Frames sent twice.
    pub duplicated: u64,
    /// Frames that were held so that the next could overtake them.
    pub reordered: u64,
    /// Sockets cut.
    pub cuts: u64,
    /// Silent stalls.
    pub stalls: u64,
    /// Dropped or cut frames that their receiver did not have yet.
    pub lost: u64,
    /// Lost frames that were delivered later.
    pub recovered: u64,
    /// Lost frames that are still missing, except control frames that block no data.
    pub unrecovered: u64,
    /// Unrecovered frames that the receiver has not requested.
    pub never_requested: u64,
}

impl fmt::Display for FaultEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (location, verb, rest) = match self {
            Self::Injected(location, action) => (location, action.to_string(), String::new()),
            Self::Recovered(location, recovery, elapsed) => {
                let how = ["by a replay", "by a resume", "unasked"][*recovery as usize];
                (location, "recovered".into(), format!(" {how}, in {elapsed:?}"))
            }
            Self::NeverRequested(location) => {
                let receiver = ["server", "peer"][location.direction as usize];
                (location, "lost".into(), format!(", and the {receiver} NEVER ASKED for it"))
            }
            Self::Resumed(session, seq) => return write!(formatter, "session {session} resumed after frame {seq}"),
        };
        write!(formatter, "session {} {:4} {verb} ", location.session, location.direction)?;
        match (location.seq, location.kind) {
            (Some(seq), Some(kind)) => write!(formatter, "frame {seq} ({kind}){rest}"),
            _ => write!(formatter, "an invalid frame{rest}"),
        }
    }
}

impl fmt::Display for FaultStats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { frames, dropped, duplicated, reordered, cuts, stalls, lost, recovered, never_requested, .. } = self;
        write!(formatter, "{frames} frames, {dropped} dropped, {duplicated} duplicated, {reordered} held back, ")?;
        write!(
            formatter,
            "{cuts} cuts, {stalls} stalls; {lost} lost, {recovered} recovered, {never_requested} never asked for"
        )
    }
}
