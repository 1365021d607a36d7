//! HAIP, on the library's own [`Endpoint`]: one socket for each client, and one worker socket for every session.
//!
//! The variant `base64` carries audio as text in both directions. With `reversed-N`, the agent's text is sent in groups
//! of N frames, each in reverse order.

use super::{Bench, CLIENT_BUFFER, Protocol};
use crate::socket::{LARGE_BUFFER, Message, SendQueue};
use crate::verifier::{Direction, Token};
use anyhow::{Context, Result, bail, ensure};
use haip_gateway::internal::clock::now;
use haip_gateway::internal::link::{Endpoint, Event};
use haip_gateway::server::{Auth, Claims, TokenRole};
use haip_gateway::wire::{Body, Channel, Control, Frame, FrameAssembler, InboundFrame, Kind, new_id};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::Notify;

/// How often an endpoint's timers, such as the one for its `ack`, are polled.
const TIMER_INTERVAL: Duration = Duration::from_millis(100);
const BINARY_OFFER: &str = r#""binary_frames":true"#;

pub struct Haip {
    bench: Rc<Bench>,
    auth: Auth,
    variant: Variant,
    worker: Rc<SendQueue>,
    /// Each conversation's two ends, by the direction in which they receive.
    slots: Vec<[SessionSlot; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Plain,
    Base64,
    Reversed(usize),
}

#[derive(Default)]
struct SessionSlot {
    session: RefCell<Option<Session>>,
    handshake_complete: Notify,
}

struct Session {
    endpoint: Endpoint,
    send_queue: Rc<SendQueue>,
    has_started_message: bool,
    /// The frames that are buffered to be sent in reverse order, and the time of the first.
    group: Option<(Instant, Vec<String>)>,
}

impl Session {
    fn send_group(&mut self) {
        let frames = self.group.take().into_iter().flat_map(|(_, frames)| frames);
        frames.rev().for_each(|text| self.send_queue.send(text));
    }
}

impl Protocol for Haip {
    async fn start(bench: Rc<Bench>) -> Result<Rc<Self>> {
        let auth = Auth::from_secret(std::env::var("HAIP_JWT_SECRET").context("HAIP_JWT_SECRET")?.as_bytes())?;
        let variant = match bench.variant.as_str() {
            "" => Variant::Plain,
            "base64" => Variant::Base64,
            other => Variant::Reversed(other.strip_prefix("reversed-").context("unknown variant")?.parse()?),
        };
        let slots = bench.clients.iter().map(|_| Default::default()).collect();
        let this = Rc::new(Self { auth, variant, worker: Rc::default(), slots, bench });
        let path = format!("/haip/agent?name=bench&token={}", this.token("worker", TokenRole::Agent)?);
        let (haip, mut sessions) = (this.clone(), HashMap::<String, usize>::new());
        let on_packet = move |packet: InboundFrame<'_>| {
            let conversation = match sessions.get(&*packet.session) {
                Some(conversation) => *conversation,
                None => {
                    let conversation = get_conversation(&packet)?;
                    sessions.insert(packet.session.to_string(), conversation);
                    haip.attach(Direction::ToAgent, conversation, packet.session.to_string(), haip.worker.clone())?;
                    conversation
                }
            };
            haip.drive(Direction::ToAgent, conversation, |session| Ok(session.endpoint.receive(packet, now())?))
        };
        this.bench.open::<Self>(&path, LARGE_BUFFER, &this.worker, build_message_handler(variant, on_packet)).await?;
        tokio::task::spawn_local(this.clone().poll_timers());
        Ok(this)
    }

