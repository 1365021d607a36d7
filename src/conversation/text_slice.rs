//! Divides the text of a history entry among several frames.

use crate::format::v2::Entry;
use crate::wire::{Frame, Kind, derive_uuid, json};
use std::ops::Range;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The maximum bytes of escaped text in one frame of compact history.
pub(super) const MAX_HISTORY_TEXT_BYTES: usize = 64 << 10;
/// The length of `\uXXXX`.
const UNICODE_ESCAPE_BYTES: usize = 6;

pub(super) fn needs_slicing(entry: &Entry<'_>) -> bool {
    matches!(entry.frame.kind, Kind::MessageStart | Kind::MessagePart)
        && entry.frame.escaped_text().len() > MAX_HISTORY_TEXT_BYTES
}

/// The length of the first slice of `escaped`. It divides no character, escape or surrogate pair.
pub(super) fn find_slice_len(escaped: &[u8]) -> usize {
    if escaped.len() <= MAX_HISTORY_TEXT_BYTES {
        return escaped.len();
    }
    let head = escaped[..MAX_HISTORY_TEXT_BYTES].utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let is_divided_escape = |index: &usize| {
        let preceding_count = escaped[..*index].iter().rev().take_while(|byte| **byte == b'\\').count();
        let escape_len = if escaped[index + 1] == b'u' { UNICODE_ESCAPE_BYTES } else { 2 };
        preceding_count % 2 == 0 && index + escape_len > head.len()
    };
    let end = head.rfind('\\').filter(is_divided_escape).unwrap_or(head.len());
    json::split_dangling_surrogate(&head[..end]).0.len().max(1)
}

/// The entry with only the bytes `range` of its escaped text. Each slice but the first is a `MESSAGE_PART`.
pub fn slice_entry<'a>(entry: &Entry<'a>, range: Range<usize>) -> Entry<'a> {
    let mut frame = entry.frame.unpack();
    let text = entry.frame.escaped_text().get(range.clone()).and_then(|text| str::from_utf8(text).ok());
    let text = text.unwrap_or_default();
    if range.start == 0 {
        frame.set_escaped_text(text);
        return Entry { frame: frame.into(), ..entry.clone() };
    }
    let mut part: Frame<'_> = Frame::from_escaped_part(frame.channel, &frame.topic(), text);
    part.id =
        derive_uuid(xxh3_64_with_seed(frame.id.as_bytes(), entry.offset.0), range.start as u64).to_string().into();
    (part.ts, part.run_id, part.thread_id) = (frame.ts, frame.run_id, frame.thread_id);
    Entry { frame: part.into(), ..entry.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_ends_before_the_unit_that_crosses_the_limit() {
        for unit in ["é", "😀", r"\n", r"\\", r"\u00e9", r"\ud83d\ude00"] {
            for inside_len in 0..=unit.len() {
                let prefix = r"\\".repeat(100) + &"x".repeat(MAX_HISTORY_TEXT_BYTES - 200 - inside_len);
                let expected = if inside_len == unit.len() { MAX_HISTORY_TEXT_BYTES } else { prefix.len() };
                assert_eq!(find_slice_len(format!("{prefix}{unit}uuuuuu").as_bytes()), expected, "{unit} {inside_len}");
            }
        }
    }
}
