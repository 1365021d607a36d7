//! A client's `Endpoint` against the gateway's `Link` under frame loss and disconnects, in simulated time.
//!
//! The network is that of `haip chaos`: its buffers are deep, so a response queues behind earlier frames.

use haip_gateway::internal::link::{Endpoint, Event, FrameSink, Link, Policy, Transmit};
use haip_gateway::wire::{self, Capabilities, Channel, Channels, Control, Credit, Fault, Frame, Hello, Timestamp};
use haip_gateway::wire::{FrameAssembler, InboundFrame, PeerRole, Seq, SessionHeader};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

const FRAME_COUNT: usize = 10_000;
const FAULT_PROBABILITY: f64 = 0.05;
const START: Timestamp = Timestamp(1_700_000_000_000);
const RECONNECT_DELAY: Duration = Duration::from_millis(70);
const FRAMES_PER_MILLI: usize = 20;
const BUFFERED_FRAMES: usize = 2000;

/// The frames of one side: one in ten is text.
fn build_frames(text: Channel, audio: Channel) -> impl Iterator<Item = Frame<'static>> {
    (0..FRAME_COUNT).map(move |number| match number % 10 {
        0 => Frame::message_parts(text, "m", &number.to_string()).next().unwrap(),
        _ => Frame::audio_chunk(audio, "a", "audio/opus", number.to_string().into()),
    })
}

/// The indexes of the text frames and of the audio frames that one side received.
#[derive(Default)]
struct DeliveredFrames([Vec<usize>; 2]);

impl DeliveredFrames {
    fn count(&self) -> usize {
        self.0[0].len() + self.0[1].len()
    }
}

impl FrameSink for DeliveredFrames {
    fn unconsumed(&self, _: Channel) -> Credit {
        Credit::default()
    }

    fn oldest_retained(&self) -> Seq {
        Seq(1)
    }

    fn deliver(&mut self, _: Seq, frame: Frame<'_>, _: Credit) {
        let number = frame.audio.as_ref().map_or(frame.escaped_text(), |audio| str::from_utf8(&audio.bytes).unwrap());
        self.0[usize::from(frame.audio.is_some())].push(number.parse().unwrap());
    }

    fn handle_error(&mut self, fault: Fault) {
        panic!("{fault}");
    }
}

/// The relay's use of a link, without the store.
struct Gateway {
    policy: Arc<Policy>,
    link: Link,
    is_hello_pending: bool,
    unsent: VecDeque<Frame<'static>>,
    sent_log: Vec<Result<Frame<'static>, Control>>,
    delivered: DeliveredFrames,
}

impl Gateway {
    fn new() -> Self {
        let policy = Arc::new(Policy::Gateway { channels: Channels::default(), peer: PeerRole::Client });
        let link = Link::new(policy.clone(), Seq(0), Seq(0), START);
        let unsent = build_frames(Channel::AGENT, Channel::AUDIO_OUT).collect();
        Self {
            policy,
            link,
            is_hello_pending: true,
            unsent,
            sent_log: Vec::new(),
            delivered: DeliveredFrames::default(),
        }
    }

    fn open(&mut self, now: Timestamp) {
        self.link = Link::new(self.policy.clone(), self.link.received(), self.link.sent(), now);
        self.is_hello_pending = true;
    }

    /// The `seq` and `ack` of the next frame to go.
    fn poll_transmit(&mut self, now: Timestamp) -> Option<(Seq, Seq)> {
        let link = Some(&mut self.link).filter(|link| link.is_handshake_complete())?;
        link.set_stored(link.received());
        let (seq, ack) = link.next_seq_and_ack();
        let control = if std::mem::take(&mut self.is_hello_pending) {
            let flow_control = self.policy.initial_credit();
            let capabilities = Capabilities { binary_frames: true, flow_control, ..Capabilities::default() };
            Control::Hello(Box::new(Hello::new(&capabilities, (seq > Seq(1)).then(|| link.received()))))
        } else if let Some(control) = link.poll_control(now, link.received(), &self.delivered) {
            control
        } else if let Some((replay_seq, _)) = link.next_replay() {
            link.on_replayed(replay_seq, now);
            return Some((replay_seq, ack));
        } else {
            let frame = self.unsent.pop_front_if(|frame| link.can_send(frame.channel, now))?;
            link.on_data_sent(frame.channel, 4, now);
            self.sent_log.push(Ok(frame));
            return Some((seq, ack));
        };
        link.on_control_sent(&control, now);
        self.sent_log.push(Err(control));
        Some((seq, ack))
    }

