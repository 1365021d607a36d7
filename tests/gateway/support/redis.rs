use super::wait_until;
use redis::{FromRedisValue, InfoDict, RedisResult};
use std::process::Stdio;
use tempfile::TempDir;
use tokio::process::{Child, Command};

/// A `redis-server` on loopback, or the program that `HAIP_TEST_REDIS_SERVER` names. Dropping it kills the process.
pub struct Redis {
    pub port: u16,
    pub process: Child,
    directory: TempDir,
}

impl Redis {
    pub const CLUSTER_SETTINGS: &str = "cluster-enabled yes\ncluster-port {port}";

    pub async fn start() -> Self {
        Self::with("").await
    }

    /// `settings` are lines of its configuration file, in which each `{port}` becomes another unused port.
    pub async fn with(settings: &str) -> Self {
        for _ in 0..5 {
            let (directory, port) = (tempfile::tempdir().unwrap(), find_free_port());
            let mut text = format!("port {port}\nbind 127.0.0.1\nsave \"\"\nrepl-diskless-sync-delay 0\n{settings}\n");
            while text.contains("{port}") {
                text = text.replacen("{port}", &find_free_port().to_string(), 1);
            }
            std::fs::write(directory.path().join("redis.conf"), text).unwrap();
            match launch(&directory).await {
                Ok(process) => return Self { port, process, directory },
                Err(output) => assert!(output.contains("Address already in use"), "{output}"),
            }
        }
        panic!("no port is free");
    }

    /// Starts a Cluster of three shards, and waits until it serves every slot.
    pub async fn start_cluster() -> Vec<Self> {
        let shards = futures::future::join_all([(); 3].map(|()| Self::with(Self::CLUSTER_SETTINGS))).await;
        for (index, (shard, slots)) in shards.iter().zip(["0 5460", "5461 10922", "10923 16383"]).enumerate() {
            shard.query::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)).await;
            shard.query::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
        }
        for shard in &shards[1..] {
            shards[0].add_cluster_node(shard).await;
        }
        for shard in &shards {
            shard.wait_for_reply("CLUSTER INFO", "cluster_state:ok").await;
        }
        shards
    }

    pub async fn add_cluster_node(&self, node: &Self) {
        let (_, bus_port): (String, u16) = node.query("CONFIG GET cluster-port").await;
        self.query::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", node.port)).await;
    }

    /// Waits until the reply to `command` contains `pattern`.
    pub async fn wait_for_reply(&self, command: &str, pattern: &str) {
        let has_pattern = async || self.query::<String>(command).await.contains(pattern).then_some(());
        wait_until(|| format!("{command} to return {pattern}"), has_pattern).await;
    }

    /// Starts a replica of this server, and waits until it confirms writes.
    pub async fn start_replica(&self) -> Self {
        let replica = Self::with(&format!("replicaof 127.0.0.1 {}", self.port)).await;
        let is_online = async || self.query::<String>("INFO replication").await.contains("state=online").then_some(());
        wait_until(|| "the replica to be online".into(), is_online).await;
        self.query::<()>("INCR marker").await;
        self.wait_for_replication(&replica).await;
        replica
    }

    /// Waits until `replica` has everything that this server has now.
    pub async fn wait_for_replication(&self, replica: &Self) {
        let offset = self.get_replication_offset().await;
        let has_caught_up = async || (replica.get_replication_offset().await >= offset).then_some(());
        wait_until(|| "the replica to catch up".into(), has_caught_up).await;
    }

    async fn get_replication_offset(&self) -> u64 {
        self.query::<InfoDict>("INFO replication").await.get("master_repl_offset").unwrap()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs a command whose words have no spaces.
    pub async fn query<T: FromRedisValue>(&self, command: &str) -> T {
        let words: Vec<&str> = command.split(' ').collect();
        self.execute(redis::Cmd::new().arg(words)).await.unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub async fn execute<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let mut connection =
            redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&config).await?;
        command.query_async(&mut connection).await
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        _ = self.process.kill().await;
    }

    /// Kills the process if it is running, and starts another with whatever it had saved.
    pub async fn restart(&mut self) {
        self.kill().await;
        self.process = launch(&self.directory).await.unwrap();
    }
}

/// From below the range that the system gives to other sockets, so that it is still free after a restart.
fn find_free_port() -> u16 {
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| rand::random_range(12_000..32_000)).find(is_free).unwrap()
}

async fn launch(directory: &TempDir) -> Result<Child, String> {
    let path = directory.path().join("output");
    let output = std::fs::File::create(&path).unwrap();
    let mut command = Command::new(std::env::var("HAIP_TEST_REDIS_SERVER").unwrap_or("redis-server".into()));
    command.arg(directory.path().join("redis.conf")).current_dir(directory.path());
    if std::fs::read_to_string(directory.path().join("redis.conf")).unwrap().contains("sentinel monitor") {
        command.arg("--sentinel");
    }
    command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).kill_on_drop(true);
    let mut process = command.spawn().expect("redis-server is not installed");
    let read_output = || std::fs::read_to_string(&path).unwrap();
    let started = wait_until(
        || format!("redis-server to start: {}", read_output()),
        async || match process.try_wait().unwrap() {
            Some(_) => Some(Err(read_output())),
            None => {
                ["Ready to accept", "+monitor"].iter().any(|pattern| read_output().contains(pattern)).then_some(Ok(()))
            }
        },
    );
    started.await.map(|()| process)
}
