//! The fault decisions, with no socket.

use super::*;
use haip_gateway::testkit::Direction::{self, Down, Up};
use haip_gateway::testkit::chaos::{Action, Fault, FaultEvent, Judge, Socket, When, parse_scenario};
use haip_gateway::testkit::proxy::Verdict;
use haip_gateway::wire::{self, Timestamp};

struct Simulation {
    judge: Judge,
    socket: Socket,
    session: String,
    now: Timestamp,
}

impl Simulation {
    fn new(seed: u64, faults: Vec<Fault>) -> Self {
        Self { judge: Judge::new(seed, faults), socket: Socket::default(), session: new_id(), now: Timestamp(0) }
    }

    fn send_frame(&mut self, direction: Direction, seq: u64, kind: &str, overrides: Value) -> Verdict {
        let payload =
            json!({"message_id": "m", "text": "", "haip_version": "1.1.2", "accept_major": [1], "accept_events": []});
        let mut frame =
            json!({"id": new_id(), "session": self.session, "seq": seq, "ts": 0, "channel": "USER", "type": kind});
        (frame["ack"], frame["payload"]) = (overrides["ack"].clone(), merge_json(payload, &overrides));
        self.judge.decide(&mut self.socket, direction, &wire::parse(&frame.to_string(), None), self.now)
    }

    /// A `HAI`, then parts.
    fn send_stream(&mut self, direction: Direction, count: u64) -> Vec<Verdict> {
        let kind = |seq| if seq == 1 { "HAI" } else { "MESSAGE_PART" };
        (1..=count).map(|seq| self.send_frame(direction, seq, kind(seq), json!({}))).collect()
    }

    fn take_event_lines(&mut self) -> Vec<String> {
        self.judge.take_events().iter().map(FaultEvent::to_string).collect()
    }
}

fn affected_frames(verdicts: &[Verdict], is_affected: fn(&Verdict) -> bool) -> Vec<usize> {
    (1..).zip(verdicts).filter(|(_, verdict)| is_affected(verdict)).map(|(number, _)| number).collect()
}

#[test]
fn faults_depend_only_on_the_seed_and_match_their_probability() {
    let faults =
        || [Action::Drop, Action::Duplicate, Action::Reorder].map(|a| Fault::new(a, When::Probability(0.05))).to_vec();
    let first = Simulation::new(1, faults()).send_stream(Down, 4000);
    let mut later = Simulation { now: Timestamp(99_999), ..Simulation::new(1, faults()) };
    assert_ne!(later.send_stream(Up, 4000), first);
    assert_eq!(later.send_stream(Down, 4000), first, "other ids, times and traffic the other way change nothing");
    assert_ne!(Simulation::new(2, faults()).send_stream(Down, 4000), first);
    for count in [
        affected_frames(&first, |v| v.drop),
        affected_frames(&first, |v| v.duplicate),
        affected_frames(&first, |v| v.reorder),
    ]
    .map(|s| s.len())
    {
        assert!((150..250).contains(&count), "{count}");
    }
}

#[test]
fn each_opening_hai_is_exempt_and_a_fault_applies_only_in_its_direction() {
    let mut simulation =
        Simulation::new(0, vec![Fault { direction: Some(Down), ..Fault::new(Action::Drop, When::Probability(1.0)) }]);
    assert_eq!(affected_frames(&simulation.send_stream(Up, 3), |v| v.drop), [0; 0]);
    assert_eq!(affected_frames(&simulation.send_stream(Down, 3), |v| v.drop), [2, 3]);
    simulation.session = new_id();
    assert_eq!(
        affected_frames(&simulation.send_stream(Down, 3), |v| v.drop),
        [2, 3],
        "another session on a worker's socket"
    );
    simulation.socket = Socket::default();
    assert!(!simulation.send_frame(Down, 4, "HAI", json!({})).drop, "a resume");
    assert!(simulation.send_frame(Down, 4, "HAI", json!({})).drop, "a replayed HAI opens nothing");
}

#[test]
fn cut_every_counts_frames_per_socket() {
    let mut simulation = Simulation::new(0, vec![Fault::new(Action::Cut, When::After(3.try_into().unwrap()))]);
    assert_eq!(affected_frames(&simulation.send_stream(Down, 3), |v| v.cut), [0; 0]);
    simulation.socket = Socket::default();
    assert_eq!(affected_frames(&simulation.send_stream(Down, 5), |v| v.cut), [5]);
}

#[test]
fn a_scenario_affects_exactly_the_frames_that_it_names() {
    let text = "\u{feff}[[fault]]\r\naction = 'drop'\r\ndirection = 'down'\r\nnth = 5\r\n\r\n\
        [[fault]]\naction = 'cut'\ndirection = 'down'\nacks = 'MESSAGE_END'\n\
        [[fault]]\naction = 'duplicate'\ndirection = 'up'\ntype = 'HAI'\n";
    let mut simulation = Simulation::new(0, parse_scenario(text).unwrap());
    assert_eq!(affected_frames(&simulation.send_stream(Up, 8), |v| *v != Verdict::default()), [1]);
    assert_eq!(affected_frames(&simulation.send_stream(Down, 12), |v| *v != Verdict::default()), [5]);
    simulation.send_frame(Up, 9, "MESSAGE_END", json!({}));
    let cuts = [8, 9, 9].map(|ack| simulation.send_frame(Down, 13, "PING", json!({"ack": ack})).cut);
    assert_eq!(cuts, [false, true, false]);
}

