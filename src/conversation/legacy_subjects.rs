//! The senders of the entries that format 1 stored, which have a session number but no subject.

use crate::format::SessionNumber;
use crate::format::v2::Entry;
use crate::format::v2::macros::message;
use crate::wire::{PeerRole, SenderRef, SenderRole};

message! {
    /// What was known when the conversation was converted. It is empty for a newer conversation.
    #[derive(Clone, Debug, Default)]
    pub(super) struct LegacySubjects {
        /// For a private conversation: the subject of every client.
        1 => owner: Option<Box<str>>,
        /// The other sessions that existed, sorted by number.
        2 => sessions: Vec<(SessionNumber, Box<str>)>,
    }
}

impl LegacySubjects {
    /// The sender of `entry`, in either format, without its claims.
    pub fn identify_sender<'a>(&'a self, entry: &Entry<'a>) -> SenderRef<'a> {
        let Some(role) = entry.role else {
            return SenderRef { role: SenderRole::Gateway, subject: None, claims: None };
        };
        let owner = self.owner.as_deref().filter(|_| role == PeerRole::Client);
        let subject = entry.subject.or(owner).or_else(|| self.find_subject(entry.sender_session?));
        SenderRef { role: role.into(), subject, claims: None }
    }

    fn find_subject(&self, number: SessionNumber) -> Option<&str> {
        let index = self.sessions.binary_search_by_key(&number, |(known, _)| *known).ok()?;
        Some(&self.sessions[index].1)
    }
}
