//! Joins a surrogate pair that a sender split between two parts of a message.

use super::keys::hash_id;
use crate::wire::json;
use std::borrow::Cow;
use std::collections::VecDeque;

/// More than the open messages that a conversation is likely to have.
const MAX_SPLIT_PAIRS: usize = 256;

/// The pending high surrogates, keyed by the hash of the message id.
#[derive(Debug, Default)]
pub(super) struct SurrogateJoiner(VecDeque<(u64, String)>);

impl SurrogateJoiner {
    /// Returns the escaped text to deliver instead of `text`, or `None` if `text` needs no change.
    pub fn join_text<'a>(
        &mut self,
        message: impl FnOnce() -> Cow<'a, str>,
        text: &str,
        is_end: bool,
    ) -> Option<Box<str>> {
        if self.0.is_empty() && json::split_dangling_surrogate(text).1.is_empty() {
            return None;
        }
        let message = hash_id(&message());
        let index = self.0.iter().position(|(known, _)| *known == message);
        let joined = index.and_then(|index| self.0.remove(index)).unwrap_or_default().1 + text;
        let (whole, half) = json::split_dangling_surrogate(&joined);
        if half.is_empty() || is_end {
            return Some(joined.into());
        }
        self.0.truncate(MAX_SPLIT_PAIRS);
        self.0.push_front((message, half.into()));
        Some(whole.into())
    }
}
