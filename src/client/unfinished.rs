//! A client's unfinished messages, retained so that a new session can resend them from their start.

use super::Error;
use super::keys::{frame_key, hash_id};
use super::outbox::{OutboundFrame, ReceiptSender};
use crate::wire::{Frame, Kind, json, new_id};
use std::collections::{HashMap, HashSet};

/// Each is keyed by the hash of its id on the wire, and is retained until its `MESSAGE_END` is acknowledged.
#[derive(Default)]
pub(super) struct UnfinishedMessages {
    unfinished: HashMap<u64, UnfinishedMessage>,
    /// The replacement ids of open messages, keyed by the hash of the id that the application uses.
    aliases: HashMap<u64, String>,
    started_count: u64,
}

struct UnfinishedMessage {
    index: u64,
    start: Frame<'static>,
    /// The text of its parts, escaped.
    text: String,
}

/// The frames that a new session's history proves to be stored.
#[derive(Default)]
pub(super) struct StoredFrameSet {
    present: HashSet<u64>,
    ended: HashSet<u64>,
}

impl StoredFrameSet {
    pub fn record_frame(&mut self, frame: &Frame<'_>) {
        if frame.kind == Kind::MessageEnd { &mut self.ended } else { &mut self.present }.insert(frame_key(frame));
    }
}

impl UnfinishedMessages {
    /// Records an outbound frame, and applies its message's replacement id if there is one.
    pub fn record_frame(&mut self, outbound: &mut OutboundFrame) {
        let frame = &mut outbound.frame;
        if !frame.kind.is_message() {
            return;
        }
        if !self.aliases.is_empty() {
            let original_key = frame_key(frame);
            self.aliases.get(&original_key).into_iter().for_each(|alias| set_message_id(frame, alias));
            if frame.kind == Kind::MessageEnd {
                self.aliases.remove(&original_key);
            }
        }
        if frame.kind == Kind::MessageStart {
            self.started_count += 1;
            let message = || UnfinishedMessage { index: self.started_count, start: frame.clone(), text: String::new() };
            self.unfinished.entry(frame_key(frame)).or_insert_with(message);
        } else if let Some(message) = self.unfinished.get_mut(&frame_key(frame)) {
            message.text.push_str(frame.escaped_text());
        }
    }

    /// Call this when the `MESSAGE_END` is acknowledged, or the message is rejected.
    pub fn remove_message(&mut self, message: u64) {
        self.unfinished.remove(&message);
    }

    /// The gateway drops what is sent in a run that has ended.
    pub fn remove_run(&mut self, run_id: Option<&str>) {
        self.unfinished.retain(|_, message| message.start.run_id.as_deref() != run_id);
    }

    /// Returns the frames that a new session must send: those in `held` that are not stored, and the prefixes of their
    /// messages. The flag says whether audio was discarded.
    pub fn recover(
        &mut self,
        mut held: Vec<OutboundFrame>,
        stored_frames: &StoredFrameSet,
    ) -> (Vec<OutboundFrame>, bool) {
        // Audio that is duplicated or has a gap is worse than a reported failure.
        let sent_audio = held.iter().filter(|outbound| outbound.was_sent && outbound.frame.kind == Kind::AudioChunk);
        let lost_audio: HashSet<u64> = sent_audio.map(|outbound| frame_key(&outbound.frame)).collect();
        held.retain(|OutboundFrame { frame, receipt_sender, was_sent }| {
            let key = frame_key(frame);
            if lost_audio.contains(&key) {
                receipt_sender.fail(&Error::AudioLost);
                return false;
            }
            if frame.kind.is_message() {
                !(stored_frames.ended.contains(&key) && self.unfinished.contains_key(&key))
            } else {
                !(*was_sent && stored_frames.present.contains(&key))
            }
        });
        let mut unfinished: Vec<(u64, UnfinishedMessage)> = self.unfinished.drain().collect();
        unfinished.retain(|(key, _)| !stored_frames.ended.contains(key) && !lost_audio.contains(key));
        unfinished.sort_by_key(|(_, message)| message.index);
        let mut unacked_frames: HashMap<u64, Vec<&mut OutboundFrame>> = HashMap::new();
        for outbound in held.iter_mut().filter(|outbound| outbound.frame.kind.is_message()) {
            unacked_frames.entry(frame_key(&outbound.frame)).or_default().push(outbound);
        }
        let mut outbound_frames = Vec::new();
        for (key, message) in unfinished {
            let unacked_frames = unacked_frames.remove(&key).unwrap_or_default();
            outbound_frames.extend(self.rebuild_acked_prefix(
                message,
                unacked_frames,
                stored_frames.present.contains(&key),
            ));
        }
        outbound_frames.append(&mut held);
        (outbound_frames, !lost_audio.is_empty())
    }

