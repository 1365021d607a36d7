//! Runs an [`Agent`] for one conversation: turns client frames into calls, and collects the agent's frames.

use super::history::{MAX_HISTORY_BYTES, MessageHistory};
use super::interface::{Agent, Prompt};
use super::message::Message;
use super::prompt_queue::{PromptQueue, QueuedPrompt};
use super::reply::{Outlet, Reply};
use super::request::{RequestSource, TurnLoader};
use crate::conversation::Offset;
use crate::wire::{ConversationInfo, Fault, Frame, Kind, PastMessage, Role, json, new_id};
use futures::channel::mpsc;
use futures::future::{BoxFuture, FutureExt};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Context;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

/// Prompts past this count stay in the log, where they consume their sender's credit.
const MAX_QUEUED_PROMPTS: usize = 4;
/// Tool frames that the active run has not read yet. Further ones are dropped.
const MAX_QUEUED_TOOL_FRAMES: usize = 64;

/// What the gateway must store for the agent.
pub(crate) enum Output {
    Frame(Frame<'static>),
    /// The agent has claimed the message that starts at this offset, so no successor receives it.
    Answering(Offset),
}

pub(crate) struct Driver {
    agent: Arc<dyn Agent>,
    conversation: ConversationInfo,
    history: MessageHistory,
    /// Client messages that have not ended, by start offset.
    partial_messages: HashMap<Offset, Message>,
    prompts: PromptQueue,
    active_run: Option<ActiveRun>,
    outlet: Outlet,
    outputs: Vec<Output>,
    request_source: RequestSource,
    /// Counts the runs that delay a shutdown. Once it is closed, this agent starts no run.
    run_tracker: Option<TaskTracker>,
    /// Held from the start of a run until its last output has been submitted.
    run_token: Option<TaskTrackerToken>,
}

struct ActiveRun {
    run_id: String,
    future: BoxFuture<'static, ()>,
    tool_frames: mpsc::Sender<Frame<'static>>,
    prompt: Message,
    responses: Vec<Message>,
    is_prompt_rejected: bool,
}

impl Driver {
    pub fn new(
        agent: Arc<dyn Agent>,
        mut conversation: ConversationInfo,
        loader: Arc<dyn TurnLoader>,
        run_tracker: &TaskTracker,
    ) -> Self {
        let history = MessageHistory::from_messages(conversation.messages.take().unwrap_or_default());
        Self {
            run_tracker: agent.delays_shutdown().then(|| run_tracker.clone()),
            run_token: None,
            request_source: RequestSource::new(loader),
            agent,
            conversation,
            history,
            partial_messages: HashMap::new(),
            prompts: PromptQueue::default(),
            active_run: None,
            outlet: Outlet::default(),
            outputs: Vec::new(),
        }
    }

    /// How many more finished messages the driver accepts.
    pub fn remaining_capacity(&self) -> usize {
        let queued_count = if self.active_run.is_some() || self.is_draining() { self.prompts.len() } else { 0 };
        MAX_QUEUED_PROMPTS.saturating_sub(queued_count)
    }

    /// The memory of the client messages that are open, queued or being answered.
    pub fn prompt_bytes(&self) -> usize {
        let messages = self.partial_messages.values().chain(self.prompts.list_messages());
        // The agent has a copy of the text that it answers.
        let active_bytes = self.active_run.as_ref().map_or(0, |run| 2 * run.prompt.escaped_text.len());
        messages.map(|message| message.escaped_text.len()).sum::<usize>() + active_bytes
    }

    pub fn history_bytes(&self) -> usize {
        self.history.total_bytes()
    }

    /// Whether every message that it has received is in its history, or never will be.
    pub fn is_idle(&self) -> bool {
        self.active_run.is_none() && self.partial_messages.is_empty() && self.prompts.list_messages().next().is_none()
    }

    /// Call only while it [is idle](Self::is_idle).
    pub fn replace_history(&mut self, messages: Vec<PastMessage>) {
        self.history = MessageHistory::from_messages(messages);
    }

    /// Handles a client's frame. `message_start` is the start offset of its text message.
    pub fn receive(&mut self, frame: Frame<'static>, message_start: Option<Offset>) {
        match (frame.kind, message_start) {
            (Kind::MessageStart, Some(start)) => {
                self.partial_messages.insert(start, Message::from_start(&frame, self.history.allocate_position()));
            }
            (Kind::MessagePart, Some(start)) => {
                self.partial_messages.entry(start).and_modify(|message| message.append_part(&frame));
            }
            (Kind::MessageEnd, Some(start)) => match self.partial_messages.remove(&start) {
                Some(message) if message.has_audio && message.escaped_text.is_empty() => {
                    self.outputs.push(Output::Answering(start));
                    self.forward_audio(frame);
                }
                Some(message) => self.outputs.extend(self.prompts.push_message(start, message).map(Output::Answering)),
                None => {}
            },
            (Kind::AudioChunk | Kind::MessageEnd, _) => {
                self.partial_messages.values_mut().for_each(|message| message.has_audio |= message.id == frame.topic());
                self.forward_audio(frame);
            }
            (Kind::RunStarted, _) => self.prompts.open_run(&frame),
            (Kind::RunCancel, _) => self.abort_run(&frame.topic()),
            (Kind::RunFinished | Kind::RunError, _) => self.abort_run(frame.run_id.as_deref().unwrap_or_default()),
            _ => {
                if let Some(run) = &mut self.active_run {
                    _ = run.tool_frames.try_send(frame);
                }
            }
        }
    }