    async fn connect(self: &Rc<Self>, conversation: usize) -> Result<()> {
        let (send_queue, haip) = (self.bench.new_client(conversation), self.clone());
        let is_first = self.end(Direction::ToClient, conversation).session.borrow().is_none();
        self.attach(Direction::ToClient, conversation, new_id(), send_queue.clone())?;
        let token = self.token(&format!("user-{conversation}"), TokenRole::User)?;
        let path = format!("/haip/websocket?agent=bench&conversation={conversation}&token={token}");
        let on_packet = move |packet: InboundFrame<'_>| {
            haip.drive(Direction::ToClient, conversation, |session| Ok(session.endpoint.receive(packet, now())?))
        };
        self.bench
            .open::<Self>(&path, CLIENT_BUFFER, &send_queue, build_message_handler(self.variant, on_packet))
            .await?;
        self.end(Direction::ToClient, conversation).handshake_complete.notified().await;
        if is_first {
            self.end(Direction::ToAgent, conversation).handshake_complete.notified().await;
        }
        Ok(())
    }

    fn send_token(&self, conversation: usize, token: &Token) {
        self.update_session(Direction::ToAgent, conversation, |session| {
            if !std::mem::replace(&mut session.has_started_message, true) {
                session.endpoint.send(Frame::message_start(Channel::AGENT, token.message_id));
            }
            for part in Frame::message_parts(Channel::AGENT, token.message_id, token.text) {
                session.endpoint.send(part);
            }
        });
    }

    fn send_audio(&self, direction: Direction, conversation: usize, bytes: Vec<u8>) {
        let (sender, channel) = match direction {
            Direction::ToClient => (Direction::ToAgent, Channel::AUDIO_OUT),
            Direction::ToAgent => (Direction::ToClient, Channel::AUDIO_IN),
        };
        // The session's id serves as the message's, so that the two directions never share one.
        self.update_session(sender, conversation, |Session { endpoint, .. }| {
            endpoint.send(Frame::audio_chunk(channel, endpoint.session(), "audio/pcm", bytes));
        });
    }

    fn credit_blocked_count(&self) -> usize {
        let queued =
            |end: &SessionSlot| end.session.borrow().as_ref().map_or(0, |session| session.endpoint.queued_count());
        self.slots.iter().flatten().map(queued).sum()
    }

    async fn flush_and_disconnect_agent(&self) -> Result<()> {
        let has_unacked = |session: &Session| {
            session.endpoint.queued_count() > 0 || session.endpoint.largest_unacked_size().is_some()
        };
        for conversation in 0..self.slots.len() {
            while self.end(Direction::ToAgent, conversation).session.borrow().as_ref().is_some_and(has_unacked) {
                tokio::time::sleep(TIMER_INTERVAL).await;
            }
        }
        self.worker.close();
        Ok(())
    }
}

impl Haip {
    fn token(&self, subject: &str, role: TokenRole) -> Result<String> {
        let claims = Claims { sub: subject.into(), role: Some(role), ..Claims::default() };
        Ok(self.auth.sign(claims, Duration::from_hours(1))?)
    }

    fn end(&self, direction: Direction, conversation: usize) -> &SessionSlot {
        &self.slots[conversation][direction as usize]
    }

    /// Starts a session with this id on the socket, or resumes the one that the end has.
    fn attach(&self, direction: Direction, conversation: usize, id: String, send_queue: Rc<SendQueue>) -> Result<()> {
        let fresh = || Session {
            endpoint: Endpoint::new(id, None),
            send_queue: send_queue.clone(),
            has_started_message: false,
            group: None,
        };
        self.end(direction, conversation).session.borrow_mut().get_or_insert_with(fresh);
        self.drive(direction, conversation, |session| {
            session.send_queue = send_queue;
            session.endpoint.open(now());
            Ok(())
        })
    }

    fn update_session(&self, direction: Direction, conversation: usize, change: impl FnOnce(&mut Session)) {
        let change = |session: &mut Session| {
            change(session);
            Ok(())
        };
        self.drive(direction, conversation, change).unwrap_or_else(|error| self.bench.record_error(error));
    }

