//! The summaries in the archive, and those that wait in memory for their conversation's next checkpoint.

use super::archive::{Archive, to_sql_time};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::summary::{ConversationSummary, SummaryCursor};
use crate::wire::Timestamp;
use parking_lot::Mutex;
use rusqlite::{OptionalExtension, Row, params};
use std::cmp::Reverse;
use std::collections::HashMap;

/// A conversation's owner and new summary.
pub(super) type SummaryChange = (Key, Option<ConversationSummary>);

/// Only a change that is pending here is written to the archive, and it is removed from here after the commit. So under
/// the lock, the archive is current for every owner and conversation that has no pending change.
#[derive(Default)]
pub(super) struct Summaries(Mutex<PendingSummaries>);

#[derive(Default)]
struct PendingSummaries {
    owner_by_key: HashMap<Key, Key>,
    owners: HashMap<Key, PendingOwner>,
}

struct PendingOwner {
    /// Includes the pending changes.
    stored_bytes: u64,
    summaries: HashMap<Key, Option<ConversationSummary>>,
}

impl Summaries {
    /// Returns the owner's stored bytes.
    pub fn put(&self, archive: &Archive, key: Key, (owner, summary): SummaryChange) -> Result<u64, StoreError> {
        let mut pending = self.0.lock();
        let get_size = |summary: &Option<ConversationSummary>| summary.as_ref().map_or(0, |it| it.stored_bytes);
        let previous_size = match pending.owners.get(&owner).and_then(|owner| owner.summaries.get(&key)) {
            Some(previous) => get_size(previous),
            None => read_owner_and_size(archive, key)?.map_or(0, |(_, size)| size),
        };
        let stored_bytes =
            pending.read_stored_bytes(archive, owner)?.saturating_sub(previous_size) + get_size(&summary);
        pending.owner_by_key.insert(key, owner);
        let owner = pending.owners.entry(owner).or_insert(PendingOwner { stored_bytes, summaries: HashMap::new() });
        owner.stored_bytes = stored_bytes;
        owner.summaries.insert(key, summary);
        Ok(stored_bytes)
    }

    /// Removes the summary of a conversation whose owner the caller does not know.
    pub fn remove(&self, archive: &Archive, key: Key) -> Result<(), StoreError> {
        let pending_owner = self.0.lock().owner_by_key.get(&key).copied();
        match pending_owner.or(read_owner_and_size(archive, key)?.map(|(owner, _)| owner)) {
            Some(owner) => self.put(archive, key, (owner, None)).map(drop),
            None => Ok(()),
        }
    }

    pub fn read_stored_bytes(&self, archive: &Archive, owner: Key) -> Result<u64, StoreError> {
        self.0.lock().read_stored_bytes(archive, owner)
    }

    pub fn list(
        &self,
        archive: &Archive,
        owner: Key,
        after: Option<SummaryCursor>,
        limit: usize,
    ) -> Result<Vec<(Key, ConversationSummary)>, StoreError> {
        let (pending, no_changes) = (self.0.lock(), HashMap::new());
        let changes = pending.owners.get(&owner).map_or(&no_changes, |owner| &owner.summaries);
        let end = after.map_or((Timestamp(u64::MAX), [u8::MAX; 16]), |after| (after.active_at, after.key.0));
        let mut query = archive.connection().prepare_cached(
            "SELECT key, stored_bytes, active_at, expires_at, listing FROM summaries
             WHERE owner = ? AND (active_at, key) < (?, ?) ORDER BY active_at DESC, key DESC",
        )?;
        let saved: Vec<(Key, ConversationSummary)> = query
            .query_map(params![owner.0, to_sql_time(end.0), end.1], parse_summary)?
            .filter(|row| !row.as_ref().is_ok_and(|(key, _)| changes.contains_key(key)))
            .take(limit)
            .collect::<Result<_, _>>()?;
        let mut page: Vec<(&Key, &ConversationSummary)> = changes
            .iter()
            .filter_map(|(key, summary)| Some((key, summary.as_ref()?)))
            .filter(|(key, summary)| (summary.active_at, key.0) < end)
            .chain(saved.iter().map(|(key, summary)| (key, summary)))
            .collect();
        let get_order = |(key, summary): &(&Key, &ConversationSummary)| Reverse((summary.active_at, key.0));
        if limit < page.len() {
            page.select_nth_unstable_by_key(limit, get_order);
            page.truncate(limit);
        }
        page.sort_unstable_by_key(get_order);
        Ok(page.into_iter().map(|(key, summary)| (*key, summary.clone())).collect())
    }

