//! `haip token`.

use super::config::parse_duration;
use super::local::DataDirectoryArgs;
use crate::server::{Claims, TokenRole};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The token's subject. Conversations belong to this name
    #[arg(long, default_value = "local", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    sub: String,
    /// The holder's role
    #[arg(long, value_enum, default_value_t)]
    role: TokenRole,
    /// How long it is valid
    #[arg(long, default_value = "1h", value_parser = parse_duration)]
    ttl: Duration,
    /// Allow access only to the shared conversation of this name
    #[arg(long, value_name = "NAME")]
    conversation: Option<String>,
    /// Allow only these agents: for a worker to serve, or for a user to use
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    agents: Option<Vec<String>>,
    /// The gateway's TOML file, for its secret or data directory
    #[arg(long, env = "HAIP_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Taken from the gateway's settings, only to check whether it would accept the token
    #[arg(long, env = "HAIP_JWKS_URL", hide = true)]
    jwks_url: Option<String>,
    #[command(flatten)]
    local: DataDirectoryArgs,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.jwks_url.is_none() || args.local.has_explicit_secret(),
        "this gateway accepts tokens only from its JWKS URL; to sign some here too, set HAIP_JWT_SECRET for both"
    );
    ensure!(args.agents.is_none() || args.role != TokenRole::Admin, "--agents does not apply to --role admin");
    let claims = Claims { sub: args.sub, role: Some(args.role), conversation: args.conversation, agents: args.agents };
    println!("{}", args.local.load_or_create_auth()?.sign(claims, args.ttl)?);
    Ok(ExitCode::SUCCESS)
}
