//! Load from many misbehaving clients. `HAIP_TEST_CLIENTS=1000` is the full size, and `--nocapture` shows the figures.

use super::raw_client::RawClient;
use super::{measure_disk_bytes, read_scale};
use crate::support::*;
use futures::{StreamExt, stream};
use std::cell::Cell;
use std::ops::Range;
use std::time::Instant;
use tokio_util::sync::CancellationToken;

const MIB: u64 = 1 << 20;
/// The allowance for the store's queues and the allocator, independent of the number of clients.
const SHARED_BYTES: u64 = 48 * MIB;

fn get_client_count() -> u64 {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    read_scale("HAIP_TEST_CLIENTS", 40)
}

fn read_memory_bytes(gateway: &Gateway, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.process.id().unwrap())).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

fn count_descriptors(gateway: &Gateway) -> u64 {
    std::fs::read_dir(format!("/proc/{}/fd", gateway.process.id().unwrap())).unwrap().count() as u64
}

async fn connect_all<T>(count: u64, join: impl AsyncFn(u64) -> T) -> Vec<T> {
    stream::iter(0..count).map(|number| join(number)).buffer_unordered(4).collect().await
}

/// Runs a well-behaved client until `done`. The thread returns the start and latency of each round trip to `echo`.
fn spawn_latency_probe(address: String, done: CancellationToken) -> std::thread::JoinHandle<Vec<(Instant, Duration)>> {
    let exchange_messages = async move {
        let (mut client, mut round_trips) = (RawClient::connect(&address, "healthy", "").await, Vec::new());
        while !done.is_cancelled() {
            let started = Instant::now();
            client.echo("hello").await;
            round_trips.push((started, started.elapsed()));
            sleep(Duration::from_millis(2)).await;
        }
        round_trips
    };
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(exchange_messages)
    })
}

fn compute_p99(round_trips: &[(Instant, Duration)], phase: Range<Instant>) -> Duration {
    let mut times: Vec<_> =
        round_trips.iter().filter(|(at, _)| phase.contains(at)).map(|(_, latency)| *latency).collect();
    times.sort();
    times.get(times.len() * 99 / 100).copied().unwrap_or(phase.end - phase.start)
}

/// Real clients run on other machines, so this thread must not take CPU time from the gateway or the latency probe.
fn lower_thread_priority() {
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    let chrt =
        std::process::Command::new("chrt").args(["--idle", "--pid", "0"]).arg(thread.file_name().unwrap()).status();
    assert!(chrt.unwrap().success());
}

/// Runs `connect` and then `generate_load`, with a memory limit that allows the gateway `bytes_per_client`.
async fn run_under_load<T>(
    gateway: &Gateway,
    bytes_per_client: u64,
    connect: impl Future<Output = T>,
    generate_load: impl AsyncFn(&mut T),
) {
    let (size, done) = (get_client_count(), CancellationToken::new());
    let (phase_duration, allowed_bytes) =
        (Duration::from_millis((5 * size).min(5000)), SHARED_BYTES + size * bytes_per_client);
    // The load also slows this machine. A probe on an unloaded gateway measures that effect.
    let unloaded = Gateway::start(&[]).await;
    let [probe, control] =
        [gateway, &unloaded].map(|gateway| spawn_latency_probe(gateway.address.clone(), done.clone()));
    let stop = done.drop_guard();
    let baseline = Instant::now();
    sleep(phase_duration).await;
    let (before, data_limit) =
        (read_memory_bytes(gateway, "VmRSS:"), read_memory_bytes(gateway, "VmData:") + allowed_bytes);
    rlimit::prlimit(gateway.process.id().unwrap() as i32, rlimit::Resource::DATA, Some((data_limit, data_limit)), None)
        .unwrap();
    if std::env::var_os("HAIP_TEST_CLIENTS").is_some() {
        lower_thread_priority();
    }
    let connecting = Instant::now();
    let mut clients = connect.await;
    let loaded = Instant::now();
    futures::future::join(sleep(phase_duration), generate_load(&mut clients)).await;
    let finished = Instant::now();
    drop(stop);
    let [probe, control] = [probe, control].map(|client| client.join().unwrap());
    let [baseline, connecting, loaded] = [baseline..connecting, connecting..loaded, loaded..finished]
        .map(|phase| format!("{:.2?} ({:.2?})", compute_p99(&probe, phase.clone()), compute_p99(&control, phase)));
    let growth = read_memory_bytes(gateway, "VmHWM:") - before;
    println!(
        "{size} clients: memory grew by {} MiB of {} allowed; p99 (on an unloaded gateway) {baseline} before, \
         {connecting} while connecting, {loaded} after",
        growth / MIB,
        allowed_bytes / MIB
    );
    assert!(growth < allowed_bytes, "memory grew by {growth} bytes");
    RawClient::connect(&gateway.address, "late", "").await.echo("still there").await;
}

/// Connects clients to one conversation that do not read while it gets `turns` prompts and answers, 64 KiB per turn.
async fn connect_slow_readers(gateway: &Gateway, turns: usize) -> (Vec<RawClient>, RawClient) {
    let join = async |_| RawClient::connect(&gateway.address, "ada", "conversation=busy").await;
    let (readers, mut writer, text) =
        (connect_all(get_client_count(), join).await, join(0).await, "x".repeat(32 << 10));
    for _ in 0..turns {
        writer.echo(&text).await;
    }
    (readers, writer)
}

