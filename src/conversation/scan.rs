//! Advances a session's cursor: which entries it is sent, and in what order.

use super::session::{Session, View};
use super::state::Conversation;
use super::text_slice::{find_slice_len, needs_slicing, slice_entry};
use crate::format::v2::{Block, Cursor, DeferredRunEnd, Entry, Visibility};
use crate::format::{DecodeError, Offset};
use crate::wire::{Channel, Extension, FrameTypeSet, Kind, PeerRole};
use std::ops::Range;

/// Beyond this number, a terminal frame that has to wait blocks its channel.
const MAX_DEFERRED_RUN_ENDS: usize = 256;

/// Provides the entries for a scan.
pub trait BlockSource {
    /// The block that covers `offset` for `session` and the offset after it, or `None` while it is loading.
    fn block_at(&self, session: &Session, offset: Offset) -> Option<(&Block, Offset)>;
}

/// Consumes the entries of a scan.
pub trait EntrySink {
    /// The frame types that it accepts.
    fn accepts(&self) -> FrameTypeSet;
    /// Whether a frame can be sent on `channel` now.
    fn is_open(&mut self, channel: Channel) -> bool;
    /// Consumes `entry`, or stops the scan before it.
    fn take(&mut self, entry: &Entry<'_>) -> SinkStatus;
    /// Like [`take`](Self::take), for only the bytes `range` of a history entry's escaped text.
    fn take_slice(&mut self, entry: &Entry<'_>, range: Range<usize>) -> SinkStatus {
        self.take(&slice_entry(entry, range))
    }
    /// Called once for a session with the `history_end` extension, between its history and its first live entry.
    fn end_history(&mut self) {}
}

/// Whether an [`EntrySink`] consumed an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SinkStatus {
    /// It did.
    Accepted,
    /// It has no capacity now.
    Full,
}

struct Scan<'a, S> {
    conversation: &'a Conversation,
    session: &'a Session,
    cursor: &'a mut Cursor,
    sink: &'a mut S,
    /// Blocked channels that have reopened, and are being read up to `cursor.next`.
    reopened_channels: Vec<Channel>,
}

