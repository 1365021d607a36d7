//! Verifying and signing tokens.

use super::claims::{Claims, Payload, Signer, TokenRole};
use super::error::AuthError;
use super::jwks::Jwks;
use axum::http::{HeaderMap, header};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::Serialize;
use serde_json::{Map, Value};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// RFC 7518, section 3.2: an HS256 key must be as long as the hash.
const MIN_SECRET_BYTES: usize = 32;
/// How far the issuer's clock may be ahead. Many issuers set `nbf` to the time of issue.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

/// Verifies and signs tokens.
#[derive(Clone)]
pub struct Auth {
    secret: Option<(EncodingKey, DecodingKey)>,
    jwks: Option<Arc<Jwks>>,
    issuer: String,
    audience: String,
    role_claim: Option<String>,
}

/// A secret short enough to be brute-forced from any token signed with it.
#[derive(Debug, thiserror::Error)]
#[error("the JWT secret has {0} bytes and needs at least {MIN_SECRET_BYTES}; `openssl rand -hex 32` generates one")]
pub struct SecretTooShort(usize);

/// The holder of a valid token.
#[derive(Clone, Debug)]
pub(in crate::server) struct Principal {
    pub claims: Claims,
    /// The token's whole payload, as JSON.
    pub payload: Box<str>,
    pub expires_at: tokio::time::Instant,
}

impl Auth {
    /// The `iss` of tokens, unless [`issuer`](Self::issuer) sets another.
    pub const DEFAULT_ISSUER: &str = "haip-gateway";
    /// The `aud` of tokens, unless [`audience`](Self::audience) sets another.
    pub const DEFAULT_AUDIENCE: &str = "haip";

    /// Accepts tokens signed with this HS256 secret.
    pub fn from_secret(secret: &[u8]) -> Result<Self, SecretTooShort> {
        let too_short = || SecretTooShort(secret.len());
        if secret.len() < MIN_SECRET_BYTES {
            return Err(too_short());
        }
        let encoding_key = EncodingKey::from_secret(secret).map_err(|_| too_short())?;
        let decoding_key = DecodingKey::from_secret(secret).map_err(|_| too_short())?;
        Ok(Self { secret: Some((encoding_key, decoding_key)), ..Self::without_keys() })
    }

    /// Accepts only tokens signed by an identity provider, and cannot sign.
    pub fn from_jwks(jwks: Jwks) -> Self {
        Self::without_keys().with_jwks(jwks)
    }

    fn without_keys() -> Self {
        let (issuer, audience) = (Self::DEFAULT_ISSUER.into(), Self::DEFAULT_AUDIENCE.into());
        Self { secret: None, jwks: None, issuer, audience, role_claim: None }
    }

    /// Also accepts tokens signed by an identity provider. They are users' unless [`role_claim`](Self::role_claim) is set.
    #[must_use]
    pub fn with_jwks(self, jwks: Jwks) -> Self {
        Self { jwks: Some(Arc::new(jwks)), ..self }
    }

    /// Sets the `iss` of every token.
    #[must_use]
    pub fn issuer(self, issuer: impl Into<String>) -> Self {
        Self { issuer: issuer.into(), ..self }
    }

    /// Sets the `aud` of every token, or the `client_id` of a token that has no `aud`.
    #[must_use]
    pub fn audience(self, audience: impl Into<String>) -> Self {
        Self { audience: audience.into(), ..self }
    }

    /// Sets the claim that holds a token's role or list of roles: a name, or a path such as `realm_access.roles`.
    /// A token that is signed with the secret and lacks this claim has the role in its `role` claim.
    #[must_use]
    pub fn role_claim(self, role_claim: impl Into<String>) -> Self {
        Self { role_claim: Some(role_claim.into()), ..self }
    }