#[tokio::test]
async fn readers_that_stop_reading_cost_little_memory() {
    let gateway = Gateway::start(&[]).await;
    // The conversation continues at a model's rate, and each frame fans out to every client.
    let continue_conversation = async |clients: &mut Vec<RawClient>| {
        for _ in 0..get_client_count().min(1000) / 6 {
            clients.last_mut().unwrap().echo("more").await;
            sleep(Duration::from_millis(25)).await;
        }
    };
    let connect = async {
        let (readers, writer) = connect_slow_readers(&gateway, 128).await;
        readers.into_iter().chain([writer]).collect()
    };
    run_under_load(&gateway, MIB / 2, connect, continue_conversation).await;
}

#[tokio::test]
async fn frames_behind_an_open_gap_are_buffered_only_up_to_the_quota() {
    // About the default at full size. Fewer clients get a smaller quota, so that unbounded buffering still fails.
    let (quota, config) = (get_client_count().min(1024) << 10, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&config, format!("[channels.USER]\nbytes = {quota}")).unwrap();
    let gateway = Gateway::start(&["--config", config.path().to_str().unwrap()]).await;
    let part = format!(r#"{{"message_id":"m","text":"{}"}}"#, "x".repeat(64 << 10));
    let connect_with_gap = async |number| {
        let mut client = RawClient::connect(&gateway.address, &format!("gap {number}"), "").await;
        client.seq += 1;
        for _ in 0..32 {
            client.send("USER", "MESSAGE_PART", &part).await;
        }
        client.ping().await;
        client
    };
    run_under_load(&gateway, quota * 5 / 4 + MIB / 4, connect_all(get_client_count(), connect_with_gap), async |_| ())
        .await;
}

/// Each client requests a full replay 300 times, and reads none of it.
async fn run_replay_flood(gateway: &Gateway, connect: impl Future<Output = Vec<RawClient>>) {
    let flood = async |clients: &mut Vec<RawClient>| {
        for _ in 0..300 {
            for client in clients.iter_mut() {
                client.send("SYSTEM", "REPLAY_REQUEST", r#"{"from_seq":"1"}"#).await;
            }
        }
    };
    run_under_load(gateway, MIB / 2, connect, flood).await;
}

#[tokio::test]
async fn replay_floods_in_separate_conversations_cost_little_memory() {
    let (gateway, text) = (Gateway::start(&[]).await, "x".repeat(32 << 10));
    let exchange_messages = async |number| {
        let mut client = RawClient::connect(&gateway.address, &format!("flood {number}"), "").await;
        client.echo(&text).await;
        client
    };
    run_replay_flood(&gateway, connect_all(get_client_count(), exchange_messages)).await;
}

#[tokio::test]
async fn replay_floods_in_one_conversation_cost_little_memory() {
    let gateway = Gateway::start(&[]).await;
    run_replay_flood(&gateway, async { connect_slow_readers(&gateway, 16).await.0 }).await;
}

#[tokio::test]
async fn disconnected_clients_leak_no_resources() {
    let gateway = Gateway::start(&["--session-ttl=500ms", "--retention=1s", "--replay-window=500ms"]).await;
    let count = get_client_count() * 10;
    let read_resources = async || {
        let stats = gateway.http("GET", "/stats", &json!({"role": "admin"})).send().await.unwrap();
        let stats: Value = stats.json().await.unwrap();
        let [tasks, conversations] = ["tasks", "conversations"].map(|name| stats[name].as_u64().unwrap());
        [tasks, conversations, count_descriptors(&gateway), measure_disk_bytes(&gateway)]
    };
    let (initial, mut resident) = (read_resources().await, vec![read_memory_bytes(&gateway, "VmRSS:")]);
    for round in 1..=2 {
        let connect_and_echo = async |number| {
            let mut client = RawClient::connect(&gateway.address, &format!("visitor {round} {number}"), "").await;
            client.echo("hello").await;
            client
        };
        drop(connect_all(count, connect_and_echo).await);
        let newest = Cell::new(initial);
        let is_released = async || {
            sleep(Duration::from_millis(200)).await;
            newest.set(read_resources().await);
            newest.get().iter().zip(&initial).all(|(now, before)| now <= before).then_some(())
        };
        let report = || format!("[tasks, conversations, descriptors, disk] from {initial:?} to {:?}", newest.get());
        wait_until(report, is_released).await;
        let max_resident = resident[0] + (read_memory_bytes(&gateway, "VmHWM:") - resident[0]) / 4 + 12 * MIB;
        let report_memory =
            || format!("memory to fall from {} to {max_resident}", read_memory_bytes(&gateway, "VmRSS:"));
        resident.push(
            wait_until(report_memory, async || {
                Some(read_memory_bytes(&gateway, "VmRSS:")).filter(|now| *now <= max_resident)
            })
            .await,
        );
        println!("{count} clients: {}; memory from {} to {} MiB", report(), resident[0] / MIB, resident[round] / MIB);
    }
}
