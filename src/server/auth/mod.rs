//! Tokens: who the caller is, and what it may access.

mod claims;
mod entitlement;
mod error;
mod jwks;
mod verifier;

pub(super) use claims::check_subject;
pub use claims::{Claims, TokenRole};
pub(super) use entitlement::AgentError;
pub(super) use error::AuthError;
pub use jwks::{Jwks, JwksError};
pub use verifier::{Auth, SecretTooShort};
pub(super) use verifier::{Principal, parse_bearer_token};
