//! Decides which tool calls a client runs: those of the agent that the gateway assigns to its session, once each.

use super::keys::hash_id;
use crate::wire::{Frame, Kind, SenderRole, json};
use std::collections::VecDeque;

/// The number of pending calls that the gateway tracks.
const MAX_PENDING_CALLS: usize = 256;

#[derive(Default)]
pub(super) struct ToolAssignments {
    /// The id hashes of the calls that are assigned to another session or to none, until their `TOOL_CALL`.
    assigned_elsewhere: VecDeque<u64>,
    /// The unanswered calls that this client has not run.
    pending_calls: VecDeque<Frame<'static>>,
}

impl ToolAssignments {
    /// Returns the frame to deliver for `frame`, if any, and whether to mark it as history.
    pub fn filter_frame(
        &mut self,
        frame: Frame<'static>,
        is_history: bool,
        session_id: &str,
    ) -> Option<(Frame<'static>, bool)> {
        match frame.kind {
            Kind::ToolAssign => self.handle_assignment(&frame, session_id).map(|call| (call, false)),
            // Another client's call is for the agent.
            Kind::ToolCall if frame.sender.as_ref().is_some_and(|sender| sender.role == SenderRole::User) => None,
            Kind::ToolCall => {
                let id_hash = hash_id(&frame.topic());
                let index = self.assigned_elsewhere.iter().position(|known| *known == id_hash);
                let is_history = index.and_then(|index| self.assigned_elsewhere.remove(index)).is_some() || is_history;
                if is_history {
                    push_bounded(&mut self.pending_calls, frame.clone());
                }
                Some((frame, is_history))
            }
            _ => {
                self.record_answer(&frame);
                Some((frame, is_history))
            }
        }
    }

    /// If `frame` answers a call, that call is not run, even if a takeover is already in flight.
    pub fn record_answer(&mut self, frame: &Frame<'_>) {
        if matches!(frame.kind, Kind::ToolDone | Kind::ToolCancel) {
            self.pending_calls.retain(|call| call.topic() != frame.topic());
        }
    }

    /// For a takeover by the session `session_id`, returns the call to run.
    fn handle_assignment(&mut self, frame: &Frame<'_>, session_id: &str) -> Option<Frame<'static>> {
        let members = json::parse_members(frame.payload()).unwrap_or_default();
        let assignee = members.get("session").and_then(|session| json::parse_string(session.get()));
        match (frame.is_takeover(), assignee.as_deref() == Some(session_id)) {
            (true, true) => {
                let index = self.pending_calls.iter().rposition(|call| call.topic() == frame.topic())?;
                return self.pending_calls.remove(index);
            }
            (false, false) => push_bounded(&mut self.assigned_elsewhere, hash_id(&frame.topic())),
            _ => {}
        }
        None
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, value: T) {
    if queue.len() >= MAX_PENDING_CALLS {
        queue.pop_front();
    }
    queue.push_back(value);
}
