//! Splits a recording into the agent's answers. No I/O and no clock.

use super::Entry;
use super::conversations::{RecordedFrame, split_by_conversation};
use crate::wire::{Frame, Kind, PeerRole, json};
use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

/// The agent's frames in a recording, grouped by prompt for [`replay`](super::replay).
#[derive(Clone, Debug)]
pub struct Answers {
    /// What the agent sent before the first prompt.
    pub(super) greeting: Answer,
    pub(super) replies: Vec<Answer>,
    /// The index in `replies` at which each recorded conversation starts, by the text of its first prompt.
    start_indexes: HashMap<String, usize>,
}

/// The agent's response to one prompt. In an open-microphone call, that is one run for each turn.
#[derive(Clone, Debug, Default)]
pub(super) struct Answer {
    /// It began before the end of the user's audio message.
    pub starts_during_audio: bool,
    /// Its first run, which the client's run replaces if the prompt has one.
    pub main_run_id: Option<String>,
    /// The greeting of a later conversation in the recording, which is played before that conversation's first reply.
    pub preamble: Option<Box<Answer>>,
    pub steps: Vec<Step>,
    newest_at: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    /// The time since the previous step, or since the prompt.
    pub delay: Duration,
    /// The recorded run whose cancellation skips this step.
    pub run_id: Option<String>,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Send(Box<Frame<'static>>),
    /// Wait for the client's `TOOL_DONE` or `TOOL_CANCEL` with this `call_id`.
    AwaitToolResult(String),
}

/// Accumulates the text of a conversation's first user message.
#[derive(Default)]
pub(super) struct FirstPrompt {
    escaped_text: String,
    is_complete: bool,
}

impl Answers {
    /// The answers of every conversation in `entries`, in order. `None` if the agent sent no data frame.
    pub fn from_entries(entries: &[Entry]) -> Option<Self> {
        let mut answers = Self { greeting: Answer::default(), replies: Vec::new(), start_indexes: HashMap::new() };
        for frames in split_by_conversation(entries) {
            let (greeting, mut replies, first_prompt) = ResponseSplitter::split(&frames);
            if answers.greeting.steps.is_empty() && answers.replies.is_empty() {
                answers.greeting = greeting;
            } else if !greeting.steps.is_empty() && !greeting.has_same_content(&answers.greeting) {
                match replies.first_mut() {
                    Some(reply) => reply.preamble = Some(Box::new(greeting)),
                    None => replies.push(greeting),
                }
            }
            if !replies.is_empty() && !first_prompt.is_empty() {
                answers.start_indexes.entry(first_prompt).or_insert(answers.replies.len());
            }
            answers.replies.append(&mut replies);
        }
        (answers.count() > 0).then_some(answers)
    }

    /// The number of answers, including greetings. Each run counts as one.
    pub fn count(&self) -> usize {
        self.replies.iter().chain([&self.greeting]).map(Answer::count_turns).sum()
    }

    /// The index in `replies` of the answer to a conversation's first prompt.
    pub(super) fn find_start_index(&self, first_prompt: &str) -> usize {
        self.start_indexes.get(first_prompt).copied().unwrap_or(0)
    }
}

impl Answer {
    pub fn frames(&self) -> impl Iterator<Item = &Frame<'static>> {
        self.steps.iter().filter_map(|step| if let Action::Send(frame) = &step.action { Some(&**frame) } else { None })
    }

    fn count_turns(&self) -> usize {
        let run_ids: HashSet<_> = self.steps.iter().filter_map(|step| step.run_id.as_ref()).collect();
        run_ids.len().max(usize::from(!self.steps.is_empty())) + self.preamble.as_deref().map_or(0, Self::count_turns)
    }

    fn has_same_content(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|answer| {
            answer
                .frames()
                .map(|frame| (frame.kind, frame.escaped_text(), frame.audio.as_ref().map(|audio| &audio.bytes)))
        });
        own.eq(other)
    }
}

impl FirstPrompt {
    pub fn push_frame(&mut self, frame: &Frame<'_>) {
        if !self.is_complete && frame.kind.is_message() {
            self.escaped_text.push_str(frame.escaped_text());
            self.is_complete = frame.kind == Kind::MessageEnd;
        }
    }

    pub fn to_text(&self) -> String {
        json::unescape(&self.escaped_text).into_owned()
    }
}

/// Assigns the frames of one conversation to answers. The answer at index 0 is the greeting.
#[derive(Default)]
struct ResponseSplitter {
    answers: Vec<Answer>,
    /// The index of the answer that each run, message and tool call belongs to.
    answer_indexes: HashMap<String, usize>,
    /// The run of each of the agent's messages and tool calls.
    topic_run_ids: HashMap<String, String>,
    /// The runs that have a terminal frame anywhere in the recording.
    ended_run_ids: HashSet<String>,
    /// The answers to text prompts outside any run that have no frame yet, oldest first.
    unanswered: VecDeque<usize>,
}