impl Conversation {
    /// Passes to `sink` the entries before `until` that `session` can be sent, in log order on each channel.
    pub fn scan(
        &self,
        (session, cursor): (&Session, &mut Cursor),
        until: Offset,
        source: &impl BlockSource,
        sink: &mut impl EntrySink,
    ) -> Result<(), DecodeError> {
        if session.role == PeerRole::Agent && !self.has_backlog() && cursor.min_offset() >= session.join_offset {
            *cursor = Cursor::at(self.log.end());
            return Ok(());
        }
        // After a cancellation, a channel may be blocked at audio that has been discarded.
        let has_new_cancellation = cursor.next < self.cancelled_before;
        let blocked_channels = cursor.blocked_channels.iter().map(|(channel, _)| *channel);
        let reopened_channels =
            blocked_channels.filter(|channel| has_new_cancellation || sink.is_open(*channel)).collect();
        let mut scan = Scan { conversation: self, session, cursor, sink, reopened_channels };
        let mut offset = scan.find_next_offset(Offset(0));
        'blocks: while offset < until {
            let Some((block, block_end)) = source.block_at(session, offset) else { break };
            for entry in block.entries_from(offset) {
                let entry = entry?;
                if entry.offset >= until {
                    break;
                }
                scan.advance_to(entry.offset);
                if scan.visit_entry(&entry) == SinkStatus::Full {
                    return Ok(());
                }
                scan.advance_to(entry.offset.next());
                offset = scan.find_next_offset(entry.offset.next());
                if offset > entry.offset.next() {
                    continue 'blocks;
                }
            }
            scan.advance_to(block_end.min(until));
            offset = scan.find_next_offset(block_end);
        }
        Ok(())
    }

    fn is_recipient(&self, session: &Session, entry: &Entry<'_>, accepts: FrameTypeSet) -> bool {
        let (kind, is_before_join) = (entry.frame.kind, entry.offset < session.join_offset);
        let get_run = || entry.run.and_then(|run| self.runs.get(run));
        if kind == Kind::Error {
            return session.role == PeerRole::Client && !is_before_join;
        }
        let is_from_client = entry.role == Some(PeerRole::Client);
        let is_addressed = match session.role {
            // The gateway's own `RUN_CANCEL` tells the agent to stop.
            PeerRole::Agent => {
                (is_from_client || kind == Kind::RunCancel)
                    && match entry.visibility {
                        Visibility::Normal => {
                            kind != Kind::RunStarted
                                || session.extensions.contains(Extension::Chat)
                                || get_run().is_none_or(|run| !run.is_continuation())
                        }
                        Visibility::Request => {
                            get_run().is_some_and(|run| run.end.is_none_or(|end| entry.offset < end))
                        }
                        Visibility::Imported => false,
                    }
            }
            PeerRole::Client => {
                entry.sender_session != Some(session.number)
                    && !(entry.is_audio && is_from_client)
                    && session.may_observe(entry)
            }
        };
        let accepts_audio =
            || accepts.contains(Kind::AudioChunk) && get_run().is_none_or(|run| !run.is_audio_discarded);
        let accepts_type = accepts.contains(kind) || kind.extension().is_some();
        if !is_addressed
            || !accepts_type
            || !entry.is_visible_with(session.extensions)
            || entry.is_audio && !accepts_audio()
        {
            return false;
        }
        let (View::Handover(message_starts), true) = (&session.view, is_before_join) else { return true };
        let run_ended_before_join =
            entry.run.is_some() && get_run().is_none_or(|run| run.end.is_some_and(|end| end < session.join_offset));
        let is_unsent = || kind == Kind::RunStarted || self.agent.backlog().contains(entry.offset);
        !run_ended_before_join
            && entry.message.map_or_else(is_unsent, |start| message_starts.binary_search(&start).is_ok())
    }
}

