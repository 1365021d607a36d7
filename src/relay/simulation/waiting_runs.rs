//! The timeouts of runs whose client does not finish its prompt.

use super::harness::Simulation;
use crate::conversation::ConversationLimits;
use crate::wire::{Channel, Frame};
use std::time::Duration;

/// More than the network latency and the timer resolution, and less than any limit.
const MARGIN: Duration = Duration::from_millis(200);

/// Checks that the run in `frames` ends `timeout` after its client's session expires, and not before.
fn assert_ends_after_expiry(frames: Vec<Frame<'static>>, timeout: Duration) {
    let mut simulation = Simulation::new("bot");
    let (client, observer, worker) = (simulation.add_client(0), simulation.add_client(1), simulation.add_worker(1));
    for frame in frames {
        simulation.send(client, frame.in_run(Some("run")));
    }
    simulation.run_until_idle().drop_connection(client);
    simulation.advance_time(ConversationLimits::default().session_ttl + timeout - MARGIN);
    assert_eq!(simulation.read_stored_conversation().open_runs().count(), 1);
    simulation.advance_time(2 * MARGIN);
    assert!(simulation[observer].received.last().unwrap().payload().contains("CLIENT_LOST"));
    assert_eq!(simulation[worker].received_types().last(), Some(&"RUN_CANCEL"));
}

#[test]
fn a_run_with_a_partial_prompt_ends_after_the_resend_timeout() {
    let frames = vec![Frame::run_started("run"), Frame::message_start(Channel::USER, "prompt")];
    assert_ends_after_expiry(frames, Duration::from_secs(5));
}

#[test]
fn a_run_with_no_message_ends_after_the_agent_grace_period() {
    assert_ends_after_expiry(vec![Frame::run_started("run")], ConversationLimits::default().agent_grace);
}

#[test]
fn a_run_with_no_message_stays_open_once_the_agent_has_started_on_it() {
    let mut simulation = Simulation::new("bot");
    let (client, worker) = (simulation.add_client(0), simulation.add_worker(1));
    simulation.send(client, Frame::run_started("run")).run_until_idle();
    simulation.send_message(worker, "working", Some("run")).run_until_idle();
    simulation.drop_connection(client).advance_time(2 * ConversationLimits::default().session_ttl);
    assert_eq!(simulation.read_stored_conversation().open_runs().count(), 1);
}