    /// Drops the partial messages whose start offsets are not in `open_starts`: their senders abandoned them.
    pub fn retain_partial_messages(&mut self, open_starts: &[Offset]) {
        self.partial_messages.retain(|start, _| open_starts.contains(start));
    }

    /// Polls the agent and returns its output. After any output, submit it and poll again.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Vec<Output> {
        self.run_token.take_if(|_| self.active_run.is_none());
        loop {
            if self.active_run.is_none() && !self.prompts.is_empty() {
                // Counted before the check, so that a shutdown cannot miss a run that starts concurrently.
                let token = self.run_tracker.as_ref().map(TaskTracker::token);
                if !self.is_draining()
                    && let Some(prompt) = self.prompts.pop_prompt()
                {
                    self.run_token = token;
                    self.start_run(prompt);
                }
            }
            let is_finished = self.active_run.as_mut().is_some_and(|run| run.future.poll_unpin(context).is_ready());
            for frame in self.outlet.take_frames(Some(context.waker())) {
                if let Some(run) = &mut self.active_run {
                    run.record_frame(&frame, &mut self.history);
                }
                self.outputs.push(Output::Frame(frame));
            }
            if !is_finished {
                return std::mem::take(&mut self.outputs);
            }
            self.finish_run();
        }
    }

    fn is_draining(&self) -> bool {
        self.run_tracker.as_ref().is_some_and(TaskTracker::is_closed)
    }

    fn forward_audio(&self, frame: Frame<'static>) {
        if catch_unwind(AssertUnwindSafe(|| self.agent.hear(frame, &self.outlet))).is_err() {
            tracing::error!(conversation = self.conversation.name, "a built-in agent panicked in `Agent::hear`");
        }
    }

    fn start_run(&mut self, QueuedPrompt { message, message_starts, has_request }: QueuedPrompt) {
        self.outputs.extend(message_starts.into_iter().map(Output::Answering));
        let run_id = message.run_id.as_ref().and_then(|id| self.prompts.take_run(id)).unwrap_or_else(|| {
            let id = new_id();
            self.outlet.send(Frame::run_started(&id));
            id
        });
        let prompt = Prompt {
            message_id: message.id.clone(),
            text: json::unescape(&message.escaped_text).into_owned(),
            history: self.history.messages(),
            conversation: self.conversation.name.clone(),
            subject: self.conversation.subject.clone(),
            run_id: run_id.clone(),
            sender: message.sender.clone().unwrap_or_else(|| self.conversation.subject.clone()),
            claims: message.claims.clone(),
            has_request,
            request_source: self.request_source.clone(),
        };
        let (tool_frames, tool_frame_receiver) = mpsc::channel(MAX_QUEUED_TOOL_FRAMES);
        let mut reply = Reply::new(self.outlet.clone(), run_id.clone(), tool_frame_receiver);
        let agent = self.agent.clone();
        let future = async move {
            let result = AssertUnwindSafe(agent.answer(prompt, &mut reply)).catch_unwind().await;
            reply.end_run(result.unwrap_or_else(|_| Err(Fault::custom("AGENT_FAILED", "the agent failed")))).await;
        };
        self.active_run = Some(ActiveRun {
            run_id,
            future: future.boxed(),
            tool_frames,
            prompt: message,
            responses: Vec::new(),
            is_prompt_rejected: false,
        });
    }

    /// Stops a run that a client ended. Its prompts are stored, so they stay in the history even if unanswered.
    fn abort_run(&mut self, run_id: &str) {
        if self.active_run.as_ref().is_some_and(|run| run.run_id == run_id) {
            self.finish_run();
        }
        for prompt in self.prompts.remove_run(run_id) {
            prompt.add_to_history(Role::User, &mut self.history);
        }
    }

    fn finish_run(&mut self) {
        let Some(ActiveRun { future, prompt, responses, is_prompt_rejected, .. }) = self.active_run.take() else {
            return;
        };
        // The future holds a reference to the history, which would force a copy.
        drop(future);
        if !is_prompt_rejected {
            prompt.add_to_history(Role::User, &mut self.history);
            responses.iter().for_each(|response| response.add_to_history(Role::Assistant, &mut self.history));
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.outlet.close();
    }
}

impl ActiveRun {
    /// Tracks what a frame of the agent's contributes to the history.
    fn record_frame(&mut self, frame: &Frame<'_>, history: &mut MessageHistory) {
        match frame.kind {
            Kind::MessageStart => self.responses.push(Message::from_start(frame, history.allocate_position())),
            Kind::MessagePart => {
                let response = self.responses.iter_mut().rfind(|response| response.id == frame.topic());
                if let Some(response) = response.filter(|response| response.escaped_text.len() <= MAX_HISTORY_BYTES) {
                    response.append_part(frame);
                }
            }
            Kind::RunError => {
                self.is_prompt_rejected =
                    Fault::from_payload(frame.payload()).related_id.as_ref() == Some(&self.prompt.id);
            }
            _ => {}
        }
    }
}
