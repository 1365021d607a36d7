//! Invariants under a random workload.

use super::workload::Workload;
use crate::conversation::{Batch, BlobId, Conversation, Effect, Offset};
use std::collections::{HashMap, HashSet};

const BATCH_COUNT: usize = 600;

#[test]
fn a_snapshot_plus_its_replay_equals_the_live_state() {
    for seed in 0..10 {
        let (mut workload, mut live, mut replica) =
            (Workload::new(seed), Conversation::default(), Conversation::default());
        for index in 0..BATCH_COUNT {
            if index % 37 == 0 {
                replica = Conversation::restore(&live.snapshot()).unwrap();
            }
            let batch = workload.apply_next_batch(&mut live);
            replica.apply(Batch::open(&batch).unwrap()).unwrap();
            let take_outputs = |conversation: &mut Conversation| {
                let writes = std::mem::take(conversation.pending_writes());
                (format!("{:?}", conversation.take_effects()), writes.puts, writes.deletes, conversation.deadline())
            };
            assert_eq!(take_outputs(&mut replica), take_outputs(&mut live), "seed {seed}, batch {index}");
            assert!(replica.snapshot() == live.snapshot(), "seed {seed}, batch {index}");
        }
    }
}

#[test]
fn the_stored_blobs_are_exactly_those_that_the_log_references() {
    for seed in 10..20 {
        let (mut workload, mut conversation, mut stored) =
            (Workload::new(seed), Conversation::default(), HashSet::new());
        for _ in 0..BATCH_COUNT {
            workload.apply_next_batch(&mut conversation);
            let writes = std::mem::take(conversation.pending_writes());
            writes.puts.iter().for_each(|(id, _)| assert!(stored.insert(*id), "seed {seed}: {id:?} was put twice"));
            writes.deletes.iter().for_each(|id| assert!(stored.remove(id), "seed {seed}: {id:?} was not stored"));
            let log = conversation.log();
            let entry_blobs = log.blocks_from(Offset(0)).flat_map(|block| block.blobs().chain(block.history_blob()));
            let sent_log_blobs = (0..log.next_block_id()).filter_map(|block_id| log.sent_log_blob(block_id));
            assert_eq!(entry_blobs.chain(sent_log_blobs).collect::<HashSet<BlobId>>(), stored, "seed {seed}");
        }
    }
}

#[test]
fn each_run_ends_at_most_once() {
    let mut ended_count = 0;
    for seed in 20..40 {
        let (mut workload, mut conversation, mut end_by_start) =
            (Workload::new(seed), Conversation::default(), HashMap::new());
        for _ in 0..BATCH_COUNT {
            workload.apply_next_batch(&mut conversation);
            ended_count +=
                conversation.take_effects().iter().filter(|effect| matches!(effect, Effect::RunEnded(..))).count();
            for run in conversation.runs.iter() {
                let previous_end = end_by_start.insert(run.start, run.end).flatten();
                assert!(previous_end.is_none() || previous_end == run.end, "seed {seed}: {run:?}");
            }
        }
    }
    assert!(ended_count > 100, "the workload ended only {ended_count} runs");
}
