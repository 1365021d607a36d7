//! `haip serve`.

use super::flags::{Args, LogFormat};
use crate::server::{Auth, Claims, Gateway, Jwks, Limits, Tls, bind};
use anyhow::{Context, Result};
use futures::stream;
use std::io::{IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

const PLAYGROUND_TOKEN_TTL: Duration = Duration::from_hours(12);
/// SIGXFSZ, by which a file-size limit would kill the process. With a handler the write fails instead, as on a full disk.
const FILE_TOO_LARGE: SignalKind = SignalKind::from_raw(25);

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let mut settings = args.build_settings()?;
    let webhook = args.webhook.build_webhook()?;
    start_logging(&args);
    let files = args.security.tls_cert.as_deref().zip(args.security.tls_key.as_deref());
    let tls = files.map(|(cert, key)| Tls::from_files(cert, key)).transpose()?;
    let open_files = rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the open-file limit")?;
    let (requested, max_connections) = (settings.limits.connections, Limits::connections_within(open_files));
    settings.limits.connections = requested.min(max_connections);

    let _file_size_signal = signal(FILE_TOO_LARGE)?;
    let mut auth = build_auth(&args).await?;
    if let Some(role_claim) = &args.security.jwt_role_claim {
        auth = auth.role_claim(role_claim);
    }
    let store = args.store.open(&args.local).await?;
    let mut gateway = args.agents.add_to(Gateway::new(store, auth.clone(), settings), args.config.as_deref())?;
    if let Some(tls) = tls {
        gateway = gateway.tls(tls);
    }
    if let Some(webhook) = webhook {
        gateway = gateway.webhook(webhook);
    }
    let listener = bind(args.listen).with_context(|| format!("cannot listen on {}", args.listen))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    print_startup_banner(&args, &auth, listener.local_addr()?)?;
    if max_connections < requested {
        tracing::info!(open_files, max_connections = max_connections, "the open-file limit lowers --max-connections");
    }
    let signals = stream::select(
        stream::poll_fn(|context| terminate.poll_recv(context)),
        stream::poll_fn(|context| interrupt.poll_recv(context)),
    );
    gateway.serve_until_signal(listener, signals).await?;
    Ok(ExitCode::SUCCESS)
}

fn start_logging(args: &Args) {
    // A log that cannot be written, as on a full disk, must not panic the gateway.
    let logger = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_env_filter(EnvFilter::new(&args.log))
        .with_writer(std::io::stderr);
    match args.log_format {
        LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}

async fn build_auth(args: &Args) -> Result<Auth> {
    let Some(url) = &args.security.jwks_url else {
        // A node that generated its own secret would reject the tokens that the other nodes accept.
        let has_common_secret = args.local.has_explicit_secret() || !args.store.is_shared();
        anyhow::ensure!(has_common_secret, "--store needs HAIP_JWT_SECRET, the same on every node, or --jwks-url");
        return args.local.load_or_create_auth();
    };
    let jwks = Jwks::fetch(url.clone(), args.security.jwks_refresh).await?;
    // A secret left in the data directory by an earlier run must not bypass the identity provider.
    Ok(if args.local.has_explicit_secret() {
        args.local.load_auth()?.with_jwks(jwks)
    } else {
        args.local.with_expected_claims(Auth::from_jwks(jwks))
    })
}

fn print_startup_banner(args: &Args, auth: &Auth, bound: SocketAddr) -> Result<()> {
    let reachable =
        if bound.ip().is_unspecified() { SocketAddr::new(Ipv4Addr::LOCALHOST.into(), bound.port()) } else { bound };
    let (http, ws) = if args.security.tls_cert.is_some() { ("https", "wss") } else { ("http", "ws") };
    let url = format!("{http}://{reachable}");
    let store_location = if args.store.is_shared() {
        "Redis".into()
    } else {
        args.local.publish_url(&url)?;
        args.local.directory()?.display().to_string()
    };
    let is_local_development =
        !args.local.has_explicit_secret() && bound.ip().is_loopback() && !args.security.behind_proxy;
    let can_sign = args.security.jwks_url.is_none() || args.local.has_explicit_secret();
    // A deployment's output goes to logs, where no token belongs.
    let token = if can_sign && (is_local_development || std::io::stdout().is_terminal()) {
        auth.sign(Claims { sub: "local".into(), ..Claims::default() }, PLAYGROUND_TOKEN_TTL)?
    } else {
        "TOKEN".into()
    };
    let source = if can_sign { "`haip token`" } else { "your identity provider" };
    let directory = args.local.explicit_directory().filter(|_| !args.store.is_shared());
    let flags = [
        ("--config", args.config.as_deref().and_then(Path::to_str)),
        ("--data-dir", directory.and_then(Path::to_str)),
        ("--url", args.store.is_shared().then_some(&url)),
        ("--token", (!can_sign).then_some("TOKEN")),
    ];
    let words = flags.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten();
    let chat = shlex::try_join(["haip", "chat"].into_iter().chain(words))?;
    let lines = [
        format!("haip is listening on {bound}, with its data in {store_location}"),
        format!("  Playground:  {url}/#token={token}"),
        format!("  Terminal:    {chat}"),
        format!("  Your client: {ws}://{reachable}/haip/websocket?token=TOKEN, with a TOKEN from {source}\n"),
    ];
    Ok(std::io::stdout().write_all(lines.join("\n").as_bytes())?)
}