    /// Rebuilds the acknowledged prefix of `message`. The caller must send the returned frames before `unacked_frames`.
    fn rebuild_acked_prefix(
        &mut self,
        mut message: UnfinishedMessage,
        mut unacked_frames: Vec<&mut OutboundFrame>,
        is_partly_stored: bool,
    ) -> Vec<OutboundFrame> {
        let find =
            |kind| unacked_frames.iter().find(|outbound| outbound.frame.kind == kind).map(|outbound| outbound.was_sent);
        let (start, end) = (find(Kind::MessageStart), find(Kind::MessageEnd));
        // Under its original id, a message that was already stored is rejected instead of being duplicated.
        let keeps_id = start == Some(false) || end == Some(true) && !is_partly_stored;
        if !keeps_id {
            let (old, id) = (message.start.topic().into_owned(), new_id());
            unacked_frames.iter_mut().for_each(|outbound| set_message_id(&mut outbound.frame, &id));
            set_message_id(&mut message.start, &id);
            if end.is_none() {
                let original_key =
                    self.aliases.iter().find(|(_, alias)| **alias == old).map(|(original_key, _)| *original_key);
                self.aliases.insert(original_key.unwrap_or_else(|| hash_id(&old)), id);
            }
        }
        let parts = unacked_frames.iter().filter(|outbound| outbound.frame.kind == Kind::MessagePart);
        let unacked_bytes: usize = parts.map(|outbound| outbound.frame.escaped_text().len()).sum();
        let stored = json::unescape(&message.text[..message.text.len().saturating_sub(unacked_bytes)]);
        let (first, id) = (&message.start, message.start.topic());
        let parts = Frame::message_parts(first.channel, &id, &stored).map(|part| part.in_run(first.run_id.as_deref()));
        let receipt_sender =
            unacked_frames.last().map_or_else(|| ReceiptSender::new().0, |outbound| outbound.receipt_sender.clone());
        let frames = start.is_none().then(|| first.clone()).into_iter().chain(parts);
        let outbound_frames = frames
            .map(|frame| OutboundFrame { frame, receipt_sender: receipt_sender.clone(), was_sent: true })
            .collect();
        drop(id);
        self.unfinished.insert(frame_key(&message.start), message);
        outbound_frames
    }
}

/// Replaces `frame` with a new frame of message `id`. The rest of its payload is unchanged.
fn set_message_id(frame: &mut Frame<'static>, id: &str) {
    let text = frame.escaped_text().to_owned();
    let members = json::parse_members(frame.payload()).unwrap_or_default();
    let values = members.into_iter().map(|(name, value)| (name, serde_json::from_str(value.get()).unwrap_or_default()));
    let mut payload: serde_json::Map<_, _> = values.collect();
    payload.insert("message_id".into(), id.into());
    // Text can hold half a surrogate pair, so it is carried over in its escaped form.
    let has_text = payload.get_mut("text").map(|value| *value = "".into()).is_some();
    let Ok(mut renamed) = Frame::new(frame.channel, frame.kind, &payload.into()) else { return };
    if has_text {
        renamed.set_escaped_text(&text);
    }
    (renamed.run_id, renamed.thread_id) = (frame.run_id.take(), frame.thread_id.take());
    *frame = renamed;
}
