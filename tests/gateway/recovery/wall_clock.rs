//! A step of the wall clock, which is also how a suspend appears to a process, erases nothing and delays no deadline.

use crate::support::*;
use std::time::SystemTime;
use tempfile::TempDir;

const TWO_DAYS_IN_SECONDS: i64 = 2 * 24 * 3600;

/// Adds the number of seconds in the link `offset` to the wall clock. A link's target is replaced atomically.
const CLOCK_SHIM: &str = r#"
    #include <stdlib.h>
    #include <sys/syscall.h>
    #include <time.h>
    #include <unistd.h>
    int clock_gettime(clockid_t clock, struct timespec *time) {
        char offset[32] = {0};
        int result = syscall(SYS_clock_gettime, clock, time);
        if (clock == CLOCK_REALTIME && readlink("offset", offset, 31) > 0) time->tv_sec += atol(offset);
        return result;
    }"#;

/// A gateway on the embedded store, whose wall clock the test sets.
struct SteppedGateway {
    gateway: Gateway,
    directory: TempDir,
    offset_seconds: i64,
}

impl SteppedGateway {
    async fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("clock.c"), CLOCK_SHIM).unwrap();
        let mut compile = tokio::process::Command::new("cc");
        compile.current_dir(&directory).args(["-shared", "-fPIC", "-o", "clock.so", "clock.c"]);
        assert!(compile.status().await.unwrap().success());
        let mut this = Self { gateway: Gateway::start(&[]).await, directory, offset_seconds: 0 };
        this.restart().await;
        this
    }

    async fn restart(&mut self) {
        self.gateway.kill().await;
        let mut serve = haip_command();
        serve.args(["serve", "--log=off", "--agent-grace=1s", "--listen", &self.gateway.address, "--data-dir"]);
        serve.arg(self.gateway.data_dir()).current_dir(&self.directory).stdout(std::process::Stdio::null());
        self.gateway.process = serve.env("LD_PRELOAD", self.directory.path().join("clock.so")).spawn().unwrap();
        let is_ready = async || self.gateway.http("GET", "/ready", &json!({})).send().await.ok();
        wait_until(|| "the gateway to start".into(), is_ready).await;
    }

    fn set_offset(&mut self, offset_seconds: i64) {
        let (temporary_path, path) = (self.directory.path().join("offset.new"), self.directory.path().join("offset"));
        std::os::unix::fs::symlink(offset_seconds.to_string(), &temporary_path).unwrap();
        std::fs::rename(temporary_path, path).unwrap();
        self.offset_seconds = offset_seconds;
    }

    fn wall_seconds(&self) -> i64 {
        jsonwebtoken::get_current_timestamp().cast_signed() + self.offset_seconds
    }

    fn request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        self.gateway.http(method, path, &json!({"iat": self.wall_seconds(), "exp": self.wall_seconds() + 600}))
    }

    async fn post_run(&self, conversation: &str, agent: &str) -> Value {
        let body = json!({"sessionId": conversation, "prompt": "hello", "agent": agent});
        self.request("POST", "/runs")
            .json(&body)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    async fn get_transcript(&self, conversation: &str) -> Value {
        self.request("GET", &format!("/conversations/{conversation}")).send().await.unwrap().json().await.unwrap()
    }
}

async fn check_step(offset_seconds: i64) {
    let mut gateway = SteppedGateway::start().await;
    gateway.post_run("before", "echo").await;
    gateway.set_offset(offset_seconds);
    gateway.post_run("after", "absent").await;
    gateway.restart().await;

    let has_timed_out = async || gateway.get_transcript("after").await.get("activeRun").is_none().then_some(());
    wait_until(|| "the agent grace period to end".into(), has_timed_out).await;
    for conversation in ["before", "after"] {
        assert_eq!(gateway.get_transcript(conversation).await["messages"][0]["text"], "hello", "{conversation}");
    }
    let run = gateway.post_run("new", "echo").await;
    let accepted_at = humantime::parse_rfc3339(run["acceptedAt"].as_str().unwrap()).unwrap();
    let accepted_seconds = accepted_at.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs().cast_signed();
    assert!(accepted_seconds.abs_diff(gateway.wall_seconds()) < 60, "{run} does not show the wall clock");
}

#[tokio::test]
async fn a_forward_step_erases_nothing() {
    check_step(TWO_DAYS_IN_SECONDS).await;
}

#[tokio::test]
async fn a_backward_step_delays_no_deadline() {
    check_step(-TWO_DAYS_IN_SECONDS).await;
}
