//! A worker that replays recorded answers.

use super::Answers;
use super::answers::{Action, Answer, FirstPrompt};
use crate::client::{Conversation, Error, Event, Worker};
use crate::wire::{self, Body, Fault, Frame, Kind, Role, Seq, SessionHeader, Timestamp, json, new_id};
use futures::stream::{FuturesUnordered, StreamExt};
use std::collections::{HashMap, HashSet, VecDeque};
use std::str::FromStr;
use tokio::time::{Instant, sleep_until};

/// While this many prompts are queued, further frames stay queued at the gateway.
const MAX_PROMPTS: usize = 1024;

/// The playback speed as a multiple of the recorded speed, from 0.01 to a million.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed(f64);

impl Speed {
    /// `None` if `factor` is out of range.
    pub fn new(factor: f64) -> Option<Self> {
        (0.01..=1e6).contains(&factor).then_some(Self(factor))
    }
}

impl FromStr for Speed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().ok().and_then(Self::new).ok_or("expected a factor from 0.01 to 1000000, such as 2")
    }
}

/// In each of the worker's conversations, plays the next answer for each prompt, and wraps around after the last.
///
/// A conversation starts at the recorded conversation with the same first prompt, or else at the first answer. Each
/// playback has new ids, and uses the client's run if the prompt has one. This returns only if the worker stops.
pub async fn replay(mut worker: Worker, answers: &Answers, speed: Speed) -> Error {
    let mut playing = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = worker.accept() => match accepted {
                Ok(conversation) => playing.push(Player::new(conversation, speed).run(answers)),
                Err(error) => return error,
            },
            Some(_) = playing.next() => {}
        }
    }
}

struct Player {
    conversation: Conversation,
    speed: Speed,
    prompts: VecDeque<Prompt>,
    first_prompt: FirstPrompt,
    /// The `message_id` of the user's current audio message.
    audio_message_id: Option<String>,
    /// The run that a client opened last, until the first audio chunk in it.
    new_client_run_id: Option<String>,
    playback: Playback,
}

struct Prompt {
    kind: PromptKind,
    run_id: Option<String>,
}

#[derive(PartialEq)]
enum PromptKind {
    Text,
    AudioStart,
    AudioEnd,
}

/// The state of the answer that is being played.
#[derive(Default)]
struct Playback {
    recorded_main_run_id: Option<String>,
    main_run_id: Option<String>,
    /// Maps recorded ids to the ids of this playback.
    ids: HashMap<String, String>,
    runs: HashMap<String, RunState>,
    /// The tool calls that the client has not answered.
    open_calls: HashSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum RunState {
    Open,
    Finished,
    /// A client has cancelled or ended it, so its remaining steps are skipped.
    Cancelled,
}

impl Player {
    fn new(conversation: Conversation, speed: Speed) -> Self {
        let (prompts, first_prompt, audio_message_id, new_client_run_id, playback) = Default::default();
        Self { conversation, speed, prompts, first_prompt, audio_message_id, new_client_run_id, playback }
    }

    /// Runs until the gateway releases the conversation.
    async fn run(mut self, answers: &Answers) -> Result<(), Error> {
        let history = self.conversation.messages();
        let earlier_prompts = || history.iter().filter(|message| message.role == Role::User);
        let answered_count = earlier_prompts().count();
        let first_prompt = earlier_prompts().next().map(|message| message.text().to_string());
        if history.is_empty() {
            self.play_answer(&answers.greeting, None).await?;
        }
        if answers.replies.is_empty() {
            return Ok(());
        }
        while self.prompts.is_empty() {
            self.handle_next_event().await?;
        }
        let start_index = answers.find_start_index(&first_prompt.unwrap_or_else(|| self.first_prompt.to_text()));
        for answer in answers.replies.iter().cycle().skip(start_index + answered_count) {
            let ignored_kind = if answer.starts_during_audio { PromptKind::AudioEnd } else { PromptKind::AudioStart };
            let prompt = loop {
                match self.prompts.pop_front() {
                    Some(prompt) if prompt.kind == ignored_kind => {}
                    Some(prompt) => break prompt,
                    None => self.handle_next_event().await?,
                }
            };
            if let Some(preamble) = &answer.preamble {
                self.play_answer(preamble, None).await?;
            }
            self.play_answer(answer, prompt.run_id).await?;
        }
        Ok(())
    }

