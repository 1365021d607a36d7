//! Counts memory by owner, and evicts the heaviest holders past a limit.
//!
//! A holder of less than [`MIN_CHARGE_BYTES`] needs no [`Charge`], so an ordinary frame never reaches this module.

use dashmap::DashMap;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};
use std::collections::{BinaryHeap, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Charges are rounded down to a multiple of this size.
pub(crate) const MIN_CHARGE_BYTES: usize = 16 << 10;
/// Evicted holders keep their memory until their tasks run, so an account can exceed its share by this factor.
const HARD_LIMIT_FACTOR: usize = 2;
const MAX_CONCURRENT_LOADS: usize = 8;
/// The time between the loads of an account that is over its share. Cached data expires meanwhile.
const THROTTLED_LOAD_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct MemoryPool {
    limit: usize,
    share: usize,
    used_bytes: IntGauge,
    /// The part of `used_bytes` whose holders have been evicted.
    evicted_bytes: AtomicUsize,
    released_bytes: AtomicUsize,
    /// Evictions and delays.
    pressure_events: IntCounter,
    hasher: RandomState,
    accounts: DashMap<u64, Weak<Account>>,
    /// Held by the one thread that evicts for the whole pool.
    eviction_lock: Mutex<()>,
}

/// One owner's use of a pool. It exists only while it is referenced.
pub(crate) struct Account {
    pool: Arc<MemoryPool>,
    owner_hash: u64,
    used_bytes: AtomicUsize,
    evicted_bytes: AtomicUsize,
    /// The evictable holders, by address.
    holders: Mutex<HashMap<usize, Arc<Holder>>>,
    load_permits: Semaphore,
    load_throttle: tokio::sync::Mutex<()>,
    overdraft_permit: Arc<Semaphore>,
}

struct Holder {
    state: Mutex<HolderState>,
    on_evict: Box<dyn Fn() + Send + Sync>,
}

#[derive(Clone, Copy, Default)]
struct HolderState {
    byte_count: usize,
    is_evicted: bool,
}

/// The memory of one holder, which counts against its account until this is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    holder: Option<Arc<Holder>>,
    byte_count: usize,
}

impl MemoryPool {
    pub fn new(limit: usize, share: usize, used_bytes: IntGauge, pressure_events: IntCounter) -> Arc<Self> {
        let (evicted_bytes, released_bytes, hasher, accounts, eviction_lock) = Default::default();
        Arc::new(Self {
            limit,
            share,
            used_bytes,
            evicted_bytes,
            released_bytes,
            pressure_events,
            hasher,
            accounts,
            eviction_lock,
        })
    }

    pub fn share(&self) -> usize {
        self.share
    }

    pub fn get_account(self: &Arc<Self>, owner: impl Hash) -> Arc<Account> {
        let owner_hash = self.hasher.hash_one(owner);
        let mut entry = self.accounts.entry(owner_hash).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let account = Arc::new(Account::new(self.clone(), owner_hash));
            *entry = Arc::downgrade(&account);
            account
        })
    }

    /// Whether any account can be over its share. It takes no lock.
    pub fn is_contended(&self) -> bool {
        self.used_bytes() > self.share
    }

    pub fn take_released_bytes(&self) -> usize {
        self.released_bytes.swap(0, Relaxed)
    }

    fn used_bytes(&self) -> usize {
        usize::try_from(self.used_bytes.get()).unwrap_or(0)
    }

    fn is_over_limit(&self) -> bool {
        self.used_bytes().saturating_sub(self.evicted_bytes.load(Relaxed)) > self.limit
    }

    /// Evicts the heaviest holder of the heaviest account, until the pool is within its limit.
    fn enforce_limit(&self) {
        let Some(_guard) = self.is_over_limit().then(|| self.eviction_lock.try_lock()).flatten() else { return };
        // Collected first, because dropping an account locks its shard.
        let accounts: Vec<Arc<Account>> = self.accounts.iter().filter_map(|account| account.upgrade()).collect();
        let mut heaviest: BinaryHeap<(usize, usize)> =
            accounts.iter().enumerate().map(|(index, account)| (account.active_bytes(), index)).collect();
        while self.is_over_limit()
            && let Some((_, index)) = heaviest.pop()
        {
            if accounts[index].evict_heaviest_holder() {
                heaviest.push((accounts[index].active_bytes(), index));
            }
        }
    }
}

