//! The flags of webhooks.

use super::config::parse_size;
use crate::server::Webhook;
use anyhow::{Result, bail};

#[derive(clap::Args)]
#[command(next_help_heading = "Webhooks")]
pub(super) struct WebhookArgs {
    /// Post the end of each run, with its messages, to this URL
    #[arg(long, value_name = "URL")]
    webhook_url: Option<url::Url>,
    /// The key that signs webhooks: `whsec_` and then base64. Prefer the variable: other users can see flags
    #[arg(long, value_name = "SECRET", hide_env_values = true)]
    webhook_secret: Option<String>,
    /// The size of undelivered webhooks, across all nodes; above it the subject with the most loses its oldest
    #[arg(long, default_value = format!("{}MiB", Webhook::DEFAULT_MAX_BACKLOG_BYTES >> 20), value_name = "SIZE", value_parser = parse_size)]
    max_webhook_backlog: u64,
}

impl WebhookArgs {
    pub fn build_webhook(&self) -> Result<Option<Webhook>> {
        match (&self.webhook_url, &self.webhook_secret) {
            (Some(url), Some(secret)) => {
                Ok(Some(Webhook::new(url.clone(), secret)?.max_backlog_bytes(self.max_webhook_backlog)))
            }
            (Some(_), None) => bail!("--webhook-url needs HAIP_WEBHOOK_SECRET or --webhook-secret"),
            (None, _) => Ok(None),
        }
    }
}
