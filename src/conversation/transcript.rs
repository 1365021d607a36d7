//! Reads text messages in chunks, in the order of their starts, with memory that depends on neither size nor count.

use super::history::describe_message;
use super::id_hash::{hash_id, hash_topic};
use super::state::Conversation;
use super::superseded::SupersededFilter;
use crate::format::v2::{Block, Entry, Visibility};
use crate::format::{DecodeError, Offset};
use crate::wire::{Kind, PastMessage, PeerRole};
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;

/// The work of one chunk, in bytes of text. It is done under the conversation's lock.
const CHUNK_BYTES: usize = 64 << 10;
/// The work of visiting an entry, and of starting a message, as equivalent bytes.
const ENTRY_COST: usize = 16;
const MESSAGE_COST: usize = 256;

/// Provides the blocks from which history is built.
pub trait HistorySource {
    /// The compacted block that covers `offset` and its range, or `None` while it is loading.
    fn history_block_at(&self, offset: Offset) -> Option<(&Block, Range<Offset>)>;
}

/// The next piece of a transcript.
#[derive(Debug)]
pub enum TranscriptItem<'a> {
    /// A message, with empty text.
    Start(PastMessage),
    /// Bytes of its escaped text. They may end inside a character or an escape.
    Text(&'a [u8]),
    /// The end of its text.
    End(MessageStatus),
}

/// The state of a message when its reader was created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageStatus {
    /// Its sender had ended it.
    Complete,
    /// It was open.
    Streaming,
    /// It had been truncated or abandoned.
    Interrupted,
}

/// Why a transcript cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum TranscriptError {
    /// The page's `before` is not in the history.
    #[error("`before` is {0:?}, but no retained message has that id")]
    UnknownMessage(String),
    /// The reader's position is no longer retained.
    #[error("messages were evicted or deleted while they were being read")]
    Evicted,
    /// A block does not decode.
    #[error(transparent)]
    Corrupt(#[from] DecodeError),
}

/// A position in the messages that a conversation had when this was created.
#[derive(Debug)]
pub struct TranscriptReader {
    scope: Scope,
    superseded: SupersededFilter,
    open_starts: Vec<Offset>,
    /// The offsets at which the remaining messages start.
    starts: Range<Offset>,
    until: Offset,
    page_search: Option<PageSearch>,
    has_earlier_messages: bool,
    has_started: bool,
    current: Option<CurrentMessage>,
    /// The last entry of each later message that has no end. One scan to `until` completes it for all of them.
    last_offsets: HashMap<Offset, Offset>,
    has_all_last_offsets: bool,
    work: usize,
}

#[derive(Clone, Copy, Debug)]
enum Scope {
    All,
    /// An id must name one message, so an abandoned message is omitted if its id was used again.
    Page,
    /// The agent's messages in the run with this start offset.
    Answers(Offset),
}

/// A backward search for the first message of a page.
#[derive(Debug)]
struct PageSearch {
    /// The id that ends the page, while its offset is unknown. Abandoned messages are not in the index.
    before: Option<String>,
    remaining_count: u64,
    /// Entries from this offset have been visited.
    offset: Offset,
}

#[derive(Clone, Copy, Debug)]
struct CurrentMessage {
    start: Offset,
    until: Offset,
    /// Its start, or the first offset of a later block.
    offset: Offset,
    /// The bytes of its text that were read from `offset`. Unlike an entry's offset, this survives compaction.
    read_bytes: usize,
}

impl Conversation {
    /// Reads the newest `limit` visible messages that start before the message with the id `before`.
    pub fn read_transcript(&self, limit: Option<NonZeroU64>, mut before: Option<String>) -> TranscriptReader {
        let scope = if limit.is_some() || before.is_some() { Scope::Page } else { Scope::All };
        let anchor = before.as_deref().and_then(|id| self.messages.find_start(hash_id(id)));
        before.take_if(|_| anchor.is_some());
        let end = anchor.map_or(self.log.end(), |(start, _)| start);
        let mut reader = self.create_reader(scope, self.log.history_start_offset()..end, self.log.end());
        if limit.is_some() || before.is_some() {
            let remaining_count = limit.map_or(u64::MAX, NonZeroU64::get);
            (reader.page_search, reader.starts) = (Some(PageSearch { before, remaining_count, offset: end }), end..end);
        }
        reader
    }

