//! The claims that the gateway uses, and how they are read from a token that also has claims for other services.

use super::error::AuthError;
use crate::conversation::ConversationMetadata;
use crate::relay::conversation_key;
use crate::store::Key;
use serde::Serialize;
use serde_json::{Map, Value};

const MAX_SUBJECT_BYTES: usize = 1024;

/// The role of a token's holder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum TokenRole {
    /// A chat or voice client.
    #[default]
    User,
    /// An agent worker.
    Agent,
    /// A reader of statistics.
    Admin,
    /// A backend, which acts for any user.
    Service,
}

/// A token's claims about its holder.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Claims {
    /// The subject, which owns conversations and sessions.
    pub sub: String,
    /// The role. A token without one is a user's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<TokenRole>,
    /// For a user or a service: the one shared conversation that it can access.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conversation: Option<String>,
    /// The only agents that a worker may serve, or that a user or a service may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agents: Option<Vec<String>>,
}

/// The key that verified a token.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Signer {
    /// The gateway's HS256 secret.
    Secret,
    /// A key of the identity provider, whose claims mean what the provider defines.
    Provider,
}

/// The payload of a token whose signature, `iss` and `nbf` are verified.
pub(super) struct Payload {
    pub members: Map<String, Value>,
    pub signer: Signer,
}

impl Payload {
    /// Without `aud`, as in Cognito's access tokens, `client_id` is the audience.
    pub fn check_audience(&self, audience: &str) -> Result<(), AuthError> {
        let name =
            if to_list(self.get("aud")).is_empty() && self.get("client_id").is_some() { "client_id" } else { "aud" };
        if to_list(self.get(name)).iter().any(|value| value == audience) {
            return Ok(());
        }
        Err(AuthError::invalid(format!("the token's `{name}` claim does not match the gateway's audience")))
    }

    /// A time claim, in seconds since the Unix epoch.
    pub fn get_time(&self, name: &str) -> Result<f64, AuthError> {
        self.get(name).and_then(Value::as_f64).ok_or_else(|| AuthError::invalid_claim(name, "a number"))
    }

    /// Reads the claims that apply to the first of `roles` that the token has. It must have one.
    pub fn to_claims(&self, roles: &[TokenRole], role_claim: Option<&str>) -> Result<Claims, AuthError> {
        let sub = self.get("sub").and_then(Value::as_str).filter(|sub| check_subject(sub).is_ok());
        let sub = sub.ok_or_else(|| AuthError::invalid_claim("sub", "a string of 1 to 1,024 bytes"))?;
        let Some(role) = roles.iter().copied().find(|role| self.has_role(*role, role_claim)) else {
            let role = roles.first().copied().unwrap_or_default();
            let hint = if self.signer == Signer::Provider && role_claim.is_none() {
                "; an identity provider's token is a user's unless --jwt-role-claim is set"
            } else {
                ""
            };
            return Err(AuthError::invalid(format!("the token must have the role `{}`{hint}", role.as_str())));
        };
        let agents = match role {
            TokenRole::Admin => None,
            // A provider's claim of this name and another type means something else.
            TokenRole::User if self.signer == Signer::Provider => self.parse_agents().unwrap_or_default(),
            _ => self.parse_agents()?,
        };
        let is_client = matches!(role, TokenRole::User | TokenRole::Service);
        Ok(Claims {
            sub: sub.into(),
            role: Some(role),
            conversation: if is_client { self.parse_conversation()? } else { None },
            agents,
        })
    }

    fn get(&self, name: &str) -> Option<&Value> {
        self.members.get(name).filter(|value| !value.is_null())
    }

    /// A list has the role of each of its elements. An unknown role, or none, is `user`.
    fn has_role(&self, role: TokenRole, role_claim: Option<&str>) -> bool {
        let configured = role_claim.and_then(|path| find_claim(&self.members, path));
        // `haip token` writes `role`, whichever claim is configured.
        let values = to_list(configured.or_else(|| self.get("role").filter(|_| self.signer == Signer::Secret)));
        if values.is_empty() { role == TokenRole::User } else { values.iter().any(|value| parse_role(value) == role) }
    }

    fn parse_conversation(&self) -> Result<Option<String>, AuthError> {
        match self.get("conversation") {
            Some(Value::String(name)) => Ok(Some(name.clone())),
            // The signer intended a restriction, so ignoring the claim would widen the token's access.
            Some(_) if self.signer == Signer::Secret => Err(AuthError::invalid_claim("conversation", "a string")),
            _ => Ok(None),
        }
    }

    fn parse_agents(&self) -> Result<Option<Vec<String>>, AuthError> {
        let Some(agents) = self.get("agents") else { return Ok(None) };
        let names: Option<_> = to_list(Some(agents)).iter().map(|name| name.as_str().map(String::from)).collect();
        names.map(Some).ok_or_else(|| AuthError::invalid_claim("agents", "a string or a list of strings"))
    }
}

pub(in crate::server) fn check_subject(subject: &str) -> Result<(), String> {
    match subject.len() {
        1..=MAX_SUBJECT_BYTES => Ok(()),
        size => Err(format!("`subject` must have 1 to {MAX_SUBJECT_BYTES} bytes, but has {size}")),
    }
}

/// Finds a claim by its name or by a dotted path. Names can contain dots too, as a URL namespace does.
fn find_claim<'a>(members: &'a Map<String, Value>, path: &str) -> Option<&'a Value> {
    members.get(path).or_else(|| {
        let mut splits = path.rmatch_indices('.').map(|(index, _)| (&path[..index], &path[index + 1..]));
        splits.find_map(|(name, rest)| find_claim(members.get(name)?.as_object()?, rest))
    })
}

/// Providers write a single value with or without an array around it.
fn to_list(value: Option<&Value>) -> &[Value] {
    match value {
        Some(Value::Array(values)) => values,
        Some(value) => std::slice::from_ref(value),
        None => &[],
    }
}

fn parse_role(value: &Value) -> TokenRole {
    [TokenRole::Agent, TokenRole::Admin, TokenRole::Service]
        .into_iter()
        .find(|role| value == role.as_str())
        .unwrap_or_default()
}

impl TokenRole {
    fn as_str(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Agent => "agent",
            Self::Admin => "admin",
            Self::Service => "service",
        }
    }
}

impl Claims {
    pub(in crate::server) fn is_service(&self) -> bool {
        self.role == Some(TokenRole::Service)
    }

    /// The key of the conversation `name` in this holder's namespace, or `None` if the token excludes that name.
    pub(in crate::server) fn conversation_key(&self, name: &str) -> Option<Key> {
        match &self.conversation {
            Some(shared_name) => (shared_name == name).then(|| conversation_key(None, name)),
            None => Some(conversation_key(Some(&self.sub), name)),
        }
    }

    pub(in crate::server) fn can_access(&self, metadata: &ConversationMetadata) -> bool {
        match &self.conversation {
            Some(shared_name) => metadata.is_shared && **shared_name == *metadata.name,
            None => !metadata.is_shared && *self.sub == *metadata.subject,
        }
    }

    /// The metadata of the conversation `name` if this holder creates it.
    pub(in crate::server) fn metadata(&self, name: &str, agent: &str) -> ConversationMetadata {
        let (subject, is_shared) = (self.sub.as_str().into(), self.conversation.is_some());
        ConversationMetadata {
            name: name.into(),
            subject,
            is_shared,
            agent: agent.into(),
            seed: rand::random(),
            is_agent_required: false,
        }
    }
}
