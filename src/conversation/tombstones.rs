//! Recognises the client sessions of a deleted conversation, from hashes of their ids.
//!
//! A client that gets `RESUME_FAILED` joins again and resends its queued messages, which would recreate the
//! conversation. These sessions must get `SESSION_ENDED` instead.

use super::bounded::push_bounded;
use crate::format::v2::macros::message;
use crate::wire::Timestamp;

const MAX_REMOVED_SESSIONS: usize = 1024;
/// Bounds the snapshot of a name that is deleted repeatedly, at about 150 KiB.
const MAX_TOMBSTONES: usize = 8192;

message! {
    #[derive(Debug, Default)]
    pub(super) struct Tombstones {
        /// Sessions that expired or were evicted from the current conversation. Their clients may still try to resume.
        1 => removed_sessions: Vec<u64>,
        /// Sessions of deleted conversations, oldest first, each with its expiry.
        2 => tombstones: Vec<(u64, Timestamp)>,
    }
}

impl Tombstones {
    pub fn record_removal(&mut self, session_hash: u64) {
        push_bounded(&mut self.removed_sessions, session_hash, MAX_REMOVED_SESSIONS);
    }

    /// Creates a tombstone for each of `session_hashes`, and for each session that was removed earlier.
    pub fn record_deletion(&mut self, session_hashes: impl Iterator<Item = u64>, expires_at: Timestamp) {
        let session_hashes = self.removed_sessions.drain(..).chain(session_hashes);
        self.tombstones.extend(session_hashes.map(|session_hash| (session_hash, expires_at)));
        self.tombstones.drain(..self.tombstones.len().saturating_sub(MAX_TOMBSTONES));
    }

    pub fn clear_removals(&mut self) {
        self.removed_sessions = Vec::new();
    }

    /// Call when a new session reuses the id.
    pub fn remove(&mut self, session_hash: u64) {
        self.removed_sessions.retain(|removed| *removed != session_hash);
        self.tombstones.retain(|(deleted, _)| *deleted != session_hash);
    }

    pub fn contains(&self, session_hash: u64) -> bool {
        self.tombstones.iter().any(|(deleted, _)| *deleted == session_hash)
    }

    pub fn is_empty(&self) -> bool {
        self.tombstones.is_empty()
    }

    /// When the oldest tombstone expires.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.tombstones.first().map(|(_, expires_at)| *expires_at)
    }

    pub fn remove_expired(&mut self, now: Timestamp) {
        self.tombstones.retain(|(_, expires_at)| *expires_at > now);
    }
}
