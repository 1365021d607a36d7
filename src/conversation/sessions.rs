//! The sessions of a conversation.

use super::session::Session;
use crate::format::v2::macros::message;
use crate::format::{SessionEpoch, SessionNumber};
use crate::wire::PeerRole;

message! {
    #[derive(Debug, Default)]
    pub(super) struct Sessions {
        /// Sorted by number.
        1 => sessions: Vec<Session>,
        2 => last_number: u32,
    }
}

impl Sessions {
    pub fn as_slice(&self) -> &[Session] {
        &self.sessions
    }

    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        self.sessions.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Session> {
        self.sessions.iter_mut()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Session> {
        self.iter().filter(|session| session.role == PeerRole::Client)
    }

    pub fn len(&self) -> usize {
        self.sessions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty()
    }

    fn index_of(&self, number: SessionNumber) -> Option<usize> {
        self.sessions.binary_search_by_key(&number, |session| session.number).ok()
    }

    pub fn get(&self, number: SessionNumber) -> Option<&Session> {
        self.index_of(number).map(|index| &self.sessions[index])
    }

    /// The session, unless `session_epoch` is stale.
    pub fn get_current(&mut self, session_epoch: SessionEpoch) -> Option<&mut Session> {
        let index = self.index_of(session_epoch.number)?;
        Some(&mut self.sessions[index]).filter(|session| session.epoch == session_epoch.epoch)
    }

    pub fn find(&self, role: PeerRole, subject: &str, id: &str) -> Option<&Session> {
        self.iter().find(|session| session.role == role && &*session.id == id && &*session.subject == subject)
    }

    /// Adds the session that `build_session` creates for the next number.
    pub fn insert(&mut self, build_session: impl FnOnce(SessionNumber) -> Session) -> &Session {
        self.last_number += 1;
        if self.sessions.capacity() == 0 {
            // Most conversations have one client and one agent.
            self.sessions.reserve_exact(2);
        }
        self.sessions.push_mut(build_session(SessionNumber(self.last_number)))
    }

    pub fn remove(&mut self, number: SessionNumber) -> Option<Session> {
        self.index_of(number).map(|index| self.sessions.remove(index))
    }
}
