//! Reads the stored requests of chat turns, from which an agent rebuilds a message list.

use super::compaction::PartOrder;
use super::history::{HistoryReadPlan, Message, Selection, decode_blocks};
use super::state::Conversation;
use crate::format::v2::{Entry, Visibility};
use crate::format::{DecodeError, Offset};
use crate::wire::{ChatTurn, Fault, Kind, PeerRole, json};
use std::collections::HashMap;

/// Everything in a conversation's history that is not superseded, in stored order.
#[derive(Debug, Default)]
pub struct StoredTurns {
    /// The complete request messages.
    pub requests: Vec<StoredRequest>,
    /// The visible messages.
    pub messages: Vec<Message>,
}

/// The request message of one chat turn.
#[derive(Clone, Debug)]
pub struct StoredRequest {
    /// The id of its run.
    pub run_id: String,
    /// The start offset of its run, as in [`Message::run`].
    pub run: Offset,
    /// The id of the run whose message list its ranges refer to.
    pub base: Option<String>,
    /// The `sub` of its sender.
    pub subject: String,
    /// Its start offset.
    pub start: Offset,
    /// Its text.
    pub json: String,
    /// Whether the agent ended its run with a `RUN_ERROR` whose `related_id` is a client's message in that run.
    pub is_rejected: bool,
}

/// What has been read of a run that has a `chat` member.
struct PartialTurn {
    run_id: String,
    base: Option<String>,
    message_ids: Vec<String>,
    is_rejected: bool,
}

impl Conversation {
    /// Plans the read for [`HistoryReadPlan::read_turns`].
    pub fn plan_turns_read(&self) -> HistoryReadPlan {
        self.plan_history_read(Selection::since(self.log.history_start_offset()), self.log.end())
    }
}

impl HistoryReadPlan {
    /// The selection's requests and messages, given the contents of [`blobs`](Self::blobs).
    pub fn read_turns(&self, blobs: Vec<Vec<u8>>) -> Result<StoredTurns, DecodeError> {
        let blocks = decode_blocks(blobs)?;
        let is_relevant = |entry: &Entry<'_>| {
            entry.message.is_some() || matches!(entry.frame.kind, Kind::RunStarted | Kind::RunError)
        };
        let entries = self.merge_selected(&blocks, is_relevant, PartOrder::Ignored, usize::MAX)?;
        let (mut turns, mut request_starts) = (HashMap::<Offset, PartialTurn>::new(), HashMap::new());
        let mut requests = Vec::new();
        for merged in &entries {
            let (entry, frame) = (&merged.entry, &merged.entry.frame);
            let Some(run) = entry.run else { continue };
            if frame.kind == Kind::RunStarted
                && let Ok(Some(ChatTurn { base, .. })) = ChatTurn::from_payload(frame.payload())
            {
                let run_id = frame.run_id().unwrap_or_default().into_owned();
                turns.insert(run, PartialTurn { run_id, base, message_ids: Vec::new(), is_rejected: false });
            }
            let Some(turn) = turns.get_mut(&run) else { continue };
            match (frame.kind, entry.role) {
                (Kind::MessageStart, Some(PeerRole::Client)) => {
                    turn.message_ids.push(frame.topic().into_owned());
                    if entry.visibility == Visibility::Request {
                        request_starts.insert(entry.offset, merged);
                    }
                }
                (Kind::MessageEnd, _) => {
                    let Some(start) = entry.message.and_then(|start| request_starts.remove(&start)) else { continue };
                    requests.push(StoredRequest {
                        run_id: turn.run_id.clone(),
                        run,
                        base: turn.base.clone(),
                        subject: start.entry.subject.unwrap_or_default().into(),
                        start: start.entry.offset,
                        json: json::unescape(start.escaped_text()).into_owned(),
                        is_rejected: false,
                    });
                }
                (Kind::RunError, Some(PeerRole::Agent)) => {
                    let related_id = Fault::from_payload(frame.unpack().payload()).related_id;
                    turn.is_rejected = related_id.is_some_and(|id| turn.message_ids.contains(&id));
                }
                _ => {}
            }
        }
        requests.sort_by_key(|request| request.start);
        requests.iter_mut().for_each(|request| request.is_rejected = turns[&request.run].is_rejected);
        Ok(StoredTurns { requests, messages: self.collect_messages(&entries) })
    }
}
