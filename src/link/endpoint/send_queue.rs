//! A peer's data frames that have no `seq` yet.

use crate::wire::{Channel, Frame, Kind};
use std::collections::VecDeque;

/// Identifies a frame passed to [`Endpoint::send`](super::Endpoint::send). Ids increase in call order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SendId(pub u64);

/// First in, first out, except that a blocked channel blocks no other. No frame overtakes a `RUN_STARTED`, and a
/// terminal frame overtakes nothing, because the gateway drops a run's frames after it.
#[derive(Debug, Default)]
pub(super) struct SendQueue {
    queues: Vec<(Channel, VecDeque<(SendId, Frame<'static>)>)>,
    run_starts: VecDeque<SendId>,
    newest: SendId,
}

impl SendQueue {
    pub fn push(&mut self, frame: Frame<'static>) -> SendId {
        self.newest.0 += 1;
        if frame.kind == Kind::RunStarted {
            self.run_starts.push_back(self.newest);
        }
        match self.queues.iter_mut().find(|(channel, _)| *channel == frame.channel) {
            Some((_, queue)) => queue.push_back((self.newest, frame)),
            None => self.queues.push((frame.channel, [(self.newest, frame)].into())),
        }
        self.newest
    }

    pub fn pop(&mut self, mut can_send: impl FnMut(Channel) -> bool) -> Option<(SendId, Frame<'static>)> {
        let oldest = self.queues.iter().filter_map(|(_, queue)| Some(queue.front()?.0)).min()?;
        let barrier = self.run_starts.front().copied();
        let is_ready = |(send_id, frame): &(SendId, Frame<'_>)| {
            barrier.is_none_or(|start| *send_id <= start) && (*send_id == oldest || !frame.kind.ends_run())
        };
        let ready =
            self.queues.iter_mut().filter(|(channel, queue)| queue.front().is_some_and(is_ready) && can_send(*channel));
        let (_, queue) = ready.min_by_key(|(_, queue)| queue[0].0)?;
        let (send_id, frame) = queue.pop_front()?;
        self.run_starts.pop_front_if(|start| *start == send_id);
        Some((send_id, frame))
    }

    /// Removes the frames of one message.
    pub fn remove(&mut self, is_same_message: impl Fn(&Frame<'_>) -> bool) -> Vec<SendId> {
        let mut removed = Vec::new();
        for (_, queue) in &mut self.queues {
            removed.extend(queue.iter().filter(|(_, frame)| is_same_message(frame)).map(|(send_id, _)| *send_id));
            queue.retain(|(_, frame)| !is_same_message(frame));
        }
        removed
    }

    pub fn len(&self) -> usize {
        self.queues.iter().map(|(_, queue)| queue.len()).sum()
    }

    pub fn into_frames(self) -> impl Iterator<Item = (SendId, Frame<'static>)> {
        self.queues.into_iter().flat_map(|(_, queue)| queue)
    }
}
