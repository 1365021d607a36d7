//! `haip check`.

use super::chaos::{ListenArgs, stop_signal};
use super::config::parse_duration;
use super::target::CaCertArgs;
use crate::testkit::check::{self, Options, Report};
use anyhow::{Result, bail};
use std::ffi::OsString;
use std::io::Write;
use std::process::{ExitCode, Stdio};
use std::time::Duration;
use tokio::io::AsyncReadExt;

/// How much of a client's stderr is included in the report of its exit.
const MAX_STDERR_BYTES: u64 = 4096;

#[derive(clap::Args)]
#[command(after_help = "The peer under test must echo: answer each finished text message with a message of the same \
    text, and each audio chunk with a chunk of the same bytes. In a server, the agent does this.")]
pub(super) struct Args {
    /// The server to check, such as ws://127.0.0.1:8080/haip/websocket
    #[arg(required_unless_present = "client", conflicts_with_all = ["client", "listen", "allow_remote", "command"])]
    url: Option<String>,
    /// The server's bearer token. Prefer the variable: other users can see flags
    #[arg(long, env = "HAIP_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[command(flatten)]
    ca_cert_args: CaCertArgs,
    /// Check a client, by acting as a faulty server for COMMAND, or for the client that connects to --listen
    #[arg(long)]
    client: bool,
    #[command(flatten)]
    listen: ListenArgs,
    /// Run only these rules. `haip` stands for the protocol's own, `gateway` for this gateway's additions
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    only: Vec<String>,
    /// The peer does not echo: skip the rules that need it to
    #[arg(long)]
    no_echo: bool,
    /// How long a rule waits for a frame
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
    /// How to print the result
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Starts your client, which connects to $HAIP_URL. One instance runs for each rule, concurrently
    #[arg(last = true, requires = "client", conflicts_with = "listen")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Junit,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    // Returning drops the rules, which ends the clients that they started.
    let report = tokio::select! {
        report = args.check() => report?,
        () = stop_signal()? => bail!("stopped before the check was done"),
    };
    let mut stdout = std::io::stdout();
    match args.format {
        Format::Text => write!(stdout, "{report}")?,
        Format::Json => writeln!(stdout, "{}", serde_json::to_string_pretty(&report)?)?,
        Format::Junit => write!(stdout, "{}", report.to_junit())?,
    }
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Args {
    async fn check(&self) -> Result<Report> {
        let options = Options {
            timeout: self.timeout,
            echoes: !self.no_echo,
            only: self.only.clone(),
            tls_config: self.ca_cert_args.load_tls_config()?,
            ..Options::default()
        };
        Ok(match (&self.url, self.command.split_first()) {
            (Some(url), _) => check::server(url, self.token.as_deref(), &options).await?,
            (None, Some((program, arguments))) => {
                let launch = async |url| {
                    let ended = run_client(program, arguments, url).await;
                    ended.unwrap_or_else(|error| format!("cannot run {}: {error}", program.display()))
                };
                check::clients(launch, &options).await?
            }
            (None, None) => {
                let listener = self.listen.bind()?;
                eprintln!("listening on {}, for a client that echoes", listener.local_addr()?);
                check::client(listener, &options).await?
            }
        })
    }
}

/// Runs the client until it exits. Returns its exit status and the start of its stderr.
async fn run_client(program: &OsString, arguments: &[OsString], url: String) -> std::io::Result<String> {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).env("HAIP_URL", url).env("HAIP_TOKEN", "check").kill_on_drop(true);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let (mut stderr, mut captured) = (child.stderr.take().expect("it was piped"), Vec::new());
    (&mut stderr).take(MAX_STDERR_BYTES).read_to_end(&mut captured).await?;
    tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
    let status = child.wait().await?;
    Ok(format!("{status}. {}", super::message::join_lines(&String::from_utf8_lossy(&captured))).trim_end().into())
}
