//! Tracks what was delivered to the application, so that a new session's history duplicates none of it.

use super::keys::frame_key;
use crate::wire::{Frame, Kind};
use std::collections::{HashMap, VecDeque};

/// The number of messages and other frames to track: about 2 MiB. A rejoin requests only the history after the evicted
/// ones.
const CAPACITY: usize = 16_384;

#[derive(Default)]
pub(super) struct Deduplicator {
    entries: HashMap<u64, Progress>,
    /// The keys, oldest first, with the ids of messages.
    order: VecDeque<(u64, Option<Box<str>>)>,
    /// The id of a message up to which the application needs no history.
    pub anchor: Option<Box<str>>,
}

/// A message's progress, in bytes of escaped text. Any other frame is complete once it is recorded.
#[derive(Default)]
struct Progress {
    delivered_bytes: usize,
    /// The bytes received in the current session.
    received_bytes: usize,
    is_complete: bool,
}

impl Deduplicator {
    /// Records a sent frame, which a later session's history will contain.
    pub fn record_sent(&mut self, frame: &Frame<'_>) {
        if !matches!(frame.kind, Kind::MessagePart | Kind::MessageEnd | Kind::AudioChunk) {
            self.insert_entry(frame).is_complete = true;
        }
    }

    pub fn contains(&self, frame: &Frame<'_>) -> bool {
        self.entries.contains_key(&frame_key(frame))
    }

    /// Returns the part of `frame` that was not delivered before. That is all of it unless `may_repeat`.
    pub fn filter_duplicates(&mut self, mut frame: Frame<'static>, may_repeat: bool) -> Option<Frame<'static>> {
        let kind = frame.kind;
        if kind == Kind::AudioChunk {
            return Some(frame);
        }
        let (progress, is_known) = match self.entries.get_mut(&frame_key(&frame)) {
            Some(progress) if progress.is_complete => return (!may_repeat).then_some(frame),
            Some(progress) => (progress, true),
            // The end of audio.
            None if kind == Kind::MessageEnd => return Some(frame),
            None => (self.insert_entry(&frame), false),
        };
        if !matches!(kind, Kind::MessageStart | Kind::MessagePart) {
            progress.is_complete = true;
            return Some(frame);
        }
        let is_restart = is_known && kind == Kind::MessageStart;
        if is_restart {
            progress.received_bytes = 0;
        }
        let repeated = progress.delivered_bytes - progress.received_bytes;
        progress.received_bytes += frame.escaped_text().len();
        progress.delivered_bytes = progress.delivered_bytes.max(progress.received_bytes);
        if may_repeat && (is_restart || repeated > 0) {
            let unseen = frame.escaped_text().get(repeated..).filter(|unseen| !unseen.is_empty())?.to_owned();
            frame.set_escaped_text(&unseen);
            frame.kind = Kind::MessagePart;
        }
        Some(frame)
    }

    fn insert_entry(&mut self, frame: &Frame<'_>) -> &mut Progress {
        if self.order.len() >= CAPACITY
            && let Some((oldest, id)) = self.order.pop_front()
        {
            match self.entries.get(&oldest) {
                Some(Progress { is_complete: false, .. }) if self.order.len() < 2 * CAPACITY => {
                    self.order.push_back((oldest, id));
                }
                _ => {
                    self.entries.remove(&oldest);
                    self.anchor = id.or(self.anchor.take());
                }
            }
        }
        let key = frame_key(frame);
        self.entries.entry(key).or_insert_with(|| {
            self.order.push_back((key, frame.kind.is_message().then(|| frame.topic().into())));
            Progress::default()
        })
    }
}
