//! The version of the state machine that applies a batch.

use super::codec::{Field, FieldReader};
use crate::format::DecodeError;

/// The state-machine version that this gateway writes into each batch, and the newest that it can apply.
///
/// Increment it when a node that ignored a change would reach a different state from the same batch.
pub const STATE_MACHINE_VERSION: u32 = 1;

/// Checks field 1 of a snapshot or batch header, before the other fields are decoded.
#[inline]
pub(crate) fn check_version(message: &[u8]) -> Result<(), DecodeError> {
    match u32::decode_field(&mut FieldReader::new(message), 1)? {
        0 => Err(DecodeError::Malformed("the state-machine version is missing")),
        1..=STATE_MACHINE_VERSION => Ok(()),
        required => Err(DecodeError::UnsupportedVersion { required, supported: STATE_MACHINE_VERSION }),
    }
}