    fn encode(&self, (seq, ack): (Seq, Seq)) -> Transmit {
        let (mut text, header, mut audio) = (Vec::new(), SessionHeader { session: "s", seq, ack }, None);
        match &self.sent_log[seq.0 as usize - 1] {
            Ok(frame) => audio = wire::write_frame(&mut text, header, frame, true).map(<[u8]>::to_vec),
            Err(control) => wire::write_control(&mut text, header, 0, START, control),
        }
        Transmit { text: String::from_utf8(text).unwrap(), audio }
    }
}

/// One direction of a socket.
struct LossyLink<T> {
    buffered: VecDeque<T>,
    delayed: Option<T>,
    has_opened: bool,
}

impl<T: Clone> LossyLink<T> {
    fn new() -> Self {
        Self { buffered: VecDeque::new(), delayed: None, has_opened: false }
    }

    /// Buffers `sent`, and returns the frames that arrive in this millisecond. Each one decrements `budget`.
    fn transfer_frames(&mut self, sent: impl Iterator<Item = T>, budget: &mut usize, random: &mut SmallRng) -> Vec<T> {
        let (count, mut arrivals) = (self.buffered.len().min(FRAMES_PER_MILLI).min(*budget), Vec::new());
        *budget -= count;
        for frame in self.buffered.drain(..count) {
            let can_fail = std::mem::replace(&mut self.has_opened, true);
            match [(); 3].map(|()| can_fail && random.random_bool(FAULT_PROBABILITY)) {
                [true, ..] => {}
                [_, true, _] if self.delayed.is_none() => self.delayed = Some(frame),
                [.., is_duplicated] => {
                    arrivals
                        .extend(std::iter::repeat_n(frame, 1 + usize::from(is_duplicated)).chain(self.delayed.take()));
                }
            }
        }
        arrivals.extend(self.delayed.take_if(|_| count == 0));
        self.buffered.extend(sent.take(BUFFERED_FRAMES - self.buffered.len()));
        arrivals
    }
}

