//! The gateway that a command connects to. On the gateway's own machine no flags are needed.

use super::local::DataDirectoryArgs;
use crate::client::{Options, TlsConfig, Token};
use crate::loopback::is_loopback;
use crate::server::{Claims, TokenRole};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::Duration;

/// A command signs a new token when the previous one expires.
const TOKEN_TTL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(super) struct GatewayArgs {
    /// The gateway's address [default: that of the gateway on the data directory]
    #[arg(long, env = "HAIP_URL", value_name = "URL")]
    url: Option<String>,
    /// A JWT. Prefer the variable: other users can see flags [default: one signed with the gateway's secret]
    #[arg(long, env = "HAIP_TOKEN", hide_env_values = true, value_name = "JWT")]
    token: Option<String>,
    /// The gateway's TOML file, for its secret or data directory
    #[arg(long, env = "HAIP_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    ca_cert_args: CaCertArgs,
    #[command(flatten)]
    local: DataDirectoryArgs,
}

/// The flag of every command that can connect to `wss://`.
#[derive(clap::Args)]
pub(super) struct CaCertArgs {
    /// A PEM file of certificates to trust in addition to the system's
    #[arg(long, env = "HAIP_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

impl CaCertArgs {
    pub fn load_tls_config(&self) -> Result<TlsConfig> {
        Ok(self.ca_cert.as_deref().map(TlsConfig::with_ca_file).transpose()?.unwrap_or_default())
    }
}

impl GatewayArgs {
    /// The client options for `role`: the URL, the TLS configuration and the token.
    pub fn options(&self, role: TokenRole) -> Result<Options> {
        self.options_at(None, self.token.as_deref(), role)
    }

    /// Like `options`, but `url` overrides the flag's URL, and a token is signed if `token` is `None`.
    pub fn options_at(&self, url: Option<&str>, token: Option<&str>, role: TokenRole) -> Result<Options> {
        let url = url.or(self.url.as_deref());
        let mut options = Options::new(&url.map_or_else(|| self.local.read_url(), Into::into), "")?;
        options.token = match token {
            Some(token) => token.trim().into(),
            None => self.create_token_source(url.is_none() || is_loopback(&options.http_url(&[])), role)?,
        };
        options.tls = self.ca_cert_args.load_tls_config()?;
        Ok(options)
    }

    /// The one conversation that the token can access, if it names one. The token is not verified here.
    pub fn shared_conversation(&self) -> Option<String> {
        let token =
            jsonwebtoken::dangerous::insecure_decode::<serde_json::Value>(self.token.as_deref()?.trim()).ok()?;
        token.claims["conversation"].as_str().map(String::from)
    }

    fn create_token_source(&self, is_local: bool, role: TokenRole) -> Result<Token> {
        // Another host could use such a token against this machine's gateway.
        ensure!(
            is_local || self.local.has_explicit_secret(),
            "a gateway on another machine needs --token or HAIP_TOKEN; `haip token` there prints one"
        );
        let (auth, claims) =
            (self.local.load_auth()?, Claims { sub: "local".into(), role: Some(role), ..Claims::default() });
        Ok(Token::from_fn(move || std::future::ready(auth.sign(claims.clone(), TOKEN_TTL))))
    }
}
