//! The part of the journal's format that is needed to simulate a power failure.

/// The length of a segment's header, which ends in the synced length, a salt and a checksum.
pub const HEADER: usize = 28;

/// How much of the segment its header says is on the disk.
pub fn synced_length(segment: &[u8]) -> usize {
    u64::from_le_bytes(segment[12..20].try_into().unwrap()) as usize
}

/// Rewrites the header as if only `length` bytes had been synced.
pub fn set_synced_length(segment: &mut [u8], length: usize) {
    segment[12..20].copy_from_slice(&(length as u64).to_le_bytes());
    let checksum = crc32fast::hash(&segment[..24]);
    segment[24..HEADER].copy_from_slice(&checksum.to_le_bytes());
}
