//! Random traffic under random faults, checked against the invariants. `HAIP_SIMULATION_SEEDS` sets how many seeds run.

use super::harness::{PeerId, Simulation};
use super::invariants::{assert_each_run_ends_once, assert_none_lost, assert_once_in_order};
use super::node::BUILT_IN_AGENT;
use crate::conversation::ConversationLimits;
use crate::wire::{Frame, Kind};
use rand::RngExt;
use rand::seq::IndexedRandom;
use std::time::Duration;

const DEFAULT_SEED_COUNT: u64 = 12;
const STEP_COUNT: usize = 150;

struct RandomWalk {
    simulation: Simulation,
    /// It sends nothing, so it must receive everything.
    observer: PeerId,
    clients: [PeerId; 2],
    worker: Option<PeerId>,
    run_ids: Vec<String>,
}

impl RandomWalk {
    fn new(agent: &str, seed: u64) -> Self {
        // A short replay window makes checkpoints frequent. No peer is offline for as long as the grace.
        let (replay_window, agent_grace) = (Duration::from_secs(1), Duration::from_mins(5));
        let limits = ConversationLimits { replay_window, agent_grace, ..ConversationLimits::default() };
        let mut simulation = Simulation::with_options(agent, seed, limits);
        let (observer, clients) = (simulation.add_client(0), [simulation.add_client(0), simulation.add_client(1)]);
        let worker = (agent != BUILT_IN_AGENT).then(|| simulation.add_worker(1));
        simulation.store_mut().failure_probability = 0.1;
        Self { simulation, observer, clients, worker, run_ids: Vec::new() }
    }

    fn peers(&self) -> Vec<PeerId> {
        self.clients.into_iter().chain([self.observer]).chain(self.worker).collect()
    }

    fn step(&mut self) {
        let (peers, simulation) = (self.peers(), &mut self.simulation);
        let rng = simulation.rng();
        let (peer, client) = (*peers.choose(rng).unwrap(), *self.clients.choose(rng).unwrap());
        let (node, delay) = (rng.random_range(0..2), Duration::from_millis(rng.random_range(0..400)));
        let text = "word".repeat(*[1, 10, 2000].choose(rng).unwrap());
        let recent_run = self.run_ids[self.run_ids.len().saturating_sub(3)..].choose(rng).cloned();
        let choice = rng.random_range(0..100);
        let worker_run = recent_run.as_deref().filter(|run_id| {
            let is_in_run = |frame: &Frame<'_>| frame.run_id.as_deref() == Some(run_id);
            self.worker.is_some_and(|worker| simulation[worker].received.iter().any(is_in_run))
        });
        match (choice, self.worker, recent_run.as_deref(), worker_run) {
            (0..15, ..) => _ = simulation.send_message(client, &text, None),
            (15..25, ..) => {
                let run_id = format!("run-{}", self.run_ids.len());
                simulation.send(client, Frame::run_started(&run_id)).send_message(client, &text, Some(&run_id));
                self.run_ids.push(run_id);
            }
            (25..31, _, Some(run_id), _) => _ = simulation.send(client, Frame::run_cancel(run_id, None)),
            (31..41, Some(worker), _, Some(run_id)) => _ = simulation.send_message(worker, &text, Some(run_id)),
            (41..49, Some(worker), _, Some(run_id)) => _ = simulation.send(worker, Frame::run_finished(run_id, "OK")),
            (49..59, Some(worker), ..) => _ = simulation.send_message(worker, &text, None),
            (59..63, ..) => _ = simulation.drop_connection(peer),
            (63..78, ..) => _ = simulation.reconnect(peer, node),
            (78..81, ..) => _ = simulation.restart_node(node),
            (81..83, ..) => _ = simulation.restart_store(delay),
            (83..87, ..) => simulation.store_mut().max_latency = delay / 4,
            (87..89, ..) => simulation.store_mut().max_latency = Duration::ZERO,
            (89..92, ..) => simulation.assert_replicas_match_store(),
            _ => _ = simulation.advance_time(delay * 4),
        }
        simulation.advance_time(delay / 16);
    }

    /// Ends the faults and the open runs, and checks what each peer has received.
    fn finish(mut self) -> usize {
        let (peers, simulation) = (self.peers(), &mut self.simulation);
        simulation.store_mut().failure_probability = 0.0;
        peers.iter().for_each(|peer| _ = simulation.reconnect(*peer, 0));
        simulation.advance_time(Duration::from_secs(30));
        self.run_ids.iter().for_each(|run_id| _ = simulation.send(self.clients[0], Frame::run_cancel(run_id, None)));
        simulation.advance_time(Duration::from_secs(30)).assert_replicas_match_store();
        for (&sender, &receiver) in peers.iter().flat_map(|sender| peers.iter().map(move |receiver| (sender, receiver)))
        {
            assert!(simulation[receiver].has_session(), "{:?}", simulation[receiver].errors);
            assert_once_in_order(&simulation[sender], &simulation[receiver]);
            if sender != receiver {
                assert_none_lost(&simulation[sender], &simulation[receiver]);
            }
        }
        let observed = &simulation[self.observer].received;
        assert!(observed.iter().any(|frame| frame.kind == Kind::MessagePart));
        assert_each_run_ends_once(observed)
    }
}

fn run_seeds(agent: &str) {
    let seed_count = std::env::var("HAIP_SIMULATION_SEEDS").map_or(DEFAULT_SEED_COUNT, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        println!("seed {seed}");
        let mut walk = RandomWalk::new(agent, seed);
        (0..STEP_COUNT).for_each(|_| walk.step());
        assert!(walk.finish() > 0, "seed {seed} started no run");
    }
}

#[test]
fn invariants_hold_with_a_worker() {
    run_seeds("bot");
}

#[test]
fn invariants_hold_with_a_built_in_agent() {
    run_seeds(BUILT_IN_AGENT);
}