impl ResponseSplitter {
    /// Returns the greeting, the replies, and the text of the first prompt.
    fn split(frames: &[RecordedFrame<'_>]) -> (Answer, Vec<Answer>, String) {
        let greeting = Answer { newest_at: frames[0].session_started_at, ..Answer::default() };
        let (mut splitter, mut first_prompt) =
            (Self { answers: vec![greeting], ..Self::default() }, FirstPrompt::default());
        let terminal_frames = frames.iter().filter(|recorded| recorded.frame.kind.ends_run());
        splitter
            .ended_run_ids
            .extend(terminal_frames.filter_map(|recorded| Some(recorded.frame.run_id.as_deref()?.into())));
        for &RecordedFrame { at, sender, frame, .. } in frames {
            if sender == PeerRole::Agent {
                splitter.handle_agent_frame(frame, at);
            } else {
                first_prompt.push_frame(frame);
                splitter.handle_client_frame(frame, at);
            }
        }
        let greeting = splitter.answers.remove(0);
        splitter.answers.retain(|answer| !answer.steps.is_empty());
        (greeting, splitter.answers, first_prompt.to_text())
    }

    fn handle_client_frame(&mut self, frame: &Frame<'_>, at: Duration) {
        let (topic, run_id) = (frame.topic().into_owned(), frame.run_id.as_deref().map(String::from));
        // An open microphone keeps its `message_id`, so a new run is what marks a new prompt.
        let is_new_run = run_id.as_ref().is_some_and(|run_id| !self.answer_indexes.contains_key(run_id));
        let is_audio = frame.kind == Kind::AudioChunk;
        let owner = self.answer_indexes.get(&topic).copied().filter(|_| !(is_audio && is_new_run));
        match (frame.kind, owner) {
            (Kind::MessageEnd | Kind::AudioChunk, None) => {
                let index = self.answers.len();
                self.unanswered.extend((!is_audio && run_id.is_none()).then_some(index));
                self.answer_indexes
                    .extend(run_id.iter().cloned().chain(is_audio.then_some(topic)).map(|id| (id, index)));
                let answer = Answer { starts_during_audio: is_audio, main_run_id: run_id, ..Answer::default() };
                self.answers.push(Answer { newest_at: at, ..answer });
            }
            (Kind::MessageEnd, Some(index)) if self.answers[index].steps.is_empty() => {
                (self.answers[index].starts_during_audio, self.answers[index].newest_at) = (false, at);
            }
            (Kind::ToolDone | Kind::ToolCancel, Some(index)) => {
                let (answer, run_id) = (&mut self.answers[index], self.topic_run_ids.get(&topic).cloned());
                answer.steps.push(Step { delay: Duration::ZERO, run_id, action: Action::AwaitToolResult(topic) });
                answer.newest_at = at;
            }
            // A worker's socket does not carry the terminal frame that the gateway creates for a cancel.
            (Kind::RunCancel, Some(_)) if self.ended_run_ids.insert(topic.clone()) => {
                self.handle_agent_frame(&Frame::run_finished(&topic, "CANCELLED"), at);
            }
            _ => {}
        }
    }

    fn handle_agent_frame(&mut self, frame: &Frame<'static>, at: Duration) {
        let topic = Some(frame.topic().into_owned()).filter(|topic| !topic.is_empty());
        let frame_run_id = frame.run_id.as_deref().map(String::from);
        let ids = || frame_run_id.iter().chain(&topic);
        let owner = ids().find_map(|id| self.answer_indexes.get(id).copied());
        let index = owner.or_else(|| self.unanswered.pop_front()).unwrap_or(self.answers.len() - 1);
        self.answer_indexes.extend(ids().map(|id| (id.clone(), index)));

        let answer = &mut self.answers[index];
        answer.main_run_id = answer.main_run_id.take().or_else(|| frame_run_id.clone());
        // A frame without a `run_id` belongs to the run of its message, or else to that of the previous step.
        let run_id = frame_run_id
            .or_else(|| self.topic_run_ids.get(topic.as_ref()?).cloned())
            .or_else(|| answer.steps.last().map_or(&answer.main_run_id, |step| &step.run_id).clone());
        self.topic_run_ids.extend(topic.zip(run_id.clone()));
        let delay = at.saturating_sub(answer.newest_at);
        answer.steps.push(Step { delay, run_id, action: Action::Send(Box::new(frame.clone())) });
        answer.newest_at = answer.newest_at.max(at);
    }
}
