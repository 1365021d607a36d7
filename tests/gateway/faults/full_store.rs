//! A full disk is a small tmpfs, in user and mount namespaces of its own so that it needs no privileges.

use super::get_ready_status;
use crate::support::*;
use rand::distr::{Alphanumeric, SampleString};
use std::io::Write;
use std::process::Stdio;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

struct SmallDisk {
    mount_point: tempfile::TempDir,
    /// Keeps the namespaces between two gateways.
    holder: Child,
}

impl SmallDisk {
    async fn mount(size: &str) -> Self {
        let (mount_point, mut command) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
        let script = r#"mount -t tmpfs -o "size=$1" tmpfs "$2" && echo && exec cat"#;
        command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh", size]).arg(mount_point.path());
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        holder.stdout.as_mut().unwrap().read_u8().await.expect("this test needs user namespaces");
        Self { mount_point, holder }
    }

    /// Replaces the gateway's process with one whose data directory is on this disk.
    async fn restart(&self, gateway: &mut Gateway, flags: &[&str]) {
        gateway.kill().await;
        let mut command = Command::new("nsenter");
        command.args([
            "--user",
            "--mount",
            "--preserve-credentials",
            "--target",
            &self.holder.id().unwrap().to_string(),
        ]);
        command.args([env!("CARGO_BIN_EXE_haip"), "serve", "--log=off", "--listen", &gateway.address]).args(flags);
        command.arg("--data-dir").arg(self.mount_point.path().join("data")).env("HAIP_JWT_SECRET", SECRET);
        gateway.process = command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        wait_until(|| "the gateway to start".into(), async || get_ready_status(gateway).await).await;
    }

    /// Writes another program's file until no byte is free.
    fn fill(&self) {
        let path = format!("/proc/{}/root{}/filler", self.holder.id().unwrap(), self.mount_point.path().display());
        let mut file = std::fs::File::options().append(true).create(true).open(path).unwrap();
        let error = std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }
}

async fn send_request(gateway: &Gateway, method: &str, name: &str) -> u16 {
    gateway.http(method, &format!("/conversations/{name}"), &json!({})).send().await.unwrap().status().as_u16()
}

/// Stores 1 MB that does not compress, in a prompt and its echo, and returns the status.
async fn post_large_run(gateway: &Gateway, name: &str) -> u16 {
    let body = json!({"sessionId": name, "prompt": Alphanumeric.sample_string(&mut rand::rng(), 500_000)});
    gateway.http("POST", "/runs", &json!({})).json(&body).send().await.unwrap().status().as_u16()
}

/// Stores `run_count` large runs in the conversation `name`.
async fn store_large_conversation(gateway: &Gateway, name: &str, run_count: usize) {
    for _ in 0..run_count {
        let post = async || (post_large_run(gateway, name).await == 202).then_some(());
        wait_until(|| "a run to be accepted".into(), post).await;
    }
}

async fn wait_for_readiness(gateway: &Gateway, status: u16) {
    wait_until(
        || format!("{status} from /ready"),
        async || (get_ready_status(gateway).await == Some(status)).then_some(()),
    )
    .await;
}

