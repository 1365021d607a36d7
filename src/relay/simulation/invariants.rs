//! The properties that must hold in every run.

use super::peer::Peer;
use super::store::FakeStore;
use crate::conversation::{Batch, Conversation};
use crate::store::{Position, StoredConversation};
use crate::wire::{Channel, Frame, Kind};
use std::collections::{HashMap, HashSet};

pub fn replay(stored: StoredConversation) -> Conversation {
    let restore = |(_, snapshot): (Position, Vec<u8>)| Conversation::restore(&snapshot).unwrap();
    let mut conversation = stored.snapshot.map(restore).unwrap_or_default();
    for (_, batch) in stored.batches {
        conversation.apply(Batch::open(&batch).unwrap()).unwrap();
    }
    conversation
}

/// Asserts that `live`, which has applied the batches up to `position`, equals what the store's data yields.
pub fn assert_replica_matches_store(live: &Conversation, position: Position, store: &FakeStore) {
    let snapshot = store.open().snapshot.filter(|(snapshot_position, _)| *snapshot_position <= position);
    for snapshot in [snapshot, None] {
        let start = snapshot.as_ref().map_or(Position(0), |(snapshot_position, _)| *snapshot_position);
        let replayed = replay(StoredConversation { snapshot, batches: store.read_batches(start, position) });
        assert!(
            replayed.snapshot() == live.snapshot(),
            "the replay from {start:?} to {position:?} differs from the live state"
        );
    }
}

/// Asserts that `receiver` has no frame twice, and has the frames of `sender` on each channel in the order sent.
pub fn assert_once_in_order(sender: &Peer, receiver: &Peer) {
    let send_order: HashMap<&str, usize> =
        sender.sent.iter().enumerate().map(|(index, frame)| (&*frame.id, index)).collect();
    let (mut ids, mut last_by_channel) = (HashSet::new(), HashMap::<Channel, usize>::new());
    for frame in &receiver.received {
        assert!(ids.insert(&frame.id), "received twice: {frame:?}");
        if let Some(&index) = send_order.get(&*frame.id) {
            let previous = last_by_channel.insert(frame.channel, index);
            assert!(previous < Some(index), "frame {index} was received after frame {previous:?}: {frame:?}");
        }
    }
}

/// Asserts that `receiver` has every frame that `sender` sent outside a run. A run's end may discard the others.
pub fn assert_none_lost(sender: &Peer, receiver: &Peer) {
    let received: HashSet<&str> = receiver.received.iter().map(|frame| &*frame.id).collect();
    for frame in sender.sent.iter().filter(|frame| frame.run_id.is_none() && frame.kind != Kind::RunCancel) {
        assert!(received.contains(&*frame.id), "never received: {frame:?}");
    }
}

/// Asserts that each run in `frames` starts once, ends once, and has nothing but cancels after its end. Returns how
/// many runs there are.
pub fn assert_each_run_ends_once(frames: &[Frame<'_>]) -> usize {
    let mut is_open_by_run = HashMap::<&str, bool>::new();
    for frame in frames.iter().filter(|frame| frame.kind != Kind::RunCancel) {
        let Some(run_id) = frame.run_id.as_deref() else { continue };
        let expected = (frame.kind != Kind::RunStarted).then_some(true);
        assert_eq!(is_open_by_run.insert(run_id, !frame.kind.ends_run()), expected, "run {run_id} before {frame:?}");
    }
    assert_eq!(is_open_by_run.iter().find(|(_, is_open)| **is_open), None, "a run never ended");
    is_open_by_run.len()
}