#[test]
fn a_scenario_error_has_its_line_number() {
    for (fault, error) in [
        ("action = 'melt'\nnth = 1", "line 6: unknown variant `melt`"),
        ("action = 'drop'\nframe = 1", "line 7: unknown field `frame`"),
        ("action = 'drop'\nnth = 0", "line 7: invalid value"),
        ("action = 'drop'", "line 5: the fault names no frame"),
        ("action = 'drop'\ntype = 'hai'", "line 5: unknown frame type \"hai\""),
        ("action = 'delay'\nnth = 2", "line 5: a delay needs `for`"),
    ] {
        let seen = parse_scenario(&format!("[[fault]]\naction = 'cut'\nnth = 3\n\n[[fault]]\n{fault}"))
            .unwrap_err()
            .to_string();
        assert!(seen.starts_with(error), "{seen}");
    }
}

#[test]
fn each_loss_is_reported_as_recovered_or_never_requested() {
    let drop =
        |nth: u64| Fault { direction: Some(Down), ..Fault::new(Action::Drop, When::Nth(nth.try_into().unwrap())) };
    let mut simulation = Simulation::new(0, vec![drop(2), drop(4)]);
    simulation.send_stream(Up, 1);
    simulation.send_stream(Down, 5);
    assert_eq!(simulation.take_event_lines().len(), 2);
    simulation.now = Timestamp(40);
    simulation.send_frame(Up, 2, "REPLAY_REQUEST", json!({"from_seq": "2", "to_seq": "2"}));
    simulation.send_frame(Down, 2, "MESSAGE_PART", json!({}));
    simulation.judge.check_timeouts(Timestamp(1000));
    assert_eq!(simulation.take_event_lines(), ["session 1 down recovered frame 2 (MESSAGE_PART) by a replay, in 40ms"]);

    simulation.judge.check_timeouts(Timestamp(5000));
    simulation.judge.check_timeouts(Timestamp(6000));
    assert_eq!(
        simulation.take_event_lines(),
        ["session 1 down lost frame 4 (MESSAGE_PART), and the peer NEVER ASKED for it"]
    );
    assert_eq!(simulation.judge.stats()[1].never_requested, 1);

    simulation.socket = Socket::default();
    simulation.send_frame(Up, 3, "HAI", json!({"last_rx_seq": "3"}));
    simulation.send_frame(Down, 6, "HAI", json!({}));
    simulation.send_frame(Down, 4, "MESSAGE_PART", json!({}));
    let recovered = "session 1 down recovered frame 4 (MESSAGE_PART) by a resume, in 40ms";
    assert_eq!(simulation.take_event_lines(), ["session 1 resumed after frame 3", recovered]);
    let [_, down] = simulation.judge.stats();
    assert_eq!((down.lost, down.recovered, down.never_requested), (2, 2, 0));
}

#[test]
fn a_peer_need_not_request_frames_delivered_before_a_disconnect() {
    let drop =
        |nth: u64| Fault { direction: Some(Down), ..Fault::new(Action::Drop, When::Nth(nth.try_into().unwrap())) };
    let mut simulation = Simulation::new(0, vec![drop(2), drop(6)]);
    simulation.send_stream(Up, 1);
    simulation.send_stream(Down, 4);
    simulation.socket = Socket::default();
    simulation.send_frame(Up, 2, "HAI", json!({"last_rx_seq": "1"}));
    simulation.send_frame(Down, 5, "HAI", json!({}));
    assert_eq!(
        [2, 3, 4].map(|seq| simulation.send_frame(Down, seq, "MESSAGE_PART", json!({})).drop),
        [false, true, false]
    );
    simulation.judge.check_timeouts(Timestamp(60_000));
    assert!(simulation.take_event_lines().iter().all(|event| !event.contains("NEVER")));
    assert_eq!(simulation.judge.stats()[1].never_requested, 0);
}

#[test]
fn a_lost_control_frame_is_unrecovered_only_if_it_blocks_data_or_times_out() {
    for (next_kind, elapsed_ms, expected) in [("PONG", 1000, 0), ("PONG", 3000, 1), ("MESSAGE_PART", 1000, 1)] {
        let mut simulation = Simulation::new(0, vec![Fault::new(Action::Drop, When::Nth(2.try_into().unwrap()))]);
        for (seq, kind) in [(1, "HAI"), (2, "PONG"), (3, next_kind)] {
            simulation.send_frame(Down, seq, kind, json!({}));
        }
        simulation.judge.check_timeouts(Timestamp(elapsed_ms));
        assert_eq!(simulation.judge.stats()[1].unrecovered, expected, "{next_kind} after {elapsed_ms} ms");
    }
}
