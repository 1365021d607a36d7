//! The three connections to one primary.
//!
//! None is ever reopened. A server that restarted or was replaced may have lost writes, so whatever was read through
//! a shard fails with it.

use super::error::convert_error;
use super::keys::Bucket;
use super::topology::{Address, Connector};
use crate::conversation::NodeId;
use crate::store::error::StoreError;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, InfoDict, PushInfo, PushKind};
use redis::{RedisResult, ScriptInvocation, cmd, pipe};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use tokio::sync::SetOnce;
use tokio_util::task::AbortOnDropHandle;

const MIN_MAJOR_VERSION: u32 = 7;
const WAIT_TIMEOUT_MS: u64 = 1000;
/// Calls that can be handed to a connection between two of its writes.
const PIPELINE_DEPTH: usize = 1024;

/// Well below 1 s, the shortest idle `timeout` after which Redis closes a connection.
const PING_INTERVAL: Duration = Duration::from_millis(400);
/// The free memory that a full server needs to count as recovered: one node's pending appends, or a quarter of a small
/// `maxmemory`. Closing sessions frees a little memory, so without this margin the node would flap between the states.
const RECOVERY_HEADROOM: u64 = 16 << 20;
/// A script, so that it also writes to a full Redis.
const CONFIRM_SCRIPT: &str = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], '', 'PX', ARGV[1])";

pub(super) struct Shard {
    pub address: Address,
    commands: MultiplexedConnection,
    /// Redis limits what a subscriber may have unread, and a large reply would count.
    notifications: MultiplexedConnection,
    /// `WAIT` blocks its connection.
    waits: MultiplexedConnection,
    /// How many replicas must have a write before it counts as synced.
    required_replicas: AtomicUsize,
    /// Set when the server reaches `maxmemory`, and cleared when it has [`RECOVERY_HEADROOM`].
    is_full: AtomicBool,
    pub failure: Arc<SetOnce<StoreError>>,
    _ping_tasks: [AbortOnDropHandle<()>; 3],
}

