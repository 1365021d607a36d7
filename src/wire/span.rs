//! Byte ranges within a payload.

use std::ops::Range;

/// The byte range of a string's contents in a payload, so that the payload need not be parsed again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    start: u32,
    len: u32,
}

impl Span {
    pub(super) fn new(start: usize, len: usize) -> Self {
        Self { start: start as u32, len: len as u32 }
    }

    /// `inner` must be a slice of `outer`.
    pub(super) fn of(inner: &str, outer: &str) -> Self {
        Self { start: (inner.as_ptr().addr() - outer.as_ptr().addr()) as u32, len: inner.len() as u32 }
    }

    pub(super) fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }

    pub(super) fn slice(self, outer: &str) -> &str {
        outer.get(self.range()).unwrap_or_default()
    }

    pub(super) fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.len) << 32 | u64::from(self.start)).to_le_bytes()
    }

    pub(super) fn from_bytes(bytes: [u8; 8]) -> Self {
        let both = u64::from_le_bytes(bytes);
        Self { start: both as u32, len: (both >> 32) as u32 }
    }
}
