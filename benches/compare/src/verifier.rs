//! Generates the payloads, and verifies each received one against what was sent.

use haip_gateway::wire::new_id;
use serde::Deserialize;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

pub const AUDIO_LEN: usize = 640;
/// Audio starts with conversation (4 bytes), index (4) and send time (8); noise fills the rest.
const AUDIO_HEADER_LEN: usize = 16;

#[derive(Clone, Copy)]
pub enum Direction {
    ToClient,
    ToAgent,
}

#[derive(Deserialize)]
pub struct Token<'a> {
    pub message_id: &'a str,
    pub text: &'a str,
}

impl Token<'_> {
    /// The payload that HAIP would carry, for peers to which it is opaque.
    pub fn to_json(&self) -> String {
        [r#"{"message_id":""#, self.message_id, r#"","text":""#, self.text, r#""}"#].concat()
    }
}

#[derive(Default, Clone)]
struct Stream {
    /// Send time of each frame, and whether it has arrived.
    frames: Vec<(u64, bool)>,
    next: usize,
}

pub struct DeliveryVerifier {
    start: Instant,
    streams: Vec<[Stream; 2]>,
    noise: Vec<u8>,
    pub message_ids: Rc<[String]>,
    pub sent: u64,
    pub delivered: u64,
    pub duplicate: u64,
    pub reordered: u64,
    pub corrupt: u64,
    /// Frames sent in this span of nanoseconds have their latency kept, however late they are.
    pub window: Range<u64>,
    /// The latency of a frame that was sent before this time counts from it.
    pub timed_from: u64,
    pub latencies: Vec<u64>,
    pub last_arrival: u64,
}

impl DeliveryVerifier {
    pub fn new(conversations: usize) -> Self {
        DeliveryVerifier {
            start: Instant::now(),
            streams: vec![Default::default(); conversations],
            noise: (0..2048).map(|_| rand::random()).collect(),
            message_ids: (0..conversations).map(|_| new_id()).collect(),
            sent: 0,
            delivered: 0,
            duplicate: 0,
            reordered: 0,
            corrupt: 0,
            window: 0..0,
            timed_from: 0,
            latencies: Vec::new(),
            last_arrival: 0,
        }
    }

    pub fn now(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    pub fn missing_count(&self) -> u64 {
        self.sent - self.delivered
    }

    pub fn make_text(&mut self, conversation: usize) -> String {
        let (index, time) = self.record_send(Direction::ToClient, conversation);
        // A leading 1 pads both numbers to a fixed width: 8 + 1 + 15 characters.
        let (mut a, mut b) = (itoa::Buffer::new(), itoa::Buffer::new());
        let index = &a.format(index + 100_000_000)[1..];
        let time = &b.format(time + 1_000_000_000_000_000)[1..];
        [index, " ", time].concat()
    }

    pub fn make_audio(&mut self, direction: Direction, conversation: usize) -> Vec<u8> {
        let (index, time) = self.record_send(direction, conversation);
        let (conv32, index32) = ((conversation as u32).to_le_bytes(), (index as u32).to_le_bytes());
        [&conv32[..], &index32, &time.to_le_bytes(), self.noise(conversation, index)].concat()
    }

    /// True if this is the first arrival of a frame that was sent.
    pub fn check_token(&mut self, conversation: usize, token: Option<Token>) -> bool {
        let header =
            token.filter(|t| t.message_id == self.message_ids[conversation] && t.text.len() == 24).and_then(|t| {
                let (index, time) = t.text.split_once(' ')?;
                Some((index.parse().ok()?, time.parse().ok()?))
            });
        self.record_arrival(Direction::ToClient, conversation, header)
    }

    pub fn check_audio(&mut self, direction: Direction, conversation: usize, bytes: &[u8]) -> bool {
        let header = bytes.split_first_chunk::<AUDIO_HEADER_LEN>().and_then(|(head, rest)| {
            let head = u128::from_le_bytes(*head);
            let (owner, index) = (head as u32 as usize, (head >> 32) as u32 as usize);
            (owner == conversation && rest == self.noise(conversation, index)).then_some((index, (head >> 64) as u64))
        });
        self.record_arrival(direction, conversation, header)
    }

    fn noise(&self, conversation: usize, index: usize) -> &[u8] {
        &self.noise[(conversation * 7 + index * 13) % 1024..][..AUDIO_LEN - AUDIO_HEADER_LEN]
    }

    fn record_send(&mut self, direction: Direction, conversation: usize) -> (usize, u64) {
        let now = self.now();
        let frames = &mut self.streams[conversation][direction as usize].frames;
        frames.push((now, false));
        self.sent += 1;
        (frames.len() - 1, now)
    }

    fn record_arrival(&mut self, direction: Direction, conversation: usize, header: Option<(usize, u64)>) -> bool {
        let now = self.now();
        let found = header
            .zip(self.streams.get_mut(conversation))
            .map(|(header, both)| (header, &mut both[direction as usize]));
        let Some(((index, time), stream)) =
            found.filter(|((index, time), s)| s.frames.get(*index).is_some_and(|frame| frame.0 == *time))
        else {
            self.corrupt += 1;
            return false;
        };
        if std::mem::replace(&mut stream.frames[index].1, true) {
            self.duplicate += 1;
            return false;
        }
        self.reordered += u64::from(index < stream.next);
        stream.next = stream.next.max(index + 1);
        self.delivered += 1;
        self.last_arrival = now;
        if self.window.contains(&time) {
            self.latencies.push(now - time.max(self.timed_from));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_duplicate_reordered_and_misrouted_tokens_are_counted() {
        let mut verifier = DeliveryVerifier::new(2);
        let sent: Vec<String> = (0..4).map(|_| verifier.make_text(0)).collect();
        let ids = verifier.message_ids.clone();
        for (conversation, index) in [(0, 0), (0, 2), (0, 1), (0, 1), (1, 3)] {
            verifier.check_token(conversation, Some(Token { message_id: &ids[0], text: &sent[index] }));
        }
        assert_eq!((verifier.missing_count(), verifier.duplicate, verifier.reordered, verifier.corrupt), (1, 1, 1, 1));
    }

    #[test]
    fn any_changed_audio_byte_is_detected() {
        let mut verifier = DeliveryVerifier::new(1);
        let audio = verifier.make_audio(Direction::ToAgent, 0);
        for at in 0..AUDIO_LEN {
            let mut changed = audio.clone();
            changed[at] ^= 1;
            assert!(!verifier.check_audio(Direction::ToAgent, 0, &changed));
        }
        assert!(!verifier.check_audio(Direction::ToClient, 0, &audio));
        assert!(verifier.check_audio(Direction::ToAgent, 0, &audio));
    }
}
