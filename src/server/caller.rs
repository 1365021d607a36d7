//! Who makes a REST request: a user, or a service that acts for one.

use super::auth::{Principal, TokenRole, check_subject};
use super::error::ApiError;
use super::request::{authenticate_any_role, check_name};
use super::state::ServerState;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::json;
use std::collections::HashMap;
use std::sync::Arc;

/// Every role, so that the error for a valid token can name its role. The first that a token has applies.
const SERVICE_FIRST: [TokenRole; 4] = [TokenRole::Service, TokenRole::User, TokenRole::Agent, TokenRole::Admin];

/// The holder of a user's token, or a service with the `sub` and `conversation` claims that its query selects.
/// Extracting a user counts against the subject's request rate.
pub(super) struct User(pub Principal);

/// The holder of a service's token, with that token's own claims.
pub(super) struct Service(pub Principal);

/// The query parameters with which a service selects whose conversations it accesses.
#[derive(Deserialize)]
pub(super) struct Scope {
    subject: Option<String>,
    conversation: Option<String>,
}

impl FromRequestParts<Arc<ServerState>> for User {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<ServerState>) -> Result<Self, ApiError> {
        let scope = Scope::parse(parts)?;
        let principal = match scope.subject {
            Some(_) => authenticate_service(parts, state, "the parameter `subject`").await?,
            None => authenticate_any_role(parts, state, &[TokenRole::User, TokenRole::Service]).await?,
        };
        if principal.claims.is_service() {
            let path = Path::<HashMap<String, String>>::from_request_parts(parts, state).await;
            let path_name = path.ok().and_then(|Path(mut parameters)| parameters.remove("name"));
            return scope.apply(principal, path_name.as_deref()).map(Self);
        }
        state.quotas.record_request(&principal.claims.sub)?;
        Ok(Self(principal))
    }
}

impl FromRequestParts<Arc<ServerState>> for Service {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<ServerState>) -> Result<Self, ApiError> {
        authenticate_service(parts, state, "this route").await.map(Self)
    }
}

impl Scope {
    pub fn parse(parts: &Parts) -> Result<Self, ApiError> {
        Query::try_from_uri(&parts.uri).map(|Query(scope)| scope).map_err(ApiError::invalid)
    }

    pub fn is_empty(&self) -> bool {
        self.subject.is_none() && self.conversation.is_none()
    }

    /// Gives a service the claims of the user that it acts for. With an empty scope, the `path_name` of a route is
    /// that of a shared conversation.
    pub fn apply(self, mut principal: Principal, path_name: Option<&str>) -> Result<Principal, ApiError> {
        let claims = &mut principal.claims;
        if self.is_empty() && claims.conversation.is_none() {
            let message =
                "a service must give `subject` for a user's conversations, or `conversation` for a shared one";
            claims.conversation = Some(path_name.ok_or_else(|| ApiError::invalid(message))?.into());
        }
        if let Some(name) = self.conversation {
            check_name("conversation", &name).map_err(ApiError::invalid)?;
            if *claims.conversation.get_or_insert_with(|| name.clone()) != name {
                return Err(ApiError::conversation_not_found(&name));
            }
        }
        if let Some(subject) = self.subject {
            check_subject(&subject).map_err(ApiError::invalid)?;
            // Agents authorize by these claims, so they get the user's identity, with RFC 8693's actor claim.
            principal.payload = json!({"sub": subject, "act": {"sub": claims.sub}}).to_string().into();
            claims.sub = subject;
        }
        Ok(principal)
    }
}

/// `feature` names what requires the role, for the error.
async fn authenticate_service(parts: &Parts, state: &ServerState, feature: &str) -> Result<Principal, ApiError> {
    let principal = authenticate_any_role(parts, state, &SERVICE_FIRST).await?;
    if !principal.claims.is_service() {
        return Err(ApiError::forbidden(format!("{feature} requires a token with the role `service`")));
    }
    Ok(principal)
}
