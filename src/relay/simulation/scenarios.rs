//! Timeouts and failures, one scenario each, under the default limits.

use super::harness::{PeerId, Simulation};
use super::node::BUILT_IN_AGENT;
use crate::conversation::ConversationLimits;
use crate::wire::{Channel, Frame};
use std::time::Duration;

/// More than the network latency and the timer resolution, and less than any limit.
const MARGIN: Duration = Duration::from_millis(200);

/// A client on node 0, and a worker on node 1.
fn start_with_worker() -> (Simulation, PeerId, PeerId) {
    let mut simulation = Simulation::new("bot");
    let (client, worker) = (simulation.add_client(0), simulation.add_worker(1));
    assert!(simulation[worker].has_session());
    (simulation, client, worker)
}

#[test]
fn a_resume_on_another_node_delivers_the_frames_sent_during_the_disconnect() {
    let (mut simulation, client, worker) = start_with_worker();
    simulation.send_message(worker, "one ", None).run_until_idle();
    simulation.send_message(worker, "two", None).drop_connection(client).advance_time(Duration::from_secs(60));
    simulation.reconnect(client, 1).run_until_idle();
    assert_eq!(simulation[client].received_text(), "one two");
}

#[test]
fn a_disconnected_client_receives_unsent_frames_older_than_the_replay_window() {
    let (mut simulation, client, worker) = start_with_worker();
    simulation.drop_connection(client).run_until_idle();
    let texts: Vec<String> = (0..500).map(|number| format!("{number} ")).collect();
    texts.iter().for_each(|text| _ = simulation.send_message(worker, text, None));
    simulation.advance_time(2 * ConversationLimits::default().replay_window);
    simulation.reconnect(client, 0).advance_time(Duration::from_secs(10));
    assert_eq!(simulation[client].received_text(), texts.concat());
}

#[test]
fn a_session_expires_one_session_ttl_after_its_connection_closes() {
    let (mut simulation, client, worker) = start_with_worker();
    let session_ttl = ConversationLimits::default().session_ttl;
    simulation.send_message(client, "kept", None).advance_time(2 * session_ttl);
    simulation.drop_connection(client).advance_time(session_ttl - MARGIN);
    assert!(simulation[worker].errors.is_empty());
    simulation.advance_time(2 * MARGIN);
    assert_eq!(simulation[worker].error_codes(), ["SESSION_ENDED"]);
    simulation.reconnect(client, 0).run_until_idle();
    assert_eq!(simulation[client].error_codes(), ["RESUME_FAILED"]);
    let new_client = simulation.add_client(1);
    assert_eq!(simulation[new_client].received_text(), "kept");
}

