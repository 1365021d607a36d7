//! Compares the replay with states that the format-1 state machine produced.

use super::types::decode_next;
use super::{convert_blob, convert_conversation};
use crate::conversation::{Block, Conversation, PageLocation, SentItems, find_sent_page};
use crate::format::{BlobId, BlobKind};
use crate::wire::Timestamp;
use serde_bytes::ByteBuf;
use std::collections::HashMap;

/// Random batches, then the snapshot and the new blobs that format 1 had after them.
type Step = (Vec<ByteBuf>, ByteBuf, Vec<(u64, ByteBuf)>);

/// Consecutive steps of one conversation, recorded from the state machine of commit f84865c.
fn load_steps() -> Vec<Step> {
    postcard::from_bytes(&lz4_flex::block::decompress_size_prepended(include_bytes!("recorded_steps.lz4")).unwrap())
        .unwrap()
}

fn assert_replay_matches(steps: &[Step]) {
    let mut previous_snapshot = None;
    for (index, (batches, snapshot, blobs)) in steps.iter().enumerate() {
        let replayed = convert_conversation(previous_snapshot, batches.iter().map(|batch| batch.as_slice())).unwrap();
        let expected = convert_conversation(Some(snapshot), []).unwrap();
        assert!(replayed.snapshot == expected.snapshot, "step {index}");

        let mut expected_blobs: HashMap<BlobId, Vec<u8>> =
            blobs.iter().map(|(id, blob)| (BlobId(*id), convert_blob(BlobId(*id), blob).unwrap())).collect();
        expected_blobs.retain(|id, _| expected.retained_blobs.contains(id));
        assert_eq!(replayed.retained_blobs.len() + replayed.new_blobs.len(), expected.retained_blobs.len());
        assert!(HashMap::from_iter(replayed.new_blobs) == expected_blobs, "step {index}");
        previous_snapshot = Some(snapshot);
    }
}

fn assert_readable(steps: &[Step]) {
    let mut blobs = HashMap::new();
    for (batches, snapshot, new_blobs) in steps {
        blobs.extend(new_blobs.iter().map(|(id, blob)| (BlobId(*id), convert_blob(BlobId(*id), blob).unwrap())));
        let converted = convert_conversation(Some(snapshot), []).unwrap();
        let conversation = Conversation::restore(&converted.snapshot).unwrap();
        // Byte 1 is the state-machine version. A field that the conversion misplaced would be skipped.
        assert!(conversation.snapshot()[2..] == converted.snapshot[2..]);
        let (_, now): (u32, Timestamp) = decode_next(&mut batches.last().unwrap().as_slice()).unwrap();
        assert_eq!(converted.deadline.is_some(), conversation.exists());
        assert!(converted.deadline <= conversation.deadline().max(Some(now)));
        for id in converted.retained_blobs.iter().filter(|id| id.kind() != BlobKind::SentLog) {
            Block::from_blobs([blobs[id].clone()]).unwrap().entries().for_each(|entry| _ = entry.unwrap());
        }
        for session in conversation.sessions() {
            let mut seq = session.sent_log.oldest();
            while seq <= session.sent_log.sent() {
                let (first, location) = session.sent_log.locate(seq).unwrap();
                let page = match location {
                    PageLocation::Open(page) => page,
                    PageLocation::Sealed(block_id) => {
                        find_sent_page(&blobs[&BlobId::new(block_id, BlobKind::SentLog)], session.number).unwrap()
                    }
                };
                assert_eq!(first, seq);
                seq = seq.plus(SentItems(page).map(|item| item.unwrap().frame_count()).sum());
            }
            assert_eq!(seq, session.sent_log.sent().next());
        }
    }
}

#[test]
fn batches_have_the_result_that_they_had_in_format_1() {
    assert_replay_matches(&load_steps());
}

#[test]
fn a_converted_conversation_is_readable_in_format_2() {
    assert_readable(&load_steps());
}

#[test]
fn truncated_data_is_an_error() {
    let (batches, snapshot, _) = &load_steps()[0];
    assert!(convert_conversation(Some(&snapshot[..snapshot.len() - 1]), []).is_err());
    assert!(convert_conversation(None, [&batches[0][..batches[0].len() - 1]]).is_err());
}
