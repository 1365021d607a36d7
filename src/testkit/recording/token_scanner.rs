//! Finds JWTs in JSON text that may arrive in fragments. No I/O and no clock.

use std::ops::Range;

/// A JWT is three segments of URL-safe base64 separated by dots, and starts with this encoding of `{"`.
const PREFIX: &[u8] = b"eyJ";
const PLACEHOLDER: &str = "[token]";
/// The base64 lengths of HMAC, ECDSA, EdDSA and RSA (2,048 to 4,096 bits) signatures.
const SIGNATURE_LENGTHS: [usize; 8] = [43, 64, 86, 128, 176, 342, 512, 683];

/// A byte range to replace in the frame with the index `frame_index`.
pub(super) struct Redaction {
    pub frame_index: usize,
    pub range: Range<usize>,
    pub replacement: &'static str,
}

/// The state of a scan between fragments: the candidate token that the text so far ends in, if any.
#[derive(Default)]
pub(super) struct TokenScanner {
    /// The candidate's length in characters. Zero means that there is none.
    length: usize,
    dot_count: usize,
    segment_length: usize,
    /// The candidate's fragments, until it is confirmed as a token or discarded.
    unconfirmed: Vec<Redaction>,
    is_confirmed: bool,
    has_placeholder: bool,
}

impl TokenScanner {
    /// Scans `range` of the JSON `text`, and appends the fragments of confirmed tokens to `redactions`.
    pub fn scan(&mut self, frame_index: usize, text: &str, range: Range<usize>, redactions: &mut Vec<Redaction>) {
        let (mut start, mut offset) = (range.start, range.start);
        while offset < range.end {
            let (byte, width) = decode_character(&text.as_bytes()[offset..]);
            if PREFIX.get(self.length).map_or(is_token_byte(byte), |expected| byte == *expected) {
                start = if self.length == 0 { offset } else { start };
                self.length += 1;
                self.dot_count += usize::from(byte == b'.');
                self.segment_length = if byte == b'.' { 0 } else { self.segment_length + 1 };
                offset += width;
            } else if self.length > 0 {
                std::mem::take(self).add_fragment(frame_index, start..offset, redactions);
            } else {
                offset += width;
            }
        }
        if self.length > 0 {
            self.add_fragment(frame_index, start..range.end, redactions);
        }
    }

    fn add_fragment(&mut self, frame_index: usize, range: Range<usize>, redactions: &mut Vec<Redaction>) {
        if !range.is_empty() {
            let replacement = if std::mem::replace(&mut self.has_placeholder, true) { "" } else { PLACEHOLDER };
            self.unconfirmed.push(Redaction { frame_index, range, replacement });
        }
        self.is_confirmed |= self.dot_count >= 2;
        if self.is_confirmed {
            redactions.append(&mut self.unconfirmed);
        }
    }

    pub fn candidate_length(&self) -> usize {
        self.length
    }

    /// Whether the candidate has a signature of a standard length, so that a different field does not continue it.
    pub fn is_complete(&self) -> bool {
        self.dot_count == 2 && SIGNATURE_LENGTHS.contains(&self.segment_length)
    }

    /// Whether the redaction of the frame at `frame_index` depends on later fragments.
    pub fn is_blocking(&self, frame_index: usize) -> bool {
        self.unconfirmed.iter().any(|fragment| fragment.frame_index == frame_index)
    }

    /// Decides without later fragments. A candidate with the complete prefix counts as a token.
    pub fn force_decision(&mut self, redactions: &mut Vec<Redaction>) {
        self.is_confirmed = self.length >= PREFIX.len();
        if self.is_confirmed {
            redactions.append(&mut self.unconfirmed);
        } else {
            (self.unconfirmed, self.has_placeholder) = Default::default();
        }
    }
}

/// The number of leading bytes of `text` that could continue a token.
pub(super) fn count_token_bytes(text: &str) -> usize {
    text.bytes().take_while(|byte| is_token_byte(*byte)).count()
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

/// Returns the first byte of `json` and its width, decoding an escape. An escape that cannot be in a token gives 0.
fn decode_character(json: &[u8]) -> (u8, usize) {
    match json {
        [b'\\', b'u', rest @ ..] => {
            let digits = rest.get(..4).and_then(|digits| str::from_utf8(digits).ok());
            (digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).unwrap_or(0), 6)
        }
        [b'\\', ..] => (0, 2),
        _ => (json[0], 1),
    }
}
