//! Converts the message list of an AI SDK or AG-UI page to a model's messages.

use super::message::{ModelMessage, ModelRole, ModelToolCall};
use crate::agent::raw_json::Member;
use crate::agent::request::{ChatProtocol, ChatRequest};
use serde::Deserialize;
use std::borrow::Cow;
use std::collections::HashMap;

const DENIED_RESULT: &str = "The user denied this tool call.";
const MAX_FILE_NAME_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub(super) enum ConversionError {
    #[error("the model agent accepts only images as files, and cannot read {0:?}")]
    UnsupportedFile(String),
    #[error("the request's messages are malformed: {0}")]
    Malformed(#[from] serde_json::Error),
}

/// The members of both protocols' messages.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMessage<'a> {
    #[serde(borrow)]
    id: Member<'a>,
    role: Member<'a>,
    // The AI SDK.
    parts: Option<Vec<Part<'a>>>,
    // AG-UI.
    content: Member<'a>,
    tool_calls: Option<Vec<AgUiToolCall<'a>>>,
    tool_call_id: Member<'a>,
    error: Member<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Part<'a> {
    #[serde(borrow)]
    r#type: Member<'a>,
    text: Member<'a>,
    // The AI SDK.
    media_type: Member<'a>,
    filename: Member<'a>,
    url: Member<'a>,
    tool_call_id: Member<'a>,
    tool_name: Member<'a>,
    state: Member<'a>,
    input: Member<'a>,
    output: Member<'a>,
    error_text: Member<'a>,
    // AG-UI.
    source: Member<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AgUiSource<'a> {
    #[serde(borrow)]
    r#type: Member<'a>,
    value: Member<'a>,
    mime_type: Member<'a>,
}

#[derive(Deserialize)]
struct AgUiToolCall<'a> {
    #[serde(borrow)]
    id: Member<'a>,
    function: AgUiFunction<'a>,
}

#[derive(Deserialize)]
struct AgUiFunction<'a> {
    #[serde(borrow)]
    name: Member<'a>,
    arguments: Member<'a>,
}

/// Returns the earlier messages, and the current ones: the last user message and what follows it.
pub(super) fn convert_request(
    request: &ChatRequest,
) -> Result<(Vec<ModelMessage<'_>>, Vec<ModelMessage<'_>>), ConversionError> {
    let page_messages: Vec<PageMessage<'_>> = serde_json::from_str(request.messages())?;
    let answers = page_messages.iter().filter(|message| message.role.text() == "tool");
    let mut converter = Converter {
        protocol: request.protocol(),
        tool_messages: answers.map(|message| (message.tool_call_id.text(), message)).collect(),
        unsupported_file: None,
    };
    let mut exchanges = page_messages.chunk_by(|_, next| next.role.text() != "user");
    let current = converter.convert_exchange(exchanges.next_back().unwrap_or_default())?;
    if let Some(name) = converter.unsupported_file.take() {
        return Err(ConversionError::UnsupportedFile(name));
    }
    let mut history = Vec::new();
    for exchange in exchanges.filter(|exchange| !exchange.iter().any(|message| request.is_rejected(&message.id.text())))
    {
        history.extend(converter.convert_exchange(exchange)?);
    }
    Ok((history, current))
}

struct Converter<'list, 'a> {
    protocol: ChatProtocol,
    /// AG-UI's results that no call has taken yet. A server requires each directly after its call.
    tool_messages: HashMap<Cow<'a, str>, &'list PageMessage<'a>>,
    unsupported_file: Option<String>,
}

