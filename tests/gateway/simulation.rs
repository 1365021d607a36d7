//! Two `Endpoint`s on a seeded, faulty network, in simulated time.
//!
//! `SIMULATION_SEEDS` raises the number of seeds. A failure names its seed, and `SIMULATION_SEED` runs only that.

use haip_gateway::internal::link::{Endpoint, Event, SendId, Transmit};
use haip_gateway::wire::{Channel, Credit, Fault, Frame, FrameAssembler, InboundFrame, Timestamp};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

const SEED_COUNT: u64 = 10_000;
const START: Timestamp = Timestamp(1_700_000_000_000);
const CHANNELS: [Channel; 3] = [Channel::USER, Channel::SYSTEM, Channel::AUDIO_IN];
/// An exchange that needs more steps is in a livelock.
const MAX_STEPS: usize = 200_000;

enum Action {
    Send(usize),
    Pause(usize, Channel, bool),
    /// The application stops or resumes polling events.
    SuspendReader(usize, bool),
    Disconnect,
    Open,
    /// A frame reaches this peer, unless the socket with this number has been disconnected.
    Arrive(usize, u32, Transmit),
}

struct SimulatedPeer {
    endpoint: Endpoint,
    /// On each channel, what was sent and has not been delivered.
    in_flight: [VecDeque<Frame<'static>>; 3],
    unacked: Vec<SendId>,
    is_reader_suspended: bool,
    /// Frames do not overtake each other unless that is the fault chosen.
    last_arrival: Timestamp,
}

struct Simulation {
    random: SmallRng,
    now: Timestamp,
    schedule: BTreeMap<(Timestamp, u64), Action>,
    scheduled: u64,
    peers: [SimulatedPeer; 2],
    socket: u32,
    is_open: bool,
    /// The probabilities that a frame is lost, duplicated or delayed.
    fault_probabilities: [f64; 3],
    faults_end_at: Timestamp,
    /// The last time that a frame was lost or late.
    faulted_at: Timestamp,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        // A few seeds are long enough to fill the window of frames in flight.
        let (frames, span) = if seed % 2000 == 1 { (2500, 20) } else { (random.random_range(1..12), 2500) };
        let peers = [(); 2].map(|()| {
            let tiny = Credit::new(random.random_range(1..4), random.random_range(1..600));
            let quota = [None, Some(Credit::new(2000, 1 << 20)), Some(tiny), Some(tiny)];
            let endpoint =
                Endpoint::new("s".into(), quota[random.random_range(..if frames > 99 { 2_usize } else { 4 })]);
            SimulatedPeer {
                endpoint,
                in_flight: Default::default(),
                unacked: Vec::new(),
                is_reader_suspended: false,
                last_arrival: START,
            }
        });
        let fault_probabilities = [(); 3].map(|()| [0.0, 0.05, 0.3][random.random_range(..3_usize)]);
        let faults_end_at = START + Duration::from_millis(random.random_range(500..6000));
        let (schedule, now, faulted_at) = (BTreeMap::new(), START, START);
        let mut simulation = Self {
            random,
            now,
            schedule,
            scheduled: 0,
            peers,
            socket: 0,
            is_open: false,
            fault_probabilities,
            faults_end_at,
            faulted_at,
        };
        simulation.schedule_action(now, Action::Open);
        for _ in 0..frames {
            let (at, side) = (simulation.random_time_after(now, span), simulation.random.random_range(..2_usize));
            simulation.schedule_action(at, Action::Send(side));
        }
        for _ in 0..simulation.random.random_range(0..4) {
            // A disruption is most likely to matter while frames are in flight.
            let from = simulation.random_time_after(now, span + 100);
            let (to, side) = (simulation.random_time_after(from, 1500), simulation.random.random_range(..2_usize));
            let channel = CHANNELS[simulation.random.random_range(..3_usize)];
            let actions = match simulation.random.random_range(0..3) {
                0 => [Action::Pause(side, channel, true), Action::Pause(side, channel, false)],
                1 => [Action::SuspendReader(side, true), Action::SuspendReader(side, false)],
                _ => [Action::Disconnect, Action::Open],
            };
            [from, to].into_iter().zip(actions).for_each(|(at, action)| simulation.schedule_action(at, action));
        }
        simulation
    }

    fn random_time_after(&mut self, from: Timestamp, millis: u64) -> Timestamp {
        from + Duration::from_millis(self.random.random_range(1..=millis))
    }

    fn schedule_action(&mut self, at: Timestamp, action: Action) {
        self.scheduled += 1;
        self.schedule.insert((at, self.scheduled), action);
    }

    /// Runs until no action is scheduled and neither peer has a deadline.
    fn run(mut self) {
        for _ in 0..MAX_STEPS {
            let scheduled = self.schedule.first_key_value().map(|((at, _), _)| *at);
            let Some(next) = self.peers.iter().filter_map(|peer| peer.endpoint.deadline()).chain(scheduled).min()
            else {
                for peer in &self.peers {
                    assert!(peer.in_flight.iter().all(VecDeque::is_empty), "deadlock: frames were never delivered");
                    assert!(peer.unacked.is_empty(), "deadlock: frames were never acknowledged");
                }
                return;
            };
            self.now = self.now.max(next);
            if let Some(entry) = self.schedule.first_entry().filter(|entry| entry.key().0 <= self.now) {
                let action = entry.remove();
                self.apply_action(action).unwrap_or_else(|fault| self.handle_fault(&fault));
            }
            (0..2).for_each(|side| self.drain_peer(side).unwrap_or_else(|fault| self.handle_fault(&fault)));
        }
        panic!("the peers are not idle after {MAX_STEPS} steps");
    }

