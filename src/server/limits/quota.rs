//! Each subject's resource usage on this node.
//!
//! Names are kept as keyed hashes, so a subject costs 20 bytes, and a conversation or a session with no socket 16.

use super::config::Limits;
use super::rate::{Cost, RateLimiter};
use crate::clock;
use crate::wire::Timestamp;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

const MIN_EVICTION_INTERVAL: Duration = Duration::from_secs(1);
const MAX_EVICTION_INTERVAL: Duration = Duration::from_secs(10);

/// In two halves, so that table entries need no padding.
pub(in crate::server) type SubjectHash = [u32; 2];
/// A session or conversation of a subject. A hash collision only makes the count one too low.
type ResourceKey = (SubjectHash, u32);
/// Seconds since the Unix epoch.
type Expiry = u32;

/// The value and description of a limit that has been reached. The message is sent to the peer.
#[derive(Debug, thiserror::Error)]
#[error("the limit of {0} {1} is reached")]
pub(in crate::server) struct LimitError(u32, &'static str);

pub(in crate::server) struct QuotaTracker {
    pub(super) frame_cost: Cost,
    pub(super) control_cost: Cost,
    limits: Limits,
    session_ttl: Duration,
    retention: Duration,
    hasher: RandomState,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    connections: u32,
    counts: HashMap<SubjectHash, Counts>,
    detached_sessions: HashMap<ResourceKey, Expiry>,
    conversations: HashMap<ResourceKey, Expiry>,
    /// By the name of the rate. An idle limiter is evicted.
    limiters: HashMap<(SubjectHash, &'static str), RateLimiter>,
}

#[derive(Default, PartialEq)]
struct Counts {
    connections: u32,
    sessions: u32,
    conversations: u32,
}

/// A client's socket or event stream, counted for as long as this exists.
pub(in crate::server) struct ConnectionPermit {
    quotas: Arc<QuotaTracker>,
    subject: SubjectHash,
}

impl QuotaTracker {
    pub fn new(limits: &Limits, session_ttl: Duration, retention: Duration) -> Arc<Self> {
        Arc::new(Self {
            frame_cost: Cost::at_rate(limits.frame_rate),
            control_cost: Cost::at_rate(limits.control_rate),
            limits: limits.clone(),
            session_ttl,
            retention,
            hasher: RandomState::new(),
            tables: Mutex::default(),
        })
    }

    pub fn hash_subject(&self, subject: &str) -> SubjectHash {
        let hash = self.hasher.hash_one(subject);
        [hash as u32, (hash >> 32) as u32]
    }

    fn hash_resource(&self, subject: SubjectHash, name: &str) -> ResourceKey {
        (subject, self.hasher.hash_one(name) as u32)
    }

    pub fn record_request(&self, subject: &str) -> Result<(), LimitError> {
        self.check_rate(subject, self.limits.request_rate, "requests a second for one subject")
    }

    pub fn open_socket(self: &Arc<Self>, subject: &str) -> Result<ConnectionPermit, LimitError> {
        self.check_rate(subject, self.limits.connection_rate, "new connections a second for one subject")?;
        self.open_stream(subject)
    }

    fn check_rate(&self, subject: &str, rate: u32, description: &'static str) -> Result<(), LimitError> {
        let (key, mut tables) = ((self.hash_subject(subject), description), self.tables.lock());
        let is_allowed = tables.limiters.entry(key).or_default().try_acquire(Cost::at_rate(rate), clock::now());
        if is_allowed { Ok(()) } else { Err(LimitError(rate, description)) }
    }

    pub fn open_stream(self: &Arc<Self>, subject: &str) -> Result<ConnectionPermit, LimitError> {
        let (subject, mut tables) = (self.hash_subject(subject), self.tables.lock());
        check_limit(tables.connections, self.limits.connections, "connections")?;
        let counts = tables.counts.entry(subject).or_default();
        check_limit(counts.connections, self.limits.connections_per_subject, "connections for one subject")?;
        counts.connections += 1;
        tables.connections += 1;
        Ok(ConnectionPermit { quotas: self.clone(), subject })
    }

    /// Checks that `subject` may have one more session.
    pub fn check_session_limit(&self, subject: &str) -> Result<(), LimitError> {
        let sessions = self.tables.lock().counts.get(&self.hash_subject(subject)).map_or(0, |counts| counts.sessions);
        check_limit(sessions, self.limits.sessions_per_subject, "sessions for one subject")
    }

    /// Counts a conversation for another `retention`. Only one that does not exist yet can be rejected.
    pub fn open_conversation(&self, subject: &str, name: &str, exists: bool) -> Result<(), LimitError> {
        let (key, tables) = (self.hash_resource(self.hash_subject(subject), name), &mut *self.tables.lock());
        if !tables.conversations.contains_key(&key) {
            let counts = tables.counts.entry(key.0).or_default();
            if !exists {
                check_limit(
                    counts.conversations,
                    self.limits.conversations_per_subject,
                    "conversations for one subject",
                )?;
            }
            counts.conversations += 1;
        }
        tables.conversations.insert(key, compute_expiry(self.retention));
        Ok(())
    }

    pub fn delete_conversation(&self, subject: &str, name: &str) {
        let (key, mut tables) = (self.hash_resource(self.hash_subject(subject), name), self.tables.lock());
        if tables.conversations.remove(&key).is_some() {
            tables.counts.entry(key.0).or_default().conversations -= 1;
        }
    }

    /// Evicts expired entries, for as long as it is polled.
    pub async fn evict_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(
                self.session_ttl.min(self.retention).clamp(MIN_EVICTION_INTERVAL, MAX_EVICTION_INTERVAL),
            )
            .await;
            self.tables.lock().evict_expired(clock::now());
        }
    }
}

