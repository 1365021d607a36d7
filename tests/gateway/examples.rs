//! The programs in `examples/`, run as their comments say.

use crate::commands::{RunningCommand, build_client_command};
use crate::support::*;
use std::path::{Path, PathBuf};
use tokio::process::Command;

async fn run_successfully(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A plain `cargo test` has built it already, but one that names a test target has not.
async fn build_example(example: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch the variables that cargo sets for a test, and would run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    let messages = run_successfully(cargo.args(["build", "--message-format=json", "--example", example])).await;
    let path = |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    messages.lines().rev().find_map(path).unwrap()
}

/// Chats with a worker before and after the gateway is killed, in one session of the worker's.
async fn chat_across_restart(worker: &mut Command, agent: &str, answers: [&str; 2]) {
    let mut gateway = Gateway::start(&[]).await;
    worker
        .env("HAIP_URL", format!("http://{}", gateway.address))
        .env("HAIP_TOKEN", sign_token(&json!({"role": "agent"})));
    let worker = RunningCommand::start(worker);
    worker.wait_for_output("out", "serving").await;
    let mut chat = RunningCommand::start(&mut build_client_command(&gateway, &["chat", "--agent", agent]));
    chat.write_stdin("one two 😀\n").await;
    chat.wait_for_output("out", answers[0]).await;
    gateway.restart().await;
    chat.write_stdin("three\n").await;
    assert_eq!(chat.wait_for_exit(0).await, answers.concat());
    assert!(!worker.read("err").contains("_VIOLATION"), "{}", worker.read("err"));
}

#[tokio::test]
async fn the_rust_worker_answers_and_resumes() {
    chat_across_restart(&mut Command::new(build_example("worker").await), "shout", ["ONE TWO 😀\n", "THREE\n"]).await;
}

#[tokio::test]
async fn the_python_worker_answers_and_resumes() {
    let venv = Path::new(env!("CARGO_TARGET_TMPDIR")).join("venv");
    let (python, ready) = (venv.join("bin/python"), venv.join("ready"));
    if !ready.exists() {
        run_successfully(Command::new("python3").args(["-m", "venv"]).arg(&venv)).await;
        run_successfully(Command::new(&python).args(["-m", "pip", "install", "websockets"])).await;
        std::fs::write(ready, "").unwrap();
    }
    chat_across_restart(
        Command::new(python).arg("examples/worker.py").env("no_proxy", "*"),
        "mirror",
        ["😀 owt eno\n", "eerht\n"],
    )
    .await;
}

#[tokio::test]
async fn the_embedded_gateway_serves_its_own_agent() {
    let (mut command, directory) = (Command::new(build_example("embedded").await), tempfile::tempdir().unwrap());
    let service = RunningCommand::start(
        command.arg(directory.path().join("data")).arg("127.0.0.1:0").env("HAIP_JWT_SECRET", SECRET),
    );
    service.wait_for_output("out", "\n").await;
    let mut chat = RunningCommand::start(haip_command().args([
        "chat",
        "--url",
        service.read("out").trim().rsplit(' ').next().unwrap(),
    ]));
    chat.write_stdin("one two three\nfour\n").await;
    assert_eq!(chat.wait_for_exit(0).await, "Words: 3. Earlier messages: 0.\nWords: 1. Earlier messages: 2.\n");
}
