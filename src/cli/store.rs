//! The flags that choose and set up the store.

use super::local::DataDirectoryArgs;
use crate::store::{EmbeddedStore, RedisOptions, RedisStore, Store};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
#[group(id = "store-flags")]
pub(super) struct Args {
    /// Start even if the journal is corrupt, and lose everything after the corruption
    #[arg(long)]
    discard_damaged: bool,
    /// Share conversations with other nodes through Redis or Valkey: redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or
    /// rediss:// for TLS. Give several for a Cluster or its sentinels [default: the data directory]
    // Parsed later, since clap would quote a bad URL with its password.
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    store: Vec<String>,
    /// The URLs are sentinels, which monitor the primary under this name
    #[arg(long, value_name = "NAME")]
    store_sentinel: Option<String>,
    /// The sentinels' own password. The one in the URL is the primary's
    #[arg(long, value_name = "PASSWORD")]
    store_sentinel_password: Option<String>,
    /// How many replicas must have a frame before it is acknowledged [default: 1 while the primary has any, else 0]
    #[arg(long, value_name = "N")]
    store_replicas: Option<u8>,
    /// The PEM certificates to trust for rediss://, in place of the system's
    #[arg(long, value_name = "FILE")]
    store_ca: Option<PathBuf>,
    /// The name to verify in Redis's certificates, for a Cluster or sentinels that announce IP addresses [default: the
    /// host connected to]
    #[arg(long, value_name = "NAME")]
    store_tls_name: Option<String>,
    /// A PEM client certificate for rediss://
    #[arg(long, value_name = "FILE")]
    store_cert: Option<PathBuf>,
    /// The PEM key of --store-cert
    #[arg(long, value_name = "FILE")]
    store_key: Option<PathBuf>,
}

impl Args {
    /// Whether other nodes may use the store too.
    pub fn is_shared(&self) -> bool {
        !self.store.is_empty()
    }

    pub async fn open(&self, local: &DataDirectoryArgs) -> Result<Arc<dyn Store>> {
        if self.is_shared() {
            return Ok(Arc::new(RedisStore::connect(&self.build_redis_options()?).await?));
        }
        // Checked here and not by clap, which would not count values from the TOML file.
        let files = [&self.store_ca, &self.store_cert, &self.store_key];
        let is_for_redis = self.store_sentinel.is_some()
            || self.store_tls_name.is_some()
            || self.store_replicas.is_some()
            || files.into_iter().any(Option::is_some);
        ensure!(!is_for_redis, "the --store-* flags need --store URL");
        Ok(Arc::new(EmbeddedStore::open(&local.directory()?, self.discard_damaged)?))
    }

    fn build_redis_options(&self) -> Result<RedisOptions> {
        ensure!(self.store_cert.is_some() == self.store_key.is_some(), "--store-cert and --store-key go together");
        let read_optional_file = |path: &Option<PathBuf>| {
            let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
            path.as_ref().map(read).transpose()
        };
        Ok(RedisOptions {
            urls: self.store.clone(),
            sentinel: self.store_sentinel.clone(),
            sentinel_password: self.store_sentinel_password.clone(),
            replicas: self.store_replicas.map(usize::from),
            tls_name: self.store_tls_name.clone(),
            ca_certificates: read_optional_file(&self.store_ca)?,
            identity: read_optional_file(&self.store_cert)?.zip(read_optional_file(&self.store_key)?),
        })
    }
}
