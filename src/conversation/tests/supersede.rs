//! The summaries of superseded ranges and of writers, against models that keep everything.

use crate::conversation::Offset;
use crate::conversation::superseded::SupersededRanges;
use crate::conversation::writers::Writers;
use crate::format::v2::codec::Message;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const END: u64 = 60;

#[test]
fn merged_ranges_hide_the_same_offsets_from_each_session_as_unmerged_ones() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (mut ranges, mut model, mut join_offsets) = (SupersededRanges::default(), Vec::new(), vec![0]);
        for offset in 1..END {
            if rng.random_ratio(1, 10) {
                join_offsets.push(offset);
            }
            if rng.random_ratio(1, 4) {
                let from = offset.saturating_sub(rng.random_range(1..8));
                ranges.insert(Offset(from), Offset(offset), Offset(*join_offsets.last().unwrap()));
                model.push(from..offset);
            }
        }
        for until in join_offsets.into_iter().chain([END]) {
            let filter = ranges.build_filter(Offset(until));
            for start in 0..END {
                let expected = model.iter().any(|range| range.end < until && range.contains(&start));
                assert_eq!(filter.contains(Offset(start)), expected, "seed {seed}, until {until}, start {start}");
                assert!(until < END || ranges.contains(Offset(start)) == expected, "seed {seed}, start {start}");
            }
        }
    }
}

#[test]
fn repeated_regenerations_are_stored_as_one_range() {
    let (mut repeated, mut single) = (SupersededRanges::default(), SupersededRanges::default());
    (1..1000).for_each(|turn| repeated.insert(Offset(turn * 10), Offset(turn * 10 + 10), Offset(5)));
    single.insert(Offset(10), Offset(10_000), Offset(5));
    assert_eq!(repeated.encode_to_vec(), single.encode_to_vec());
}

#[test]
fn a_subject_is_the_sole_writer_exactly_after_the_last_start_of_any_other() {
    for seed in 0..200 {
        let (mut rng, mut writers, mut model) = (StdRng::seed_from_u64(seed), Writers::for_new_conversation(), vec![]);
        for offset in (0..END).step_by(3) {
            let subject = if rng.random_ratio(1, 3) { rng.random_range(1..4) } else { 1 };
            writers.record_start(subject, Offset(offset));
            model.push((subject, offset));
            for (subject, from) in (1..4).flat_map(|subject| (0..END).map(move |from| (subject, from))) {
                let expected = model.iter().all(|(writer, start)| *writer == subject || *start < from);
                assert_eq!(writers.is_sole_writer_since(subject, Offset(from)), expected, "seed {seed}");
            }
        }
    }
}

#[test]
fn nobody_owns_the_messages_of_a_conversation_from_format_1() {
    let mut writers = Writers::default();
    assert!(!writers.is_sole_writer_since(1, Offset(0)));
    writers.record_start(1, Offset(10));
    assert!(!writers.is_sole_writer_since(1, Offset(9)));
    assert!(writers.is_sole_writer_since(1, Offset(10)));
}
