//! The start of a conversation's newest message, for its entry in a listing.
//!
//! It is read from the log's tail when a listing is built or the tail is sealed, so it costs a frame nothing.

use super::selection::Selection;
use super::state::Conversation;
use crate::format::v2::macros::message;
use crate::format::{BlobId, Offset};
use crate::wire::json;

const PREVIEW_CHARS: usize = 120;
/// Escaped text of this size has at least [`PREVIEW_CHARS`] characters: a surrogate pair takes 12 bytes.
const MAX_ESCAPED_BYTES: usize = 12 * (PREVIEW_CHARS + 1);
/// How many of the newest ended messages are searched for one that has text.
const MAX_ENDED_CANDIDATES: usize = 8;

message! {
    #[derive(Clone, Debug)]
    pub(super) struct Preview {
        /// The start offset of its message.
        1 => start: Offset,
        2 => text: Box<str>,
    }
}

impl Preview {
    pub fn into_text(self) -> Box<str> {
        self.text
    }
}

impl Conversation {
    /// Returns `None` if no retained message has text.
    pub(super) fn compute_preview(&self) -> Option<Preview> {
        let sealed = self.sealed_preview.as_ref().filter(|preview| preview.start >= self.log.history_start_offset());
        let mut candidates = self.list_preview_starts().take_while(|start| sealed.is_none_or(|it| it.start <= *start));
        let preview = candidates.find_map(|start| {
            let prefix = sealed.filter(|preview| preview.start == start).map_or("", |preview| &*preview.text);
            let text = self.extend_from_tail(start, prefix);
            (!text.is_empty()).then_some(Preview { start, text })
        });
        preview.or_else(|| sealed.cloned())
    }

    /// For a snapshot that was converted from format 1: reads the preview from sealed blobs. It has no effect if one
    /// of them is unreadable.
    pub fn restore_preview(&mut self, read_blob: impl Fn(BlobId) -> Option<Vec<u8>>) {
        let tail_start = self.log.tail_start();
        let Some(start) = self.list_preview_starts().find(|start| *start < tail_start) else { return };
        let plan = self.plan_history_read(Selection::since(start), tail_start);
        let blobs: Option<Vec<Vec<u8>>> = plan.blobs().iter().copied().map(read_blob).collect();
        let messages = blobs.and_then(|blobs| plan.messages(blobs).ok()).unwrap_or_default();
        if let Some(message) = messages.first() {
            self.sealed_preview =
                Some(Preview { start, text: message.past.text().chars().take(PREVIEW_CHARS).collect() });
        }
    }

    /// The start offsets of the messages that may provide the preview, newest first.
    fn list_preview_starts(&self) -> impl Iterator<Item = Offset> + use<> {
        let open = self.messages.open().filter(|message| !message.is_request).map(|message| message.start);
        let ended = self.messages.ended_newest_first().take(MAX_ENDED_CANDIDATES);
        let ended = ended.filter(|message| !message.is_excluded_from_context).map(|message| message.start);
        let mut starts: Vec<Offset> = open.chain(ended).collect();
        starts.sort_unstable();
        starts.into_iter().rev()
    }

    /// Appends the tail's text of the message at `start` to `prefix`, up to [`PREVIEW_CHARS`] in all.
    fn extend_from_tail(&self, start: Offset, prefix: &str) -> Box<str> {
        if prefix.chars().count() >= PREVIEW_CHARS {
            return prefix.into();
        }
        let mut escaped = Vec::new();
        for entry in self.log.tail().entries_from(start.max(self.log.tail_start())).map_while(Result::ok) {
            if entry.message == Some(start) {
                escaped.extend_from_slice(entry.frame.escaped_text());
                if escaped.len() >= MAX_ESCAPED_BYTES {
                    break;
                }
            }
        }
        let text = json::unescape(str::from_utf8(&escaped).unwrap_or_default());
        prefix.chars().chain(text.chars()).take(PREVIEW_CHARS).collect()
    }
}
