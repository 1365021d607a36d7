//! `haip chaos`, and the arguments that it shares with the other test kit commands.

use super::config::parse_duration;
use super::target::CaCertArgs;
use crate::testkit::Direction;
use crate::testkit::chaos::{self, Action, Chaos, Fault, When};
use crate::testkit::proxy::{self, Tap, Upstream};
use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use std::io::Write;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// The limit on lines queued for stdout. Further lines are counted and omitted, so that output never blocks a frame.
const MAX_QUEUED_LINES: usize = 16_384;
const PRINT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(
    after_help = "A fault applies in both directions, unless its value starts with `up:` (toward the server) or \
    `down:`, as in --drop down:0.05. Each flag can be repeated. Ctrl-C or SIGTERM prints the totals. \
    The exit status is 1 if a lost frame was not recovered."
)]
pub(super) struct Args {
    #[command(flatten)]
    proxy: ProxyArgs,
    /// The same seed gives the same faults for the same frames [default: a random one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Drop each frame with this probability, from 0 to 1
    #[arg(long, value_name = "P", value_parser = |text: &str| parse_directional(text, parse_probability))]
    drop: Vec<Directional<When>>,
    /// Send each frame twice with this probability
    #[arg(long, value_name = "P", value_parser = |text: &str| parse_directional(text, parse_probability))]
    duplicate: Vec<Directional<When>>,
    /// Let the next frame overtake each frame with this probability
    #[arg(long, value_name = "P", value_parser = |text: &str| parse_directional(text, parse_probability))]
    reorder: Vec<Directional<When>>,
    /// Delay every frame by this duration, such as 80ms
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| parse_directional(text, parse_duration))]
    delay: Vec<Directional<Duration>>,
    /// Drop each connection, with no close frame, after this many frames
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_directional(text, parse_count))]
    cut_every: Vec<Directional<When>>,
    /// Stop reading each socket, but keep it open, after every N frames
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_directional(text, parse_count))]
    stall_every: Vec<Directional<When>>,
    /// How long a stall lasts [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "stall_every")]
    stall_for: Option<Duration>,
    /// A TOML file of deterministic faults, such as "drop the 5th frame down"
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Print only the totals
    #[arg(long, short)]
    quiet: bool,
}

/// Where a proxy listens, and the server behind it.
#[derive(clap::Args)]
pub(super) struct ProxyArgs {
    /// The server, as ws://HOST:PORT or wss://HOST:PORT. Each peer's path, query and credentials are forwarded to it
    #[arg(long, value_name = "URL")]
    upstream: String,
    #[command(flatten)]
    ca_cert_args: CaCertArgs,
    #[command(flatten)]
    listen: ListenArgs,
}

/// The address on which a test kit command accepts the peer under test.
#[derive(clap::Args)]
pub(super) struct ListenArgs {
    /// Where the peer under test connects. Port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    listen: SocketAddr,
    /// Let --listen be an address that other machines can reach
    #[arg(long)]
    allow_remote: bool,
}

