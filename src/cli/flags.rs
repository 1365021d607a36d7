//! The gateway's flags, and the settings that they produce.

use super::config::{Tables, parse_duration, parse_size};
use super::local::DataDirectoryArgs;
use crate::conversation::ConversationLimits;
use crate::server::{Limits, Settings};
use anyhow::{Result, ensure};
use clap::builder::RangedI64ValueParser;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;
use tracing_subscriber::EnvFilter;

fn format_default<T: ToString>(get_field: impl FnOnce(Settings) -> T) -> String {
    get_field(Settings::default()).to_string()
}

fn format_default_duration(get_field: impl FnOnce(Settings) -> Duration) -> String {
    format_default(|settings| humantime::format_duration(get_field(settings)))
}

fn format_default_size(get_field: impl FnOnce(Settings) -> u64) -> String {
    format_default(|settings| format!("{:.0}", bytesize::ByteSize(get_field(settings))).replace(' ', ""))
}

#[derive(clap::Args)]
pub(super) struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR", value_parser = parse_address)]
    pub listen: SocketAddr,
    /// A TOML file whose keys are these flags
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub local: DataDirectoryArgs,
    #[command(flatten)]
    pub store: super::store::Args,
    #[command(flatten)]
    pub agents: super::agents::Args,
    /// The agent of a conversation whose creator names none [default: echo, or openai with --openai-url]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    default_agent: Option<String>,
    /// Let only pages of these origins call [default: any]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin)]
    allow_origin: Vec<String>,
    /// All the fields of SSE events that are sent to subscribers; replaces the default list
    #[arg(long, default_values = Settings::default().sse_fields, value_name = "FIELD", value_delimiter = ',', value_parser = parse_sse_field)]
    sse_fields: Vec<String>,
    /// What to log, such as `debug` or `haip_gateway=debug`
    #[arg(long, default_value = "info", value_name = "FILTER", value_parser = parse_log_filter)]
    pub log: String,
    /// How log lines are written to standard error
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    pub log_format: LogFormat,
    #[command(flatten)]
    pub security: Security,
    #[command(flatten)]
    pub webhook: super::webhook::WebhookArgs,
    #[command(flatten)]
    lifetimes: Lifetimes,
    #[command(flatten)]
    sizes: ConversationLimitArgs,
    #[command(flatten)]
    clients: ClientLimits,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
pub(super) struct Security {
    /// Serve TLS with this PEM certificate chain. It is read again when it changes
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Allow listening beyond loopback without TLS, since a proxy in front does it
    #[arg(long)]
    pub behind_proxy: bool,
    /// Accept RS256, ES256 and EdDSA tokens signed by the keys at this URL. HS256 then needs --jwt-secret
    #[arg(long, value_name = "URL")]
    pub jwks_url: Option<url::Url>,
    /// How often those keys are fetched again, and so how long a revoked key stays valid
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = parse_duration)]
    pub jwks_refresh: Duration,
    /// The claim that holds a token's role or list of roles, such as `realm_access.roles` [default: none, so every
    /// token from --jwks-url is a user's]
    #[arg(long, value_name = "CLAIM", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub jwt_role_claim: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Lifetimes")]
