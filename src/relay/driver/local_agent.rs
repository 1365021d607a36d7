//! The task that runs a built-in agent for one conversation. The agent's code runs outside the conversation's lock.

use super::agent_memory::{AgentAccount, AgentMemory};
use crate::agent::{Agent, Driver, Output, TurnLoader};
use crate::conversation::Offset;
use crate::relay::core::LocalInput;
use crate::store::StoreError;
use crate::wire::PastMessage;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use tokio_util::task::TaskTracker;

const BACKPRESSURE_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const LOAD_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The agent's session in its conversation.
pub(super) trait LocalAgentSession: AgentAccount + TurnLoader + 'static {
    /// Reads the next input, and registers `waker` for more.
    fn read_input(&self, message_capacity: Option<usize>, waker: &Waker) -> LocalInput;
    fn submit_outputs(&self, outputs: Vec<Output>);
    /// Whether the agent is still attached, and too far ahead of the store to continue.
    fn is_backpressured(&self) -> bool;
    /// The end of the log, if the agent has read every client frame and all of its output has been applied.
    fn get_settled_offset(&self) -> Option<Offset>;
    /// The newest messages that ended before `until`.
    fn load_context(&self, until: Offset) -> impl Future<Output = Result<Vec<PastMessage>, StoreError>> + Send;
}

pub(super) struct LocalAgentTask<S> {
    session: Arc<S>,
    agent: Arc<dyn Agent>,
    run_tracker: TaskTracker,
    /// `None` until the conversation's past messages have been read.
    driver: Option<Driver>,
    memory: AgentMemory,
    /// Set while the driver lacks its history, which has the messages that ended before this offset.
    dropped_history_end: Option<Offset>,
}

/// What the task does after a step.
enum NextStep {
    Continue,
    /// Nothing wakes the agent when memory is released, or when a message that it holds is abandoned.
    PollMemory,
    LoadHistory(Offset),
    Stop,
}

impl<S: LocalAgentSession> LocalAgentTask<S> {
    pub fn new(session: S, agent: Arc<dyn Agent>, run_tracker: TaskTracker) -> Self {
        Self {
            session: Arc::new(session),
            agent,
            run_tracker,
            driver: None,
            memory: AgentMemory::default(),
            dropped_history_end: None,
        }
    }

    /// Reads input, polls the agent and submits its output. It is pending until there is something to do.
    fn poll_step(&mut self, context: &mut Context<'_>) -> Poll<NextStep> {
        let is_admitted = self.memory.try_admit_input(&*self.session);
        let accepts_messages = is_admitted && self.dropped_history_end.is_none();
        let message_capacity =
            self.driver.as_ref().map(|driver| if accepts_messages { driver.remaining_capacity() } else { 0 });
        let input = self.session.read_input(message_capacity, context.waker());
        let (frames, open_messages, driver) = match (input, &mut self.driver) {
            (LocalInput::Detached, _) => return Poll::Ready(NextStep::Stop),
            (LocalInput::Loading, _) | (LocalInput::Frames { .. }, None) => return Poll::Pending,
            (LocalInput::Context(conversation), driver) => {
                *driver = Some(Driver::new(self.agent.clone(), conversation, self.session.clone(), &self.run_tracker));
                return Poll::Ready(NextStep::Continue);
            }
            (LocalInput::Frames { frames, open_messages }, Some(driver)) => (frames, open_messages, driver),
        };
        let (has_input, has_unread_input) = (!frames.is_empty(), open_messages.is_none());
        frames.into_iter().for_each(|(frame, message_start)| driver.receive(frame, message_start));
        open_messages.inspect(|starts| driver.retain_partial_messages(starts));
        let outputs = driver.poll(context);
        let has_progress = has_input || !outputs.is_empty();
        self.session.submit_outputs(outputs);
        let mut must_drop_history =
            !has_progress && driver.is_idle() && AgentMemory::must_drop_history(driver.history_bytes(), &*self.session);
        if must_drop_history && let Some(offset) = self.session.get_settled_offset() {
            driver.replace_history(Vec::new());
            (self.dropped_history_end, must_drop_history) = (Some(offset), false);
        }
        self.memory.record_usage(driver.prompt_bytes(), driver.history_bytes(), &*self.session);
        match self.dropped_history_end {
            _ if has_progress => Poll::Ready(NextStep::Continue),
            Some(until) if is_admitted && has_unread_input => Poll::Ready(NextStep::LoadHistory(until)),
            _ if !is_admitted || must_drop_history || self.memory.has_overdraft() => Poll::Ready(NextStep::PollMemory),
            _ => Poll::Pending,
        }
    }

    async fn load_history(&mut self, until: Offset) {
        match (self.session.load_context(until).await, &mut self.driver) {
            (Ok(messages), Some(driver)) => {
                driver.replace_history(messages);
                self.dropped_history_end = None;
            }
            (Ok(_), None) => {}
            (Err(error), _) => {
                tracing::warn!(%error, "cannot load a built-in agent's history");
                tokio::time::sleep(LOAD_RETRY_DELAY).await;
            }
        }
    }
}

/// Runs `task` until its agent is detached.
pub(super) async fn run_local_agent<S: LocalAgentSession>(mut task: LocalAgentTask<S>) {
    loop {
        match poll_fn(|context| task.poll_step(context)).await {
            NextStep::Continue => tokio::task::consume_budget().await,
            NextStep::PollMemory => tokio::time::sleep(MEMORY_POLL_INTERVAL).await,
            // Boxed, so that an idle agent's future does not include the state of a load.
            NextStep::LoadHistory(until) => Box::pin(task.load_history(until)).await,
            NextStep::Stop => return,
        }
        while task.session.is_backpressured() {
            tokio::time::sleep(BACKPRESSURE_POLL_INTERVAL).await;
        }
    }
}
