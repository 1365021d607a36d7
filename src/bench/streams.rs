//! The workloads in which parts stream to receivers: chat, voice, reconnect, SSE and connect.

use super::harness::{Harness, Measurement, Participants, REQUEST_CONCURRENCY, with_timeout};
use super::statistics::{SequenceChecker, Statistics};
use super::stream_tracker::{PartSender, SendRate, StreamTracker};
use super::{Payload, Text};
use crate::client::{Client, Conversation, Event, Received, Session};
use crate::wire::Kind;
use anyhow::{Context, Result, bail};
use eventsource_stream::Eventsource;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

/// Agents that stream to their clients.
pub struct Streams {
    pub transport: Transport,
    pub conversations: usize,
    /// The receivers in each conversation.
    pub devices: usize,
    pub send_rate: SendRate,
    pub duration: Duration,
    pub payload: Payload,
}

/// How the parts are transported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// As text, to clients that disconnect at this interval, if any.
    Text { disconnect_interval: Option<Duration> },
    /// As audio, which the first device of each conversation also sends.
    Voice,
    /// As the events of a run, to SSE subscribers.
    Sse,
}

impl Streams {
    pub(super) async fn run(&self, harness: &mut Harness) -> Measurement {
        let sockets = if self.transport == Transport::Sse { 1 } else { self.devices };
        let all_participants = harness.open(self.conversations, sockets, REQUEST_CONCURRENCY).await?;
        let run_ids =
            if self.transport == Transport::Sse { start_runs(harness, &all_participants).await? } else { Vec::new() };
        let (mut sources, mut run_ids) = (Vec::new(), run_ids.into_iter());
        for Participants { agent, clients } in all_participants {
            let [down, up] =
                [self.devices, 1].map(|receivers| StreamTracker::new(&harness.statistics, &self.payload, receivers));
            let run_id = run_ids.next();
            if self.transport == Transport::Voice {
                sources.push((down.clone(), PartSender::audio(agent.sender())));
                sources.push((up.clone(), PartSender::audio(clients[0].sender())));
            } else {
                sources.push((down.clone(), PartSender::text(agent.sender(), run_id.clone())));
            }
            harness.spawn(receive_as_agent(agent, up));
            if let Some(run_id) = run_id {
                subscribe(harness, &run_id, &down, self.devices).await?;
                continue;
            }
            let disconnect_interval =
                if let Transport::Text { disconnect_interval } = self.transport { disconnect_interval } else { None };
            for client in clients {
                harness.spawn(receive_as_client(client, down.clone(), harness.statistics.clone(), disconnect_interval));
            }
        }

        let (start, send_rate, count, mut tasks) =
            (Instant::now(), self.send_rate, sources.len() as f64, JoinSet::new());
        let end = start + self.duration;
        for (index, (tracker, part_sender)) in sources.into_iter().enumerate() {
            tasks.spawn(
                async move { tracker.send_parts(part_sender, send_rate, index as f64 / count, start, end).await },
            );
        }
        harness.join_tasks(self.duration, tasks).await;
        let unit = if self.transport == Transport::Voice { "chunks" } else { "parts" };
        Ok((unit, harness.drain().await.max(end) - start))
    }
}

/// Only the connecting is timed. The part that each client then gets shows that its connection works.
pub(super) async fn connect(harness: &mut Harness, connections: usize, concurrency: usize) -> Measurement {
    let (start, payload) = (Instant::now(), Payload::new(Text::Ascii, 32));
    let all_participants = harness.open(connections, 1, concurrency).await?;
    let elapsed = start.elapsed();
    for Participants { agent, mut clients } in all_participants {
        let (tracker, mut part_sender) =
            (StreamTracker::new(&harness.statistics, &payload, 1), PartSender::text(agent.sender(), None));
        harness.spawn(receive_as_client(clients.remove(0), tracker.clone(), harness.statistics.clone(), None));
        tracker.send(&mut part_sender, Instant::now()).await?;
    }
    harness.drain().await;
    Ok(("connections", elapsed))
}

