//! The identifier under which a conversation or an index entry is stored.

use crate::conversation::LookupKey;
use crate::wire::PeerRole;
use sha2::{Digest, Sha256};
use std::fmt;

/// Identifies a conversation or an index entry. It is a hash, so users' text never becomes part of a key or path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// Hashes `parts`. Each is prefixed with its length, so `["ab", "c"]` and `["a", "bc"]` give different keys.
    pub fn from_parts(parts: &[&str]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        let hash = hasher.finalize();
        Self(std::array::from_fn(|index| hash[index]))
    }

    /// The owner of the conversations of `subject` that are not shared.
    pub fn for_subject(subject: &str) -> Self {
        Self::from_parts(&["subject", subject])
    }
}

impl From<&LookupKey> for Key {
    fn from(lookup_key: &LookupKey) -> Self {
        match lookup_key {
            LookupKey::Session(PeerRole::Client, subject, id) => Self::from_parts(&["client session", subject, id]),
            LookupKey::Session(PeerRole::Agent, subject, id) => Self::from_parts(&["agent session", subject, id]),
            LookupKey::Run(subject, id) => Self::from_parts(&["run", subject, id]),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
