//! Deadlines, expiry, garbage collection and deletion.

use super::attach::DELETED_MESSAGE;
use crate::conversation::effect::{Effect, Outcome};
use crate::conversation::id_hash::hash_session;
use crate::conversation::session::Session;
use crate::conversation::state::Conversation;
use crate::format::SessionNumber;
use crate::wire::{ErrorCode, Fault, PeerRole, Timestamp};
use std::time::Duration;

/// The longest time from a command to a checkpoint. It bounds the replay at a restart, and how long expired data stays.
const MAX_COLLECTION_INTERVAL: Duration = Duration::from_secs(10);
const MIN_COLLECTION_INTERVAL: Duration = Duration::from_millis(250);

impl Conversation {
    /// When the next [`Tick`](crate::conversation::Command::Tick) is due, or `None` if nothing needs to be stored.
    pub fn deadline(&self) -> Option<Timestamp> {
        let interval = self.limits.replay_window.clamp(MIN_COLLECTION_INTERVAL, MAX_COLLECTION_INTERVAL);
        let collection_deadline = self.dirty_since.map(|since| since + interval);
        let deadlines =
            collection_deadline.into_iter().chain(self.tombstones.deadline()).chain(self.run_report_deadline());
        if !self.exists() {
            return deadlines.min();
        }
        let session_deadlines = self.sessions.iter().filter_map(|session| match session.is_attached() {
            false => self.client_session_expiry(session),
            true if collection_deadline.is_some() => None,
            true => Some(session.sent_log.deadline(self.limits.replay_window)?.max(self.collected_at + interval)),
        });
        let other_deadlines = [
            self.agent_deadline(),
            self.retention_deadline(),
            Some(self.reindex_deadline()),
            self.tool_calls.deadline(),
            self.pending_prompts.deadline(),
        ];
        deadlines.chain(other_deadlines.into_iter().flatten()).chain(session_deadlines).min()
    }

    fn client_session_expiry(&self, session: &Session) -> Option<Timestamp> {
        session
            .detached_since()
            .filter(|_| session.role == PeerRole::Client)
            .map(|since| since + self.limits.session_ttl)
    }

    fn retention_deadline(&self) -> Option<Timestamp> {
        let has_history = self.log.history_start_offset() < self.log.end();
        if has_history { Some(self.expires_at()) } else { self.sessions.is_empty().then_some(self.now) }
    }

    fn reindex_deadline(&self) -> Timestamp {
        self.lookup_keys_indexed_at + self.limits.lookup_key_ttl() / 2
    }

    pub(super) fn handle_tick(&mut self) {
        let now = self.now;
        let is_expired = |session: &&Session| self.client_session_expiry(session).is_some_and(|expiry| expiry <= now);
        let expired: Vec<SessionNumber> =
            self.sessions.iter().filter(is_expired).map(|session| session.number).collect();
        expired.into_iter().for_each(|number| self.remove_session(number, None));
        self.tombstones.remove_expired(now);
        self.retry_run_reports();
        self.enforce_agent_grace();
        self.end_abandoned_runs();
        self.replace_lost_assignees();
        self.release_idle_agent();
        if self.retention_deadline().is_some_and(|deadline| deadline <= now) {
            if self.sessions.clients().any(Session::is_attached) && self.open_starts().next().is_none() {
                self.evict_all_entries();
            } else {
                self.erase_state("the conversation's retention has passed");
            }
        }
        if self.exists() && self.reindex_deadline() <= now {
            self.lookup_keys_indexed_at = now;
            let run_keys: Vec<_> = self.runs.iter().filter_map(|run| self.run_lookup_key(run)).collect();
            let is_shared = self.is_shared();
            let session_keys = self.sessions.iter().filter_map(|session| session.lookup_key(is_shared));
            self.effects.extend(session_keys.chain(run_keys).map(Effect::IndexLookupKey));
        }
        self.collect_garbage();
    }

    pub(super) fn delete_conversation(&mut self) -> Outcome {
        let outcome = if self.exists() { Outcome::Erased } else { Outcome::NotFound };
        // This includes the attached sessions, whose connections may be dead. The tombstones outlast the time for
        // which the conversation would have been retained.
        let session_hashes = self.sessions.clients().map(|session| hash_session(&session.subject, &session.id));
        self.tombstones.record_deletion(session_hashes, self.now + self.limits.lookup_key_ttl());
        self.erase_state(DELETED_MESSAGE);
        self.collect_garbage();
        outcome
    }

    fn erase_state(&mut self, reason: &str) {
        for number in self.sessions.iter().map(|session| session.number).collect::<Vec<SessionNumber>>() {
            self.remove_session(number, Some(Fault::new(ErrorCode::SessionEnded, reason)));
        }
        self.tombstones.clear_removals();
        self.log.clear();
        (self.metadata, self.messages, self.runs, self.agent, self.superseded) = Default::default();
        (self.legacy_subjects, self.tool_calls, self.pending_prompts) = Default::default();
    }

    fn collect_garbage(&mut self) {
        self.seal_block();
        for session in self.sessions.iter_mut() {
            // A detached session's replay window stops, so that it can resume for its whole TTL.
            let window_end = session.detached_since().unwrap_or(self.now);
            session.sent_log.remove_expired(self.limits.replay_window, window_end);
        }
        self.enforce_size_limits(self.log.end());
        self.delete_unreferenced_blobs();
        (self.dirty_since, self.collected_at) = (None, self.now);
        self.effects.push(Effect::CheckpointDue);
    }
}
