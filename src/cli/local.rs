//! The data directory's secret and URL files, which let commands on the gateway's machine work without flags.

use crate::server::Auth;
use anyhow::{Context, Result};
use base64::Engine;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Where a gateway on this machine keeps its data, and the secret that its tokens are signed with.
#[derive(clap::Args)]
pub(super) struct DataDirectoryArgs {
    /// The gateway's data directory [default: haip in the user's data directory, such as ~/.local/share/haip]
    #[arg(long, env = "HAIP_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The HS256 key, of at least 32 bytes. Prefer the variable: other users can see flags [default: a random one,
    /// kept in the data directory]
    #[arg(long, env = "HAIP_JWT_SECRET", hide_env_values = true, value_name = "SECRET")]
    jwt_secret: Option<String>,
    /// The `iss` of tokens
    #[arg(long, env = "HAIP_JWT_ISSUER", default_value = Auth::DEFAULT_ISSUER, value_name = "ISS")]
    jwt_issuer: String,
    /// The `aud` of tokens
    #[arg(long, env = "HAIP_JWT_AUDIENCE", default_value = Auth::DEFAULT_AUDIENCE, value_name = "AUD")]
    jwt_audience: String,
}

impl DataDirectoryArgs {
    pub fn directory(&self) -> Result<PathBuf> {
        let default_directory = || dirs::data_local_dir().map(|directory| directory.join("haip"));
        self.data_dir.clone().or_else(default_directory).context("this user has no home directory; give --data-dir")
    }

    pub fn explicit_directory(&self) -> Option<&Path> {
        self.data_dir.as_deref()
    }

    pub fn has_explicit_secret(&self) -> bool {
        self.jwt_secret.is_some()
    }

    /// The given secret, or else the directory's.
    pub fn load_auth(&self) -> Result<Auth> {
        self.load_secret().map(|auth| self.with_expected_claims(auth))
    }

    pub fn with_expected_claims(&self, auth: Auth) -> Auth {
        auth.issuer(&self.jwt_issuer).audience(&self.jwt_audience)
    }

    fn load_secret(&self) -> Result<Auth> {
        if let Some(secret) = &self.jwt_secret {
            return Ok(Auth::from_secret(secret.as_bytes())?);
        }
        let path = self.directory()?.join("secret");
        let secret = fs::read_to_string(&path).with_context(|| {
            format!("start `haip serve` first, or set HAIP_JWT_SECRET or --data-dir: cannot read {}", path.display())
        })?;
        Auth::from_secret(secret.trim().as_bytes()).with_context(|| format!("in {}", path.display()))
    }

    /// As [`load_auth`](Self::load_auth), but generates the directory's secret if there is none yet.
    pub fn load_or_create_auth(&self) -> Result<Auth> {
        if self.jwt_secret.is_none() {
            let directory = self.create_directory()?;
            create_secret(&directory)
                .with_context(|| format!("cannot use the data directory {}", directory.display()))?;
        }
        self.load_auth()
    }

    fn create_directory(&self) -> Result<PathBuf> {
        let directory = self.directory()?;
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        created.with_context(|| format!("cannot use the data directory {}", directory.display()))?;
        Ok(directory)
    }

    /// Writes the gateway's base URL to the file that other commands read.
    pub fn publish_url(&self, url: &str) -> Result<()> {
        let path = self.create_directory()?.join("url");
        fs::write(&path, url).with_context(|| format!("cannot write {}", path.display()))
    }

    /// The base URL of the gateway that last ran on the directory, or else the default one.
    pub fn read_url(&self) -> String {
        let published = self.directory().ok().and_then(|directory| fs::read_to_string(directory.join("url")).ok());
        published.unwrap_or_else(|| "http://127.0.0.1:8080".into())
    }
}

/// Links a complete temporary file into place, so that neither a crash nor a concurrent process sees a partial secret.
fn create_secret(directory: &Path) -> io::Result<()> {
    let (path, temporary_path) =
        (directory.join("secret"), directory.join(format!("secret.{:x}", rand::random::<u64>())));
    if path.try_exists()? {
        return Ok(());
    }
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary_path)?;
    let secret = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
    let created =
        writeln!(file, "{secret}").and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&temporary_path, path));
    fs::remove_file(temporary_path)?;
    created.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
