//! A client or a worker, built on the [`Endpoint`] that the Rust client uses.

use super::connection::SimulatedConnection;
use super::event::{Event, EventQueue};
use crate::link::{self, Endpoint};
use crate::wire::{self, Body, Control, ErrorCode, ExtensionSet, Fault, Frame, Kind, PeerRole, Timestamp, json};
use std::collections::BTreeMap;

pub struct Peer {
    pub role: PeerRole,
    extensions: ExtensionSet,
    pub connection: Option<SimulatedConnection>,
    /// Whether it reconnects by itself when the gateway closes its connection.
    pub is_online: bool,
    /// The live sessions by id: at most one for a client.
    sessions: BTreeMap<String, Endpoint>,
    /// The session that `send` uses: a client's own, or the last that a worker was given.
    current_session: String,
    /// The data frames that it has queued and received, in order.
    pub sent: Vec<Frame<'static>>,
    pub received: Vec<Frame<'static>>,
    pub errors: Vec<Fault>,
    /// How often the gateway has closed its connection.
    pub close_count: usize,
}

impl Peer {
    /// `session_id` is a client's. A worker is given its sessions.
    pub fn new(role: PeerRole, session_id: Option<String>, extensions: ExtensionSet) -> Self {
        Self {
            role,
            extensions,
            connection: None,
            is_online: true,
            current_session: session_id.clone().unwrap_or_default(),
            sessions: session_id
                .into_iter()
                .map(|id| (id.clone(), Endpoint::new(id, None).with_extensions(extensions)))
                .collect(),
            sent: Vec::new(),
            received: Vec::new(),
            errors: Vec::new(),
            close_count: 0,
        }
    }

    pub fn has_session(&self) -> bool {
        self.sessions.contains_key(&self.current_session)
    }

    pub fn session_id(&self) -> &str {
        &self.current_session
    }

    pub fn error_codes(&self) -> Vec<&str> {
        self.errors.iter().map(|fault| &*fault.code).collect()
    }

    pub fn received_types(&self) -> Vec<&'static str> {
        self.received.iter().map(|frame| frame.kind.name()).collect()
    }

    /// The text of the message frames received, concatenated.
    pub fn received_text(&self) -> String {
        let is_text = |frame: &&Frame<'_>| matches!(frame.kind, Kind::MessageStart | Kind::MessagePart);
        self.received.iter().filter(is_text).map(|frame| json::unescape(frame.escaped_text())).collect()
    }

    pub fn send(&mut self, frame: Frame<'static>) {
        self.sent.push(frame.clone());
        self.sessions.get_mut(&self.current_session).expect("the peer has a live session").send(frame);
    }

    pub fn connect(&mut self, connection: SimulatedConnection, now: Timestamp) {
        (self.connection, self.is_online) = (Some(connection), true);
        self.sessions.values_mut().for_each(|endpoint| endpoint.open(now));
    }

    pub fn disconnect(&mut self) -> Option<SimulatedConnection> {
        self.sessions.values_mut().for_each(Endpoint::disconnect);
        self.connection.take()
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.sessions.values().filter_map(Endpoint::deadline).min()
    }

    pub fn handle_message(&mut self, text: &str, now: Timestamp) {
        let frame = wire::parse(text, None);
        let session_id = frame.session.to_string();
        let is_offer = matches!(&frame.body, Body::Control(Control::Hello(hello)) if hello.last_rx.is_none());
        if self.role == PeerRole::Agent && is_offer && !self.sessions.contains_key(&session_id) {
            let mut endpoint = Endpoint::new(session_id.clone(), None).with_extensions(self.extensions);
            endpoint.open(now);
            self.sessions.insert(session_id.clone(), endpoint);
            self.current_session.clone_from(&session_id);
        }
        let Some(endpoint) = self.sessions.get_mut(&session_id) else { return };
        let error_count = self.errors.len();
        self.errors.extend(endpoint.receive(frame, now).err());
        while let Some(event) = endpoint.poll_event() {
            match event {
                link::Event::Frame(_, frame) => self.received.push(frame),
                link::Event::Error(fault) => self.errors.push(fault),
                _ => {}
            }
        }
        let ends_session = |fault: &Fault| fault.is(ErrorCode::ResumeFailed) || fault.is(ErrorCode::SessionEnded);
        if self.errors[error_count..].iter().any(ends_session) {
            self.sessions.remove(&session_id);
        }
    }

    pub fn transmit(&mut self, events: &mut EventQueue) {
        let Some(connection) = &self.connection else { return };
        for endpoint in self.sessions.values_mut() {
            while let Some(transmit) = endpoint.poll_transmit(events.now).expect("the gateway keeps to the protocol") {
                assert!(transmit.audio.is_none(), "simulated connections carry no binary messages");
                events.schedule(connection.latency, Event::ToGateway(connection.clone(), transmit.text));
            }
        }
    }
}