impl Shard {
    pub async fn connect(
        connector: &Connector,
        address: &Address,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Self, StoreError> {
        let failure = Arc::new(SetOnce::new());
        let (on_close, closed) =
            (failure.clone(), StoreError::Unavailable(format!("Redis at {address} closed the connection")));
        let handle_push = move |push: PushInfo| {
            match push.kind {
                PushKind::Disconnection => _ = on_close.set(closed.clone()),
                _ => on_push(push),
            }
            Ok::<(), Infallible>(())
        };
        let config = AsyncConnectionConfig::new().set_pipeline_buffer_size(PIPELINE_DEPTH).set_push_sender(handle_push);
        let connect = || connector.connect(address, config.clone());
        let (commands, notifications, waits) = tokio::try_join!(connect(), connect(), connect())?;
        let _ping_tasks = [&commands, &notifications, &waits]
            .map(|connection| AbortOnDropHandle::new(tokio::spawn(ping_periodically(connection.clone()))));
        let shard = Self {
            address: address.clone(),
            commands,
            notifications,
            waits,
            required_replicas: AtomicUsize::new(0),
            is_full: AtomicBool::new(false),
            failure,
            _ping_tasks,
        };
        shard.check_settings().await?;
        Ok(shard)
    }

    async fn check_settings(&self) -> Result<(), StoreError> {
        let info: InfoDict = self.query(&cmd("INFO")).await?;
        let field = |name| info.get::<String>(name).unwrap_or_default();
        let (version, policy) = (field("redis_version"), field("maxmemory_policy"));
        let is_old = |major: &str| major.parse().is_ok_and(|major: u32| major < MIN_MAJOR_VERSION);
        let cause = if version.split('.').next().is_some_and(is_old) {
            format!("has version {version}; {MIN_MAJOR_VERSION}.0 or later is needed")
        } else if policy != "noeviction" {
            // Every key has a time to live, so the volatile policies are no safer than the others.
            format!("has maxmemory-policy {policy}, which could drop live conversations; set it to noeviction")
        } else {
            return Ok(());
        };
        Err(StoreError::InvalidConfig(format!("Redis at {} {cause}", self.address)))
    }

    /// Checks that the server is still a primary, and determines how many replicas to wait for: `required`, or else one if
    /// it has any. Returns how many are online. It also samples memory use, and proves that messages still arrive.
    pub async fn refresh_status(&self, required: Option<usize>) -> Result<usize, StoreError> {
        let info: InfoDict = self.check_result(
            cmd("INFO").arg("replication").arg("memory").query_async(&mut self.notifications.clone()).await,
        )?;
        if info.get::<String>("role").as_deref() != Some("master") {
            return Err(self.fail(StoreError::Unavailable(format!("Redis at {} is a replica", self.address))));
        }
        self.update_is_full(&info);
        let is_online = |index: &usize| {
            info.get(&format!("slave{index}")).is_some_and(|line: String| line.contains("state=online"))
        };
        let online = (0..info.get("connected_slaves").unwrap_or(0)).filter(is_online).count();
        let replicas = required.unwrap_or(online.min(1));
        match self.required_replicas.swap(replicas, SeqCst) {
            _ if required.is_some() => {}
            previous if previous < replicas => {
                tracing::info!(redis = %self.address, replicas, "acks wait for replicas")
            }
            previous if previous > replicas => {
                tracing::warn!(redis = %self.address, "no replica is left for acks to wait for")
            }
            _ => {}
        }
        Ok(online)
    }

    fn update_is_full(&self, info: &InfoDict) {
        let get_bytes = |name| info.get::<u64>(name).unwrap_or(0);
        let (limit, used) =
            (get_bytes("maxmemory"), get_bytes("used_memory").saturating_sub(get_bytes("mem_not_counted_for_evict")));
        if limit == 0 || used + RECOVERY_HEADROOM.min(limit / 4) <= limit {
            self.is_full.store(false, SeqCst);
        } else if used > limit {
            self.is_full.store(true, SeqCst);
        }
    }

    pub fn check_capacity(&self) -> Result<(), StoreError> {
        if self.is_full.load(SeqCst) {
            return Err(StoreError::Unavailable(format!("Redis at {} has reached maxmemory", self.address)));
        }
        Ok(())
    }

    pub fn required_replicas(&self) -> usize {
        self.required_replicas.load(SeqCst)
    }

    pub async fn subscribe(&self, bucket: Bucket, node: NodeId) -> Result<(), StoreError> {
        self.check_result(cmd("SSUBSCRIBE").arg(bucket.channel(node)).exec_async(&mut self.notifications.clone()).await)
    }

    /// Waits until the replicas have everything that the primary has now, from any node. `bucket` is one of its own.
    pub async fn wait_for_replicas(&self, bucket: Bucket) -> Result<(), StoreError> {
        let (required, mut commands) = (self.required_replicas(), pipe());
        // `WAIT` covers only what came before its own connection's last write.
        commands.cmd("EVAL").arg(CONFIRM_SCRIPT).arg(1).arg(bucket.key("confirm")).arg(WAIT_TIMEOUT_MS * 60).ignore();
        commands.cmd("WAIT").arg(required).arg(WAIT_TIMEOUT_MS);
        let (confirmed,): (usize,) = self.check_result(commands.query_async(&mut self.waits.clone()).await)?;
        if confirmed < required {
            let cause = format!("only {confirmed} of {required} replicas of Redis at {} confirm writes", self.address);
            return Err(StoreError::Unavailable(cause));
        }
        Ok(())
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        self.check_result(command.query_async(&mut self.commands.clone()).await)
    }

    pub async fn invoke<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> Result<T, StoreError> {
        self.check_result(call.invoke_async(&mut self.commands.clone()).await)
    }

    pub fn fail(&self, error: StoreError) -> StoreError {
        _ = self.failure.set(error.clone());
        error
    }

    /// An error reply fails only its own call. An I/O error or a timeout fails the shard.
    fn check_result<T>(&self, result: RedisResult<T>) -> Result<T, StoreError> {
        result.map_err(|error| {
            if error.code() == Some("OOM") {
                self.is_full.store(true, SeqCst);
            }
            let converted = convert_error(&self.address, &error);
            if error.kind() == ErrorKind::Io { self.fail(converted) } else { converted }
        })
    }
}

/// Keeps `connection` from being closed as idle. Its errors surface in the calls that do real work.
async fn ping_periodically(mut connection: MultiplexedConnection) {
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        _ = cmd("PING").exec_async(&mut connection).await;
    }
}

impl Drop for Shard {
    /// Wakes the task that waits for `failure`.
    fn drop(&mut self) {
        self.fail(StoreError::Unavailable("the store has stopped".into()));
    }
}