fn parse_transmit(transmit: &Transmit, mut receive: impl FnMut(InboundFrame<'_>)) {
    let mut assembler = FrameAssembler::default();
    assembler.push_text(&transmit.text, None, &mut receive);
    transmit.audio.iter().for_each(|bytes| receive(assembler.push_binary(bytes)));
}

/// Transfers every frame both ways, disconnecting after each `frames_per_socket`. Returns the number of sockets.
fn run_loss_simulation(seed: u64, frames_per_socket: usize, timeout: Duration) -> usize {
    let (mut client, mut gateway) = (Endpoint::new("s".into(), Some(Credit::new(2048, 4 << 20))), Gateway::new());
    build_frames(Channel::USER, Channel::AUDIO_IN).for_each(|frame| _ = client.send(frame));
    let (mut random, mut delivered, mut now, mut sockets) =
        (SmallRng::seed_from_u64(seed), DeliveredFrames::default(), START, 0);
    while delivered.count() + gateway.delivered.count() < 2 * FRAME_COUNT {
        let (mut up, mut down, mut budget) = (LossyLink::new(), LossyLink::new(), frames_per_socket);
        (now, sockets) = (now + RECONNECT_DELAY, sockets + 1);
        client.open(now);
        gateway.open(now);
        while budget > 0 && delivered.count() + gateway.delivered.count() < 2 * FRAME_COUNT {
            now = now + Duration::from_millis(1);
            let progress = (gateway.delivered.count(), delivered.count());
            assert!(
                now < START + timeout,
                "{sockets} sockets of {frames_per_socket} frames carried {progress:?}, up and down"
            );
            let sent = std::iter::from_fn(|| client.poll_transmit(now).unwrap());
            for transmit in up.transfer_frames(sent, &mut budget, &mut random) {
                parse_transmit(&transmit, |inbound| {
                    gateway.link.receive(inbound, now, &mut gateway.delivered).unwrap()
                });
            }
            gateway.link.advance(now, &mut gateway.delivered).unwrap();
            for numbers in
                down.transfer_frames(std::iter::from_fn(|| gateway.poll_transmit(now)), &mut budget, &mut random)
            {
                parse_transmit(&gateway.encode(numbers), |inbound| client.receive(inbound, now).unwrap());
            }
            while let Some(event) = client.poll_event() {
                if let Event::Frame(seq, frame) = event {
                    delivered.deliver(seq, frame, Credit::default());
                }
            }
        }
        client.disconnect();
    }
    let expected = <[Vec<_>; 2]>::from((0..FRAME_COUNT).partition(|number| number % 10 == 0));
    assert!(delivered.0 == expected && gateway.delivered.0 == expected, "frames were lost, repeated or out of order");
    println!("a disconnect every {frames_per_socket} frames: {sockets} sockets, {:?}", START.duration_until(now));
    sockets
}

/// Without faults these frames would fill `2 * FRAME_COUNT / frames_per_socket` sockets. A socket that advanced only to
/// its first loss would carry about 20 frames each way.
#[test]
fn disconnects_about_one_window_apart_allow_steady_progress() {
    for frames_per_socket in [300, 1000, 4000] {
        let sockets = run_loss_simulation(1, frames_per_socket, Duration::from_secs(20));
        assert!(sockets * frames_per_socket <= 4 * 2 * FRAME_COUNT, "{sockets} sockets of {frames_per_socket} frames");
    }
}

/// Buffers frame 3 at a disconnect, reconnects with a `HAI` at each seq in `hellos`, then receives frames 2 and 4.
fn collect_delivered_seqs(hellos: &[Option<u64>]) -> Vec<u64> {
    let mut client = Endpoint::new("s".into(), None);
    let receive = |client: &mut Endpoint, seq, is_hello| {
        let (mut text, header) = (Vec::new(), SessionHeader { session: "s", seq: Seq(seq), ack: Seq(0) });
        if is_hello {
            let hello = Control::Hello(Box::new(Hello::new(&Capabilities::default(), None)));
            wire::write_control(&mut text, header, 0, START, &hello);
        } else {
            wire::write_frame(&mut text, header, &Frame::message_end(Channel::AGENT, "m"), true);
        }
        client.receive(wire::parse(str::from_utf8(&text).unwrap(), None), START).unwrap();
    };
    client.open(START);
    receive(&mut client, 1, true);
    receive(&mut client, 3, false);
    for hello in hellos {
        client.open(START);
        hello.iter().for_each(|seq| receive(&mut client, *seq, true));
    }
    [2, 4].into_iter().for_each(|seq| receive(&mut client, seq, false));
    let events = std::iter::from_fn(|| client.poll_event());
    events.filter_map(|event| if let Event::Frame(seq, _) = event { Some(seq.0) } else { None }).collect()
}

#[test]
fn retained_frame_replaces_its_lost_retransmission_unless_its_seq_may_be_reused() {
    assert_eq!(collect_delivered_seqs(&[Some(6)]), [2, 3, 4]);
    assert_eq!(collect_delivered_seqs(&[Some(3)]), [2, 4], "the gateway lost its record, and its HAI is frame 3");
    assert_eq!(collect_delivered_seqs(&[None, Some(6)]), [2], "the HAI that would have shown that never came");
}
