//! The conversation's single agent: which session it is, and the input that is pending for it.

use super::backlog::Backlog;
use super::bounded::push_back_compactly;
use super::session::Session;
use crate::format::v2::macros::message;
use crate::format::{Offset, SessionNumber};
use crate::wire::{Channel, Seq, Timestamp};
use std::collections::VecDeque;

/// The maximum number of prompts that an agent was sent but did not answer, which are retained for its successor.
const MAX_UNANSWERED_PROMPTS: usize = 1024;

message! {
    #[derive(Debug, Default)]
    pub(super) struct AgentState {
        1 => session_number: Option<SessionNumber>,
        2 => absent_since: Option<Timestamp>,
        3 => backlog: Backlog,
        /// Clients' ended messages that are unsent or unanswered, sorted by `end`.
        4 => prompts: VecDeque<Prompt>,
        /// The offset of the latest frame from a worker.
        5 => answered_before: Offset,
        /// The senders of the prompts before this offset have been notified that there is no agent.
        6 => notified_before: Offset,
        7 => is_built_in: bool,
        /// In a shared conversation: the subject of the latest input, or of the prompt that a built-in agent answers.
        15 => latest_subject: Option<Box<str>>,
    }
}

message! {
    #[derive(Clone, Debug)]
    pub(super) struct Prompt {
        1 => pub start: Offset,
        2 => pub end: Offset,
        3 => pub run: Option<Offset>,
        4 => pub at: Timestamp,
        /// In a shared conversation, outside a run: its sender.
        5 => pub subject: Option<Box<str>>,
    }
}

impl AgentState {
    pub fn session_number(&self) -> Option<SessionNumber> {
        self.session_number
    }

    pub fn absent_since(&self) -> Option<Timestamp> {
        self.absent_since
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn prompts(&self) -> impl Iterator<Item = &Prompt> {
        self.prompts.iter()
    }

    pub fn has_pending_input(&self) -> bool {
        !self.backlog.is_empty() || !self.prompts.is_empty()
    }

    pub fn assign_session(&mut self, session_number: SessionNumber, is_built_in: bool) {
        (self.session_number, self.is_built_in) = (Some(session_number), is_built_in);
    }

    pub fn clear_session(&mut self, now: Timestamp) {
        self.session_number = None;
        self.mark_absent(now);
    }

    pub fn mark_absent(&mut self, now: Timestamp) {
        self.absent_since.get_or_insert(now);
    }

    pub fn mark_present(&mut self) {
        self.absent_since = None;
    }

    pub fn record_client_frame(&mut self, offset: Offset, channel: Channel, size: u32) {
        self.backlog.push(offset, channel, size);
    }

    pub fn set_latest_subject(&mut self, subject: &str) {
        if self.latest_subject.as_deref() != Some(subject) {
            self.latest_subject = Some(subject.into());
        }
    }

    /// The subject that the agent responds to outside a client's run. A worker does not name the prompt that it
    /// answers, so that is taken to be its oldest unanswered one.
    pub fn find_addressed_subject(&self) -> Option<&str> {
        let unanswered = self.prompts.iter().find_map(|prompt| prompt.subject.as_deref());
        unanswered.filter(|_| !self.is_built_in).or(self.latest_subject.as_deref())
    }

    /// Any frame from a worker answers the prompts before it. A built-in agent names the prompt that it answers.
    pub fn record_agent_frame(&mut self, offset: Offset) {
        if !self.is_built_in {
            self.answered_before = offset;
            self.remove_answered_prompts();
        }
    }

    /// Removes what the agent's `session` has been sent from the backlog. Returns whether that frees any credit.
    pub fn record_progress(&mut self, session: &Session) -> bool {
        if session.received > Seq(0) || session.is_built_in {
            self.mark_present();
        }
        let frees_credit = self.backlog.remove_matching(|channel, offset| session.cursor.has_passed(channel, offset));
        self.remove_answered_prompts();
        frees_credit
    }

    pub fn add_prompt(&mut self, prompt: Prompt) {
        if self.prompts.len() >= MAX_UNANSWERED_PROMPTS {
            self.prompts.pop_front_if(|oldest| !self.backlog.contains(oldest.end));
        }
        push_back_compactly(&mut self.prompts, prompt);
    }

    pub fn take_prompt(&mut self, start: Offset) -> Option<Prompt> {
        self.prompts.remove(self.prompts.iter().position(|prompt| prompt.start == start)?)
    }

    pub fn remove_prompts(&mut self, matches: impl Fn(&Prompt) -> bool) {
        self.prompts.retain(|prompt| !matches(prompt));
    }

    fn remove_answered_prompts(&mut self) {
        let is_answered = |prompt: &mut Prompt| prompt.end < self.answered_before && !self.backlog.contains(prompt.end);
        while self.prompts.pop_front_if(is_answered).is_some() {}
    }

    /// Removes the pending input before `offset`. Returns whether any of it was unsent.
    pub fn evict_before(&mut self, offset: Offset) -> bool {
        self.remove_prompts(|prompt| prompt.start < offset);
        self.backlog.remove_matching(|_, entry_offset| entry_offset < offset)
    }

    pub fn first_unnotified_prompt(&self) -> Option<Prompt> {
        self.prompts.get(self.prompts.partition_point(|prompt| prompt.end < self.notified_before)).cloned()
    }

    pub fn mark_notified(&mut self, prompt: &Prompt) {
        self.notified_before = prompt.end.next();
    }
}
