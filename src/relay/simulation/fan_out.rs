//! The cost of a join in a conversation with many sessions.

use super::harness::Simulation;
use std::time::Duration;

const ATTACHED_COUNT: usize = 10;
/// Timers and syncs also cause passes over every session, at most once a millisecond, so the burst must be large.
const JOIN_COUNT: usize = 240;

#[test]
fn a_burst_of_joins_does_not_process_every_session_for_each_join() {
    for store_latency in [Duration::ZERO, Duration::from_millis(2)] {
        let mut simulation = Simulation::new("bot");
        simulation.store_mut().max_latency = store_latency;
        let clients: Vec<_> = (0..ATTACHED_COUNT).map(|_| simulation.add_client(0)).collect();
        let worker = simulation.add_worker(0);
        simulation.send_message(worker, "history", None).run_until_idle();
        let observer = simulation[clients[0]].connection.clone().unwrap();
        observer.state().transmit_count = 0;
        let joiners: Vec<_> = (0..JOIN_COUNT).map(|_| simulation.start_client(0)).collect();
        simulation.run_until_idle();
        let transmit_count = observer.state().transmit_count;
        assert!(transmit_count < JOIN_COUNT / 2, "{transmit_count} passes at a store latency of {store_latency:?}");

        simulation.send_message(worker, " and more", None).run_until_idle();
        for client in clients.into_iter().chain(joiners) {
            assert_eq!(simulation[client].received_text(), "history and more");
        }
    }
}