impl<'a> Converter<'_, 'a> {
    fn convert_exchange(&mut self, exchange: &[PageMessage<'a>]) -> serde_json::Result<Vec<ModelMessage<'a>>> {
        let mut converted = Vec::new();
        for message in exchange {
            match (&*message.role.text(), self.protocol) {
                // The system prompt is the operator's, so a page's instructions have only a user's authority.
                ("user" | "system" | "developer", _) => converted.push(self.convert_content(message)?),
                ("assistant", ChatProtocol::AiSdk) => convert_steps(message, &mut converted),
                ("assistant", ChatProtocol::AgUi) => self.convert_ag_ui_answer(message, &mut converted)?,
                _ => {}
            }
        }
        Ok(converted)
    }

    fn convert_content(&mut self, message: &PageMessage<'a>) -> serde_json::Result<ModelMessage<'a>> {
        let mut converted = ModelMessage::from_text(ModelRole::User, message.content.text());
        let content_list = message.content.json().filter(|content| content.starts_with('['));
        let content_parts: Option<Vec<Part<'a>>> = content_list.map(serde_json::from_str).transpose()?;
        for part in message.parts.iter().chain(&content_parts).flatten() {
            match (&*part.r#type.text(), self.protocol) {
                ("text", _) => converted.append_text(part.text.text()),
                ("file", ChatProtocol::AiSdk) if part.media_type.text().starts_with("image") => {
                    converted.image_urls.push(part.url.text());
                }
                ("file", ChatProtocol::AiSdk) => {
                    let name = if part.filename.json().is_some() { part.filename } else { part.media_type };
                    self.omit_file(&name.text(), &mut converted);
                }
                (_, ChatProtocol::AiSdk) => {}
                (part_type, ChatProtocol::AgUi) => match find_image_url(part)? {
                    Some(url) => converted.image_urls.push(url),
                    None => self.omit_file(part_type, &mut converted),
                },
            }
        }
        Ok(converted)
    }

    fn omit_file(&mut self, name: &str, message: &mut ModelMessage<'a>) {
        let name = &name[..name.floor_char_boundary(MAX_FILE_NAME_BYTES)];
        message.append_text(format!("[omitted file: {name}]").into());
        self.unsupported_file = Some(name.into());
    }

    fn convert_ag_ui_answer(
        &mut self,
        message: &PageMessage<'a>,
        converted: &mut Vec<ModelMessage<'a>>,
    ) -> serde_json::Result<()> {
        let mut step = Step { text: message.content.text(), answered_calls: Vec::new() };
        for AgUiToolCall { id, function } in message.tool_calls.iter().flatten() {
            let Some(answer) = self.tool_messages.remove(&id.text()) else { continue };
            let mut result = ModelMessage::from_text(ModelRole::Tool, self.convert_content(answer)?.text);
            result.append_text(answer.error.text());
            let call =
                ModelToolCall { id: id.text(), name: function.name.text(), arguments: function.arguments.text() };
            step.answered_calls.push((call, result.text));
        }
        step.append_to(converted);
        Ok(())
    }
}

/// One response of the model. Calls with no result are omitted, since a server rejects them.
#[derive(Default)]
struct Step<'a> {
    text: Cow<'a, str>,
    answered_calls: Vec<(ModelToolCall<'a>, Cow<'a, str>)>,
}

impl<'a> Step<'a> {
    fn append_to(self, converted: &mut Vec<ModelMessage<'a>>) {
        let tool_calls = self.answered_calls.iter().map(|(call, _)| call.clone()).collect();
        let response = ModelMessage { tool_calls, ..ModelMessage::from_text(ModelRole::Assistant, self.text) };
        converted.extend(Some(response).filter(|response| !response.is_blank()));
        let results = self.answered_calls.into_iter();
        converted.extend(results.map(|(call, result)| ModelMessage::from_tool_result(call.id, result)));
    }
}

/// An AI SDK message has every step of its answer.
fn convert_steps<'a>(message: &PageMessage<'a>, converted: &mut Vec<ModelMessage<'a>>) {
    let mut step = Step::default();
    for part in message.parts.iter().flatten() {
        let part_type = part.r#type.text();
        if part_type == "step-start" || part_type == "text" {
            std::mem::take(&mut step).append_to(converted);
            step.text = part.text.text();
        } else if part_type == "dynamic-tool" || part_type.starts_with("tool-") {
            let result = match &*part.state.text() {
                "output-available" if part.output.escaped().is_some() => part.output.text(),
                "output-available" => part.output.json().unwrap_or("null").into(),
                "output-error" => part.error_text.text(),
                "output-denied" => DENIED_RESULT.into(),
                _ => continue,
            };
            let name = part_type.strip_prefix("tool-").map_or(part.tool_name.text(), |name| name.to_owned().into());
            let arguments = part.input.json().unwrap_or("{}").into();
            step.answered_calls.push((ModelToolCall { id: part.tool_call_id.text(), name, arguments }, result));
        }
    }
    step.append_to(converted);
}

fn find_image_url<'a>(part: &Part<'a>) -> serde_json::Result<Option<Cow<'a, str>>> {
    let Some(source) = part.source.json().filter(|_| part.r#type.text() == "image") else { return Ok(None) };
    let AgUiSource { r#type, value, mime_type } = serde_json::from_str(source)?;
    Ok(match &*r#type.text() {
        "url" => Some(value.text()),
        "data" => Some(format!("data:{};base64,{}", mime_type.text(), value.text()).into()),
        _ => None,
    })
}
