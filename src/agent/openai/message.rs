//! A message of a chat completion request.

use crate::agent::interface::Said;
use crate::wire::Role;
use serde::Serialize;
use serde_json::{Value, json};
use std::borrow::Cow;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ModelRole {
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ModelMessage<'a> {
    pub role: ModelRole,
    pub text: Cow<'a, str>,
    pub image_urls: Vec<Cow<'a, str>>,
    pub tool_calls: Vec<ModelToolCall<'a>>,
    /// The call that a tool message answers.
    pub tool_call_id: Option<Cow<'a, str>>,
}

#[derive(Clone, Debug)]
pub(super) struct ModelToolCall<'a> {
    pub id: Cow<'a, str>,
    pub name: Cow<'a, str>,
    /// JSON text.
    pub arguments: Cow<'a, str>,
}

impl<'a> ModelMessage<'a> {
    pub fn from_text(role: ModelRole, text: impl Into<Cow<'a, str>>) -> Self {
        Self { role, text: text.into(), ..Self::default() }
    }

    pub fn from_history(message: &'a Said) -> Self {
        let role = if message.role == Role::User { ModelRole::User } else { ModelRole::Assistant };
        Self::from_text(role, &*message.text)
    }

    pub fn from_tool_result(tool_call_id: Cow<'a, str>, text: Cow<'a, str>) -> Self {
        Self { tool_call_id: Some(tool_call_id), ..Self::from_text(ModelRole::Tool, text) }
    }

    pub fn is_blank(&self) -> bool {
        let has_attachments = !self.image_urls.is_empty() || !self.tool_calls.is_empty();
        self.role != ModelRole::Tool && !has_attachments && self.text.trim().is_empty()
    }

    /// Images are not counted: their size in a data URL says little about their cost in tokens.
    pub fn text_bytes(&self) -> usize {
        self.text.len() + self.tool_calls.iter().map(|call| call.name.len() + call.arguments.len()).sum::<usize>()
    }

    /// Appends a paragraph.
    pub fn append_text(&mut self, text: Cow<'a, str>) {
        if self.text.is_empty() {
            self.text = text;
        } else if !text.is_empty() {
            self.text.to_mut().extend(["\n\n", &text]);
        }
    }

    pub fn append_message(&mut self, other: Self) {
        self.append_text(other.text);
        self.image_urls.extend(other.image_urls);
        self.tool_calls.extend(other.tool_calls);
    }

    pub fn into_json(self) -> Value {
        let mut message = json!({"role": self.role, "content": self.text});
        if !self.image_urls.is_empty() {
            let text = (!self.text.is_empty()).then(|| json!({"type": "text", "text": self.text}));
            let images = self.image_urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
            message["content"] = text.into_iter().chain(images).collect();
        }
        if !self.tool_calls.is_empty() {
            let format_call = |ModelToolCall { id, name, arguments }| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
            message["tool_calls"] = self.tool_calls.into_iter().map(format_call).collect();
            if self.text.is_empty() {
                message["content"] = Value::Null;
            }
        }
        if let Some(id) = self.tool_call_id {
            message["tool_call_id"] = id.into();
        }
        message
    }
}