    /// Signs a token that has `claims` and is valid for `ttl`. Fails without a secret.
    pub fn sign(&self, claims: Claims, ttl: Duration) -> Result<String, jsonwebtoken::errors::Error> {
        #[derive(Serialize)]
        struct Token<'a> {
            #[serde(flatten)]
            claims: Claims,
            iat: u64,
            exp: u64,
            iss: &'a str,
            aud: &'a str,
        }
        let now = get_unix_time();
        let (iat, exp) = (now.as_secs(), now.saturating_add(ttl).as_secs_f64().ceil() as u64);
        let token = Token { claims, iat, exp, iss: &self.issuer, aud: &self.audience };
        let (encoding_key, _) = self.secret.as_ref().ok_or(ErrorKind::InvalidKeyFormat)?;
        jsonwebtoken::encode(&Header::default(), &token, encoding_key)
    }

    /// Refreshes the identity provider's keys, if there is a provider, for as long as it is polled.
    pub(in crate::server) async fn refresh_keys_periodically(self) {
        if let Some(jwks) = self.jwks {
            jwks.refresh_periodically().await;
        }
    }

    /// Verifies that `token` is valid, has one of `roles`, and has claims that `authorize` accepts.
    pub(in crate::server) async fn authenticate(
        &self,
        token: Option<&str>,
        roles: &[TokenRole],
        authorize: impl FnOnce(&Claims) -> Result<(), String>,
    ) -> Result<Principal, AuthError> {
        let token = token.filter(|token| !token.is_empty()).ok_or_else(|| AuthError::invalid("no token was given"))?;
        let payload = self.verify_token(token).await?;
        payload.check_audience(&self.audience)?;
        payload.get_time("iat")?;
        let claims = payload.to_claims(roles, self.role_claim.as_deref())?;
        authorize(&claims).map_err(AuthError::Invalid)?;
        // Expiry is checked last, since its close code tells the peer that a renewed token will work.
        let remaining_seconds = (payload.get_time("exp")? - get_unix_time().as_secs_f64()).min(f64::from(u32::MAX));
        let remaining = Duration::try_from_secs_f64(remaining_seconds).map_err(|_| AuthError::Expired)?;
        let payload = Value::Object(payload.members).to_string().into();
        Ok(Principal { claims, payload, expires_at: tokio::time::Instant::now() + remaining })
    }

    /// The token's header only selects a key. Each key has one algorithm, which the token must use.
    async fn verify_token(&self, token: &str) -> Result<Payload, AuthError> {
        let header = jsonwebtoken::decode_header(token)?;
        match (&self.secret, &self.jwks) {
            (Some((_, secret)), jwks) if jwks.is_none() || header.alg == Algorithm::HS256 => {
                Ok(Payload { members: self.decode_token(token, secret, Algorithm::HS256)?, signer: Signer::Secret })
            }
            (_, Some(jwks)) if header.alg != Algorithm::HS256 => {
                let keys = jwks.find_keys(header.kid.as_deref()).await.ok_or(AuthError::KeyUnavailable)?;
                let result =
                    keys.iter().map(|key| self.decode_token(token, &key.key, key.algorithm)).reduce(Result::or);
                let unknown_key = || AuthError::invalid("the identity provider has no key with the token's `kid`");
                Ok(Payload { members: result.ok_or_else(unknown_key)??, signer: Signer::Provider })
            }
            _ => Err(AuthError::invalid(
                "the token's `alg` is HS256, but only the identity provider's keys are accepted",
            )),
        }
    }

    fn decode_token(
        &self,
        token: &str,
        key: &DecodingKey,
        algorithm: Algorithm,
    ) -> Result<Map<String, Value>, AuthError> {
        let mut validation = Validation::new(algorithm);
        validation.set_issuer(&[&self.issuer]);
        validation.set_required_spec_claims(&["iss"]);
        (validation.validate_nbf, validation.leeway) = (true, MAX_CLOCK_SKEW.as_secs());
        // `authenticate` checks these.
        (validation.validate_exp, validation.validate_aud) = (false, false);
        Ok(jsonwebtoken::decode(token, key, &validation)?.claims)
    }
}

fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The token in an `Authorization: Bearer` header.
pub(in crate::server) fn parse_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