struct Lifetimes {
    /// How long a session stays resumable after its socket closes
    #[arg(long, default_value = format_default_duration(|defaults| defaults.rules.session_ttl), value_name = "TIME", value_parser = parse_duration)]
    session_ttl: Duration,
    /// How long sent frames can be replayed, beyond the last 1,000
    #[arg(long, default_value = format_default_duration(|defaults| defaults.rules.replay_window), value_name = "TIME", value_parser = parse_duration)]
    replay_window: Duration,
    /// How long runs wait for an agent
    #[arg(long, default_value = format_default_duration(|defaults| defaults.rules.agent_grace), value_name = "TIME", value_parser = parse_duration)]
    agent_grace: Duration,
    /// How long a conversation is kept after its last frame
    #[arg(long, default_value = format_default_duration(|defaults| defaults.rules.retention), value_name = "TIME", value_parser = parse_duration)]
    retention: Duration,
    /// How long a socket may be idle before it is pinged; it is closed within three such intervals
    #[arg(long, default_value = format_default_duration(|defaults| defaults.ping_interval), value_name = "TIME", value_parser = parse_duration)]
    ping_interval: Duration,
    /// How long a write may make no progress
    #[arg(long, default_value = format_default_duration(|defaults| defaults.write_timeout), value_name = "TIME", value_parser = parse_duration)]
    write_timeout: Duration,
    /// How long a request's headers, or its body, may take
    #[arg(long, default_value = format_default_duration(|defaults| defaults.header_timeout), value_name = "TIME", value_parser = parse_duration)]
    header_timeout: Duration,
    /// How long a client may take to send its HAI
    #[arg(long, default_value = format_default_duration(|defaults| defaults.handshake_timeout), value_name = "TIME", value_parser = parse_duration)]
    handshake_timeout: Duration,
    /// How long a shutdown waits for the answers in progress of model and HTTP agents; a second signal ends the wait
    #[arg(long, default_value = format_default_duration(|defaults| defaults.drain_timeout), value_name = "TIME", value_parser = parse_duration)]
    drain_timeout: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits on conversations")]
struct ConversationLimitArgs {
    /// The largest text message and request body
    #[arg(long, default_value = format_default_size(|defaults| defaults.max_text_bytes as u64), value_name = "SIZE", value_parser = parse_frame_size)]
    max_text_size: usize,
    /// The largest binary message
    #[arg(long, default_value = format_default_size(|defaults| defaults.max_binary_bytes as u64), value_name = "SIZE", value_parser = parse_frame_size)]
    max_binary_size: usize,
    /// The text of one message, over all its parts
    #[arg(long, default_value = format_default_size(|defaults| defaults.rules.max_message_size), value_name = "SIZE", value_parser = parse_size)]
    max_message_size: u64,
    /// The stored size of a conversation, excluding audio
    #[arg(long, default_value = format_default_size(|defaults| defaults.rules.max_size), value_name = "SIZE", value_parser = parse_size)]
    max_conversation_size: u64,
    /// The audio kept for a conversation's replays and resumes
    #[arg(long, default_value = format_default_size(|defaults| defaults.rules.max_audio_size), value_name = "SIZE", value_parser = parse_size)]
    max_audio_size: u64,
    /// How deeply a data frame's payload may nest
    #[arg(long, default_value = format_default(|defaults| defaults.rules.max_json_depth), value_name = "N", value_parser = build_count_parser())]
    max_json_depth: u32,
    /// The messages that one session can have open
    #[arg(long, default_value = format_default(|defaults| defaults.rules.max_open_messages), value_name = "N", value_parser = build_count_parser())]
    max_open_messages: u32,
    /// The runs that can be open in a conversation
    #[arg(long, default_value = format_default(|defaults| defaults.rules.max_runs), value_name = "N", value_parser = build_count_parser())]
    max_concurrent_runs: u32,
    /// The client sessions of one conversation, with or without a socket
    #[arg(long, default_value = format_default(|defaults| defaults.rules.max_sessions), value_name = "N", value_parser = build_count_parser())]
    max_sessions_per_conversation: u32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits on clients, for each node")]
struct ClientLimits {
    /// Client sockets and event streams; reduced if the open-file limit is too low
    #[arg(long, default_value = format_default(|defaults| defaults.limits.connections), value_name = "N", value_parser = build_count_parser())]
    max_connections: u32,
    /// The sockets and event streams of one subject
    #[arg(long, default_value = format_default(|defaults| defaults.limits.connections_per_subject), value_name = "N", value_parser = build_count_parser())]
    max_connections_per_subject: u32,
    /// The sessions of one subject, with or without a socket
    #[arg(long, default_value = format_default(|defaults| defaults.limits.sessions_per_subject), value_name = "N", value_parser = build_count_parser())]
    max_sessions_per_subject: u32,
    /// The conversations that one subject has opened within --retention
    #[arg(long, default_value = format_default(|defaults| defaults.limits.conversations_per_subject), value_name = "N", value_parser = build_count_parser())]
    max_conversations_per_subject: u32,
    /// The stored size of one subject's conversations, across all nodes; a shared conversation has a quota of its own
    #[arg(long, default_value = format_default_size(|defaults| defaults.limits.storage_per_subject), value_name = "SIZE", value_parser = parse_size)]
    max_storage_per_subject: u64,
    /// New sockets of one subject per second
    #[arg(long, default_value = format_default(|defaults| defaults.limits.connection_rate), value_name = "N", value_parser = build_count_parser())]
    max_connection_rate: u32,
    /// REST requests of one subject per second
    #[arg(long, default_value = format_default(|defaults| defaults.limits.request_rate), value_name = "N", value_parser = build_count_parser())]
    max_request_rate: u32,
    /// Frames on one client socket per second; above this rate the socket is read more slowly
    #[arg(long, default_value = format_default(|defaults| defaults.limits.frame_rate), value_name = "N", value_parser = build_count_parser())]
    max_frame_rate: u32,
    /// The same for refused frames and control frames other than FLOW_UPDATE
    #[arg(long, default_value = format_default(|defaults| defaults.limits.control_rate), value_name = "N", value_parser = build_count_parser())]
    max_control_rate: u32,
    /// The memory for all clients' buffers and caches [default: half of the cgroup's limit or the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<u64>,
}

impl Args {
    pub fn default_agent(&self) -> String {
        self.default_agent.clone().unwrap_or_else(|| self.agents.default_agent())
    }

