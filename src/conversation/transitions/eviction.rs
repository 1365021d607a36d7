//! Seals the log's tail, and evicts what exceeds a size limit or is no longer referenced.

use crate::conversation::session::{Session, View};
use crate::conversation::state::Conversation;
use crate::format::{Offset, SessionNumber};
use crate::wire::{ErrorCode, Fault, PeerRole};
use std::collections::HashSet;

impl Conversation {
    pub(super) fn seal_block(&mut self) {
        self.sealed_preview = self.compute_preview();
        let (block_id, mut sent_log_blob) = (self.log.next_block_id(), Vec::new());
        for session in self.sessions.iter_mut() {
            session.sent_log.seal_page(block_id, session.number, &mut sent_log_blob);
        }
        self.log.seal_block(sent_log_blob);
    }

    /// Entries from `retain_from` are never evicted. Open and unsent entries are evicted only above twice the limit.
    pub(super) fn enforce_size_limits(&mut self, retain_from: Offset) {
        let limit = self.limits.max_size;
        let (start_offset, history_start_offset) = (self.log.start_offset(), self.log.history_start_offset());
        let can_evict = |block_end: Offset, first_needed: Option<Offset>, size: u64| {
            size > limit
                && block_end <= retain_from
                && (size / 2 > limit || first_needed.is_none_or(|first_needed| block_end <= first_needed))
        };
        let first_unsent = self.agent.backlog().first_offset();
        while (self.log.blocks_from(self.log.start_offset()).next())
            .is_some_and(|block| can_evict(block.end, first_unsent, self.log.text_size()))
        {
            self.log.advance_start_offset();
        }
        if self.log.history_size() > limit {
            let first_needed =
                self.open_starts().chain(first_unsent).filter(|start| *start >= history_start_offset).min();
            while self
                .log
                .first_block()
                .is_some_and(|block| can_evict(block.end, first_needed, self.log.history_size()))
            {
                self.log.advance_history_start_offset();
            }
        }
        let is_history_truncated = self.log.history_start_offset() != history_start_offset;
        if is_history_truncated || self.log.start_offset() != start_offset {
            self.handle_truncation(is_history_truncated);
        }
        if self.log.audio_size() > self.limits.max_audio_size {
            let (limit, mut audio_start_offset) = (self.limits.max_audio_size, Offset(0));
            self.log.retain_audio(|block, audio_size| {
                let is_evicted = audio_size > limit && block.end <= retain_from;
                if is_evicted {
                    audio_start_offset = block.end;
                }
                !is_evicted
            });
            self.evict_lagging_sessions(audio_start_offset, Offset(0));
        }
    }

    /// Evicts every entry, and keeps the sessions that have read them all.
    pub(super) fn evict_all_entries(&mut self) {
        self.seal_block();
        self.log.clear();
        self.handle_truncation(true);
        (self.runs, self.legacy_subjects, self.tool_calls) = Default::default();
    }

    fn handle_truncation(&mut self, is_history_truncated: bool) {
        let start_offset = self.log.start_offset();
        let evicted_history_end = if is_history_truncated { self.evict_messages_and_runs() } else { Offset(0) };
        self.evict_lagging_sessions(start_offset, evicted_history_end);
    }

    /// Evicts what starts before the history does. Returns the offset after the last entry of those messages.
    fn evict_messages_and_runs(&mut self) -> Offset {
        let history_start = self.log.history_start_offset();
        let limit = self.limits.max_size;
        let message = format!("the conversation exceeded its size limit of {limit} bytes while the message was open");
        let fault = Fault::new(ErrorCode::LimitExceeded, message);
        let rejections: Vec<_> = (self.messages.open().filter(|message| message.start < history_start))
            .filter_map(|message| {
                let writer = self.session(message.writer?)?;
                Some((writer.session_epoch(), writer.received, fault.clone().with_related_id(&message.id)))
            })
            .collect();
        rejections.into_iter().for_each(|(session_epoch, seq, fault)| self.reject_frame(session_epoch, seq, fault));
        self.truncate_messages(|message| message.start < history_start, Some(&fault));
        self.runs.evict_before(history_start);
        self.superseded.evict_before(history_start);
        self.messages.evict_before(history_start)
    }

    /// Removes the sessions that still need an entry before `start_offset`, or history before `evicted_history_end`.
    fn evict_lagging_sessions(&mut self, start_offset: Offset, evicted_history_end: Offset) {
        let is_evicted = |session: &Session, min: Offset, max: Offset| match session.view {
            View::Compact(_) if min < session.join_offset => {
                min < evicted_history_end || max >= session.join_offset && session.join_offset < start_offset
            }
            _ => min < start_offset,
        };
        let is_backlog_evicted = self.agent.evict_before(start_offset);
        let is_lagging = |session: &&Session| match session.role {
            PeerRole::Client => is_evicted(session, session.cursor.min_offset(), self.log.end()),
            PeerRole::Agent => {
                is_backlog_evicted || session.cursor.min_offset() < start_offset.min(session.join_offset)
            }
        };
        let lagging: Vec<(SessionNumber, PeerRole)> =
            self.sessions.iter().filter(is_lagging).map(|session| (session.number, session.role)).collect();
        let fault = Fault::new(ErrorCode::ResumeFailed, "frames were evicted before this session was sent them");
        for (number, role) in lagging {
            match role {
                PeerRole::Client => self.remove_session(number, Some(fault.clone())),
                PeerRole::Agent => self.handle_agent_loss(number, Some(fault.clone())),
            }
        }
        if is_backlog_evicted && self.log.start_offset() < self.log.end() {
            self.notify_clients(&Fault::new(
                ErrorCode::AgentLost,
                "frames were evicted before any agent was sent them",
            ));
        }
        for session in self.sessions.iter_mut() {
            let mut sent_log = std::mem::take(&mut session.sent_log);
            sent_log.remove_evicted(|min, max| is_evicted(session, min, max));
            session.sent_log = sent_log;
        }
    }

    /// Deletes the audio and sent-log blobs that no replay, resume or agent can need.
    pub(super) fn delete_unreferenced_blobs(&mut self) {
        let block_ids: HashSet<u64> = self.sessions.iter().flat_map(|session| session.sent_log.block_ids()).collect();
        self.log.retain_sent_log_blobs(|block_id| block_ids.contains(&block_id));
        if self.log.audio_size() == 0 {
            return;
        }
        // Compact history has no audio.
        let skip_history = |session: &Session, offset: Offset| {
            if session.reads_history_at(offset) { session.join_offset } else { offset }
        };
        let first_unread = self.sessions.clients().map(|session| skip_history(session, session.cursor.min_offset()));
        let mut needed_ranges: Vec<(Offset, Offset)> =
            first_unread.chain(self.agent.backlog().first_offset()).map(|min| (min, self.log.end())).collect();
        for session in self.sessions.iter() {
            needed_ranges.extend(session.sent_log.offset_ranges().map(|(min, max)| (skip_history(session, min), max)));
        }
        needed_ranges.sort();
        let mut needed_ranges = needed_ranges.into_iter().filter(|(min, max)| min <= max).peekable();
        let mut max_needed = None;
        self.log.retain_audio(|block, _| {
            while let Some((_, max)) = needed_ranges.next_if(|(min, _)| *min < block.end) {
                max_needed = max_needed.max(Some(max));
            }
            max_needed >= Some(block.first)
        });
    }
}