    /// Writes the pending change of `key`, if any. After the commit, pass it to [`mark_saved`](Self::mark_saved).
    pub fn save(&self, archive: &Archive, key: Key) -> Result<Option<SummaryChange>, StoreError> {
        let change = self.0.lock().get_change(key);
        change.map(|change| write_summary(archive, key, &change).map(|()| change)).transpose()
    }

    pub fn mark_saved(&self, key: Key, (owner_key, summary): &SummaryChange) {
        let pending = &mut *self.0.lock();
        let Some(owner) = pending.owners.get_mut(owner_key) else { return };
        if owner.summaries.get(&key) != Some(summary) {
            return;
        }
        owner.summaries.remove(&key);
        pending.owner_by_key.remove(&key);
        if owner.summaries.is_empty() {
            pending.owners.remove(owner_key);
        }
        if pending.owners.is_empty() {
            *pending = PendingSummaries::default();
        }
    }
}

impl PendingSummaries {
    fn get_change(&self, key: Key) -> Option<SummaryChange> {
        let owner = self.owner_by_key.get(&key)?;
        Some((*owner, self.owners.get(owner)?.summaries.get(&key)?.clone()))
    }

    fn read_stored_bytes(&self, archive: &Archive, owner: Key) -> Result<u64, StoreError> {
        if let Some(owner) = self.owners.get(&owner) {
            return Ok(owner.stored_bytes);
        }
        let mut query = archive.connection().prepare_cached("SELECT stored_bytes FROM owners WHERE owner = ?")?;
        Ok(query.query_row([owner.0], |row| row.get::<_, i64>(0)).optional()?.unwrap_or(0) as u64)
    }
}

/// Triggers keep the table `owners` up to date.
pub(super) fn write_summary(archive: &Archive, key: Key, (owner, summary): &SummaryChange) -> Result<(), StoreError> {
    let Some(ConversationSummary { stored_bytes, active_at, expires_at, listing }) = summary else {
        return archive.execute("DELETE FROM summaries WHERE key = ?", [key.0]).map(drop);
    };
    let upsert = "INSERT INTO summaries (key, owner, stored_bytes, active_at, expires_at, listing)
                  VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                  ON CONFLICT DO UPDATE SET stored_bytes = ?3, active_at = ?4, expires_at = ?5, listing = ?6";
    let (active_at, expires_at) = (to_sql_time(*active_at), to_sql_time(*expires_at));
    archive.execute(upsert, params![key.0, owner.0, *stored_bytes as i64, active_at, expires_at, listing]).map(drop)
}

fn read_owner_and_size(archive: &Archive, key: Key) -> Result<Option<(Key, u64)>, StoreError> {
    let mut query = archive.connection().prepare_cached("SELECT owner, stored_bytes FROM summaries WHERE key = ?")?;
    Ok(query.query_row([key.0], |row| Ok((Key(row.get(0)?), row.get::<_, i64>(1)? as u64))).optional()?)
}

fn parse_summary(row: &Row<'_>) -> rusqlite::Result<(Key, ConversationSummary)> {
    let get_number = |index: usize| row.get::<_, i64>(index).map(i64::cast_unsigned);
    let (active_at, expires_at) = (Timestamp(get_number(2)?), Timestamp(get_number(3)?));
    let summary = ConversationSummary { stored_bytes: get_number(1)?, active_at, expires_at, listing: row.get(4)? };
    Ok((Key(row.get(0)?), summary))
}
