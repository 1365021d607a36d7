//! Selects the faults for each frame. No I/O and no clock.

use super::fault::{FrameInfo, MatchState};
use super::losses::LossTracker;
use super::{Action, Fault, FaultEvent, FaultStats, FrameLocation, Recovery, When};
use crate::testkit::Direction;
use crate::testkit::parcel::get_kind;
use crate::testkit::proxy::Verdict;
use crate::wire::{Body, Control, InboundFrame, Seq, Timestamp};
use std::collections::HashMap;

/// Past this many sessions, the least recently active half is evicted.
const MAX_SESSIONS: usize = 50_000;

/// Applies faults to frames.
///
/// A probabilistic fault depends only on the seed, the session's number, the direction and the frame's index in that
/// direction. It is independent of time, of ids, and of how sessions and directions interleave.
#[derive(Debug)]
pub struct Judge {
    seed: u64,
    faults: Vec<Fault>,
    sessions: HashMap<String, Session>,
    session_count: u64,
    socket_count: u64,
    stats: [FaultStats; 2],
    events: Vec<FaultEvent>,
}

/// A [`Judge`]'s state for one socket. Use the default for each new socket.
#[derive(Debug, Default)]
pub struct Socket {
    number: u64,
    /// For each fault, how many frames have passed since it was last injected.
    passed_count: Vec<u64>,
}

#[derive(Debug)]
struct Session {
    number: u64,
    active_at: Timestamp,
    match_state: Vec<MatchState>,
    directions: [DirectionState; 2],
}

/// One direction of a session.
#[derive(Debug, Default)]
struct DirectionState {
    frames: u64,
    newest_socket: u64,
    losses: LossTracker,
}

impl Judge {
    /// Creates a judge with no sessions.
    pub fn new(seed: u64, faults: Vec<Fault>) -> Self {
        let (sessions, stats, events) = Default::default();
        Self { seed, faults, sessions, session_count: 0, socket_count: 0, stats, events }
    }

    /// Returns the verdict for `packet`. `now` is used only for events and statistics.
    pub fn decide(
        &mut self,
        socket: &mut Socket,
        direction: Direction,
        packet: &InboundFrame<'_>,
        now: Timestamp,
    ) -> Verdict {
        if socket.number == 0 {
            self.socket_count += 1;
            *socket = Socket { number: self.socket_count, passed_count: vec![0; self.faults.len()] };
        }
        self.ensure_session(&packet.session, now);
        let session = self.sessions.get_mut(&*packet.session).expect("ensure_session inserted it");
        let frame = session.record_frame(socket.number, direction, packet, now);
        let location = FrameLocation { session: session.number, direction, seq: frame.seq, kind: frame.kind };
        let direction_stats = &mut self.stats[direction as usize];
        direction_stats.frames += 1;

        let mut verdict = Verdict::default();
        for (index, fault) in self.faults.iter().enumerate() {
            let sample = random_fraction([self.seed, session.number, direction as u64, frame.position, index as u64]);
            let should_inject =
                fault.should_inject(&frame, &mut session.match_state[index], &mut socket.passed_count[index], sample);
            let is_redundant =
                verdict.drop && matches!(fault.action, Action::Drop | Action::Duplicate | Action::Reorder);
            if should_inject && !is_redundant {
                fault.apply(&mut verdict);
                count_fault(direction_stats, fault.action);
                // A delay of every frame is constant latency, and is not reported as an event.
                if !matches!((fault.action, fault.when), (Action::Delay(_), When::Probability(1.0))) {
                    self.events.push(FaultEvent::Injected(location, fault.action));
                }
            }
        }

        if let Body::Control(control) = &packet.body {
            self.events.extend(session.observe_control(&frame, control, &mut self.stats));
        }
        let (losses, direction_stats) =
            (&mut session.directions[direction as usize].losses, &mut self.stats[direction as usize]);
        let Some(seq) = frame.seq else { return verdict };
        if verdict.drop || verdict.cut {
            direction_stats.lost += u64::from(losses.record_loss(seq, frame.kind, now));
        } else if let Some(loss) = losses.record_delivery(seq, frame.kind, now) {
            direction_stats.recovered += 1;
            self.events.push(FaultEvent::Recovered(location, loss.recovery, loss.at.duration_until(now)));
        }
        verdict
    }

