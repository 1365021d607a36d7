//! The journal's file format.
//!
//! ```text
//! segment: "HAIPJRNL" | version u32 | synced length u64 | salt u32 | CRC-32 of those u32 | group...
//! group:   CRC-32 of the rest, from the salt u32 | length of the items u32 | position of the first item u64 | item...
//! ```
//!
//! Numbers are little-endian. A group is one `write`. The synced length is rewritten after each sync, so whatever
//! lies before it was on the disk: an invalid group there is corruption, and one after it is a torn write.
//!
//! A file may be reused under a new number. Its new, random salt keeps what it held before, users' text included,
//! from parsing as a group.

use crate::store::contract::{FORMAT_VERSION, Position};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub(super) const JOURNAL_DIRECTORY: &str = "journal";
const MAGIC: &[u8; 8] = b"HAIPJRNL";
pub(super) const HEADER_SIZE: usize = 28;
pub(super) const GROUP_HEADER_SIZE: usize = 16;
/// A segment is closed at the first sync after it has this many bytes.
pub(super) const MAX_SEGMENT_BYTES: u64 = 16 << 20;

pub(super) fn build_path(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{number:016}.log"))
}

/// Lists the numbers of the segments in `directory`, in ascending order.
pub(super) fn list_numbers(directory: &Path) -> io::Result<Vec<u64>> {
    let parse_number = |file: &std::fs::DirEntry| file.file_name().to_str()?.strip_suffix(".log")?.parse().ok();
    let mut numbers: Vec<u64> =
        std::fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?.iter().filter_map(parse_number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// Makes the creation, renaming and deletion of files in `directory` durable.
pub(super) fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

pub(super) struct Header {
    pub version: u32,
    pub synced_length: u64,
    pub salt: u32,
}

impl Header {
    /// Returns `None` if the header of `segment` is corrupt.
    pub fn parse(segment: &[u8]) -> Option<Self> {
        let (fields, checksum) = segment.get(..HEADER_SIZE)?.split_last_chunk()?;
        let (version, rest) = fields.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (synced, salt) = rest.split_first_chunk()?;
        (crc32fast::hash(fields) == u32::from_le_bytes(*checksum)).then_some(Self {
            version: u32::from_le_bytes(*version),
            synced_length: u64::from_le_bytes(*synced),
            salt: u32::from_le_bytes(salt.try_into().ok()?),
        })
    }
}

/// A segment that is open for writing.
pub(super) struct Segment {
    pub file: File,
    pub salt: u32,
}

impl Segment {
    /// Creates an empty segment, reusing `recycled_path` if given. It is renamed into place once its header is durable.
    pub fn create(directory: &Path, number: u64, recycled_path: Option<&Path>) -> io::Result<Self> {
        let temporary_path = directory.join("next.tmp");
        recycled_path.map_or(Ok(()), |recycled_path| std::fs::rename(recycled_path, &temporary_path))?;
        let file = File::options().write(true).create(true).truncate(recycled_path.is_none()).open(&temporary_path)?;
        let segment = Self { file, salt: rand::random() };
        segment.write_header(HEADER_SIZE as u64)?;
        segment.file.sync_all()?;
        std::fs::rename(temporary_path, build_path(directory, number))?;
        sync_directory(directory)?;
        Ok(segment)
    }

    pub fn write_header(&self, synced_length: u64) -> io::Result<()> {
        let (version, salt) = (FORMAT_VERSION.to_le_bytes(), self.salt.to_le_bytes());
        let mut header = [MAGIC.as_slice(), &version, &synced_length.to_le_bytes(), &salt].concat();
        header.extend(crc32fast::hash(&header).to_le_bytes());
        self.file.write_all_at(&header, 0)
    }

    /// Writes a group whose first [`GROUP_HEADER_SIZE`] bytes are reserved for its header.
    pub fn write_group(&self, group: &mut [u8], first: Position, offset: u64) -> io::Result<()> {
        let length = (group.len() - GROUP_HEADER_SIZE) as u32;
        group[4..8].copy_from_slice(&length.to_le_bytes());
        group[8..GROUP_HEADER_SIZE].copy_from_slice(&first.0.to_le_bytes());
        let checksum = compute_checksum(&group[4..], self.salt);
        group[..4].copy_from_slice(&checksum.to_le_bytes());
        self.file.write_all_at(group, offset)
    }
}

/// The first position and the items of the group at the start of `bytes`, if it is intact.
pub(super) fn read_group(bytes: &[u8], salt: u32) -> Option<(Position, &[u8])> {
    let (checksum, rest) = bytes.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (first, rest) = rest.split_first_chunk()?;
    let items = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let is_intact = compute_checksum(&bytes[4..GROUP_HEADER_SIZE + items.len()], salt) == u32::from_le_bytes(*checksum);
    is_intact.then_some((Position(u64::from_le_bytes(*first)), items))
}

fn compute_checksum(bytes: &[u8], salt: u32) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(bytes);
    hasher.finalize()
}
