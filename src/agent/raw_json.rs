//! Reading and splitting JSON text without decoding all of it.

use crate::wire::json;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::ops::Range;

/// An object's optional member of any type. Unlike a `String`, it accepts a lone surrogate.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(transparent)]
pub(super) struct Member<'a>(#[serde(borrow)] Option<&'a RawValue>);

impl<'a> Member<'a> {
    /// `None` if the member is absent or `null`.
    pub fn json(self) -> Option<&'a str> {
        self.0.map(RawValue::get)
    }

    /// The contents of a string, [escaped](json).
    pub fn escaped(self) -> Option<&'a str> {
        json::strip_quotes(self.json()?)
    }

    /// The contents of a string, or an empty one for any other value.
    pub fn text(self) -> Cow<'a, str> {
        json::unescape(self.escaped().unwrap_or_default())
    }
}

/// Returns the range of `outer` that `inner`, a slice of it, occupies.
pub(super) fn locate_slice(inner: &str, outer: &str) -> Range<usize> {
    let start = inner.as_ptr().addr() - outer.as_ptr().addr();
    start..start + inner.len()
}

/// Returns the value of a top-level member as a slice of `object`.
pub(super) fn find_member<'a>(object: &'a str, name: &str) -> Option<&'a str> {
    Some(json::parse_members(object).ok()?.remove(name)?.get())
}

/// Splits [escaped](json) text into parts of at most `max_bytes`, which must be at least 6, between escapes.
pub(super) fn split_escaped(mut escaped: &str, max_bytes: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let length = if escaped.len() <= max_bytes { escaped.len() } else { find_boundary(escaped, max_bytes) };
        let part;
        (part, escaped) = escaped.split_at(length);
        (length > 0).then_some(part)
    })
}

fn find_boundary(escaped: &str, max_bytes: usize) -> usize {
    let mut boundary = 0;
    loop {
        let next = match escaped.as_bytes()[boundary..] {
            [b'\\', b'u', ..] => boundary + 6,
            [b'\\', ..] => boundary + 2,
            _ => boundary + 1,
        };
        if next > max_bytes {
            return escaped.floor_char_boundary(boundary);
        }
        boundary = next;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_is_split_between_escapes_and_characters() {
        let escaped = r#"a\\u0041\ud83d\ude00é\"😀\n"#;
        for max_bytes in 6..escaped.len() {
            let parts: Vec<&str> = split_escaped(escaped, max_bytes).collect();
            assert_eq!(parts.concat(), escaped);
            for part in parts {
                assert!(part.len() <= max_bytes, "{part}");
                serde_json::from_str::<serde::de::IgnoredAny>(&format!("\"{part}\"")).expect(part);
            }
        }
    }
}
