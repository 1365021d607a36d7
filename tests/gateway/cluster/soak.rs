//! Three nodes behind a balancer, and conversations that stream while nodes and workers are killed and frozen.
//!
//! `HAIP_SOAK=5m` runs it for longer, and `HAIP_SOAK_SEED` picks other faults.

use super::*;
use futures::future::join_all;
use haip_gateway::client::{self, Client, Event, Join, Options, Token};
use haip_gateway::wire::Kind;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::process::Stdio;
use std::time::Instant;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const CONVERSATIONS: usize = 200;
const PARTS: usize = 12;
const PART_INTERVAL: Duration = Duration::from_millis(250);
/// Longer than the heartbeat timeout.
const MAX_FREEZE_MS: u64 = 8000;
const WORKER_URL: &str = "HAIP_SOAK_WORKER_URL";

#[tokio::test(flavor = "multi_thread")]
async fn no_frame_is_lost_doubled_or_reordered_and_each_run_ends_once() {
    let get_setting = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let length = humantime::parse_duration(&get_setting("HAIP_SOAK", "10s")).unwrap();
    let mut random = StdRng::seed_from_u64(get_setting("HAIP_SOAK_SEED", "1").parse().unwrap());
    let redis = Redis::start().await;
    let flags = ["--store", &redis.url(), "--agent-grace", "3s"];
    let mut nodes = join_all([(); 3].map(|()| Gateway::start(&flags))).await;
    let (url, _balancer) = start_load_balancer(nodes.iter().map(|node| node.address.clone()).collect()).await;
    let mut workers = [(); 3].map(|()| start_worker(&url));

    let faults_ended = CancellationToken::new();
    let clients: Vec<_> = (0..CONVERSATIONS)
        .map(|number| tokio::spawn(run_conversation(url.clone(), number, faults_ended.clone())))
        .collect();
    let (started_at, mut faults) = (Instant::now(), 0);
    while started_at.elapsed() < length || faults < 4 {
        sleep(Duration::from_millis(random.random_range(500..2000))).await;
        let (target_index, pause) =
            (random.random_range(0..3), Duration::from_millis(random.random_range(0..MAX_FREEZE_MS)));
        match faults % 4 {
            0 => freeze_process(&nodes[target_index].process, pause).await,
            1 => nodes[target_index].restart().await,
            2 => freeze_process(&workers[target_index], pause / 4).await,
            _ => workers[target_index] = start_worker(&url),
        }
        faults += 1;
    }
    faults_ended.cancel();

    let records: Vec<ClientRecord> = join_all(clients).await.into_iter().map(Result::unwrap).collect();
    for (number, record) in records.iter().enumerate() {
        let request = nodes[number % 3].http("GET", &format!("/conversations/c{number}"), &json!({}));
        let stored: Value = request.send().await.unwrap().json().await.unwrap();
        let texts = stored["messages"].as_array().unwrap().iter().map(|message| message["text"].as_str().unwrap());
        assert_eq!(texts.collect::<String>(), record.text);
    }
    let total = |count: fn(&ClientRecord) -> usize| records.iter().map(count).sum::<usize>();
    let (frames, resumes) = (total(|it| it.frames), total(|it| it.sockets - 1));
    let (completed, interrupted) = (total(|it| it.completed_runs), total(|it| it.interrupted_runs));
    println!(
        "{faults} faults, {resumes} resumes, {frames} frames, {completed} completed runs, {interrupted} ended with AGENT_LOST"
    );
    assert!(resumes > 0 && completed > interrupted);
}

#[derive(Default)]
struct ClientRecord {
    /// Every prompt and answer, joined.
    text: String,
    frames: usize,
    sockets: usize,
    completed_runs: usize,
    interrupted_runs: usize,
}

