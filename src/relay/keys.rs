//! The store keys of conversations and of their index entries. The prefixes are part of the stored format.

use crate::conversation::LookupKey;
use crate::store::Key;
use crate::wire::PeerRole;

/// The key of the conversation `name` of `subject`, or with no `subject`, of the shared conversation `name`.
pub(crate) fn conversation_key(subject: Option<&str>, name: &str) -> Key {
    match subject {
        Some(subject) => Key::from_parts(&["conversation", subject, name]),
        None => Key::from_parts(&["shared conversation", name]),
    }
}

pub(super) fn index_key(lookup_key: &LookupKey) -> Key {
    match lookup_key {
        LookupKey::Session(PeerRole::Client, subject, id) => Key::from_parts(&["client session", subject, id]),
        LookupKey::Session(PeerRole::Agent, subject, id) => Key::from_parts(&["agent session", subject, id]),
        LookupKey::Run(subject, id) => Key::from_parts(&["run", subject, id]),
    }
}
