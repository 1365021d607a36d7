//! What every workload needs: a worker, its own conversations, a progress bar, and cleanup.

use super::statistics::Statistics;
use crate::client::{Client, Conversation, History, Join, Options, Worker};
use crate::wire::new_id;
use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{self, Instant, sleep};

pub(super) const REQUEST_CONCURRENCY: usize = 100;

/// The unit that a workload counts, and the measured duration.
pub(super) type Measurement = Result<(&'static str, Duration)>;

/// The deployment under load.
pub struct Deployment {
    pub clients: Options,
    pub worker: Options,
    /// How long to wait for an expected frame or response before it counts as lost.
    pub timeout: Duration,
}

pub(super) struct Harness {
    pub statistics: Arc<Statistics>,
    pub options: Options,
    pub http: reqwest::Client,
    pub timeout: Duration,
    /// Drawn only on a terminal.
    pub bar: ProgressBar,
    worker: Worker,
    /// The agent's name, and the prefix of each conversation's name. It is random, so no existing conversation is
    /// affected.
    name: String,
    /// An upper bound on the conversations created so far.
    created_count: usize,
    /// Tasks that are aborted at cleanup.
    background: JoinSet<()>,
}

/// Both sides of one conversation.
pub(super) struct Participants {
    pub agent: Conversation,
    pub clients: Vec<Client>,
}

impl Harness {
    pub async fn new(deployment: Deployment) -> Result<Self> {
        let name = format!("bench-{}", new_id());
        Ok(Self {
            worker: Worker::connect(deployment.worker, &name).await.context("the bench's worker cannot connect")?,
            statistics: Arc::new(Statistics::new()),
            http: deployment.clients.http_client()?,
            options: deployment.clients,
            timeout: deployment.timeout,
            bar: ProgressBar::new(0).with_style(ProgressStyle::with_template("{msg:12} {wide_bar} {percent:>3}%")?),
            name,
            created_count: 0,
            background: JoinSet::new(),
        })
    }

    pub fn start_phase(&self, name: &'static str, steps: u64) {
        self.bar.reset();
        self.bar.set_message(name);
        self.bar.set_length(steps);
    }

    pub fn build_join(&self, conversation: usize) -> Join {
        Join::conversation(format_conversation_name(&self.name, conversation)).agent(&self.name)
    }

    /// Opens the conversations, and waits until the worker has each.
    pub async fn open(
        &mut self,
        conversations: usize,
        devices: usize,
        concurrency: usize,
    ) -> Result<Vec<Participants>> {
        self.start_phase("connecting", (conversations * devices) as u64);
        let mut clients: Vec<Vec<Client>> = (0..conversations).map(|_| Vec::new()).collect();
        let joins: Vec<Join> = (0..conversations).map(|index| self.build_join(index).history(History::None)).collect();
        let (options, statistics, created_count, timeout) =
            (&self.options, &self.statistics, &mut self.created_count, self.timeout);
        let connect = |device: usize| {
            let index = device % conversations;
            let join = joins[index].clone();
            *created_count = (index + 1).max(*created_count);
            async move {
                let since = statistics.to_micros(Instant::now());
                let client =
                    with_timeout(timeout, "a client's handshake", Client::connect(options.clone(), join)).await?;
                statistics.record_latency("connect", since);
                anyhow::Ok((index, client))
            }
        };
        let mut connecting = stream::iter(0..conversations * devices).map(connect).buffer_unordered(concurrency);
        while let Some((index, client)) = connecting.try_next().await.context("a client cannot connect")? {
            clients[index].push(client);
            self.bar.inc(1);
        }
        drop(connecting);

        let mut agents = HashMap::new();
        while agents.len() < conversations {
            let agent = with_timeout(timeout, "the worker to be given each conversation", self.worker.accept()).await?;
            agents.insert(agent.info.name.clone(), agent);
        }
        let participants = |(index, clients)| {
            Some(Participants { agent: agents.remove(&format_conversation_name(&self.name, index))?, clients })
        };
        clients
            .into_iter()
            .enumerate()
            .map(participants)
            .collect::<Option<_>>()
            .context("the worker was assigned a conversation that the benchmark did not create")
    }

    /// Runs a task until cleanup. Its failure is an error in the report.
    pub fn spawn(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let statistics = self.statistics.clone();
        self.background.spawn(async move { task.await.unwrap_or_else(|error| statistics.record_error(error)) });
    }

    /// Waits for tasks that stop by themselves after about `duration`. Those that hang count as errors.
    pub async fn join_tasks(&self, duration: Duration, mut tasks: JoinSet<Result<()>>) {
        self.start_phase("running", duration.as_millis() as u64);
        let start = Instant::now();
        while !tasks.is_empty() {
            match time::timeout(Duration::from_millis(100), tasks.join_next()).await {
                Ok(Some(Ok(Err(error)))) => self.statistics.record_error(error),
                Ok(Some(Err(panic))) => self.statistics.record_error(panic),
                Err(_) if start.elapsed() > duration + self.timeout => {
                    return self
                        .statistics
                        .record_error(format!("{} conversations were stuck at the end", tasks.len()));
                }
                _ => self.bar.set_position(start.elapsed().as_millis() as u64),
            }
        }
    }

    /// Waits for all that was sent, while deliveries keep making progress. Returns the time of the last one.
    pub async fn drain(&self) -> Instant {
        let (mut missing, mut progressed_at) = (self.statistics.counts().missing_count(), Instant::now());
        self.start_phase("draining", missing);
        while missing > 0 && progressed_at.elapsed() < self.timeout {
            sleep(Duration::from_millis(1)).await;
            let remaining = self.statistics.counts().missing_count();
            if remaining < missing {
                self.bar.inc(missing - remaining);
                (missing, progressed_at) = (remaining, Instant::now());
            }
        }
        progressed_at
    }

    /// Stops everything and deletes the conversations. Returns how many could not be deleted.
    pub async fn clean_up(mut self) -> usize {
        self.background.shutdown().await;
        self.start_phase("cleaning up", self.created_count as u64);
        let mut remaining = self.created_count;
        {
            let mut deleting = stream::iter(0..self.created_count)
                .map(|index| self.delete(index))
                .buffer_unordered(REQUEST_CONCURRENCY);
            // Stop at the first failure, so that an unreachable gateway does not delay the report.
            while let Some(Ok(())) = deleting.next().await {
                remaining -= 1;
                self.bar.inc(1);
            }
        }
        self.bar.finish_and_clear();
        remaining
    }

    async fn delete(&self, conversation: usize) -> Result<()> {
        let url = self.options.http_url(&["conversations", &format_conversation_name(&self.name, conversation)]);
        let request = self.http.delete(url).bearer_auth(self.options.token.get().await?).timeout(self.timeout);
        let response = request.send().await?;
        if response.status() != reqwest::StatusCode::NOT_FOUND {
            response.error_for_status()?;
        }
        Ok(())
    }
}

fn format_conversation_name(bench: &str, conversation: usize) -> String {
    format!("{bench}-{conversation}")
}

pub(super) async fn with_timeout<T, E: Into<anyhow::Error>>(
    timeout: Duration,
    description: &str,
    future: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let to_error = |_| anyhow!("timed out after {} waiting for {description}", humantime::format_duration(timeout));
    time::timeout(timeout, future).await.map_err(to_error)?.map_err(Into::into)
}
