//! Seals the tail, enforces the size limits, and collects garbage.

use crate::format::v1::types::{Conversation, Page, Run, Session, View};
use crate::format::{Offset, SessionEpoch};
use crate::wire::{ErrorCode, Fault, PeerRole};
use std::collections::HashSet;

impl Conversation {
    pub(super) fn seal_block(&mut self) {
        let mut blob = Vec::new();
        for session in &mut self.sessions {
            if let Some(page) = session.sent_log.open_page.take() {
                session.sent_log.sealed_pages.push_back((self.log.next_block_id, page));
                let items = std::mem::take(&mut session.sent_log.open_items);
                blob.extend(postcard::to_vec(&(session.number, items)).expect("a page has a known length"));
            }
        }
        self.log.seal_block(blob);
    }

    pub(super) fn enforce_size_limits(&mut self, retain_from: Offset) {
        let (limit, start, history_start) =
            (self.limits.max_size, self.log.start_offset, self.log.history_start_offset);
        let can_evict = |end: Offset, first_needed: Option<Offset>, size: u64| {
            size > limit && end <= retain_from && (size / 2 > limit || first_needed.is_none_or(|needed| end <= needed))
        };
        let first_unsent = self.agent.first_unsent_offset();
        while self
            .log
            .first_unmodified_block()
            .is_some_and(|block| can_evict(block.end, first_unsent, self.log.text_size))
        {
            self.log.advance_start_offset();
        }
        let first_needed = self.open_starts().chain(first_unsent).filter(|start| *start >= history_start).min();
        while self.log.blocks.front().is_some_and(|block| can_evict(block.end, first_needed, self.log.history_size)) {
            self.log.advance_history_start_offset();
        }
        if (start, history_start) != (self.log.start_offset, self.log.history_start_offset) {
            self.handle_truncation(history_start != self.log.history_start_offset);
        }
        let (audio_limit, mut audio_start) = (self.limits.max_audio_size, Offset(0));
        if self.log.audio_size > audio_limit {
            self.log.retain_audio(|block, audio_size| {
                let is_evicted = audio_size > audio_limit && block.end <= retain_from;
                audio_start = if is_evicted { block.end } else { audio_start };
                !is_evicted
            });
            self.evict_lagging_sessions(audio_start, Offset(0));
        }
    }

    pub(super) fn handle_truncation(&mut self, is_history_truncated: bool) {
        let (start, history_start) = (self.log.start_offset, self.log.history_start_offset);
        if !is_history_truncated {
            return self.evict_lagging_sessions(start, Offset(0));
        }
        let fault =
            Fault::new(ErrorCode::LimitExceeded, "the conversation outgrew its size limit with the message open");
        let rejections: Vec<_> = (self.messages.open.iter().filter(|message| message.start < history_start))
            .filter_map(|message| {
                let Session { number, epoch, received, .. } = *self.get_session(message.writer)?;
                Some((SessionEpoch { number, epoch }, received, fault.clone().with_related_id(&message.id)))
            })
            .collect();
        rejections.into_iter().for_each(|(session_epoch, seq, fault)| self.reject_frame(session_epoch, seq, fault));
        self.truncate_messages(|message| message.start < history_start, Some(&fault));
        let mut evicted_history_end = history_start;
        for message in self.messages.ended.extract_if(.., |message| message.start < history_start) {
            (self.messages.has_evicted, evicted_history_end) = (true, evicted_history_end.max(message.end.next()));
        }
        let is_evicted = |run: &Run| run.end.is_some_and(|end| end < history_start);
        let excess_count = self.runs.runs.iter().filter(|run| is_evicted(run)).count().saturating_sub(256);
        self.runs.runs.extract_if(.., |run| is_evicted(run)).take(excess_count).for_each(drop);
        self.evict_lagging_sessions(start, evicted_history_end);
    }

    fn evict_lagging_sessions(&mut self, start: Offset, evicted_history_end: Offset) {
        let is_evicted = |session: &Session, (min, max): (Offset, Offset)| match session.view {
            View::Compact(..) if min < session.join_offset => {
                min < evicted_history_end || max >= session.join_offset && session.join_offset < start
            }
            _ => min < start,
        };
        let is_backlog_evicted = self.agent.remove_from_backlog(|_, offset| offset < start);
        self.agent.prompts.retain(|prompt| prompt.start >= start);
        let is_lagging = |session: &&Session| match session.role {
            PeerRole::Client => is_evicted(session, (session.cursor.min_offset(), self.log.end)),
            _ => is_backlog_evicted || session.cursor.min_offset() < start.min(session.join_offset),
        };
        let lagging: Vec<_> =
            self.sessions.iter().filter(is_lagging).map(|session| (session.number, session.role)).collect();
        for (number, role) in lagging {
            if role == PeerRole::Client { self.remove_session(number) } else { self.handle_agent_loss(number) }
        }
        if is_backlog_evicted && self.log.start_offset < self.log.end {
            self.notify_clients(&Fault::new(ErrorCode::AgentLost, "frames that no agent was sent are no longer kept"));
        }
        for session in &mut self.sessions {
            let matches = |(_, page): &(u64, Page)| page.offsets.is_some_and(|range| is_evicted(session, range));
            if let Some(index) = session.sent_log.sealed_pages.iter().rposition(matches) {
                session.sent_log.sealed_pages.drain(..=index);
            }
        }
    }

    pub(super) fn collect_garbage(&mut self) {
        self.seal_block();
        for session in &mut self.sessions {
            let window_end = session.detached_since().unwrap_or(self.now);
            while session.sent_log.deadline(self.limits.replay_window).is_some_and(|deadline| deadline <= window_end) {
                session.sent_log.sealed_pages.pop_front();
            }
        }
        self.enforce_size_limits(self.log.end);
        let pages = self.sessions.iter().flat_map(|session| &session.sent_log.sealed_pages);
        let block_ids: HashSet<u64> = pages.map(|(block_id, _)| *block_id).collect();
        self.log.sent_log_block_ids.retain(|block_id| block_ids.contains(block_id));
        if self.log.audio_size > 0 {
            let needed_ranges = self.list_needed_audio();
            self.log.retain_audio(|block, _| {
                needed_ranges.iter().any(|(min, max)| min <= max && *min < block.end && *max >= block.first)
            });
        }
        (self.dirty_since, self.collected_at) = (None, self.now);
    }

    fn list_needed_audio(&self) -> Vec<(Offset, Offset)> {
        let mut ranges = Vec::from_iter(self.agent.first_unsent_offset().map(|offset| (offset, self.log.end)));
        for session in &self.sessions {
            let first_raw_offset = if let View::Compact(..) = session.view { session.join_offset } else { Offset(0) };
            let unread = (session.role == PeerRole::Client).then(|| (session.cursor.min_offset(), self.log.end));
            let sent = session.sent_log.pages().filter_map(|page| page.offsets);
            ranges.extend(sent.chain(unread).map(|(min, max)| (min.max(first_raw_offset), max)));
        }
        ranges
    }
}
