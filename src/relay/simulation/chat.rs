//! Chat turns, edits and imports under faults, checked against a list of the turns that must remain.

use super::harness::{PeerId, Simulation};
use crate::conversation::ConversationLimits;
use crate::wire::{Channel, Extension, ExtensionSet, Frame, Kind};
use rand::RngExt;
use serde_json::{Value, json};
use std::time::Duration;

const CHAT: ExtensionSet = ExtensionSet::NONE.with(Extension::Chat);
/// Longer than a reconnect after any fault, and shorter than the agent's grace.
const RECOVERY_TIME: Duration = Duration::from_secs(5);

/// A run's id, and its text as a client with `chat` and one without it receive it.
struct Turn {
    run_id: String,
    chat_text: String,
    plain_text: String,
}

fn build_frame(channel: Channel, kind: Kind, payload: &Value, run_id: &str) -> Frame<'static> {
    Frame::new(channel, kind, payload).unwrap().in_run(Some(run_id))
}

fn inject_fault(simulation: &mut Simulation, peers: [PeerId; 2]) {
    let rng = simulation.rng();
    let (delay, node, choice) = (rng.random_range(0..80), rng.random_range(0..2), rng.random_range(0..6));
    simulation.advance_time(Duration::from_millis(delay));
    match choice {
        0 | 1 => simulation.reconnect(peers[choice], node),
        2 => simulation.restart_node(node),
        _ => &mut *simulation,
    };
    simulation.advance_time(RECOVERY_TIME);
}

fn run_seed(seed: u64, worker_extensions: ExtensionSet) {
    let mut simulation = Simulation::with_options("bot", seed, ConversationLimits::default());
    simulation.store_mut().max_latency = Duration::from_millis(seed % 3 * 10);
    let client = simulation.add_client_with_extensions(0, CHAT);
    let worker = simulation.add_worker_with_extensions(1, worker_extensions);
    let mut turns: Vec<Turn> = Vec::new();
    for number in 0..12 {
        let (is_edit, has_import) = (simulation.rng().random_ratio(1, 3), simulation.rng().random_ratio(1, 4));
        let kept_count = if is_edit { simulation.rng().random_range(0..=turns.len()) } else { turns.len() };
        let supersedes = turns.drain(kept_count..).next().map(|turn| turn.run_id);
        let changes_context = supersedes.is_some() || has_import;
        let chat = json!({"base": turns.last().map(|turn| &turn.run_id), "supersedes": supersedes, "has_prompt": true});
        let (run_id, request_id) = (format!("run-{number}"), format!("request-{number}"));
        let [import, prompt, request, answer] =
            ["import", "prompt", "request", "answer"].map(|name| format!("{name} {number};"));
        let (import, previous_session) =
            (if has_import { &*import } else { "" }, simulation[worker].session_id().to_owned());

        simulation.send(client, build_frame(Channel::SYSTEM, Kind::RunStarted, &json!({"chat": chat}), &run_id));
        if has_import {
            let payload = json!({"message_id": import, "role": "assistant", "text": import});
            simulation.send(client, build_frame(Channel::USER, Kind::MessageImport, &payload, &run_id));
        }
        let request_start = json!({"message_id": request_id, "kind": "request", "text": request});
        simulation
            .send_message(client, &prompt, Some(&run_id))
            .send(client, build_frame(Channel::USER, Kind::MessageStart, &request_start, &run_id))
            .send(client, Frame::message_end(Channel::USER, &request_id));
        inject_fault(&mut simulation, [client, worker]);

        let expected_input = if worker_extensions == CHAT { format!("{prompt}{request}") } else { prompt.clone() };
        assert!(simulation[worker].received_text().ends_with(&expected_input), "seed {seed}, turn {number}");
        assert!(!changes_context || simulation[worker].session_id() != previous_session, "seed {seed}, turn {number}");
        simulation.send_message(worker, &answer, Some(&run_id)).send(worker, Frame::run_finished(&run_id, "OK"));
        inject_fault(&mut simulation, [client, worker]);
        simulation.assert_replicas_match_store();
        let (chat_text, plain_text) =
            (format!("{import}{prompt}{request}{answer}"), format!("{import}{prompt}{answer}"));
        turns.push(Turn { run_id, chat_text, plain_text });
    }
    assert_eq!(simulation[client].error_codes(), [""; 0], "seed {seed}");
    let (chat_reader, plain_reader) = (simulation.add_client_with_extensions(1, CHAT), simulation.add_client(0));
    assert_eq!(simulation[chat_reader].received_text(), turns.iter().map(|turn| &*turn.chat_text).collect::<String>());
    assert_eq!(
        simulation[plain_reader].received_text(),
        turns.iter().map(|turn| &*turn.plain_text).collect::<String>()
    );
}

#[test]
fn history_has_the_surviving_turns_with_a_chat_worker() {
    (0..8).for_each(|seed| run_seed(seed, CHAT));
}

#[test]
fn history_has_the_surviving_turns_with_a_plain_worker() {
    (8..16).for_each(|seed| run_seed(seed, ExtensionSet::NONE));
}