impl Account {
    fn new(pool: Arc<MemoryPool>, owner_hash: u64) -> Self {
        Self {
            pool,
            owner_hash,
            used_bytes: AtomicUsize::new(0),
            evicted_bytes: AtomicUsize::new(0),
            holders: Mutex::default(),
            load_permits: Semaphore::new(MAX_CONCURRENT_LOADS),
            load_throttle: tokio::sync::Mutex::new(()),
            overdraft_permit: Arc::new(Semaphore::new(1)),
        }
    }

    /// A charge for memory that its holder cannot release on demand.
    pub fn create_charge(self: Arc<Self>) -> Charge {
        Charge { account: self, holder: None, byte_count: 0 }
    }

    /// A charge whose holder must release its memory after `on_evict`, which is called at most once, on any thread.
    pub fn create_evictable_charge(self: Arc<Self>, on_evict: impl Fn() + Send + Sync + 'static) -> Charge {
        let holder = Arc::new(Holder { state: Mutex::default(), on_evict: Box::new(on_evict) });
        self.holders.lock().insert(Arc::as_ptr(&holder).addr(), holder.clone());
        Charge { account: self, holder: Some(holder), byte_count: 0 }
    }

    /// Whether it exceeds its share or, while the pool is full, the average of the accounts.
    pub fn is_over_share(&self) -> bool {
        let (used_bytes, pool) = (self.used_bytes.load(Relaxed), &*self.pool);
        used_bytes > pool.share || pool.is_over_limit() && used_bytes > pool.limit / pool.accounts.len().max(1)
    }

    /// Waits until the account may load more data from the store. It is never blocked for good, only slowed.
    pub async fn acquire_load_permit(&self) -> Option<SemaphorePermit<'_>> {
        let permit = self.load_permits.acquire().await.ok();
        if self.is_over_share() {
            self.pool.pressure_events.inc();
            let _guard = self.load_throttle.lock().await;
            tokio::time::sleep(THROTTLED_LOAD_INTERVAL).await;
        }
        permit
    }

    /// One holder at a time may grow past the share, so that holders that must grow to finish cannot deadlock.
    pub fn try_acquire_overdraft(&self) -> Option<OwnedSemaphorePermit> {
        self.overdraft_permit.clone().try_acquire_owned().inspect_err(|_| self.pool.pressure_events.inc()).ok()
    }

    fn active_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed).saturating_sub(self.evicted_bytes.load(Relaxed))
    }

    /// Returns false if no holder can be evicted.
    fn evict_heaviest_holder(&self) -> bool {
        let holders = self.holders.lock();
        let candidates = holders.values().map(|holder| (*holder.state.lock(), holder));
        let candidates = candidates.filter(|(state, _)| !state.is_evicted && state.byte_count > 0);
        candidates.max_by_key(|(state, _)| state.byte_count).inspect(|(_, holder)| self.evict_holder(holder)).is_some()
    }

    fn evict_holder(&self, holder: &Holder) {
        let mut state = holder.state.lock();
        if !std::mem::replace(&mut state.is_evicted, true) {
            self.record_evicted_change(0, state.byte_count);
            drop(state);
            self.pool.pressure_events.inc();
            (holder.on_evict)();
        }
    }

    fn record_evicted_change(&self, previous: usize, current: usize) {
        for counter in [&self.evicted_bytes, &self.pool.evicted_bytes] {
            counter.fetch_add(current.wrapping_sub(previous), Relaxed);
        }
    }

    fn record_used_change(&self, previous: usize, current: usize) {
        self.used_bytes.fetch_add(current.wrapping_sub(previous), Relaxed);
        self.pool.used_bytes.add(current as i64 - previous as i64);
        if current < previous {
            self.pool.released_bytes.fetch_add(previous - current, Relaxed);
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.pool.accounts.remove_if(&self.owner_hash, |_, account| account.strong_count() == 0);
    }
}