    fn apply_action(&mut self, action: Action) -> Result<(), Fault> {
        match action {
            Action::Send(side) => {
                let (channel_index, size) = (self.random.random_range(..3_usize), self.random.random_range(1..300));
                let mut frame = match CHANNELS[channel_index] {
                    Channel::AUDIO_IN => {
                        Frame::audio_chunk(CHANNELS[channel_index], "m", "audio/pcm", vec![size as u8; size])
                    }
                    channel => Frame::message_parts(channel, "m", &size.to_string()).next().unwrap(),
                };
                frame.ts = self.now;
                let peer = &mut self.peers[side];
                peer.in_flight[channel_index].push_back(frame.clone());
                peer.unacked.push(peer.endpoint.send(frame));
            }
            Action::Pause(side, channel, is_paused) => self.peers[side].endpoint.set_paused(channel, is_paused),
            Action::SuspendReader(side, is_reader_suspended) => {
                self.peers[side].is_reader_suspended = is_reader_suspended
            }
            Action::Disconnect => {
                (self.socket, self.is_open) = (self.socket + 1, false);
                self.peers.iter_mut().for_each(|peer| peer.endpoint.disconnect());
            }
            Action::Open if self.is_open => {}
            Action::Open => {
                self.is_open = true;
                self.peers.iter_mut().for_each(|peer| peer.endpoint.open(self.now));
            }
            Action::Arrive(_, socket, _) if socket != self.socket => {}
            Action::Arrive(side, _, transmit) => {
                let (mut assembler, mut outcome) = (FrameAssembler::default(), Ok(()));
                let mut receive =
                    |inbound: InboundFrame<'_>| outcome = self.peers[side].endpoint.receive(inbound, self.now);
                assembler.push_text(&transmit.text, None, &mut receive);
                transmit.audio.iter().for_each(|bytes| receive(assembler.push_binary(bytes)));
                outcome?;
            }
        }
        Ok(())
    }

    /// Only the handshake and gap timeouts may end a socket, and only after an injected fault. Otherwise a reconnect
    /// would hide a deadlock.
    fn handle_fault(&mut self, fault: &Fault) {
        let has_cause = self.faulted_at > START && self.now <= self.faulted_at + Duration::from_secs(10);
        assert!(fault.message.ends_with("within 10 s") && has_cause, "{fault}");
        _ = self.apply_action(Action::Disconnect);
        self.schedule_action(self.now, Action::Open);
    }

    fn drain_peer(&mut self, side: usize) -> Result<(), Fault> {
        let [peer, other] = self.peers.get_disjoint_mut([side, 1 - side]).unwrap();
        while !peer.is_reader_suspended
            && let Some(event) = peer.endpoint.poll_event()
        {
            match event {
                Event::Frame(_, frame) => {
                    let channel_index = CHANNELS.iter().position(|channel| *channel == frame.channel).unwrap();
                    assert_eq!(Some(frame), other.in_flight[channel_index].pop_front(), "not once, or not in order");
                }
                Event::Acked(send_id) => drop(peer.unacked.swap_remove(
                    peer.unacked.iter().position(|unacked| *unacked == send_id).expect("acknowledged twice"),
                )),
                Event::Error(fault) => panic!("{fault}"),
                Event::Discarded(_) => panic!("no frame was marked as oversized"),
                Event::HandshakeComplete(_) | Event::HistoryEnd => {}
            }
        }
        while let Some(transmit) = self.peers[side].endpoint.poll_transmit(self.now)? {
            self.transfer_frame(1 - side, transmit);
        }
        Ok(())
    }

    fn transfer_frame(&mut self, to: usize, transmit: Transmit) {
        let [is_lost, is_duplicated, is_late] =
            self.fault_probabilities.map(|p| self.now < self.faults_end_at && self.random.random_bool(p));
        let mut at = self.random_time_after(self.now, 40).max(self.peers[to].last_arrival);
        self.peers[to].last_arrival = at;
        if is_lost || is_late {
            self.faulted_at = self.now + Duration::from_millis(1);
            at = self.random_time_after(at, 700);
        }
        if is_duplicated {
            let duplicate_at = self.random_time_after(at, 700);
            self.schedule_action(duplicate_at, Action::Arrive(to, self.socket, transmit.clone()));
        }
        if !is_lost {
            self.schedule_action(at, Action::Arrive(to, self.socket, transmit));
        }
    }
}

#[test]
fn every_frame_arrives_once_and_in_order_on_a_faulty_network() {
    let read_env = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let all = 0..SEED_COUNT.max(read_env("SIMULATION_SEEDS").unwrap_or(0));
    let seeds = read_env("SIMULATION_SEED").map_or(all, |seed| seed..seed + 1);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for shard in (0..threads).map(|first| seeds.clone().skip(first).step_by(threads)) {
            scope.spawn(|| {
                for seed in shard {
                    assert!(
                        std::panic::catch_unwind(|| Simulation::new(seed).run()).is_ok(),
                        "SIMULATION_SEED={seed} fails"
                    );
                }
            });
        }
    });
}
