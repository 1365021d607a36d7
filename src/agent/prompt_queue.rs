//! The finished client messages that wait for an answer.
//!
//! A run whose `RUN_STARTED` has `chat` is one prompt, which is complete at the end of its request message.

use super::message::Message;
use crate::conversation::Offset;
use crate::wire::{ChatTurn, Frame};
use std::collections::{HashMap, VecDeque};

#[derive(Default)]
pub(super) struct PromptQueue {
    prompts: VecDeque<QueuedPrompt>,
    /// Runs that clients opened and that no answer has used yet.
    client_runs: HashMap<String, ClientRun>,
}

pub(super) struct QueuedPrompt {
    /// The visible message, or the request message if its run has none.
    pub message: Message,
    /// The start offsets of the messages that the answer claims.
    pub message_starts: Vec<Offset>,
    pub has_request: bool,
}

enum ClientRun {
    /// Each of its messages is a prompt.
    Ready,
    /// It has the visible message, once that has ended.
    AwaitingRequest(Option<(Offset, Message)>),
}

impl PromptQueue {
    pub fn len(&self) -> usize {
        self.prompts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.prompts.is_empty()
    }

    pub fn list_messages(&self) -> impl Iterator<Item = &Message> {
        let awaiting_request = self.client_runs.values().filter_map(|run| match run {
            ClientRun::AwaitingRequest(Some((_, message))) => Some(message),
            _ => None,
        });
        self.prompts.iter().map(|prompt| &prompt.message).chain(awaiting_request)
    }

    pub fn open_run(&mut self, run_started: &Frame<'_>) {
        let Some(run_id) = &run_started.run_id else { return };
        let is_chat = matches!(ChatTurn::from_payload(run_started.payload().as_bytes()), Ok(Some(_)));
        let run = if is_chat { ClientRun::AwaitingRequest(None) } else { ClientRun::Ready };
        self.client_runs.insert(run_id.to_string(), run);
    }

    /// Returns `start` if the message will get no answer: it is a request, and its run expects none.
    pub fn push_message(&mut self, start: Offset, message: Message) -> Option<Offset> {
        let run = message.run_id.as_ref().and_then(|run_id| self.client_runs.get_mut(run_id));
        match (run, message.is_request) {
            (Some(run @ ClientRun::AwaitingRequest(_)), true) => {
                let (message, message_starts) = match std::mem::replace(run, ClientRun::Ready) {
                    ClientRun::AwaitingRequest(Some((visible_start, visible))) => (visible, vec![visible_start, start]),
                    _ => (message, vec![start]),
                };
                self.prompts.push_back(QueuedPrompt { message, message_starts, has_request: true });
            }
            (_, true) => return Some(start),
            (Some(ClientRun::AwaitingRequest(visible @ None)), false) => *visible = Some((start, message)),
            (_, false) => {
                self.prompts.push_back(QueuedPrompt { message, message_starts: vec![start], has_request: false })
            }
        }
        None
    }

    pub fn pop_prompt(&mut self) -> Option<QueuedPrompt> {
        self.prompts.pop_front()
    }

    /// Returns `run_id` if a client opened that run and no answer has used it.
    pub fn take_run(&mut self, run_id: &str) -> Option<String> {
        self.client_runs.remove_entry(run_id).map(|(run_id, _)| run_id)
    }

    /// Removes a run that has ended, and returns its unanswered messages.
    pub fn remove_run(&mut self, run_id: &str) -> Vec<Message> {
        let (removed, retained): (VecDeque<_>, VecDeque<_>) = std::mem::take(&mut self.prompts)
            .into_iter()
            .partition(|prompt| prompt.message.run_id.as_deref() == Some(run_id));
        self.prompts = retained;
        let mut messages: Vec<Message> = removed.into_iter().map(|prompt| prompt.message).collect();
        if let Some(ClientRun::AwaitingRequest(Some((_, visible)))) = self.client_runs.remove(run_id) {
            messages.push(visible);
        }
        messages
    }
}
