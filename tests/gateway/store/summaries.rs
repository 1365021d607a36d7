use super::contract::{Backend, on_both_stores};
use super::*;
use haip_gateway::store::{ConversationSummary, SummaryCursor};
use haip_gateway::wire::Timestamp;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::collections::HashMap;

on_both_stores!(totals_and_pages_match_a_model_and_outlive_the_node);

type Model = HashMap<Key, ConversationSummary>;

async fn assert_matches_model(store: &Arc<dyn Store>, owner: Key, model: &Model) {
    let mut expected: Vec<_> = model.clone().into_iter().collect();
    expected.sort_by_key(|(key, summary)| std::cmp::Reverse((summary.active_at, key.0)));
    let (mut listed, mut after) = (Vec::new(), None);
    loop {
        let page = store.list_summaries(owner, after, 3).await.unwrap();
        assert_eq!(page.len(), (expected.len() - listed.len()).min(3));
        let Some((key, summary)) = page.last() else { break };
        after = Some(SummaryCursor { active_at: summary.active_at, key: *key });
        listed.extend(page);
    }
    assert_eq!(listed, expected);
    let total: u64 = model.values().map(|summary| summary.stored_bytes).sum();
    assert_eq!(store.read_stored_bytes(owner).await.unwrap(), total);
}

async fn totals_and_pages_match_a_model_and_outlive_the_node(backend: Backend) {
    let (store, mut rng) = (backend.start().await, StdRng::seed_from_u64(1));
    let (owners, mut models) = (["ada", "bob"].map(Key::for_subject), [Model::new(), Model::new()]);
    let (mut subscribers, now) = (Vec::new(), store.clock().now());
    for name in numbered_strings(0..24) {
        subscribers.push(TestSubscriber::open(&store, &name).await.0);
    }
    for round in 0..4 {
        for _ in 0..40 {
            let index = rng.random_range(0..subscribers.len());
            let (key, owner, model) = (subscribers[index].key, owners[index % 2], &mut models[index % 2]);
            // Few distinct times, so that pages end between summaries with the same one.
            let summary = rng.random_bool(0.75).then(|| ConversationSummary {
                stored_bytes: rng.random_range(0..3) << 32,
                active_at: Timestamp(now.0 + rng.random_range(0..4)),
                expires_at: now,
                listing: vec![0, b' ', b'\n', rng.random()],
            });
            match &summary {
                Some(summary) => model.insert(key, summary.clone()),
                None => model.remove(&key),
            };
            let total = store.put_summary(owner, key, summary).await.unwrap();
            assert_eq!(total, model.values().map(|summary| summary.stored_bytes).sum::<u64>());
        }
        // Some summaries are saved and some are not, until the last round.
        let saved = subscribers.iter().filter(|_| round == 3 || rng.random_bool(0.5));
        futures::future::join_all(saved.map(async |subscriber| {
            subscriber.save(subscriber.write(&round.to_string()).await, "state", &[], &[]).await;
        }))
        .await;
        for (owner, model) in owners.iter().zip(&models) {
            assert_matches_model(&store, *owner, model).await;
        }
    }
    drop((subscribers, store));
    let store = backend.start().await;
    for (owner, model) in owners.iter().zip(&models) {
        assert_matches_model(&store, *owner, model).await;
    }
}

#[tokio::test]
#[ignore = "a measurement"]
async fn measure_a_page_of_100_000_summaries() {
    for backend in [Backend::Directory(tempfile::tempdir().unwrap()), Backend::Redis(Box::new(Redis::start().await))] {
        let (store, owner) = (backend.start().await, Key::for_subject("ada"));
        let now = store.clock().now();
        for index in 0..100_000 {
            let (key, active_at) = (make_key(&index.to_string()), Timestamp(now.0 + index));
            let summary = ConversationSummary { stored_bytes: 1, active_at, expires_at: now, listing: vec![1; 200] };
            store.put_summary(owner, key, Some(summary)).await.unwrap();
            store.close(key, Some(now + Duration::from_hours(1)));
        }
        sleep(Duration::from_secs(5)).await;
        for offset in [200_000, 50_000, 100] {
            let after = SummaryCursor { active_at: Timestamp(now.0 + offset), key: owner };
            let started_at = std::time::Instant::now();
            assert_eq!(store.list_summaries(owner, Some(after), 50).await.unwrap().len(), 50);
            println!("{:?}", started_at.elapsed());
        }
    }
}