#[test]
fn a_disconnect_never_cancels_a_run_even_once_the_session_has_expired() {
    let (mut simulation, client, worker) = start_with_worker();
    simulation.send(client, Frame::run_started("run")).send_message(client, "prompt", Some("run")).run_until_idle();
    simulation.drop_connection(client).advance_time(2 * ConversationLimits::default().session_ttl);
    simulation
        .send_message(worker, "done", Some("run"))
        .send(worker, Frame::run_finished("run", "OK"))
        .run_until_idle();
    assert_eq!(simulation[worker].received_types(), ["RUN_STARTED", "MESSAGE_START", "MESSAGE_PART", "MESSAGE_END"]);
    assert_eq!(simulation[worker].error_codes(), ["SESSION_ENDED"]);
    let new_client = simulation.add_client(0);
    assert_eq!(simulation[new_client].received_text(), "promptdone");
    assert!(simulation[new_client].received.last().unwrap().payload().contains(r#""status":"OK""#));
}

#[test]
fn after_the_agent_grace_period_a_run_ends_and_a_message_outside_a_run_gets_an_error() {
    let (mut simulation, grace) = (Simulation::new("absent"), ConversationLimits::default().agent_grace);
    let client = simulation.add_client(0);
    simulation.advance_time(2 * grace).send(client, Frame::run_started("run"));
    simulation.send_message(client, "in a run", Some("run")).advance_time(grace - MARGIN);
    assert!(simulation[client].received.is_empty());
    simulation.advance_time(2 * MARGIN);
    assert_eq!(simulation[client].received_types(), ["RUN_ERROR"]);
    assert!(simulation[client].received[0].payload().contains("AGENT_LOST"));
    simulation.send_message(client, "outside a run", None).advance_time(grace - MARGIN);
    assert!(simulation[client].errors.is_empty());
    simulation.advance_time(10 * grace);
    assert_eq!(simulation[client].error_codes(), ["AGENT_LOST"]);
}

#[test]
fn a_lost_worker_is_replaced_after_the_grace_period_and_its_run_ends_once() {
    let (mut simulation, client, worker) = start_with_worker();
    let standby = simulation.add_worker(0);
    simulation.send(worker, Frame::run_started("run"));
    simulation.send(worker, Frame::message_start(Channel::AGENT, "open").in_run(Some("run"))).run_until_idle();
    simulation.drop_connection(worker).advance_time(ConversationLimits::default().agent_grace - MARGIN);
    assert!(!simulation[standby].has_session());
    simulation.run_until_idle();
    assert!(simulation[standby].has_session());
    assert_ne!(simulation[standby].session_id(), simulation[worker].session_id());
    simulation.reconnect(worker, 1).send(worker, Frame::run_finished("run", "OK")).run_until_idle();
    assert_eq!(simulation[worker].error_codes(), ["RESUME_FAILED"]);
    assert_eq!(simulation[client].received_types(), ["RUN_STARTED", "MESSAGE_START", "MESSAGE_END", "RUN_ERROR"]);
}

#[test]
fn an_idle_conversation_leaves_memory_and_expires_one_retention_period_after_its_last_frame() {
    let (mut simulation, retention) = (Simulation::new(BUILT_IN_AGENT), ConversationLimits::default().retention);
    let client = simulation.add_client(0);
    simulation.advance_time(Duration::from_hours(1)).send_message(client, "hello", None).advance_time(MARGIN);
    assert_eq!(simulation[client].received_text(), "hello");
    simulation.drop_connection(client).advance_time(retention - 2 * MARGIN);
    assert!(!simulation.is_live(0) && simulation.read_stored_conversation().exists());
    assert!(!simulation.advance_time(2 * MARGIN).read_stored_conversation().exists());
}

#[test]
fn a_corrupt_conversation_ends_a_workers_session_and_leaves_its_connection_open() {
    let (mut simulation, _, worker) = start_with_worker();
    simulation.corrupt_stream().run_until_idle();
    assert_eq!((simulation[worker].error_codes(), simulation[worker].close_count), (vec!["RESUME_FAILED"], 0));
}

#[test]
fn a_store_restart_closes_connections_and_their_sessions_resume_with_nothing_lost() {
    let (mut simulation, client, worker) = start_with_worker();
    simulation.store_mut().max_latency = Duration::from_millis(100);
    simulation.send_message(worker, "in transit", None).advance_time(Duration::from_millis(25));
    simulation.restart_store(Duration::from_secs(2)).advance_time(Duration::from_secs(5));
    assert!(simulation[client].close_count > 0 && simulation[worker].close_count > 0);
    assert_eq!(simulation[client].received_text(), "in transit");
}

#[test]
fn a_built_in_agent_starts_its_own_run_while_clients_have_the_maximum_open() {
    let mut simulation = Simulation::new(BUILT_IN_AGENT);
    let client = simulation.add_client(0);
    for number in 0..ConversationLimits::default().max_runs {
        simulation.send(client, Frame::run_started(&format!("run-{number}")));
    }
    simulation.run_until_idle().send_message(client, "prompt", None).run_until_idle();
    let expected = ["RUN_STARTED", "MESSAGE_START", "MESSAGE_PART", "MESSAGE_END", "RUN_FINISHED"];
    assert_eq!(simulation[client].received_types(), expected);
}
