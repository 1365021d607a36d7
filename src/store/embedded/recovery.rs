//! Reads the journal at start-up, and distinguishes a torn write from corruption.

use super::archive::Archive;
use super::item::{IndexEntries, Item, decode_item};
use super::schema::unsupported_version;
use super::segment::{self, GROUP_HEADER_SIZE, HEADER_SIZE, Header, Segment};
use crate::store::contract::Position;
use crate::store::error::StoreError;
use crate::store::key::Key;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub(super) type UnsavedBatches = HashMap<Key, Vec<(Position, Vec<u8>)>>;

/// What the journal holds beyond the archive.
#[derive(Default)]
pub(super) struct RecoveredJournal {
    pub batches: UnsavedBatches,
    pub index_entries: IndexEntries,
    /// The number and the last position of each segment.
    pub segments: VecDeque<(u64, Position)>,
    pub newest: Option<Position>,
    /// The path, the valid length and the salt of each segment.
    valid_prefixes: Vec<(PathBuf, u64, u32)>,
}

struct JournalReader<'a> {
    archive: Option<&'a Archive>,
    version: u32,
    saved_positions: HashMap<Key, Position>,
    recovered: RecoveredJournal,
}

/// Reads the segments in `directory`, which must be of format `version`. It changes no file.
pub(super) fn read_journal(
    directory: &Path,
    archive: Option<&Archive>,
    version: u32,
    discard_corrupt: bool,
) -> Result<RecoveredJournal, StoreError> {
    let mut reader = JournalReader { archive, version, saved_positions: HashMap::new(), recovered: Default::default() };
    let mut is_discarding = false;
    for number in segment::list_numbers(directory).map_err(StoreError::unavailable)? {
        let path = segment::build_path(directory, number);
        let bytes = fs::read(&path).map_err(StoreError::unavailable)?;
        let header = Header::parse(&bytes);
        if let Some(header) = header.as_ref().filter(|header| header.version != version) {
            return Err(unsupported_version(&path, header.version));
        }
        let salt = header.as_ref().map_or(0, |header| header.salt);
        let valid_length =
            if is_discarding || header.is_none() { HEADER_SIZE } else { reader.read_groups(&bytes, salt)? };
        if header.as_ref().is_none_or(|header| (valid_length as u64) < header.synced_length) {
            let location = format!("{} at byte {}", path.display(), if header.is_some() { valid_length } else { 0 });
            if !discard_corrupt {
                let advice = "restore the directory, or start with --discard-damaged to lose what follows that byte";
                return Err(StoreError::Corrupt(format!("{location}; {advice}")));
            }
            tracing::warn!(location, "the journal is corrupt; everything after this location is discarded");
            is_discarding = true;
        }
        // A partial write can leave trailing bytes. The next segment's positions show whether any item is missing.
        let recovered = &mut reader.recovered;
        recovered.valid_prefixes.push((path, valid_length as u64, salt));
        recovered.segments.push_back((number, recovered.newest.unwrap_or_default()));
    }
    Ok(reader.recovered)
}

impl RecoveredJournal {
    /// Truncates each segment to its valid length, and syncs it.
    pub fn truncate_segments(&self) -> io::Result<()> {
        for (path, length, salt) in &self.valid_prefixes {
            let file = File::options().write(true).open(path)?;
            file.set_len(*length)?;
            file.sync_all()?;
            Segment { file, salt: *salt }.write_header(*length)?;
        }
        Ok(())
    }
}

impl JournalReader<'_> {
    /// Returns the length of the valid prefix of `segment`.
    fn read_groups(&mut self, segment: &[u8], salt: u32) -> Result<usize, StoreError> {
        let mut valid_length = HEADER_SIZE;
        while let Some((mut position, mut items)) = segment::read_group(&segment[valid_length..], salt)
            && self.recovered.newest.is_none_or(|newest| position.0 == newest.0 + 1)
        {
            valid_length += GROUP_HEADER_SIZE + items.len();
            while !items.is_empty() {
                match decode_item(self.version, &mut items)? {
                    Item::Batch(key, batch) => {
                        if position > self.get_saved_position(key)? {
                            self.recovered.batches.entry(key).or_default().push((position, batch));
                        }
                    }
                    Item::IndexEntry { lookup_key, key, expires_at } => {
                        self.recovered.index_entries.insert(lookup_key, (key, expires_at));
                    }
                    Item::SkipTo(next) => position = Position(next.0.saturating_sub(1)),
                }
                self.recovered.newest = Some(position);
                position.0 += 1;
            }
        }
        Ok(valid_length)
    }

    fn get_saved_position(&mut self, key: Key) -> Result<Position, StoreError> {
        Ok(match (self.saved_positions.entry(key), self.archive) {
            (Entry::Occupied(entry), _) => *entry.get(),
            (Entry::Vacant(entry), Some(archive)) => *entry.insert(archive.read_saved_position(key)?),
            (Entry::Vacant(_), None) => Position(0),
        })
    }
}
