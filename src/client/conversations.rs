//! The REST conversation resource.

use super::error::root_cause;
use super::{Error, Options, Runs};
use crate::wire::{Role, json};
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use std::ops::Not;

/// Lists, reads, writes to and deletes conversations over HTTP.
#[derive(Clone, Debug)]
pub struct Conversations {
    runs: Runs,
}

/// One page of a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConversationPage {
    /// The most recently active first.
    pub conversations: Vec<ConversationInfo>,
    /// The cursor of the next page, if there is one.
    pub next_cursor: Option<String>,
}

/// A conversation's entry in a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConversationInfo {
    /// Its name.
    pub name: String,
    /// The name of its agent.
    pub agent: String,
    /// The time of its last frame, in RFC 3339.
    pub updated_at: String,
    /// The start of its newest message.
    pub preview: String,
    /// Its newest open run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_run: Option<ActiveRun>,
}

/// A run that has not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ActiveRun {
    /// Its id.
    pub run_id: String,
    /// When it was accepted, in RFC 3339.
    pub accepted_at: String,
}

/// A conversation's messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Transcript {
    /// The oldest first.
    pub messages: Vec<TranscriptMessage>,
    /// The newest open run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_run: Option<ActiveRun>,
}

/// A message of a [`Transcript`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TranscriptMessage {
    /// Its id.
    pub id: String,
    /// Who wrote it.
    pub role: Role,
    /// Its text so far.
    #[serde(deserialize_with = "deserialize_lossy_text")]
    pub text: String,
    /// The gateway's record of its sender: `{role, subject}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Value>,
    /// Whether its sender is still writing it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_streaming: bool,
    /// Whether it has ended before its sender finished it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub interrupted: bool,
}

/// A finished message to post.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct NewMessage<'a> {
    /// Its id. A conversation stores only the first message with each id.
    pub id: &'a str,
    /// Whom clients show as its author.
    pub role: Role,
    /// Its text.
    pub text: &'a str,
}

impl Conversations {
    /// For the gateway in `options`.
    pub fn new(options: Options) -> Result<Self, Error> {
        Runs::new(options).map(|runs| Self { runs })
    }

    /// With a service's token: acts for the user `subject`.
    #[must_use]
    pub fn for_subject(&self, subject: &str) -> Self {
        Self { runs: self.runs.for_subject(subject) }
    }

    /// With a service's token: acts on the shared conversation `name`.
    #[must_use]
    pub fn for_shared(&self, name: &str) -> Self {
        Self { runs: self.runs.for_shared(name) }
    }

    /// Returns up to `limit` conversations, after the page whose `next_cursor` is `cursor`.
    pub async fn list(&self, limit: Option<u32>, cursor: Option<&str>) -> Result<ConversationPage, Error> {
        let limit = limit.map(|limit| limit.to_string());
        let query = [("limit", limit.as_deref()), ("cursor", cursor)];
        self.request_json(Method::GET, &["conversations"], &query, None).await
    }

    /// Returns the messages of the conversation `name`.
    pub async fn get(&self, name: &str) -> Result<Transcript, Error> {
        self.request_json(Method::GET, &["conversations", name], &[], None).await
    }

    /// Deletes the conversation `name`.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.runs.send_request(Method::DELETE, &["conversations", name], &[], None).await.map(drop)
    }

    /// With a service's token: appends `messages` to the conversation `name`, and returns how many were new. It creates
    /// the conversation if necessary, with `agent` or else the default agent. It is safe to repeat after an error.
    pub async fn post_messages(
        &self,
        name: &str,
        agent: Option<&str>,
        messages: &[NewMessage<'_>],
    ) -> Result<u64, Error> {
        let (path, body) = (["conversations", name, "messages"], serde_json::json!(messages).to_string());
        let response: Value = self.request_json(Method::POST, &path, &[("agent", agent)], Some(body)).await?;
        get_count(&response, "stored")
    }

    /// With a service's token: deletes all of the conversations of `subject`, and returns their number.
    pub async fn delete_subject(&self, subject: &str) -> Result<u64, Error> {
        let response: Value = self.request_json(Method::DELETE, &["subjects", subject], &[], None).await?;
        get_count(&response, "deletedConversations")
    }

    async fn request_json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, Option<&str>)],
        body: Option<String>,
    ) -> Result<T, Error> {
        let response = self.runs.send_request(method, path, query, body).await?;
        let body = response.bytes().await.map_err(|error| Error::Disconnected(root_cause(&error)))?;
        serde_json::from_slice(&body).map_err(|error| Error::BadResponse(format!("the body is malformed: {error}")))
    }
}

fn get_count(response: &Value, name: &str) -> Result<u64, Error> {
    response[name].as_u64().ok_or_else(|| Error::BadResponse(format!("the body has no `{name}`")))
}

/// An interrupted message can end in half a surrogate pair, which a `String` cannot be deserialized from.
fn deserialize_lossy_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = Box::<RawValue>::deserialize(deserializer)?;
    json::parse_string(text.get()).map(Into::into).ok_or_else(|| serde::de::Error::custom("`text` is not a string"))
}
