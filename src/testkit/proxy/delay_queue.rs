//! The frames that a proxy has buffered in one direction. No I/O and no clock.

use super::Verdict;
use crate::testkit::Parcel;
use std::collections::VecDeque;
use std::time::Duration;
use tokio::time::Instant;

/// How long a frame waits for another to overtake it.
const REORDER_TIMEOUT: Duration = Duration::from_millis(100);
/// The proxy stops reading while this many bytes are buffered.
const MAX_BYTES: usize = 16 << 20;
/// Added to each frame's size, so that the number of small frames is bounded too.
const FRAME_OVERHEAD_BYTES: usize = 128;

#[derive(Debug, Default)]
pub(super) struct DelayQueue {
    queue: VecDeque<(Instant, Parcel)>,
    reordered: VecDeque<ReorderedFrame>,
    bytes: usize,
}

#[derive(Debug)]
struct ReorderedFrame {
    session: String,
    deadline: Instant,
    parcel: Parcel,
}

impl DelayQueue {
    pub fn push(&mut self, parcel: Parcel, verdict: Verdict, now: Instant) {
        if verdict.drop || verdict.cut {
            return;
        }
        let due = now + verdict.delay;
        let session = (verdict.reorder || !self.reordered.is_empty()).then(|| parcel.packet().session.into_owned());
        for parcel in std::iter::repeat_n(parcel, 1 + usize::from(verdict.duplicate)) {
            self.bytes += parcel.size() + FRAME_OVERHEAD_BYTES;
            match session.clone().filter(|_| verdict.reorder) {
                Some(session) => {
                    self.reordered.push_back(ReorderedFrame { session, deadline: due + REORDER_TIMEOUT, parcel })
                }
                None => self.queue.push_back((due, parcel)),
            }
        }
        if let Some(session) = session.filter(|_| !verdict.reorder) {
            let (overtaken, others): (VecDeque<_>, _) =
                self.reordered.drain(..).partition(|reordered| reordered.session == session);
            self.queue.extend(overtaken.into_iter().rev().map(|reordered| (due, reordered.parcel)));
            self.reordered = others;
        }
    }

    /// Removes the next frame that is due at `now`.
    pub fn pop(&mut self, now: Instant) -> Option<Parcel> {
        while let Some(reordered) = self.reordered.pop_front_if(|reordered| reordered.deadline <= now) {
            self.queue.push_back((now, reordered.parcel));
        }
        let (_, parcel) = self.queue.pop_front_if(|(due, _)| *due <= now)?;
        self.bytes -= parcel.size() + FRAME_OVERHEAD_BYTES;
        Some(parcel)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.queue
            .front()
            .map(|(due, _)| *due)
            .into_iter()
            .chain(self.reordered.front().map(|reordered| reordered.deadline))
            .min()
    }

    pub fn has_capacity(&self) -> bool {
        self.bytes < MAX_BYTES
    }
}
