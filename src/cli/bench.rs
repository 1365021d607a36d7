//! `haip bench`.

use super::config::{parse_duration, parse_size};
use super::target::GatewayArgs;
use crate::bench::{self, Deployment, Payload, SendRate, Streams, Text, Transport, Workload};
use crate::server::TokenRole;
use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

/// The client splits a larger part into several frames.
const MAX_PART_SIZE: u64 = 64 << 10;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    workload: WorkloadArgs,
}

#[derive(clap::Subcommand)]
enum WorkloadArgs {
    /// Agents stream text to their clients
    Chat {
        #[command(flatten)]
        stream: StreamArgs,
        #[command(flatten)]
        part: PartArgs,
    },
    /// Clients and their agents stream audio to each other
    Voice {
        #[command(flatten)]
        stream: StreamArgs,
        /// The size of a chunk; the default is 20 ms of 16 kHz PCM
        #[arg(long, default_value = "640", value_parser = parse_part_size)]
        size: usize,
    },
    /// As chat, while each client disconnects and resumes repeatedly
    Reconnect {
        #[command(flatten)]
        stream: StreamArgs,
        #[command(flatten)]
        part: PartArgs,
        /// The interval between each client's disconnects
        #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_duration)]
        every: Duration,
    },
    /// As chat, to subscribers of a run's events
    Sse {
        #[command(flatten)]
        stream: StreamArgs,
        #[command(flatten)]
        part: PartArgs,
    },
    /// Time from a cancel to the run's terminal frame at the client
    Cancel {
        #[command(flatten)]
        load: LoadArgs,
        #[command(flatten)]
        part: PartArgs,
        /// The number of parts that a client receives before it cancels
        #[arg(long, default_value_t = 10, value_name = "N", value_parser = count_parser::<u64>())]
        after: u64,
    },
    /// Time to join a long conversation
    #[command(mut_arg("size", |size| size.default_value("8")))]
    Join {
        /// The parts in the conversation
        #[arg(long, default_value_t = 100_000, value_name = "N", value_parser = count_parser::<u64>())]
        parts: u64,
        /// The clients that join it, one after another
        #[arg(long, default_value_t = 20, value_name = "N", value_parser = count_parser::<u64>())]
        joins: u64,
        #[command(flatten)]
        part: PartArgs,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Connections a second
    Connect {
        /// The clients that connect, each to a new conversation
        #[arg(long, default_value_t = 1000, value_name = "N", value_parser = count_parser::<usize>())]
        connections: usize,
        /// The number of concurrent handshakes
        #[arg(long, default_value_t = 100, value_name = "N", value_parser = count_parser::<usize>())]
        concurrency: usize,
        #[command(flatten)]
        common: CommonArgs,
    },
}

#[derive(clap::Args)]
struct LoadArgs {
    /// The number of concurrent conversations
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = count_parser::<usize>())]
    conversations: usize,
    /// Parts a second in each stream
    #[arg(long, default_value_t = 50.0, value_name = "N", value_parser = parse_rate)]
    rate: f64,
    /// How long to send
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_duration)]
    duration: Duration,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
struct StreamArgs {
    /// The receivers in each conversation
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count_parser::<usize>())]
    devices: usize,
    /// Send as fast as parts arrive, with this many in flight in each stream [default: 32]
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "32", conflicts_with = "rate", value_parser = count_parser::<u64>())]
    flat_out: Option<u64>,
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(clap::Args)]
struct PartArgs {
    /// The bytes of text in a part, of which its index and send time take up to 20
    #[arg(long, default_value = "32", value_parser = parse_part_size)]
    size: usize,
    /// What fills a part
    #[arg(long, value_enum, default_value_t)]
    text: Text,
}

#[derive(clap::Args)]
struct CommonArgs {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// How long to wait for an expected frame or response before it counts as lost
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    target: GatewayArgs,
    /// Connect the bench's agent to another node [default: --url]
    #[arg(long, value_name = "URL")]
    worker_url: Option<String>,
    /// An agent's JWT that may serve any name [default: one signed with the gateway's secret]
    #[arg(long, env = "HAIP_WORKER_TOKEN", hide_env_values = true, value_name = "JWT")]
    worker_token: Option<String>,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the open-file limit")?;
    let (workload, common) = args.workload.split();
    let clients = common.target.options(TokenRole::User)?;
    let (url, token) = (common.worker_url.as_deref(), common.worker_token.as_deref());
    let worker = common.target.options_at(url, token, TokenRole::Agent);
    let worker = worker.context("for the bench's worker, give --worker-token (from `haip token --role agent`)")?;
    let deployment = Deployment { clients, worker, timeout: common.timeout };
    let report = bench::run(&workload, deployment, tokio::signal::ctrl_c()).await?;
    let text = if common.json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(if report.is_successful() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl WorkloadArgs {
    fn split(self) -> (Workload, CommonArgs) {
        match self {
            Self::Chat { stream, part } => stream.split(Transport::Text { disconnect_interval: None }, part.payload()),
            Self::Voice { stream, size } => stream.split(Transport::Voice, Payload::new(Text::Ascii, size)),
            Self::Reconnect { stream, part, every } => {
                stream.split(Transport::Text { disconnect_interval: Some(every) }, part.payload())
            }
            Self::Sse { stream, part } => stream.split(Transport::Sse, part.payload()),
            Self::Cancel { load: LoadArgs { conversations, rate, duration, common }, part, after } => {
                (Workload::Cancel { conversations, after, rate, duration, payload: part.payload() }, common)
            }
            Self::Join { parts, joins, part, common } => {
                (Workload::Join { parts, joins, payload: part.payload() }, common)
            }
            Self::Connect { connections, concurrency, common } => {
                (Workload::Connect { connections, concurrency }, common)
            }
        }
    }
}

impl StreamArgs {
    fn split(self, transport: Transport, payload: Payload) -> (Workload, CommonArgs) {
        let LoadArgs { conversations, rate, duration, common } = self.load;
        let send_rate = self.flat_out.map_or(SendRate::PerSecond(rate), SendRate::Unthrottled);
        (
            Workload::Streams(Streams {
                transport,
                conversations,
                devices: self.devices,
                send_rate,
                duration,
                payload,
            }),
            common,
        )
    }
}

impl PartArgs {
    fn payload(&self) -> Payload {
        Payload::new(self.text, self.size)
    }
}

fn count_parser<T: TryFrom<u64> + Clone + Send + Sync>() -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..=10_000_000)
}

fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|rate| (0.001..=1e6).contains(rate));
    rate.ok_or_else(|| "expected a number from 0.001 to 1000000".into())
}

fn parse_part_size(text: &str) -> Result<usize, String> {
    let bytes = parse_size(text)?;
    if bytes <= MAX_PART_SIZE {
        Ok(bytes as usize)
    } else {
        Err(format!("the size is {bytes} bytes; the maximum is 64KiB"))
    }
}
