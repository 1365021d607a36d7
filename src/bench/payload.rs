//! Parts that carry their index and send time, so that a receiver needs no record of what was sent.

use std::sync::Arc;

/// What fills a part.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Text {
    /// Plain words
    #[default]
    Ascii,
    /// Characters of two, three and four bytes
    NonAscii,
    /// Quotes, backslashes and line breaks, which JSON must escape
    Escaped,
}

/// A part's index in its stream, and its send time in microseconds since the bench began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartHeader {
    pub index: u64,
    pub sent_at: u64,
}

/// Writes and reads parts of one size. A header that exceeds that size is not truncated.
#[derive(Clone)]
pub struct Payload {
    filler: Arc<str>,
    size: usize,
}

impl Payload {
    pub fn new(text: Text, size: usize) -> Self {
        let pattern = match text {
            Text::Ascii => "and so the answer goes on ",
            Text::NonAscii => "答えé続く🦀ответ",
            Text::Escaped => "\"a\"\n\\b\t",
        };
        Self { filler: pattern.repeat(size / pattern.len() + 1).into(), size }
    }

    pub fn write(&self, header: PartHeader) -> String {
        let (mut index, mut sent_at) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (index, sent_at) = (index.format(header.index), sent_at.format(header.sent_at));
        [index, " ", sent_at, " ", self.filler_after(index.len() + sent_at.len() + 2)].concat()
    }

    /// `None` if the part is not one that [`write`](Self::write) makes.
    pub fn read(&self, part: &str) -> Option<PartHeader> {
        let (index, rest) = part.split_once(' ')?;
        let (sent_at, filler) = rest.split_once(' ')?;
        let header = PartHeader { index: index.parse().ok()?, sent_at: sent_at.parse().ok()? };
        (filler == self.filler_after(part.len() - filler.len())).then_some(header)
    }

    fn filler_after(&self, header_bytes: usize) -> &str {
        &self.filler[..self.filler.floor_char_boundary(self.size.saturating_sub(header_bytes))]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_round_trips_and_corruption_is_detected() {
        let header = PartHeader { index: 12, sent_at: 3456 };
        for text in [Text::Ascii, Text::NonAscii, Text::Escaped] {
            let payload = Payload::new(text, 100);
            let part = payload.write(header);
            assert!((97..=100).contains(&part.len()));
            assert_eq!(payload.read(&part), Some(header));
            assert_eq!(payload.read(&part[..part.floor_char_boundary(90)]), None);
            assert_eq!(payload.read(&part.replace(['a', 'é'], "x")), None);
        }
    }
}
