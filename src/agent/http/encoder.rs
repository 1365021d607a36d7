//! Encodes a route's events as frames. It does no I/O.

use super::ag_ui::AgUiTranslator;
use super::ai_sdk;
use super::frame_builder::FrameBuilder;
use super::upstream_event::{StreamStatus, UpstreamEvent};
use crate::agent::request::ChatProtocol;
use crate::agent::upstream::UpstreamError;
use crate::wire::Frame;

pub(super) struct EventEncoder {
    builder: FrameBuilder,
    translator: Translator,
}

enum Translator {
    AiSdk,
    AgUi(AgUiTranslator),
}

impl EventEncoder {
    pub fn new(protocol: ChatProtocol) -> Self {
        let translator = match protocol {
            ChatProtocol::AiSdk => Translator::AiSdk,
            ChatProtocol::AgUi => Translator::AgUi(AgUiTranslator::default()),
        };
        Self { builder: FrameBuilder::new(protocol), translator }
    }

    pub fn encode_event(&mut self, json: &str) -> Result<StreamStatus, UpstreamError> {
        let event = UpstreamEvent::parse(json)?;
        Ok(match &mut self.translator {
            Translator::AiSdk => ai_sdk::translate_chunk(&event, &mut self.builder),
            Translator::AgUi(translator) => translator.translate_event(&event, &mut self.builder),
        })
    }

    /// Whether the route has only to close its stream after [`StreamStatus::Finished`]. An AI SDK route that merges
    /// streams can write long after the first `finish`.
    pub fn is_finish_terminal(&self) -> bool {
        matches!(self.translator, Translator::AgUi(_))
    }

    pub fn encode_error_response(&mut self, status: u16, body: &str) {
        self.builder.push_annotated_event(body, Some(("http_status", status.into())));
    }

    /// Ends the text that a complete response has left open.
    pub fn finish_response(&mut self) {
        self.builder.end_all_text();
    }

    pub fn drain_frames(&mut self) -> impl Iterator<Item = Frame<'static>> {
        self.builder.drain_frames()
    }
}
