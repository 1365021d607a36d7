//! An identity provider's public keys: fetched, cached, and fetched again as they rotate.

use crate::loopback::is_loopback;
use crate::user_agent::USER_AGENT;
use anyhow::{Context, ensure};
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use parking_lot::RwLock;
use serde::Deserialize;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use url::Url;

/// An unauthenticated peer can send any `kid`, so the fetches that unknown ones cause are rate-limited.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SET_BYTES: usize = 1 << 20;

/// The RS256, ES256 and EdDSA keys in a JSON Web Key Set.
pub struct Jwks {
    client: reqwest::Client,
    url: Url,
    refresh_interval: Duration,
    keys: RwLock<Vec<Arc<PublicKey>>>,
    fetch_state: tokio::sync::Mutex<FetchState>,
}

struct FetchState {
    last_started_at: Instant,
    /// The start time of the last finished fetch, and whether it succeeded.
    last_finished: (Instant, bool),
}

pub(super) struct PublicKey {
    id: Option<String>,
    /// Fixed by the key, so that a token cannot choose how it is verified.
    pub algorithm: Algorithm,
    pub key: DecodingKey,
}

/// Why a key set cannot be fetched.
#[derive(Debug, thiserror::Error)]
#[error("cannot fetch the keys at the JWKS URL: {0:#}")]
pub struct JwksError(anyhow::Error);

impl Jwks {
    /// Fetches the set. A gateway fetches it again every `refresh_interval`, and when a token names a key that it lacks.
    pub async fn fetch(url: Url, refresh_interval: Duration) -> Result<Self, JwksError> {
        let (client, now) = (build_http_client(&url).map_err(JwksError)?, Instant::now());
        let keys = download_keys(&client, &url).await.map_err(JwksError)?.into();
        Ok(Self {
            client,
            url,
            refresh_interval,
            keys,
            fetch_state: FetchState { last_started_at: now, last_finished: (now, true) }.into(),
        })
    }

    /// The keys that a token with this `kid` may be signed with. `None` means that the provider is unreachable.
    pub(super) async fn find_keys(&self, id: Option<&str>) -> Option<Vec<Arc<PublicKey>>> {
        let get_cached_keys = || -> Vec<_> {
            self.keys.read().iter().filter(|key| id.is_none() || key.id.as_deref() == id).cloned().collect()
        };
        match get_cached_keys() {
            keys if keys.is_empty() => self.refresh_keys().await.then(get_cached_keys),
            keys => Some(keys),
        }
    }

    /// Removes revoked keys, even if no token ever names a new one.
    pub(super) async fn refresh_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.refresh_interval).await;
            self.refresh_keys().await;
        }
    }

    /// Waits for a fetch that began after this call, and returns whether it succeeded. Waiting callers share one.
    async fn refresh_keys(&self) -> bool {
        let requested_at = Instant::now();
        let mut fetch_state = self.fetch_state.lock().await;
        if fetch_state.last_finished.0 < requested_at {
            tokio::time::sleep_until(fetch_state.last_started_at + MIN_FETCH_INTERVAL).await;
            fetch_state.last_started_at = Instant::now();
            let fetched = download_keys(&self.client, &self.url).await.map(|keys| *self.keys.write() = keys);
            if let Err(error) = &fetched {
                tracing::warn!(error = format!("{error:#}"), "the JWKS cannot be fetched; the cached keys stay in use");
            }
            fetch_state.last_finished = (fetch_state.last_started_at, fetched.is_ok());
        }
        fetch_state.last_finished.1
    }
}

fn build_http_client(url: &Url) -> anyhow::Result<reqwest::Client> {
    let builder = reqwest::Client::builder().timeout(FETCH_TIMEOUT).user_agent(USER_AGENT);
    let builder = if url.scheme() == "http" && is_loopback(url) {
        builder.no_proxy().redirect(reqwest::redirect::Policy::none()).tls_certs_only([])
    } else {
        ensure!(
            url.scheme() == "https",
            "its scheme is {}, but must be https unless the host is a loopback address",
            url.scheme()
        );
        builder.https_only(true)
    };
    Ok(builder.build()?)
}

async fn download_keys(client: &reqwest::Client, url: &Url) -> anyhow::Result<Vec<Arc<PublicKey>>> {
    #[derive(Deserialize)]
    struct KeySet {
        keys: Vec<serde_json::Value>,
    }
    let mut response = client.get(url.clone()).send().await.map_err(reqwest::Error::without_url)?;
    ensure!(response.status().is_success(), "the response status is {}", response.status());
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend(chunk);
        ensure!(body.len() <= MAX_SET_BYTES, "the response exceeds 1 MiB");
    }
    let set: KeySet = serde_json::from_slice(&body).context("the response is not a JSON Web Key Set")?;
    // RFC 7517, section 5: keys that are not understood are ignored.
    let keys = set.keys.into_iter().filter_map(|key| PublicKey::from_jwk(serde_json::from_value(key).ok()?));
    let keys: Vec<_> = keys.map(Arc::new).collect();
    ensure!(!keys.is_empty(), "the set has no signing key for RS256, ES256 or EdDSA");
    Ok(keys)
}

impl PublicKey {
    fn from_jwk(jwk: Jwk) -> Option<Self> {
        let algorithm = match &jwk.algorithm {
            AlgorithmParameters::RSA(_) => Algorithm::RS256,
            AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P256 => Algorithm::ES256,
            AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => Algorithm::EdDSA,
            _ => return None,
        };
        let is_signing_key = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
        let matches_algorithm = jwk.common.key_algorithm.is_none_or(|named| named == algorithm.into());
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|_| is_signing_key && matches_algorithm)?;
        Some(Self { id: jwk.common.key_id, algorithm, key })
    }
}