    /// Changes a session, then handles its events and sends its pending frames.
    fn drive(
        &self,
        direction: Direction,
        conversation: usize,
        change: impl FnOnce(&mut Session) -> Result<()>,
    ) -> Result<()> {
        let mut session = self.end(direction, conversation).session.borrow_mut();
        let session = session.as_mut().context("no session")?;
        change(session)?;
        while let Some(event) = session.endpoint.poll_event() {
            match event {
                Event::Frame(_, Frame { audio: Some(audio), .. }) => {
                    self.bench.on_audio(direction, conversation, &audio.bytes)
                }
                Event::Frame(_, frame) if frame.kind == Kind::MessagePart => {
                    self.bench
                        .on_token(conversation, Some(Token { message_id: &frame.topic(), text: frame.escaped_text() }));
                }
                Event::HandshakeComplete(_) => self.end(direction, conversation).handshake_complete.notify_one(),
                Event::Error(fault) => bail!("the gateway sent {fault}"),
                _ => {}
            }
        }
        if session.send_queue.is_closed() {
            session.endpoint.disconnect();
        }
        let now = now();
        while let Some(transmit) = session.endpoint.poll_transmit(now)? {
            match self.variant {
                Variant::Reversed(size) if session.has_started_message => {
                    let (_, frames) = session.group.get_or_insert_with(|| (Instant::now(), Vec::new()));
                    frames.push(transmit.text);
                    if frames.len() >= size {
                        session.send_group();
                    }
                }
                // An endpoint's `HAI` always offers to take binary messages.
                Variant::Base64 if transmit.text.contains(BINARY_OFFER) => {
                    session.send_queue.send(transmit.text.replace(BINARY_OFFER, r#""binary_frames":false"#));
                }
                Variant::Base64 if transmit.audio.is_some() => bail!("audio would be sent as a binary message"),
                _ => session.send_queue.send(transmit.text),
            }
            transmit.audio.into_iter().for_each(|bytes| session.send_queue.send(bytes));
        }
        Ok(())
    }

    /// Polls a hundredth of the conversations at a time, so that the timers cause no burst.
    async fn poll_timers(self: Rc<Self>) {
        for slice in (0..100).cycle() {
            tokio::time::sleep(TIMER_INTERVAL / 100).await;
            let now = now();
            for conversation in (slice..self.slots.len()).step_by(100) {
                for direction in [Direction::ToClient, Direction::ToAgent] {
                    let deadline =
                        self.end(direction, conversation).session.borrow().as_ref().and_then(|s| s.endpoint.deadline());
                    if deadline.is_some_and(|deadline| deadline <= now) {
                        self.update_session(direction, conversation, |_| {});
                    }
                }
                // The first group and the last may never fill.
                if let Some(session) = self.end(Direction::ToAgent, conversation).session.borrow_mut().as_mut()
                    && session.group.as_ref().is_some_and(|(since, _)| since.elapsed() > TIMER_INTERVAL)
                {
                    session.send_group();
                }
            }
        }
    }
}

/// Turns a handler of packets into one of a socket's messages.
fn build_message_handler(
    variant: Variant,
    mut each: impl FnMut(InboundFrame<'_>) -> Result<()>,
) -> impl FnMut(&SendQueue, Message) -> Result<()> {
    let mut reader = FrameAssembler::default();
    move |_, message| {
        let Message::Text(text) = message else {
            ensure!(variant != Variant::Base64, "audio came as a binary message");
            return each(reader.push_binary(&message.into_data()));
        };
        let mut outcomes = Vec::new();
        reader.push_text(&text, None, |packet| outcomes.extend(each(adapt(variant, packet)).err()));
        outcomes.pop().map_or(Ok(()), Err)
    }
}

/// Modifies a received frame, so that the endpoint behaves as the variant needs.
fn adapt(variant: Variant, mut packet: InboundFrame<'_>) -> InboundFrame<'_> {
    match (variant, &mut packet.body) {
        (Variant::Base64, Body::Control(Control::Hello(hello))) => hello.binary_frames = false,
        // The frames are already in flight. Retransmissions would hide a gateway that dropped the first.
        (Variant::Reversed(_), Body::Control(request @ Control::Replay(..))) => *request = Control::Pong("{}".into()),
        _ => {}
    }
    packet
}

/// The conversation for which the gateway opens a session with this `HAI`.
fn get_conversation(packet: &InboundFrame<'_>) -> Result<usize> {
    let Body::Control(Control::Hello(hello)) = &packet.body else { bail!("a frame in an unknown session") };
    Ok(hello.capabilities().conversation.context("no conversation")?.name.parse()?)
}
