//! Size and depth limits of frames.

use super::{ErrorCode, Fault, json};

/// The default maximum size of a peer's text message.
pub const MAX_TEXT_BYTES: usize = 1 << 20;
/// The default maximum size of a peer's binary message.
pub const MAX_BINARY_BYTES: usize = 4 << 20;
/// The maximum size of a control frame that a gateway accepts from a peer.
pub const MAX_CONTROL_BYTES: usize = 4 << 10;
/// The maximum nesting depth of a payload, so that no receiver's parser overflows. For data frames it is a default.
pub const MAX_JSON_DEPTH: usize = 64;
/// The maximum length of an id, in characters.
pub const MAX_ID_CHARS: usize = 128;
/// The maximum size of one frame's escaped text. The remainder is reserved for the largest envelope.
pub const MAX_PART_BYTES: usize = MAX_TEXT_BYTES - (8 << 10);

/// Rejects a `payload` that nests more than `limit` levels deep.
#[inline]
pub fn check_depth(payload: &[u8], limit: usize) -> Result<(), Fault> {
    if json::exceeds_depth(payload, limit) {
        let message = format!("the payload nests deeper than the limit of {limit} levels");
        return Err(Fault::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}