    async fn play_answer(&mut self, answer: &Answer, client_run_id: Option<String>) -> Result<(), Error> {
        self.playback = Playback::new(answer, client_run_id);
        let starts_main_run = |frame: &Frame<'_>| {
            frame.kind == Kind::RunStarted && frame.run_id.as_deref() == answer.main_run_id.as_deref()
        };
        // If the recorded client opened the run, its `RUN_STARTED` is not among the agent's frames.
        if let Some(run_id) = &answer.main_run_id
            && !answer.frames().any(starts_main_run)
        {
            self.send_frame(&Frame::run_started(run_id)).await?;
        }
        // The delays of skipped steps still count, so that the turns after a cancel start at their recorded times.
        let mut due = Instant::now();
        for step in &answer.steps {
            due += step.delay.div_f64(self.speed.0);
            let run_id = self.playback.map_run_id(step.run_id.as_deref());
            while !self.playback.is_cancelled(run_id.as_deref()) && Instant::now() < due {
                let has_capacity = self.prompts.len() < MAX_PROMPTS;
                tokio::select! {
                    result = self.handle_next_event(), if has_capacity => result?,
                    () = sleep_until(due) => {}
                }
            }
            match &step.action {
                _ if self.playback.is_cancelled(run_id.as_deref()) => {}
                Action::Send(frame) => self.send_frame(frame).await?,
                Action::AwaitToolResult(call_id) => {
                    let call_id = self.playback.map_id(call_id);
                    while !self.playback.is_cancelled(run_id.as_deref()) && self.playback.open_calls.contains(&call_id)
                    {
                        self.handle_next_event().await?;
                    }
                    due = Instant::now();
                }
            }
        }
        self.finish_open_runs().await
    }

    async fn send_frame(&mut self, recorded: &Frame<'static>) -> Result<(), Error> {
        if let Some(frame) = self.playback.map_frame(recorded) {
            self.conversation.send(frame).await?;
        }
        Ok(())
    }

    /// Ends the runs that the recording leaves open. The client's run succeeds if the recorded answer had no run.
    async fn finish_open_runs(&mut self) -> Result<(), Error> {
        let Playback { runs, recorded_main_run_id, .. } = std::mem::take(&mut self.playback);
        for (run_id, _) in runs.into_iter().filter(|(_, state)| *state == RunState::Open) {
            let fault = Fault::custom("RECORDING_ENDED", "the recording ends before this run does");
            self.conversation
                .finish_run(&run_id, if recorded_main_run_id.is_some() { Err(fault) } else { Ok(()) })
                .await?;
        }
        Ok(())
    }

