//! A client that was offline during a deletion.

use super::fixture::Fixture;
use crate::conversation::{Command, Outcome};
use std::time::Duration;

/// A conversation with one message, from the detached session `offline`.
fn create_conversation() -> Fixture {
    let mut fixture = Fixture::new();
    let client = fixture.join_client("offline");
    fixture.send_message(client, "message", "confidential");
    fixture.apply(Command::Detach(client));
    fixture
}

fn delete_conversation(fixture: &mut Fixture) {
    assert!(matches!(fixture.request(Command::Erase), Outcome::Erased));
}

#[track_caller]
fn assert_session_ended(fixture: &mut Fixture) {
    for (seq, last_rx) in [(9, Some(1)), (9, None), (9, Some(0)), (1, Some(0)), (1, Some(1))] {
        assert_eq!(fixture.send_hello("offline", seq, last_rx), Err("SESSION_ENDED".into()), "{seq}, {last_rx:?}");
    }
}

#[test]
fn a_resume_gets_session_ended_and_does_not_recreate_the_conversation() {
    let mut fixture = create_conversation();
    delete_conversation(&mut fixture);
    assert_session_ended(&mut fixture);
    assert!(!fixture.conversation.exists());
}

#[test]
fn the_tombstone_survives_reuse_of_the_name_and_another_deletion() {
    let mut fixture = create_conversation();
    delete_conversation(&mut fixture);
    fixture.join_client("other");
    assert_session_ended(&mut fixture);
    assert_eq!(fixture.send_hello("unknown", 9, Some(1)), Err("RESUME_FAILED".into()));
    delete_conversation(&mut fixture);
    assert_session_ended(&mut fixture);
}

#[test]
fn a_session_that_expired_before_the_deletion_has_a_tombstone() {
    let mut fixture = create_conversation();
    fixture.advance_time(Duration::from_hours(1));
    assert_eq!(fixture.send_hello("offline", 9, Some(1)), Err("RESUME_FAILED".into()));
    delete_conversation(&mut fixture);
    fixture.join_client("other");
    assert_session_ended(&mut fixture);
}

#[test]
fn a_new_session_can_reuse_the_id_and_a_lost_first_hello_still_joins() {
    let mut fixture = create_conversation();
    delete_conversation(&mut fixture);
    assert!(fixture.send_hello("other", 2, Some(0)).is_ok());
    fixture.join_client("offline");
    assert!(!fixture.conversation.has_tombstone("alice", "offline"));
}

#[test]
fn the_tombstone_has_no_user_text_and_expires_after_twice_the_retention() {
    let mut fixture = create_conversation();
    delete_conversation(&mut fixture);
    let snapshot = String::from_utf8_lossy(&fixture.conversation.snapshot()).into_owned();
    assert!(!["confidential", "alice", "chat", "offline"].iter().any(|text| snapshot.contains(text)), "{snapshot:?}");
    fixture.advance_time(Duration::from_hours(48));
    assert_session_ended(&mut fixture);
    fixture.advance_time(Duration::from_hours(1));
    assert_eq!(fixture.conversation.deadline(), None);
}

#[test]
fn expiry_leaves_no_tombstone() {
    let mut fixture = create_conversation();
    fixture.advance_time(Duration::from_hours(25));
    assert_eq!(fixture.conversation.deadline(), None);
    assert_eq!(fixture.send_hello("offline", 9, Some(1)), Err("RESUME_FAILED".into()));
}