impl Tables {
    fn evict_expired(&mut self, now: Timestamp) {
        let is_expired = |_: &ResourceKey, expiry: &mut Expiry| u64::from(*expiry) * 1000 <= now.0;
        for ((subject, _), _) in self.detached_sessions.extract_if(is_expired) {
            self.counts.entry(subject).or_default().sessions -= 1;
        }
        for ((subject, _), _) in self.conversations.extract_if(is_expired) {
            self.counts.entry(subject).or_default().conversations -= 1;
        }
        self.counts.retain(|_, counts| *counts != Counts::default());
        self.limiters.retain(|_, limiter| !limiter.is_idle(now));
        self.counts.shrink_to_fit();
        self.detached_sessions.shrink_to_fit();
        self.conversations.shrink_to_fit();
        self.limiters.shrink_to_fit();
    }
}

impl ConnectionPermit {
    pub fn subject(&self) -> SubjectHash {
        self.subject
    }

    /// Counts `session` as attached to this socket.
    pub fn attach(&self, session: &str) {
        let (key, mut tables) = (self.quotas.hash_resource(self.subject, session), self.quotas.tables.lock());
        if tables.detached_sessions.remove(&key).is_none() {
            tables.counts.entry(self.subject).or_default().sessions += 1;
        }
    }

    /// The session that was [attached](Self::attach) is counted until it can no longer be resumed.
    pub fn detach(&self, session: &str) {
        let (key, mut tables) = (self.quotas.hash_resource(self.subject, session), self.quotas.tables.lock());
        // After a takeover it was counted for both sockets.
        if tables.detached_sessions.insert(key, compute_expiry(self.quotas.session_ttl)).is_some() {
            tables.counts.entry(self.subject).or_default().sessions -= 1;
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut tables = self.quotas.tables.lock();
        tables.connections -= 1;
        tables.counts.entry(self.subject).or_default().connections -= 1;
    }
}

fn check_limit(count: u32, limit: u32, description: &'static str) -> Result<(), LimitError> {
    if count < limit { Ok(()) } else { Err(LimitError(limit, description)) }
}

fn compute_expiry(lifetime: Duration) -> Expiry {
    Expiry::try_from((clock::now() + lifetime).0.div_ceil(1000)).unwrap_or(Expiry::MAX)
}
