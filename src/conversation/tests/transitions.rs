//! The races and timeouts that the order of commands resolves.

use super::fixture::Fixture;
use crate::conversation::{Command, Conversation, Cursor, DecodeError, Effect, Offset, Outcome, SentBatch};
use crate::wire::{Channel, Frame, Kind, Seq};
use std::time::Duration;

#[test]
fn a_resume_fences_the_previous_connection() {
    let mut fixture = Fixture::new();
    let stale = fixture.join_client("client");
    fixture.send_hello("client", 2, Some(0)).unwrap();
    fixture.send_frame(stale, Frame::run_started("run"));
    assert_eq!(fixture.conversation.log().end(), Offset(0));
    let (received, cursor, sends) = (Seq(5), Cursor::default(), SentBatch::default());
    let progress = Command::Progress { session_epoch: stale, received, rejections_sent_through: Seq(0), cursor, sends };
    assert!(matches!(fixture.apply(progress)[..], [Effect::Fenced(fenced)] if fenced == stale));
}

#[test]
fn the_first_terminal_frame_ends_a_run() {
    let mut fixture = Fixture::new();
    let client = fixture.join_client("client");
    let worker = fixture.assign_worker().unwrap();
    fixture.send_frame(client, Frame::run_started("run"));
    fixture.send_frame(worker, Frame::message_start(Channel::AGENT, "answer").in_run(Some("run")));
    assert!(matches!(
        fixture.request(|request_id| Command::CancelRun(request_id, "run", "alice")),
        Outcome::Cancelled(true)
    ));
    assert_eq!(fixture.send_frame(worker, Frame::run_finished("run", "OK")), None);
    let expected = [Kind::RunStarted, Kind::MessageStart, Kind::RunCancel, Kind::MessageEnd, Kind::RunFinished];
    assert_eq!(fixture.tail_kinds(), expected);
}

#[test]
fn the_first_agent_is_assigned() {
    let mut fixture = Fixture::new();
    fixture.join_client("client");
    assert!(fixture.assign_worker().is_ok());
    assert_eq!(fixture.assign_worker(), Err("SESSION_ENDED".into()));
}

#[test]
fn an_ended_message_id_is_rejected() {
    let mut fixture = Fixture::new();
    let client = fixture.join_client("client");
    fixture.send_message(client, "message", "text");
    assert_eq!(
        fixture.send_frame(client, Frame::message_start(Channel::USER, "message")).unwrap(),
        "DUPLICATE_MESSAGE"
    );
}

#[test]
fn a_run_without_an_agent_ends_exactly_at_the_grace() {
    let mut fixture = Fixture::new();
    let client = fixture.join_client("client");
    fixture.send_frame(client, Frame::run_started("run"));
    fixture.advance_time(Duration::from_millis(14_999));
    assert_eq!(fixture.conversation.open_runs().count(), 1);
    fixture.advance_time(Duration::from_millis(1));
    assert_eq!(fixture.conversation.open_runs().count(), 0);
}

#[test]
fn a_snapshot_from_a_newer_state_machine_is_refused() {
    let mut snapshot = Conversation::default().snapshot();
    snapshot[1] = 99;
    assert!(matches!(Conversation::restore(&snapshot), Err(DecodeError::UnsupportedVersion { required: 99, .. })));
}

#[test]
fn a_delayed_hello_does_not_displace_a_newer_resume() {
    let mut fixture = Fixture::new();
    fixture.join_client("client");
    let current = fixture.send_hello("client", 3, Some(0)).unwrap();
    assert_eq!(fixture.send_hello("client", 2, Some(0)), Err("RESUME_FAILED".into()));
    assert_eq!(fixture.conversation.session(current.number).unwrap().session_epoch(), current);
}