    /// Validates combinations of flags, and returns the gateway's settings.
    pub fn build_settings(&self) -> Result<Settings> {
        let (security, lifetimes, limits, clients) = (&self.security, &self.lifetimes, &self.sizes, &self.clients);
        ensure!(
            security.tls_cert.is_some() == security.tls_key.is_some(),
            "--tls-cert and --tls-key must be given together"
        );
        ensure!(
            self.listen.ip().to_canonical().is_loopback() || security.tls_cert.is_some() || security.behind_proxy,
            "--listen {} is not a loopback address, so tokens would be sent unencrypted; give --tls-cert and --tls-key, or \
             --behind-proxy if a proxy terminates TLS",
            self.listen
        );
        Ok(Settings {
            default_agent: self.default_agent(),
            allowed_origins: self.allow_origin.clone(),
            channels: Tables::read(self.config.as_deref())?.channels()?,
            rules: ConversationLimits {
                session_ttl: lifetimes.session_ttl,
                replay_window: lifetimes.replay_window,
                agent_grace: lifetimes.agent_grace,
                retention: lifetimes.retention,
                max_size: limits.max_conversation_size,
                max_audio_size: limits.max_audio_size,
                max_message_size: limits.max_message_size,
                max_json_depth: limits.max_json_depth,
                max_open_messages: limits.max_open_messages,
                max_runs: limits.max_concurrent_runs,
                max_sessions: limits.max_sessions_per_conversation,
            },
            limits: Limits {
                connections: clients.max_connections,
                connections_per_subject: clients.max_connections_per_subject,
                sessions_per_subject: clients.max_sessions_per_subject,
                conversations_per_subject: clients.max_conversations_per_subject,
                storage_per_subject: clients.max_storage_per_subject,
                connection_rate: clients.max_connection_rate,
                request_rate: clients.max_request_rate,
                frame_rate: clients.max_frame_rate,
                control_rate: clients.max_control_rate,
                memory: clients.max_memory.unwrap_or_else(|| Limits::default().memory),
            },
            max_text_bytes: limits.max_text_size,
            max_binary_bytes: limits.max_binary_size,
            ping_interval: lifetimes.ping_interval,
            write_timeout: lifetimes.write_timeout,
            header_timeout: lifetimes.header_timeout,
            handshake_timeout: lifetimes.handshake_timeout,
            drain_timeout: lifetimes.drain_timeout,
            sse_fields: self.sse_fields.clone(),
        })
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let resolved = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    resolved.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:8080".into())
}

fn parse_origin(text: &str) -> Result<String, String> {
    let url = url::Url::parse(text).ok().filter(|url| url.has_host() && matches!(url.path(), "" | "/"));
    let url = url.ok_or("expected an origin such as https://app.example.com")?;
    Ok(url[..url::Position::BeforePath].into())
}

fn parse_sse_field(text: &str) -> Result<String, String> {
    match text.split_once('.') {
        Some(("activity" | "result" | "error", name)) if !name.is_empty() => Ok(text.into()),
        _ => Err("expected activity.NAME, result.NAME or error.NAME".into()),
    }
}

/// Entries have 32-bit lengths, and a block holds a few of them.
fn parse_frame_size(text: &str) -> Result<usize, String> {
    let bytes = parse_size(text)?;
    if bytes <= 256 << 20 { Ok(bytes as usize) } else { Err("at most 256MiB".into()) }
}

fn build_count_parser() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

/// A bare word that is not a level would be read as the name of a module, and silence the log.
fn parse_log_filter(text: &str) -> Result<String, String> {
    let is_plain = |part: &str| part.contains('=') || part.parse::<tracing::level_filters::LevelFilter>().is_ok();
    let is_valid = text.split(',').all(is_plain) && EnvFilter::try_new(text).is_ok();
    is_valid.then(|| text.into()).ok_or_else(|| "expected error, warn, info, debug, off or MODULE=LEVEL".into())
}
