//! Charges the bodies of requests and responses to their subject's share of the memory budget.

use super::limits::SubjectHash;
use super::state::ServerState;
use crate::memory::{Charge, MIN_CHARGE_BYTES, MemoryPool};
use axum::http::Extensions;
use bytes::Bytes;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

/// A request extension that closes the request's connection. A blocked response is not polled, so it cannot end itself.
#[derive(Clone, Default)]
pub(super) struct ConnectionAbort(pub CancellationToken);

/// The memory of one request.
#[derive(Clone)]
pub(super) struct RequestMemory {
    pool: Arc<MemoryPool>,
    subject: SubjectHash,
    connection: ConnectionAbort,
}

/// Bytes that are charged until they are dropped.
struct ChargedBytes {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl RequestMemory {
    pub fn new(state: &ServerState, subject: &str, extensions: &Extensions) -> Self {
        Self {
            pool: state.registry.memory().connections.clone(),
            subject: state.quotas.hash_subject(subject),
            connection: extensions.get().cloned().unwrap_or_default(),
        }
    }

    /// A charge whose eviction cancels `evicted`.
    pub fn create_charge(&self, evicted: CancellationToken) -> Charge {
        self.pool.get_account(self.subject).create_evictable_charge(move || evicted.cancel())
    }

    /// Charges `chunk` until it has been written. Its eviction closes the connection.
    pub fn charge_response(&self, mut chunk: Vec<u8>) -> Bytes {
        chunk.shrink_to_fit();
        if chunk.len() < MIN_CHARGE_BYTES {
            return chunk.into();
        }
        attach_charge(chunk, self.create_charge(self.connection.0.clone()))
    }
}

/// Keeps `charge` at the size of `bytes` until they are dropped.
pub(super) fn attach_charge(bytes: Vec<u8>, mut charge: Charge) -> Bytes {
    charge.set_size(bytes.capacity());
    Bytes::from_owner(ChargedBytes { bytes, _charge: charge })
}

impl AsRef<[u8]> for ChargedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
