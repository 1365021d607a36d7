//! The members of a route's event that the gateway reads. The event itself is forwarded as text.

use crate::agent::raw_json::Member;
use crate::agent::upstream::UpstreamError;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The members of both protocols. They stay unparsed, since an unknown event type can use a name for anything.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct UpstreamEvent<'a> {
    /// The whole event.
    #[serde(skip)]
    pub json: &'a str,
    #[serde(borrow)]
    pub r#type: Member<'a>,
    pub delta: Member<'a>,
    pub tool_call_id: Member<'a>,

    // The AI SDK.
    pub id: Member<'a>,
    pub tool_name: Member<'a>,
    pub input: Member<'a>,
    pub output: Member<'a>,
    pub preliminary: Member<'a>,
    pub error_text: Member<'a>,

    // AG-UI.
    pub message_id: Member<'a>,
    pub subagent_run_id: Member<'a>,
    pub tool_call_name: Member<'a>,
    pub content: Member<'a>,
    pub message: Member<'a>,
}

/// What an event means for its stream.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum StreamStatus {
    Unchanged,
    /// A new response begins, after any earlier one.
    Started,
    /// The response is complete, though more events may follow.
    Finished,
    /// The route reported an error, with this text for the page.
    Failed(String),
}

impl<'a> UpstreamEvent<'a> {
    pub fn parse(json: &'a str) -> Result<Self, UpstreamError> {
        let members = json.starts_with('{').then(|| serde_json::from_str::<Self>(json).ok()).flatten();
        if members.is_none() {
            // Valid JSON of another shape is for the page to judge.
            serde_json::from_str::<IgnoredAny>(json).map_err(|error| {
                if error.is_eof() {
                    UpstreamError::Truncated
                } else {
                    UpstreamError::Malformed("an event that is not JSON")
                }
            })?;
        }
        Ok(Self { json, ..members.unwrap_or_default() })
    }
}