type Directional<T> = (Option<Direction>, T);

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let (seed, faults) = (args.seed.unwrap_or_else(|| rand::random::<u32>().into()), args.build_faults()?);
    let (line_sender, mut line_receiver) = tokio::sync::mpsc::channel(MAX_QUEUED_LINES);
    let omitted_count = Arc::new(AtomicU64::new(0));
    let chaos = Chaos::start(seed, faults, {
        let (omitted_count, quiet) = (omitted_count.clone(), args.quiet);
        move |event| {
            if !quiet && line_sender.try_send(format!("{event}\n")).is_err() {
                omitted_count.fetch_add(1, Ordering::Relaxed);
            }
        }
    });
    let (mut stdout, mut lines) = (tokio::io::stdout(), Vec::new());
    let print = async {
        while line_receiver.recv_many(&mut lines, MAX_QUEUED_LINES).await > 0 {
            _ = stdout.write_all(std::mem::take(&mut lines).concat().as_bytes()).await;
        }
    };
    tokio::select! {
        served = args.proxy.serve(chaos.clone(), format!("with seed {seed}"), chaos.drain()) => served?,
        () = print => {}
    }
    lines.extend(std::iter::from_fn(|| line_receiver.try_recv().ok()));
    if let count @ 1.. = omitted_count.load(Ordering::Relaxed) {
        lines.push(format!("{count} lines were omitted, because stdout was not read fast enough\n"));
    }
    let [up, down] = chaos.stats();
    lines.extend(Direction::BOTH.iter().zip([up, down]).map(|(direction, stats)| format!("{direction}: {stats}\n")));
    let finish = async { stdout.write_all(lines.concat().as_bytes()).await.and(stdout.flush().await) };
    _ = tokio::time::timeout(PRINT_TIMEOUT, finish).await;
    ensure!(
        up.unrecovered + down.unrecovered == 0,
        "lost frames were not recovered: {} up, {} down",
        up.unrecovered,
        down.unrecovered
    );
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn build_faults(&self) -> Result<Vec<Fault>> {
        let stall = Action::Stall(self.stall_for.unwrap_or(chaos::DEFAULT_STALL));
        let flags = [
            (Action::Drop, &self.drop),
            (Action::Duplicate, &self.duplicate),
            (Action::Reorder, &self.reorder),
            (Action::Cut, &self.cut_every),
            (stall, &self.stall_every),
        ];
        let build_fault = |direction, action, when| Fault { direction, ..Fault::new(action, when) };
        let mut faults = Vec::new();
        for (action, values) in flags {
            faults.extend(values.iter().map(|&(direction, when)| build_fault(direction, action, when)));
        }
        faults.extend(
            self.delay.iter().map(|&(direction, by)| build_fault(direction, Action::Delay(by), When::Probability(1.0))),
        );
        if let Some(path) = &self.scenario {
            faults.extend(chaos::parse_scenario(&read_text(path)?).with_context(|| format!("in {}", path.display()))?);
        }
        Ok(faults)
    }
}

impl ProxyArgs {
    /// Runs the proxy until Ctrl-C or `SIGTERM`, and then until `drain` completes.
    /// `purpose` is appended to the startup line.
    pub async fn serve(&self, tap: Arc<impl Tap>, purpose: String, drain: impl Future<Output = ()>) -> Result<()> {
        let upstream = self
            .upstream
            .parse::<Upstream>()
            .context("--upstream")?
            .with_tls_config(self.ca_cert_args.load_tls_config()?);
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_ansi(false)
            .with_target(false)
            .without_time()
            .init();
        let (listener, stop) = (self.listen.bind()?, stop_signal()?);
        writeln!(std::io::stdout(), "listening on {}, in front of {upstream}, {purpose}", listener.local_addr()?)?;
        tokio::select! {
            served = proxy::serve(listener, upstream, tap) => Ok(served?),
            () = stop.then(|()| drain) => Ok(()),
        }
    }
}

impl ListenArgs {
    pub fn bind(&self) -> Result<TcpListener> {
        let address = self.listen;
        ensure!(
            address.ip().is_loopback() || self.allow_remote,
            "other machines could reach {address}; listen on 127.0.0.1, or add --allow-remote"
        );
        crate::server::bind(address).with_context(|| format!("cannot listen on {address}"))
    }
}

/// Resolves on Ctrl-C or `SIGTERM`. Both are caught from this call on.
pub(super) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {} as UTF-8 text", path.display()))
}

fn parse_directional<T>(text: &str, value: fn(&str) -> Result<T, String>) -> Result<Directional<T>, String> {
    match text.split_once(':') {
        None => Ok((None, value(text)?)),
        Some(("up", rest)) => Ok((Some(Direction::Up), value(rest)?)),
        Some(("down", rest)) => Ok((Some(Direction::Down), value(rest)?)),
        Some((direction, _)) => Err(format!("the direction is {direction:?}; expected `up` or `down`")),
    }
}

fn parse_probability(text: &str) -> Result<When, String> {
    let probability = text.parse().ok().filter(|probability| (0.0..=1.0).contains(probability));
    probability.map(When::Probability).ok_or_else(|| "expected a probability from 0 to 1, such as 0.05 for 5%".into())
}

fn parse_count(text: &str) -> Result<When, String> {
    text.parse::<NonZeroU64>().map(When::After).map_err(|_| "expected a number of frames, from 1".into())
}
