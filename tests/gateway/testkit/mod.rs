//! The test kit: `haip chaos`, `check`, `record` and `replay`.

mod broken;
mod chaos;
mod check;
mod judge;
mod recording;
mod redaction;
mod tls;

use crate::support::*;
use haip_gateway::client::{self, Client, Event, Join, Options, Received, Session};
use haip_gateway::testkit::proxy::{self, Tap};
use haip_gateway::wire::Kind;
use std::process::Output;
use std::sync::Arc;
use tokio::net::TcpListener;

/// A proxy in this process, which ends with the test's runtime. Returns its `HOST:PORT`.
async fn start_proxy(upstream: &str, tap: Arc<impl Tap>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(proxy::serve(listener, format!("ws://{upstream}").parse().unwrap(), tap));
    address
}

fn options(address: &str, claims: Value) -> Options {
    Options::new(&format!("ws://{address}"), sign_token(&claims)).unwrap()
}

async fn connect_client(address: &str, agent: &str) -> Client {
    Client::connect(options(address, json!({})), Join::default().agent(agent)).await.unwrap()
}

async fn connect_worker(address: &str) -> client::Worker {
    client::Worker::connect(options(address, json!({"role": "agent"})), "bot").await.unwrap()
}

async fn next_frame(session: &mut Session) -> Received {
    loop {
        match tokio::time::timeout(TEST_TIMEOUT, session.next_event()).await.expect("a frame").unwrap() {
            Event::Frame(frame) => return frame,
            Event::Error(fault) => panic!("{fault}"),
            Event::Joined { is_rejoin } => assert!(!is_rejoin),
            _ => {}
        }
    }
}

/// Reads frames up to and including the first of type `kind`.
async fn read_frames_until(session: &mut Session, kind: Kind) -> Vec<Received> {
    let mut frames = vec![next_frame(session).await];
    while frames[frames.len() - 1].kind != kind {
        frames.push(next_frame(session).await);
    }
    frames
}

fn join_text(frames: &[Received]) -> String {
    frames.iter().map(Received::text).collect()
}

/// A command that runs until it is stopped.
struct ChildProcess {
    process: tokio::process::Child,
    output: tempfile::NamedTempFile,
}

impl ChildProcess {
    fn start(arguments: &[&str]) -> Self {
        let output = tempfile::NamedTempFile::new().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        Self { process: haip_command().args(arguments).stdout(file()).stderr(file()).spawn().unwrap(), output }
    }

    /// Starts a proxy in front of the gateway, and returns its address too.
    async fn proxy(arguments: &[&str], gateway: &Gateway) -> (Self, String) {
        let proxy_flags = ["--listen", "127.0.0.1:0", "--upstream", &format!("ws://{}", gateway.address)];
        let running = Self::start(&[arguments, &proxy_flags].concat());
        let address = running.address().await;
        (running, address)
    }

    async fn address(&self) -> String {
        self.wait_for_output(", ").await.split_once("listening on ").unwrap().1.split_once(',').unwrap().0.into()
    }

    fn output(&self) -> String {
        std::fs::read_to_string(self.output.path()).unwrap()
    }

    async fn wait_for_output(&self, text: &str) -> String {
        wait_until(
            || format!("{text:?} in {}", self.output()),
            async || Some(self.output()).filter(|all| all.contains(text)),
        )
        .await
    }

    /// Sends `SIGTERM`, checks the exit status, and returns the output.
    async fn stop(mut self, expected_status: i32) -> String {
        let kill = format!("kill {}", self.process.id().unwrap());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(self.process.wait().await.unwrap().code(), Some(expected_status), "{}", self.output());
        self.output()
    }
}

/// Runs a command that must fail, and returns its one line of stderr.
async fn run_expecting_failure(arguments: &[&str]) -> String {
    let Output { status, stderr, .. } = haip_command().args(arguments).output().await.unwrap();
    let error = String::from_utf8(stderr).unwrap();
    assert!(!status.success() && error.lines().count() == 1, "{status}: {error}");
    error
}