    /// This function is cancel-safe.
    async fn handle_next_event(&mut self) -> Result<(), Error> {
        let Event::Frame(frame) = self.conversation.next_event().await? else { return Ok(()) };
        self.first_prompt.push_frame(&frame);
        let (topic, run_id) = (frame.topic().into_owned(), frame.run_id.as_deref().map(String::from));
        let is_current_audio = self.audio_message_id.as_ref() == Some(&topic);
        let kind = match frame.kind {
            Kind::AudioChunk => {
                let is_new_run = self.new_client_run_id.take_if(|id| run_id.as_ref() == Some(&*id)).is_some();
                if is_current_audio && !is_new_run {
                    return Ok(());
                }
                self.audio_message_id = Some(topic);
                PromptKind::AudioStart
            }
            Kind::MessageEnd if is_current_audio => PromptKind::AudioEnd,
            Kind::MessageEnd => PromptKind::Text,
            Kind::RunStarted => {
                self.new_client_run_id = run_id;
                return Ok(());
            }
            Kind::ToolDone | Kind::ToolCancel => {
                self.playback.open_calls.remove(&topic);
                return Ok(());
            }
            Kind::RunCancel | Kind::RunFinished | Kind::RunError => {
                if let Some(run_id) = if frame.kind == Kind::RunCancel { Some(topic) } else { run_id } {
                    self.prompts.retain(|prompt| prompt.run_id.as_ref() != Some(&run_id));
                    self.playback.runs.entry(run_id).and_modify(|state| *state = RunState::Cancelled);
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        // The limit is reached only while waiting for a tool result, when reading cannot stop.
        if self.prompts.len() < MAX_PROMPTS {
            self.prompts.push_back(Prompt { kind, run_id });
        }
        Ok(())
    }
}

impl Playback {
    fn new(answer: &Answer, client_run_id: Option<String>) -> Self {
        Self {
            recorded_main_run_id: answer.main_run_id.clone(),
            runs: client_run_id.iter().map(|run_id| (run_id.clone(), RunState::Open)).collect(),
            main_run_id: client_run_id.or_else(|| answer.main_run_id.is_some().then(new_id)),
            ..Self::default()
        }
    }

    fn is_cancelled(&self, run_id: Option<&str>) -> bool {
        run_id.is_some_and(|run_id| self.runs.get(run_id) == Some(&RunState::Cancelled))
    }

    fn map_id(&mut self, recorded: &str) -> String {
        self.ids.entry(recorded.into()).or_insert_with(new_id).clone()
    }

    fn map_run_id(&mut self, recorded: Option<&str>) -> Option<String> {
        if recorded == self.recorded_main_run_id.as_deref() {
            self.main_run_id.clone()
        } else {
            recorded.map(|id| self.map_id(id))
        }
    }

    /// Returns `recorded` with new ids, since a conversation rejects a duplicate message. Returns `None` for the
    /// start of a run that is already open.
    fn map_frame(&mut self, recorded: &Frame<'static>) -> Option<Frame<'static>> {
        let (topic, run_id) = (self.map_id(&recorded.topic()), self.map_run_id(recorded.run_id.as_deref()));
        match (recorded.kind, &run_id) {
            (Kind::RunStarted, Some(run_id)) if self.runs.contains_key(run_id) => return None,
            (Kind::RunStarted, Some(run_id)) => _ = self.runs.insert(run_id.clone(), RunState::Open),
            (kind, Some(run_id)) if kind.ends_run() => _ = self.runs.insert(run_id.clone(), RunState::Finished),
            (Kind::ToolCall, _) => _ = self.open_calls.insert(topic.clone()),
            _ => {}
        }
        let mut frame = with_topic(recorded, &topic).unwrap_or_else(|| recorded.clone()).in_run(run_id.as_deref());
        (frame.id, frame.ts) = (new_id().into(), Timestamp::default());
        Some(frame)
    }
}

/// Replaces the `message_id` or `call_id`, if there is one. The other members keep their bytes.
fn with_topic(frame: &Frame<'static>, topic: &str) -> Option<Frame<'static>> {
    let (topic, mut members) =
        (serde_json::value::to_raw_value(topic).ok()?, json::parse_members(frame.payload()).ok()?);
    *members.get_mut(if frame.kind.is_tool() { "call_id" } else { "message_id" })? = &topic;
    let mut text = Vec::new();
    wire::write_frame(&mut text, SessionHeader { session: "-", seq: Seq(1), ack: Seq(0) }, frame, true);
    text.truncate(text.len() - frame.payload().len() - 1);
    serde_json::to_writer(&mut text, &members).ok()?;
    text.push(b'}');
    let Body::Data(renamed) = wire::parse(str::from_utf8(&text).ok()?, None).body else { return None };
    let mut renamed = renamed.into_owned();
    renamed.audio.clone_from(&frame.audio);
    Some(renamed)
}
