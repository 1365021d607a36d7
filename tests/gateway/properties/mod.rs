//! Seeded, bounded runs of the checks that `fuzz/` runs indefinitely.

pub mod checks;
pub mod journal;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// One valid frame of each shape. They are also where the fuzzer starts.
const FRAMES: &str = include_str!("../../../fuzz/seeds/frames.jsonl");

fn seeded_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A valid frame with a few ranges replaced by parser edge cases.
fn mutated_frame() -> impl Strategy<Value = Vec<u8>> {
    let edge_cases = r#"|null|-1|1e999|0\.5|18446744073709551615|18446744073709551616|\\ud83d|\\ude00|\\u0000|\\|"|é|😀|\[{1,200}|[{}\[\],:0-9a-z]{1,3}"#;
    let edits = vec((any::<prop::sample::Index>(), 0..4_usize, edge_cases), 0..3);
    (prop::sample::select(FRAMES.lines().collect::<Vec<_>>()), edits).prop_map(|(frame, edits)| {
        let mut frame = frame.as_bytes().to_vec();
        for (at, length, text) in edits {
            let at = at.index(frame.len());
            frame.splice(at..frame.len().min(at + length), text.into_bytes());
        }
        frame
    })
}

#[test]
fn the_seed_frames_are_valid() {
    for frame in FRAMES.lines() {
        let inbound = haip_gateway::wire::parse(frame, None);
        assert!(!matches!(inbound.body, haip_gateway::wire::Body::Invalid(_)), "{inbound:?}");
    }
}

proptest! {
    #![proptest_config(seeded_config(3000))]

    #[test]
    fn frame_is_rejected_or_forwarded_unchanged(frame in mutated_frame()) {
        checks::parsers(&frame);
    }
}

proptest! {
    #![proptest_config(seeded_config(300))]

    #[test]
    fn link_delivers_once_and_in_order_for_any_input(script in vec(any::<u8>(), 0..400)) {
        checks::link(&script);
    }
}

proptest! {
    #![proptest_config(seeded_config(60))]

    #[test]
    fn recovery_keeps_synced_data_or_reports_corruption(script in vec(any::<u8>(), 6..24)) {
        checks::recovery(&script);
    }
}