/// The next frame, or `None` for a new socket. An error or a lost session fails the benchmark.
pub(super) async fn next_frame(session: &mut Session) -> Result<Option<Received>> {
    loop {
        match session.next_event().await? {
            Event::Frame(frame) => return Ok(Some(frame)),
            Event::Connected(_) => return Ok(None),
            Event::Error(fault) => bail!("the gateway sent {fault}"),
            Event::Joined { is_rejoin: true } | Event::HistoryLost => bail!("a session could not be resumed"),
            Event::Joined { .. } | Event::Reconnecting { .. } => {}
        }
    }
}

fn check_frame(tracker: &StreamTracker, checker: &mut SequenceChecker, frame: &Received) {
    match &frame.audio {
        Some(audio) => tracker.receive(checker, str::from_utf8(&audio.bytes).unwrap_or_default()),
        None if frame.kind == Kind::MessagePart => tracker.receive(checker, &frame.text()),
        None => {}
    }
}

async fn receive_as_agent(mut agent: Conversation, tracker: Arc<StreamTracker>) -> Result<()> {
    let mut checker = SequenceChecker::default();
    loop {
        next_frame(&mut agent).await?.inspect(|frame| check_frame(&tracker, &mut checker, frame));
    }
}

async fn receive_as_client(
    mut client: Client,
    tracker: Arc<StreamTracker>,
    statistics: Arc<Statistics>,
    disconnect_interval: Option<Duration>,
) -> Result<()> {
    let (mut checker, mut disconnected_at, mut has_connected) = (SequenceChecker::default(), None, false);
    let period = disconnect_interval.unwrap_or_default();
    let mut next_disconnect = std::pin::pin!(sleep(period.mul_f64(rand::random())));
    loop {
        tokio::select! {
            frame = next_frame(&mut client) => match frame? {
                Some(frame) => check_frame(&tracker, &mut checker, &frame),
                None => {
                    statistics.counts().resumes += u64::from(std::mem::replace(&mut has_connected, true));
                    disconnected_at.take().inspect(|since| statistics.record_latency("resume", *since));
                }
            },
            // Wait for the previous resume to complete, so that a slow one is measured in full.
            () = &mut next_disconnect, if disconnect_interval.is_some() && has_connected && disconnected_at.is_none() => {
                next_disconnect.as_mut().reset(Instant::now() + period);
                disconnected_at = Some(statistics.to_micros(Instant::now()));
                client.cut();
            }
        }
    }
}

async fn start_runs(harness: &Harness, all_participants: &[Participants]) -> Result<Vec<String>> {
    let start = async |participants: &Participants| {
        let (run_id, stored) = participants.agent.start_run().await?;
        with_timeout(harness.timeout, "a run to be stored", stored).await.map(|()| run_id)
    };
    futures::future::try_join_all(all_participants.iter().map(start)).await
}

async fn subscribe(
    harness: &mut Harness,
    run_id: &str,
    tracker: &Arc<StreamTracker>,
    subscribers: usize,
) -> Result<()> {
    let (url, token) = (harness.options.http_url(&["runs", run_id, "events"]), harness.options.token.get().await?);
    let request = |_| async {
        let response = harness.http.get(url.clone()).bearer_auth(&token).send();
        anyhow::Ok(with_timeout(harness.timeout, "an event stream", response).await?.error_for_status()?)
    };
    let responses =
        stream::iter(0..subscribers).map(request).buffer_unordered(REQUEST_CONCURRENCY).try_collect::<Vec<_>>();
    for response in responses.await.context("cannot subscribe to a run")? {
        harness.spawn(read_events(response, tracker.clone()));
    }
    Ok(())
}

async fn read_events(response: reqwest::Response, tracker: Arc<StreamTracker>) -> Result<()> {
    #[derive(Deserialize)]
    struct RunEvent {
        activity: Option<Activity>,
    }
    #[derive(Deserialize)]
    struct Activity {
        text: Option<String>,
    }
    let (mut events, mut checker) = (response.bytes_stream().eventsource(), SequenceChecker::default());
    while let Some(event) = events.try_next().await? {
        let event: RunEvent = serde_json::from_str(&event.data)?;
        event.activity.and_then(|activity| activity.text).inspect(|text| tracker.receive(&mut checker, text));
    }
    bail!("an event stream ended before its run")
}
