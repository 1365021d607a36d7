//! The interface between the relay and a transport's framing.

use crate::wire::{Control, EncodedFrame, SenderRef, SessionHeader, Timestamp};

/// Serializes frames for one connection. The output of consecutive calls is concatenated and written as it is.
///
/// Sessions of different conversations share a worker's connection, and encoded bytes may be discarded unsent, so an
/// encoding must not depend on earlier frames.
pub(crate) trait Encoder: Send + Sync {
    /// Appends a data frame to `output`. Returns the length of its envelope, which is what a frame without audio
    /// costs in credit. `binary_audio` is the peer's `binary_frames` capability.
    fn encode_data(
        &self,
        output: &mut Vec<u8>,
        header: SessionHeader<'_>,
        frame: &EncodedFrame<'_>,
        sender: Option<SenderRef<'_>>,
        binary_audio: bool,
    ) -> usize;

    /// Appends a control frame to `output`. Its id is derived from `id_seed` and its seq, so a replay repeats it.
    fn encode_control(
        &self,
        output: &mut Vec<u8>,
        header: SessionHeader<'_>,
        id_seed: u64,
        timestamp: Timestamp,
        control: &Control,
    );
}