    fn ensure_session(&mut self, id: &str, now: Timestamp) {
        if self.sessions.contains_key(id) {
            return;
        }
        if self.sessions.len() >= MAX_SESSIONS {
            let mut activity: Vec<_> =
                self.sessions.values().map(|session| (session.active_at, session.number)).collect();
            let (_, &mut median, _) = activity.select_nth_unstable(MAX_SESSIONS / 2);
            for (_, evicted) in self.sessions.extract_if(|_, session| (session.active_at, session.number) < median) {
                evicted.add_open_losses(&mut self.stats);
            }
        }
        self.session_count += 1;
        let match_state = vec![MatchState::default(); self.faults.len()];
        let session =
            Session { number: self.session_count, active_at: now, match_state, directions: Default::default() };
        self.sessions.insert(id.into(), session);
    }

    /// Emits an event for each gap that its receiver has not requested within 3 s.
    pub fn check_timeouts(&mut self, now: Timestamp) {
        for session in self.sessions.values_mut() {
            for (direction, state) in Direction::BOTH.into_iter().zip(&mut session.directions) {
                if let Some((seq, loss)) = state.losses.poll_overdue(now) {
                    let location =
                        FrameLocation { session: session.number, direction, seq: Some(seq), kind: loss.kind };
                    self.events.push(FaultEvent::NeverRequested(location));
                }
            }
        }
    }

    /// Removes all faults. Losses are still tracked.
    pub fn clear_faults(&mut self) {
        self.faults.clear();
    }

    /// Whether lost frames are unrecovered, and none is overdue yet.
    pub fn is_recovery_pending(&self) -> bool {
        let mut directions = self.sessions.values().flat_map(|session| &session.directions);
        self.stats().iter().any(|stats| stats.unrecovered > 0)
            && !directions.any(|state| state.losses.has_overdue_loss())
    }

    /// Returns the events since the last call.
    pub fn take_events(&mut self) -> Vec<FaultEvent> {
        std::mem::take(&mut self.events)
    }

    /// The statistics so far: up, then down.
    pub fn stats(&self) -> [FaultStats; 2] {
        let mut stats = self.stats;
        self.sessions.values().for_each(|session| session.add_open_losses(&mut stats));
        stats
    }
}

impl Session {
    fn record_frame(
        &mut self,
        socket: u64,
        direction: Direction,
        packet: &InboundFrame<'_>,
        now: Timestamp,
    ) -> FrameInfo {
        let state = &mut self.directions[direction as usize];
        let (is_opening, position) = (socket > state.newest_socket, state.frames);
        (state.newest_socket, state.frames, self.active_at) = (state.newest_socket.max(socket), position + 1, now);
        FrameInfo { direction, kind: get_kind(packet), seq: packet.seq, ack: packet.ack, is_opening, position }
    }

    /// A request counts as made even if it is then lost.
    fn observe_control(
        &mut self,
        frame: &FrameInfo,
        control: &Control,
        stats: &mut [FaultStats; 2],
    ) -> Option<FaultEvent> {
        let (own, other) = (frame.direction as usize, frame.direction.reverse() as usize);
        match control {
            Control::Replay(from, to) => self.directions[other].losses.record_request(*from, *to, Recovery::Replay),
            Control::Hello(hello) if frame.is_opening => {
                if frame.seq == Some(Seq(1)) {
                    std::mem::take(&mut self.directions[own].losses).add_open_losses(&mut stats[own]);
                }
                let last_rx = hello.last_rx?;
                self.directions[other].losses.resume(last_rx);
                return (frame.direction == Direction::Up && frame.position > 0)
                    .then_some(FaultEvent::Resumed(self.number, last_rx));
            }
            _ => {}
        }
        None
    }

    fn add_open_losses(&self, stats: &mut [FaultStats; 2]) {
        for (direction_stats, state) in stats.iter_mut().zip(&self.directions) {
            state.losses.add_open_losses(direction_stats);
        }
    }
}

fn count_fault(direction_stats: &mut FaultStats, action: Action) {
    match action {
        Action::Drop => direction_stats.dropped += 1,
        Action::Duplicate => direction_stats.duplicated += 1,
        Action::Reorder => direction_stats.reordered += 1,
        Action::Cut => direction_stats.cuts += 1,
        Action::Stall(_) => direction_stats.stalls += 1,
        Action::Delay(_) => {}
    }
}

/// A value in `0.0..1.0`. It is a hash because a random generator's output may change between library versions.
fn random_fraction(inputs: [u64; 5]) -> f64 {
    (xxhash_rust::xxh3::xxh3_64(inputs.map(u64::to_le_bytes).as_flattened()) >> 11) as f64 / (1u64 << 53) as f64
}