async fn assert_serves(gateway: &Gateway) {
    wait_for_readiness(gateway, 200).await;
    let client = Peer::client(gateway, "").await;
    client.send_message("USER", &["recovered"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
}

#[tokio::test]
async fn a_gateway_that_fills_its_disk_restarts_and_recovers_after_deletions() {
    let (mut gateway, disk) = (Gateway::start(&[]).await, SmallDisk::mount("24m").await);
    disk.restart(&mut gateway, &[]).await;
    let mut accepted = Vec::new();
    for name in numbered_strings(0..24) {
        match post_large_run(&gateway, &name).await {
            202 => accepted.push(name),
            status => {
                assert_eq!(status, 503);
                break;
            }
        }
    }
    assert!((4..24).contains(&accepted.len()), "{accepted:?}");

    disk.restart(&mut gateway, &[]).await;
    let retained = accepted.pop().unwrap();
    for name in &accepted {
        assert_eq!(
            [send_request(&gateway, "GET", name).await, send_request(&gateway, "DELETE", name).await],
            [200, 204]
        );
    }
    assert_serves(&gateway).await;
    assert_eq!(send_request(&gateway, "GET", &retained).await, 200);
}

#[tokio::test]
async fn after_another_program_fills_the_disk_a_conversation_larger_than_the_reserve_can_be_deleted() {
    let (mut gateway, disk) = (Gateway::start(&[]).await, SmallDisk::mount("48m").await);
    let flags = ["--replay-window=250ms"];
    disk.restart(&mut gateway, &flags).await;
    store_large_conversation(&gateway, "large", 12).await;
    assert_eq!(post_large_run(&gateway, "retained").await, 202);
    // The journal's segment is closed and deleted, so that only the deletion can free space.
    sleep(Duration::from_secs(7)).await;
    disk.fill();
    wait_for_readiness(&gateway, 503).await;
    assert_eq!(post_large_run(&gateway, "new").await, 503);
    gateway.kill().await;
    disk.fill();

    disk.restart(&mut gateway, &flags).await;
    assert_eq!(get_ready_status(&gateway).await, Some(503));
    assert_eq!(send_request(&gateway, "DELETE", "large").await, 204);
    assert_serves(&gateway).await;
    disk.restart(&mut gateway, &flags).await;
    assert_eq!(
        [send_request(&gateway, "GET", "large").await, send_request(&gateway, "GET", "retained").await],
        [404, 200]
    );
}

#[tokio::test]
async fn expiry_frees_a_full_disk() {
    let (mut gateway, disk) = (Gateway::start(&[]).await, SmallDisk::mount("48m").await);
    disk.restart(&mut gateway, &["--replay-window=250ms", "--retention=9s"]).await;
    store_large_conversation(&gateway, "large", 12).await;
    sleep(Duration::from_secs(7)).await;
    disk.fill();
    wait_for_readiness(&gateway, 503).await;
    assert_serves(&gateway).await;
    assert_eq!(send_request(&gateway, "GET", "large").await, 404);
}

/// Stores a conversation of 8 MB, and sets `maxmemory` just below what Redis then uses.
async fn fill_redis(gateway: &Gateway, redis: &Redis) {
    store_large_conversation(gateway, "large", 8).await;
    sleep(Duration::from_secs(1)).await;
    redis.query::<()>("CONFIG SET maxmemory 7000000").await;
}

#[tokio::test]
async fn a_full_redis_accepts_a_restart_and_a_deletion() {
    let redis = Redis::start().await;
    let mut gateway = Gateway::start(&["--store", &redis.url(), "--replay-window=250ms"]).await;
    assert_eq!(post_large_run(&gateway, "first").await, 202);
    fill_redis(&gateway, &redis).await;
    // This is likely to come before the node has noticed.
    assert_eq!(send_request(&gateway, "DELETE", "first").await, 204);
    wait_for_readiness(&gateway, 503).await;
    gateway.restart().await;
    assert_eq!(post_large_run(&gateway, "new").await, 503);
    assert_eq!(
        [send_request(&gateway, "GET", "large").await, send_request(&gateway, "DELETE", "large").await],
        [200, 204]
    );
    assert_serves(&gateway).await;
}

#[tokio::test]
async fn expiry_frees_a_full_redis() {
    let redis = Redis::start().await;
    let gateway = Gateway::start(&["--store", &redis.url(), "--replay-window=250ms", "--retention=5s"]).await;
    fill_redis(&gateway, &redis).await;
    wait_for_readiness(&gateway, 503).await;
    assert_serves(&gateway).await;
    assert_eq!(send_request(&gateway, "GET", "large").await, 404);
}
