//! Why a token is rejected.

use jsonwebtoken::errors::{Error, ErrorKind};

/// The messages go to an unauthenticated peer, so they contain neither the token nor the expected values.
#[derive(Debug, thiserror::Error)]
pub(in crate::server) enum AuthError {
    #[error("{0}")]
    Invalid(String),
    #[error("the token has expired")]
    Expired,
    #[error("the token's `kid` is not cached, and the identity provider is unreachable")]
    KeyUnavailable,
}

impl AuthError {
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid(reason.into())
    }

    pub fn invalid_claim(name: &str, expected: &str) -> Self {
        Self::Invalid(format!("the token's `{name}` claim must be {expected}"))
    }
}

impl From<Error> for AuthError {
    fn from(error: Error) -> Self {
        Self::Invalid(match error.kind() {
            ErrorKind::InvalidSignature => "the token's signature is invalid".into(),
            ErrorKind::InvalidIssuer => "the token's `iss` claim does not match the gateway's issuer".into(),
            ErrorKind::InvalidAlgorithm => "the token's `alg` does not match the key's algorithm".into(),
            ErrorKind::ImmatureSignature => "the token is not valid yet: its `nbf` claim is in the future".into(),
            ErrorKind::MissingRequiredClaim(name) => format!("the token's `{name}` claim is missing or malformed"),
            ErrorKind::InvalidClaimFormat(name) => format!("the token's `{name}` claim is malformed"),
            _ => "the token is malformed".into(),
        })
    }
}