impl<S: EntrySink> Scan<'_, S> {
    /// Records that every entry before `offset` has been visited.
    fn advance_to(&mut self, offset: Offset) {
        if !self.reopened_channels.is_empty() {
            let has_caught_up = offset >= self.cursor.next;
            self.cursor.blocked_channels.retain_mut(|(channel, blocked_at)| {
                let is_advancing = self.reopened_channels.contains(channel) && *blocked_at <= offset;
                if is_advancing {
                    *blocked_at = offset;
                }
                !(is_advancing && has_caught_up)
            });
            if has_caught_up {
                self.reopened_channels.clear();
            }
        }
        self.cursor.next = self.cursor.next.max(offset);
    }

    /// The first offset from `from` whose entry may be sendable.
    fn find_next_offset(&mut self, from: Offset) -> Offset {
        let reopened =
            self.cursor.blocked_channels.iter().filter(|(channel, _)| self.reopened_channels.contains(channel));
        let mut next = reopened.map(|(_, blocked_at)| *blocked_at).fold(self.cursor.next, Offset::min);
        for index in 0..self.cursor.deferred_run_ends.len() {
            let deferred = self.cursor.deferred_run_ends[index];
            if (from..next).contains(&deferred.offset) && self.can_send_run_end(deferred) {
                next = deferred.offset;
            }
        }
        next.max(from)
    }

    fn can_send_run_end(&mut self, deferred: DeferredRunEnd) -> bool {
        !self.has_unsent_frames(deferred.run) && self.sink.is_open(deferred.channel)
    }

    fn has_unsent_frames(&self, run_start: Offset) -> bool {
        let run = self.conversation.runs.get(run_start).filter(|_| !self.cursor.blocked_channels.is_empty());
        let Some(run) = run else { return false };
        run.last_entries.iter().any(|last| {
            let is_recipient =
                !(last.is_audio && run.is_audio_discarded) && last.sole_writer != Some(self.session.number);
            is_recipient && self.cursor.blocked_at(last.channel).is_some_and(|blocked_at| blocked_at <= last.offset)
        })
    }

    fn has_unsent_run_start(&self, entry: &Entry<'_>) -> bool {
        let run_start = entry.run.filter(|start| *start < entry.offset && !self.cursor.blocked_channels.is_empty());
        let Some(run) = run_start.and_then(|start| self.conversation.runs.get(start)) else { return false };
        run.opener != Some(self.session.number)
            && self.cursor.blocked_at(run.start_channel).is_some_and(|blocked_at| blocked_at <= run.start)
    }

    /// Sends, skips or defers `entry`, or blocks its channel. Only a full sink stops the scan.
    fn visit_entry(&mut self, entry: &Entry<'_>) -> SinkStatus {
        let (offset, channel, kind) = (entry.offset, entry.frame.channel, entry.frame.kind);
        if let Some(index) = self.cursor.deferred_run_ends.iter().position(|deferred| deferred.offset == offset) {
            if !self.can_send_run_end(self.cursor.deferred_run_ends[index]) {
                return SinkStatus::Accepted;
            }
            let status = self.sink.take(entry);
            if status == SinkStatus::Accepted {
                self.cursor.deferred_run_ends.remove(index);
            }
            return status;
        }
        let is_next_on_channel = match self.cursor.blocked_at(channel) {
            // The gateway's errors are control frames, which a blocked channel does not delay.
            Some(blocked_at) if kind != Kind::Error => {
                blocked_at == offset && self.reopened_channels.contains(&channel)
            }
            _ => offset >= self.cursor.next,
        };
        if !is_next_on_channel || !self.conversation.is_recipient(self.session, entry, self.sink.accepts()) {
            return SinkStatus::Accepted;
        }
        if kind == Kind::Error {
            return self.sink.take(entry);
        }
        let awaited_run = entry.run.filter(|run| kind.ends_run() && self.has_unsent_frames(*run));
        if let Some(run) = awaited_run.filter(|_| self.cursor.deferred_run_ends.len() < MAX_DEFERRED_RUN_ENDS) {
            self.cursor.deferred_run_ends.push(DeferredRunEnd { offset, run, channel });
        } else if awaited_run.is_some() || self.has_unsent_run_start(entry) || !self.sink.is_open(channel) {
            self.block_channel(channel, offset);
        } else if self.session.reads_segments_at(offset) && needs_slicing(entry) {
            return self.send_slices(entry);
        } else {
            return self.sink.take(entry);
        }
        SinkStatus::Accepted
    }

    fn block_channel(&mut self, channel: Channel, offset: Offset) {
        self.reopened_channels.retain(|reopened| *reopened != channel);
        if self.cursor.blocked_at(channel).is_none() {
            self.cursor.blocked_channels.push((channel, offset));
        }
    }

    /// Sends the rest of `entry`'s text, until the sink is full or the channel is blocked.
    fn send_slices(&mut self, entry: &Entry<'_>) -> SinkStatus {
        let (offset, channel, text) = (entry.offset, entry.frame.channel, entry.frame.escaped_text());
        let partial = self.cursor.partial_entries.extract_if(.., |(partial, _)| *partial == offset).last();
        let (mut start, mut status) = (partial.map_or(0, |(_, sent_bytes)| sent_bytes), SinkStatus::Accepted);
        while start < text.len() && status == SinkStatus::Accepted {
            if !self.sink.is_open(channel) {
                self.block_channel(channel, offset);
                break;
            }
            let end = start + find_slice_len(&text[start..]);
            status = self.sink.take_slice(entry, start..end);
            if status == SinkStatus::Accepted {
                start = end;
            }
        }
        self.cursor.partial_entries.extend((1..text.len()).contains(&start).then_some((offset, start)));
        status
    }
}
