use super::{measure_disk_bytes, read_scale};
use crate::support::*;
use rand::distr::{Alphanumeric, SampleString};
use rand::{SeedableRng, rngs::StdRng};
use std::time::Instant;

/// `HAIP_TEST_STORED_MIB=1024` and `--nocapture` make this the measurement of start-up time.
#[tokio::test]
async fn a_gateway_killed_while_it_fills_starts_again_with_its_oldest_and_newest_data() {
    let mut gateway = Gateway::start(&["--agent-grace=1s"]).await;
    // Random, since the store compresses.
    let (prompt, mut posted) = (Alphanumeric.sample_string(&mut StdRng::seed_from_u64(1), 1_000_000), 0);
    while measure_disk_bytes(&gateway) < read_scale("HAIP_TEST_STORED_MIB", 8) << 20 {
        let post = |number| {
            let body = format!(r#"{{"sessionId":"{number}","agent":"absent","prompt":"{prompt}"}}"#);
            gateway.http("POST", "/runs", &json!({})).body(body).send()
        };
        for response in futures::future::join_all((posted..posted + 8).map(post)).await {
            assert_eq!(response.unwrap().status(), 202);
        }
        posted += 8;
    }
    let stored = measure_disk_bytes(&gateway) >> 20;
    for _ in 0..3 {
        gateway.kill().await;
        let started = Instant::now();
        gateway.restart().await;
        let listening = started.elapsed();
        for number in [0, posted - 1] {
            let read = gateway.http("GET", &format!("/conversations/{number}"), &json!({})).send().await.unwrap();
            assert!(read.json::<Value>().await.unwrap()["messages"][0]["text"] == prompt);
        }
        println!(
            "{stored} MiB in {posted} conversations: listening after {listening:.0?}, two read after {:.0?}",
            started.elapsed()
        );
    }
}