    /// Reads the agent's messages in the run with the offsets `run`.
    pub fn read_answers(&self, run: Range<Offset>) -> TranscriptReader {
        TranscriptReader { has_started: true, ..self.create_reader(Scope::Answers(run.start), run.clone(), run.end) }
    }

    fn create_reader(&self, scope: Scope, starts: Range<Offset>, until: Offset) -> TranscriptReader {
        TranscriptReader {
            scope,
            superseded: self.superseded.build_filter(until),
            open_starts: self.open_messages(),
            starts,
            until,
            page_search: None,
            has_earlier_messages: false,
            has_started: false,
            current: None,
            last_offsets: HashMap::new(),
            has_all_last_offsets: false,
            work: 0,
        }
    }
}

impl TranscriptReader {
    /// Whether every message has been read.
    pub fn is_finished(&self) -> bool {
        self.page_search.is_none() && self.current.is_none() && self.starts.is_empty()
    }

    /// Whether messages precede the page. It is known once the reader has finished.
    pub fn has_earlier_messages(&self) -> bool {
        self.has_earlier_messages
    }

    /// Passes the next chunk, which may be empty, to `emit`. Returns false if the rest of the chunk needs a block that
    /// is loading.
    pub fn read_chunk(
        &mut self,
        conversation: &Conversation,
        source: &impl HistorySource,
        emit: &mut impl FnMut(TranscriptItem<'_>),
    ) -> Result<bool, TranscriptError> {
        let history_start = conversation.log.history_start_offset();
        while self.work < CHUNK_BYTES && !self.is_finished() {
            if let Some(search) = &self.page_search {
                if search.offset <= history_start {
                    let before = self.page_search.take().and_then(|search| search.before);
                    before.map_or(Ok(()), |id| Err(TranscriptError::UnknownMessage(id)))?;
                    continue;
                }
                let Some((block, range)) = source.history_block_at(Offset(search.offset.0 - 1)) else {
                    return Ok(false);
                };
                self.search_page(conversation, block, range.start)?;
            } else if self.current.map_or(self.starts.start, |message| message.start) < history_start {
                if self.has_started {
                    return Err(TranscriptError::Evicted);
                }
                self.starts.start = history_start;
            } else {
                let offset = self.current.map_or(self.starts.start, |message| message.offset);
                let Some((block, range)) = source.history_block_at(offset) else { return Ok(false) };
                match self.current {
                    Some(message) => self.read_text(message, block, range.end, emit)?,
                    None => self.start_message(conversation, block, range.end, emit)?,
                }
            }
        }
        self.work = 0;
        Ok(true)
    }

    fn is_visible(&self, entry: &Entry<'_>) -> bool {
        entry.visibility != Visibility::Request
            && entry.message.is_some_and(|start| !self.superseded.contains(entry.run.unwrap_or(start)))
    }

    fn is_listed_start(&self, conversation: &Conversation, entry: &Entry<'_>) -> bool {
        let find_indexed = || conversation.messages.find_start(hash_topic(&entry.frame));
        entry.frame.kind == Kind::MessageStart
            && self.is_visible(entry)
            && match self.scope {
                Scope::All => true,
                Scope::Page => find_indexed().is_none_or(|(start, _)| start == entry.offset),
                // A later frame can assign a message to a run.
                Scope::Answers(run) => {
                    entry.role == Some(PeerRole::Agent)
                        && entry.visibility == Visibility::Normal
                        && entry.run.or_else(|| find_indexed()?.1) == Some(run)
                }
            }
    }

    fn search_page(&mut self, conversation: &Conversation, block: &Block, first: Offset) -> Result<(), DecodeError> {
        let Some(mut search) = self.page_search.take() else { return Ok(()) };
        let entries = block.entries().collect::<Result<Vec<_>, _>>()?;
        self.work += ENTRY_COST * (entries.len() + 1);
        for entry in entries.iter().rev().filter(|entry| entry.offset < search.offset) {
            if search.remaining_count == 0 {
                // Any entry of an earlier message suffices. Its start may be many blocks back.
                if self.is_visible(entry) && entry.message >= Some(conversation.log.history_start_offset()) {
                    self.has_earlier_messages = true;
                    return Ok(());
                }
            } else if self.is_listed_start(conversation, entry) {
                if search.before.is_none() {
                    (self.starts.start, search.remaining_count) = (entry.offset, search.remaining_count - 1);
                } else if search.before.take_if(|id| *id == entry.frame.topic()).is_some() {
                    self.starts = entry.offset..entry.offset;
                }
            }
        }
        self.page_search = Some(PageSearch { offset: first, ..search });
        Ok(())
    }

    fn start_message(
        &mut self,
        conversation: &Conversation,
        block: &Block,
        block_end: Offset,
        emit: &mut impl FnMut(TranscriptItem<'_>),
    ) -> Result<(), DecodeError> {
        for entry in block.entries_from(self.starts.start) {
            let (entry, starts_end) = (entry?, self.starts.end);
            self.work += ENTRY_COST;
            if entry.offset < starts_end && self.is_listed_start(conversation, &entry) {
                let start = entry.offset;
                let last_offset = self.last_offsets.remove(&start).filter(|_| self.has_all_last_offsets);
                let until = last_offset.map_or(self.until, Offset::next);
                self.current = Some(CurrentMessage { start, until, offset: start, read_bytes: 0 });
                (self.starts.start, self.has_started) = (start.next(), true);
                self.work += MESSAGE_COST;
                emit(TranscriptItem::Start(describe_message(&entry, "", &conversation.legacy_subjects)));
                return Ok(());
            }
        }
        self.starts.start = block_end;
        Ok(())
    }

    fn read_text(
        &mut self,
        message: CurrentMessage,
        block: &Block,
        block_end: Offset,
        emit: &mut impl FnMut(TranscriptItem<'_>),
    ) -> Result<(), DecodeError> {
        let (read_end, mut position) = (message.read_bytes + CHUNK_BYTES - self.work, 0);
        for entry in block.entries_from(message.offset) {
            let entry = entry?;
            self.work += ENTRY_COST;
            if entry.offset >= message.until {
                break;
            } else if entry.message != Some(message.start) {
                self.record_last_offset(&entry);
            } else if entry.frame.kind == Kind::MessageEnd {
                let is_complete = entry.role.is_some() || entry.visibility == Visibility::Imported;
                self.end_message(if is_complete { MessageStatus::Complete } else { MessageStatus::Interrupted }, emit);
                return Ok(());
            } else {
                let text = entry.frame.escaped_text();
                let [from, to] = [message.read_bytes, read_end].map(|end| end.saturating_sub(position).min(text.len()));
                emit(TranscriptItem::Text(&text[from..to]));
                (self.work, position) = (self.work + to - from, position + text.len());
                if to < text.len() {
                    self.current = Some(CurrentMessage { read_bytes: read_end, ..message });
                    return Ok(());
                }
            }
        }
        self.current = Some(CurrentMessage { offset: block_end, read_bytes: 0, ..message });
        if block_end >= message.until {
            let is_open = self.open_starts.contains(&message.start);
            self.has_all_last_offsets = true;
            self.end_message(if is_open { MessageStatus::Streaming } else { MessageStatus::Interrupted }, emit);
        }
        Ok(())
    }

    fn record_last_offset(&mut self, entry: &Entry<'_>) {
        match entry.message.filter(|start| !self.has_all_last_offsets && self.starts.contains(start)) {
            Some(start) if entry.frame.kind == Kind::MessageEnd => _ = self.last_offsets.remove(&start),
            Some(start) => _ = self.last_offsets.insert(start, entry.offset),
            None => {}
        }
    }

    fn end_message(&mut self, status: MessageStatus, emit: &mut impl FnMut(TranscriptItem<'_>)) {
        self.current = None;
        emit(TranscriptItem::End(status));
    }
}
