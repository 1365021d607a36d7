use super::error::RebuildError;
use super::rebuild::rebuild_request;
use crate::conversation::{Offset, StoredRequest, StoredTurns};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

/// The run ids are the indices, and each request's base is the one before it.
fn build_chain(item_lists: impl IntoIterator<Item = impl AsRef<str>>) -> StoredTurns {
    let requests = item_lists.into_iter().enumerate().map(|(index, items)| StoredRequest {
        run_id: index.to_string(),
        base: index.checked_sub(1).map(|base| base.to_string()),
        subject: "ada".into(),
        run: Offset(0),
        start: Offset(0),
        json: format!(r#"{{"protocol":"ai-sdk","body":{{"messages":null}},"messages":[{}]}}"#, items.as_ref()),
        is_rejected: false,
    });
    StoredTurns { requests: requests.collect(), messages: Vec::new() }
}

fn rebuild_last(turns: &StoredTurns) -> Result<String, RebuildError> {
    rebuild_request(turns, &turns.requests.last().unwrap().run_id).map(|request| request.messages().into())
}

#[test]
fn random_deltas_rebuild_each_list() {
    let mut rng = StdRng::seed_from_u64(14);
    let (mut lists, mut item_lists) = (vec![Vec::<String>::new()], Vec::new());
    for _ in 0..300 {
        let (base, mut list, mut items) = (lists.last().unwrap(), Vec::new(), Vec::new());
        for _ in 0..rng.random_range(0..5) {
            if rng.random_bool(0.5) {
                let from =
                    if rng.random_bool(0.5) { list.len().min(base.len()) } else { rng.random_range(0..=base.len()) };
                let to = rng.random_range(from..=base.len());
                list.extend_from_slice(&base[from..to]);
                items.push(format!("[{from}, {to}]"));
            } else {
                items.push(format!(r#"{{"id":"{}"}}"#, rng.random::<u32>()));
                list.extend(items.last().cloned());
            }
        }
        lists.push(list);
        item_lists.push(items.join(", "));
    }
    let turns = build_chain(item_lists);
    for (index, list) in lists[1..].iter().enumerate() {
        let request = rebuild_request(&turns, &index.to_string()).unwrap();
        assert_eq!(request.body(), format!(r#"{{"messages":[{}]}}"#, list.join(",")));
    }
}

#[test]
fn an_item_must_be_an_object_or_a_range_within_the_base() {
    for item in ["[0,2]", "[1,0]", "[-1,1]", "[0]", "[0,1,1]", "[0,0.5]", "null", "\"text\""] {
        assert!(matches!(rebuild_last(&build_chain(["{}", item])), Err(RebuildError::Invalid(_))), "{item}");
    }
}

#[test]
fn a_missing_or_later_base_is_unavailable() {
    let mut turns = build_chain(["{}", "[0,1]", "[0,1]"]);
    turns.requests[0].base = Some("2".into());
    assert_eq!(rebuild_last(&turns), Err(RebuildError::BaseUnavailable));
    turns.requests.remove(0);
    assert_eq!(rebuild_last(&turns), Err(RebuildError::BaseUnavailable));
}

#[test]
fn repeated_ranges_cannot_exceed_the_limits() {
    let double_list = |literal: String, count: u32| {
        let doublings = (0..count).map(|power| format!("[0,{0}],[0,{0}]", 1 << power));
        rebuild_last(&build_chain([literal].into_iter().chain(doublings)))
    };
    assert_eq!(double_list("{}".into(), 19), Err(RebuildError::TooLarge("262,144 messages")));
    let build_literal = |length| format!(r#"{{"a":"{}"}}"#, "x".repeat(length));
    assert!(double_list(build_literal(1 << 10), 1).is_ok());
    assert_eq!(double_list(build_literal(1 << 10), 2), Err(RebuildError::BaseUnavailable));
    assert!(double_list(build_literal(32 << 20), 1) == Err(RebuildError::TooLarge("64 MiB")));
}

#[test]
fn the_shared_vectors_rebuild_their_bodies() {
    let vectors: Vec<Value> = serde_json::from_str(include_str!("../../../proto/chat-vectors/requests.json")).unwrap();
    for vector in vectors {
        let vector_turns = vector["turns"].as_array().unwrap();
        let mut turns = build_chain(vec![""; vector_turns.len()]);
        for (request, turn) in turns.requests.iter_mut().zip(vector_turns) {
            request.base = turn["base"].as_u64().map(|index| index.to_string());
            request.json = turn["request"].as_str().unwrap().into();
        }
        for (index, turn) in vector_turns.iter().enumerate() {
            let request = rebuild_request(&turns, &index.to_string()).unwrap();
            assert_eq!(request.body(), turn["body"], "{}", vector["name"]);
            assert_eq!(serde_json::from_str::<Value>(request.messages()).unwrap(), turn["messages"]);
        }
    }
}
