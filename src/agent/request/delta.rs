//! A request message, and how its items change the list of its base.

use super::error::RebuildError;
use super::protocol::ChatProtocol;
use crate::agent::raw_json::Member;
use crate::wire::json;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::ops::Range;

/// Repeated ranges can double a list with each request, so the stored size does not bound its length.
const MAX_LIST_LENGTH: usize = 1 << 18;
/// Bounds the time to apply one chain. A range that starts the list at index 0 copies nothing.
const MAX_COPIED_MESSAGES: usize = 1 << 25;

#[derive(Deserialize)]
pub(super) struct RequestDelta<'a> {
    pub protocol: ChatProtocol,
    #[serde(borrow)]
    pub body: &'a RawValue,
    /// Each is a literal message, or a `[from, to]` range of the base's list.
    messages: Vec<&'a RawValue>,
}

impl<'a> RequestDelta<'a> {
    pub fn parse(json: &'a str) -> Result<Self, RebuildError> {
        Ok(serde_json::from_str(json)?)
    }

    pub fn literals(&self) -> impl DoubleEndedIterator<Item = &'a str> {
        self.messages.iter().map(|item| item.get()).filter(|item| is_literal(item))
    }
}

/// The members of a message that both frameworks have.
#[derive(Deserialize)]
pub(super) struct MessageHeader<'a> {
    #[serde(borrow)]
    id: Member<'a>,
    role: Member<'a>,
}

impl<'a> MessageHeader<'a> {
    /// Returns `None` if `id` or `role` is repeated, since parsers would then disagree on its value.
    pub fn parse(literal: &'a str) -> Option<Self> {
        serde_json::from_str(literal).ok()
    }

    pub fn id(&self) -> Option<Cow<'a, str>> {
        self.id.escaped().map(json::unescape)
    }

    pub fn is_user(&self) -> bool {
        self.role.text() == "user"
    }
}

/// Applies the deltas of one chain, from its root.
#[derive(Default)]
pub(super) struct ListBuilder<'a> {
    list: Vec<&'a str>,
    copied_count: usize,
}

impl<'a> ListBuilder<'a> {
    pub fn apply_delta(&mut self, delta: &RequestDelta<'a>) -> Result<(), RebuildError> {
        let (mut prefix_length, mut tail) = (0, Vec::new());
        for item in delta.messages.iter().map(|item| item.get()) {
            if is_literal(item) {
                tail.push(item);
            } else {
                let range = self.parse_range(item)?;
                if tail.is_empty() && range.start == prefix_length {
                    prefix_length = range.end;
                } else {
                    self.copied_count += range.len();
                    tail.extend_from_slice(&self.list[range]);
                }
            }
            if prefix_length + tail.len() > MAX_LIST_LENGTH {
                return Err(RebuildError::TooLarge("262,144 messages"));
            }
        }
        if self.copied_count > MAX_COPIED_MESSAGES {
            return Err(RebuildError::BaseUnavailable);
        }
        self.list.truncate(prefix_length);
        self.list.append(&mut tail);
        Ok(())
    }

    pub fn into_list(self) -> Vec<&'a str> {
        self.list
    }

    fn parse_range(&self, item: &str) -> Result<Range<usize>, RebuildError> {
        let length = self.list.len();
        let range = serde_json::from_str(item).ok().filter(|&(from, to): &(usize, usize)| from <= to && to <= length);
        range.map(|(from, to)| from..to).ok_or_else(|| {
            RebuildError::Invalid(format!(
                "an item of `messages` must be an object, or a range within the {length} messages of `base`"
            ))
        })
    }
}

fn is_literal(item: &str) -> bool {
    item.starts_with('{')
}
