//! Credentials, and the check that a connection keeps one subject.

use super::Error;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::FutureExt;
use futures::future::BoxFuture;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// A JWT, or a function that returns one. Only a function lets a connection outlive its token.
#[derive(Clone)]
pub struct Token(Provider);

#[derive(Clone)]
enum Provider {
    Fixed(String),
    Function(Arc<dyn Fn() -> BoxFuture<'static, Result<String, Error>> + Send + Sync>),
}

impl Token {
    /// `fetch` is called before the first socket, whenever the token has expired, and for each HTTP request.
    ///
    /// Each client, worker and [`Runs`](super::Runs) keeps the `sub` of its first token, and fails with
    /// [`Error::SubjectChanged`] instead of using a token with another.
    pub fn from_fn<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: fmt::Display,
    {
        let fetch = move || fetch().map(|token| token.map_err(|error| Error::Token(error.to_string()))).boxed();
        Self(Provider::Function(Arc::new(fetch)))
    }

    /// Returns the fixed token, or calls the function.
    pub async fn get(&self) -> Result<String, Error> {
        match &self.0 {
            Provider::Fixed(token) => Ok(token.clone()),
            Provider::Function(fetch) => tokio::time::timeout(FETCH_TIMEOUT, fetch())
                .await
                .unwrap_or_else(|_| Err(Error::Token(format!("the token function timed out after {FETCH_TIMEOUT:?}")))),
        }
    }

    pub(super) fn is_renewable(&self) -> bool {
        matches!(self.0, Provider::Function(_))
    }
}

impl From<String> for Token {
    fn from(token: String) -> Self {
        Self(Provider::Fixed(token))
    }
}

impl From<&str> for Token {
    fn from(token: &str) -> Self {
        token.to_owned().into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Token(..)")
    }
}

/// A [`Token`] that is pinned to the first subject that it returns. Clones share that subject.
#[derive(Clone, Debug)]
pub(super) struct TokenSource {
    token: Token,
    subject: Arc<OnceLock<String>>,
}

impl TokenSource {
    pub fn new(token: Token) -> Self {
        Self { token, subject: Arc::default() }
    }

    pub async fn fetch_token(&self) -> Result<String, Error> {
        let token = self.token.get().await?;
        // The gateway rejects a token without a readable `sub`, with a more specific error.
        match parse_subject(&token) {
            Some(subject) if *self.subject.get_or_init(|| subject.clone()) != subject => Err(Error::SubjectChanged),
            _ => Ok(token),
        }
    }
}

/// Reads the `sub` claim. Only the gateway verifies the signature.
fn parse_subject(token: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Claims {
        sub: String,
    }
    let payload = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    serde_json::from_slice(&payload).ok().map(|claims: Claims| claims.sub)
}
