use super::{Redis, Value, json, merge_json, wait_until};
use std::path::PathBuf;
use std::process::Stdio;
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::{Child, Command};

pub const SECRET: &str = "a secret for tests, of over thirty-two bytes";

/// The `haip` command, without the `HAIP_*` variables of the test's environment.
pub fn haip_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_haip"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HAIP_")) {
        command.env_remove(name);
    }
    command.env("HAIP_JWT_SECRET", SECRET).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Signs a user token for the subject `ada`. `claims` overrides the default claims.
pub fn sign_token(claims: &Value) -> String {
    let now = jsonwebtoken::get_current_timestamp();
    let default_claims = json!({"sub": "ada", "iat": now, "exp": now + 600, "iss": "haip-gateway", "aud": "haip"});
    let key = jsonwebtoken::EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
    jsonwebtoken::encode(&Default::default(), &merge_json(default_claims, claims), &key).unwrap()
}

/// `haip serve` on a free loopback port. Dropping it kills the process and removes its data directory.
///
/// With `HAIP_TEST_STORE=redis`, a gateway started without `--store` gets its own Redis server.
pub struct Gateway {
    /// `HOST:PORT`, which stays the same across restarts.
    pub address: String,
    pub process: Child,
    directory: TempDir,
    flags: Vec<String>,
    _redis: Option<Redis>,
    /// Bound and never listening, which reserves the port during a restart.
    _port: TcpSocket,
}

impl Gateway {
    pub async fn start(flags: &[&str]) -> Self {
        let (directory, mut flags) =
            (tempfile::tempdir().unwrap(), flags.iter().map(|flag| flag.to_string()).collect::<Vec<_>>());
        let redis = match std::env::var("HAIP_TEST_STORE").as_deref() {
            Ok("redis") if !flags.iter().any(|flag| flag == "--store") => Some(Redis::start().await),
            Ok("redis") | Err(_) => None,
            Ok(other) => panic!("HAIP_TEST_STORE is {other}, and can only be redis"),
        };
        flags.extend(redis.iter().flat_map(|redis| ["--store".into(), redis.url()]));
        let port = TcpSocket::new_v4().unwrap();
        port.set_reuseaddr(true).and_then(|()| port.bind(([127, 0, 0, 1], 0).into())).unwrap();
        let (process, address) = spawn_server(&directory, &port.local_addr().unwrap().to_string(), &flags).await;
        Self { address, process, directory, flags, _redis: redis, _port: port }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    /// The stdout and stderr of the current process.
    pub fn output(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("output")).unwrap()
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        _ = self.process.kill().await;
    }

    /// Kills the process if it is running, and starts another on the same port and data directory.
    pub async fn restart(&mut self) {
        self.kill().await;
        (self.process, _) = spawn_server(&self.directory, &self.address, &self.flags).await;
    }

    /// Builds a request whose bearer token has `claims`.
    pub fn http(&self, method: &str, path: &str, claims: &Value) -> reqwest::RequestBuilder {
        // Loading the system's certificates would take longer than most tests.
        let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
        client
            .request(method.parse().unwrap(), format!("http://{}{path}", self.address))
            .bearer_auth(sign_token(claims))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let output = self.output();
            assert!(!output.contains("panicked at"), "{output}");
        }
    }
}

async fn spawn_server(directory: &TempDir, listen: &str, flags: &[String]) -> (Child, String) {
    let path = directory.path().join("output");
    let output = std::fs::File::create(&path).unwrap();
    let mut command = haip_command();
    command.args(["serve", "--listen", listen, "--data-dir"]).arg(directory.path().join("data")).args(flags);
    let process = command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
    let read_output = || std::fs::read_to_string(&path).unwrap();
    let address = async || Some(read_output().split_once("listening on ")?.1.split_once(',')?.0.to_string());
    (process, wait_until(|| format!("the gateway to start: {}", read_output()), address).await)
}

/// Sends a signal, such as `STOP` or `CONT`, to a process that the test started.
pub async fn send_signal(process: &Child, name: &str) {
    let kill = format!("kill -s {name} {}", process.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    // `kill` returns before the threads have stopped.
    let is_running = |thread: std::fs::DirEntry| {
        let status = std::fs::read_to_string(thread.path().join("status")).unwrap_or_default();
        ["State:\tR", "State:\tS", "State:\tD"].iter().any(|state| status.contains(state))
    };
    let list_threads =
        || std::fs::read_dir(format!("/proc/{}/task", process.id().unwrap())).into_iter().flatten().flatten();
    let has_taken_effect = async || (name != "STOP" || !list_threads().any(is_running)).then_some(());
    wait_until(|| "the process to stop".into(), has_taken_effect).await;
}