impl Charge {
    pub fn is_empty(&self) -> bool {
        self.byte_count == 0
    }

    /// Whether the account has no capacity even for the memory of evicted holders.
    pub fn is_over_hard_limit(&self) -> bool {
        self.account.used_bytes.load(Relaxed) > HARD_LIMIT_FACTOR * self.account.pool.share
    }

    /// Records that the holder now has `byte_count` bytes. Growth may evict any holder, including this one.
    pub fn set_size(&mut self, byte_count: usize) {
        let current = byte_count - byte_count % MIN_CHARGE_BYTES;
        let (previous, account) = (std::mem::replace(&mut self.byte_count, current), &*self.account);
        if current == previous {
            return;
        }
        let Some(holder) = &self.holder else { return account.record_used_change(previous, current) };
        let mut state = holder.state.lock();
        state.byte_count = current;
        account.record_used_change(previous, current);
        if state.is_evicted {
            return account.record_evicted_change(previous, current);
        }
        drop(state);
        if current > previous {
            while account.active_bytes() > account.pool.share && account.evict_heaviest_holder() {}
            if self.is_over_hard_limit() {
                account.evict_holder(holder);
            }
            account.pool.enforce_limit();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set_size(0);
        if let Some(holder) = &self.holder {
            self.account.holders.lock().remove(&Arc::as_ptr(holder).addr());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    struct Fixture {
        pool: Arc<MemoryPool>,
        evicted_names: Arc<Mutex<Vec<&'static str>>>,
    }

    impl Fixture {
        fn new(limit: usize, share: usize) -> Self {
            let (used, events) = (IntGauge::new("a", "a").unwrap(), IntCounter::new("b", "b").unwrap());
            Self { pool: MemoryPool::new(limit, share, used, events), evicted_names: Arc::default() }
        }

        fn create_charge(&self, owner: &str, name: &'static str, byte_count: usize) -> Charge {
            let names = self.evicted_names.clone();
            let mut charge = self.pool.get_account(owner).create_evictable_charge(move || names.lock().push(name));
            charge.set_size(byte_count);
            charge
        }
    }

    #[test]
    fn an_owner_over_its_share_loses_only_its_heaviest_holder() {
        let fixture = Fixture::new(100 * MIB, 10 * MIB);
        let _other = fixture.create_charge("b", "other", 9 * MIB);
        let _charges = [("small", 2), ("large", 6), ("newest", 3), ("after", 1)]
            .map(|(name, size)| fixture.create_charge("a", name, size * MIB));
        assert_eq!(*fixture.evicted_names.lock(), ["large"]);
    }

    #[test]
    fn a_full_pool_evicts_from_the_heaviest_owner() {
        let fixture = Fixture::new(20 * MIB, 10 * MIB);
        let _charges = [("a", "a1", 5), ("a", "a2", 4), ("b", "b1", 7), ("c", "c1", 6)]
            .map(|(owner, name, size)| fixture.create_charge(owner, name, size * MIB));
        assert_eq!(*fixture.evicted_names.lock(), ["a1"]);
    }

    #[test]
    fn a_holder_that_grows_past_the_hard_limit_is_evicted() {
        let fixture = Fixture::new(100 * MIB, 10 * MIB);
        let _charges = [("first", 10), ("second", 9), ("third", 2)]
            .map(|(name, size)| fixture.create_charge("a", name, size * MIB));
        assert_eq!(*fixture.evicted_names.lock(), ["first", "second", "third"]);
    }

    #[test]
    fn dropped_charges_leave_no_bytes_and_no_account() {
        let fixture = Fixture::new(100 * MIB, 10 * MIB);
        drop([8, 7].map(|size| fixture.create_charge("a", "holder", size * MIB)));
        let pool = &fixture.pool;
        assert_eq!((pool.used_bytes(), pool.evicted_bytes.load(Relaxed), pool.accounts.len()), (0, 0, 0));
        assert_eq!(pool.take_released_bytes(), 15 * MIB);
    }
}