/// Sends prompts until a run that started after the faults completes.
async fn run_conversation(url: String, number: usize, faults_ended: CancellationToken) -> ClientRecord {
    let mut client =
        Client::start(build_options(&url, json!({})), Join::conversation(format!("c{number}")).agent("bot"));
    let mut record = ClientRecord::default();
    for turn in 0.. {
        let (is_last, prompt) = (faults_ended.is_cancelled(), format!("c{number} asks {turn};"));
        let (run, _) = client.ask(&prompt).await.unwrap();
        record.text += &prompt;
        let mut frames = Vec::new();
        let ending = loop {
            let event = tokio::time::timeout(2 * TEST_TIMEOUT, client.next_event()).await;
            match event.unwrap_or_else(|_| panic!("{prompt} has no ending after {frames:?}")).unwrap() {
                Event::Frame(frame) => {
                    assert!(frame.is_in(&run), "{prompt} got a frame of a run that had ended: {frame:?}");
                    record.frames += 1;
                    record.text += &frame.text();
                    match frame.ending() {
                        Some(ending) => break ending,
                        None => frames.push((frame.kind, frame.text().into_owned())),
                    }
                }
                Event::Connected(_) => record.sockets += 1,
                Event::Reconnecting { .. } | Event::Joined { is_rejoin: false } => {}
                other => panic!("{prompt} {other:?}"),
            }
        };
        // An answer that was interrupted has its first parts and the gateway's end, or nothing.
        let parts = if ending.is_ok() { PARTS } else { frames.len().saturating_sub(2) };
        let mut expected = vec![(Kind::MessageStart, String::new())];
        expected.extend((0..parts).map(|index| (Kind::MessagePart, build_part(&prompt, index))));
        expected.push((Kind::MessageEnd, String::new()));
        assert!(frames == expected || frames.is_empty() && ending.is_err(), "{prompt} {ending:?} after {frames:?}");
        match ending {
            Ok(_) => record.completed_runs += 1,
            Err(ref fault) if fault.code == "AGENT_LOST" => record.interrupted_runs += 1,
            Err(fault) => panic!("{prompt} {fault:?}"),
        }
        if is_last && ending.is_ok() {
            break;
        }
    }
    record
}

fn build_part(prompt: &str, index: usize) -> String {
    format!("{prompt}{index},")
}

fn build_options(url: &str, claims: Value) -> Options {
    Options::new(url, Token::from_fn(move || std::future::ready(Ok::<_, String>(sign_token(&claims))))).unwrap()
}

async fn freeze_process(process: &Child, pause: Duration) {
    send_signal(process, "STOP").await;
    sleep(pause).await;
    send_signal(process, "CONT").await;
}

/// Passes each connection to the next node, whatever its state.
async fn start_load_balancer(nodes: Vec<String>) -> (String, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let accept = async move {
        for node in nodes.into_iter().cycle() {
            let (mut peer, _) = listener.accept().await.unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut peer, &mut TcpStream::connect(node).await?).await
            });
        }
    };
    (url, AbortOnDropHandle::new(tokio::spawn(accept)))
}

/// Dropping it is a `kill -9`.
fn start_worker(url: &str) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--ignored", "cluster::soak::worker_process"]).env(WORKER_URL, url);
    command.stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

#[tokio::test]
#[ignore = "it is the soak's worker, which must be a process to be killed and frozen"]
async fn worker_process() {
    let Ok(url) = std::env::var(WORKER_URL) else { return };
    let mut worker = client::Worker::start(build_options(&url, json!({"sub": "fleet", "role": "agent"})), "bot");
    loop {
        tokio::spawn(answer_prompts(worker.accept().await.unwrap()));
    }
}

async fn answer_prompts(mut conversation: client::Conversation) -> Result<(), client::Error> {
    let mut prompt = String::new();
    loop {
        let Event::Frame(frame) = conversation.next_event().await? else { continue };
        prompt += &frame.text();
        if let (Kind::MessageEnd, Some(run)) = (frame.kind, &frame.run_id) {
            let (mut writer, prompt) = (conversation.stream_text(Some(run)), std::mem::take(&mut prompt));
            for index in 0..PARTS {
                writer.write(&build_part(&prompt, index)).await?;
                sleep(PART_INTERVAL).await;
            }
            writer.end().await?;
            conversation.finish_run(run, Ok(())).await?;
        }
    }
}
