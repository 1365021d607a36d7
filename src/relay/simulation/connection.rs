//! An in-memory connection, which carries one JSON envelope per line.

use crate::conversation::SessionEpoch;
use crate::relay::core::{Capacity, Connection};
use crate::relay::encoder::Encoder;
use crate::store::Position;
use crate::wire::{self, Control, EncodedFrame, PeerRole, SenderRef, SessionHeader, Timestamp};
use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

/// Small, so that ordinary scenarios fill the send queue.
const SEND_QUEUE_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub struct SimulatedConnection {
    /// The index of the peer.
    pub peer: usize,
    pub role: PeerRole,
    /// The index of the node.
    pub node: usize,
    pub latency: Duration,
    state: Rc<RefCell<ConnectionState>>,
}

/// The gateway's end of the connection.
#[derive(Default)]
pub struct ConnectionState {
    pub input: VecDeque<String>,
    pub output: Vec<u8>,
    pub queued_bytes: usize,
    pub stalled_session_count: usize,
    pub routes: BTreeMap<String, SessionEpoch>,
    pub write_waiters: Vec<SessionEpoch>,
    /// Whether a `HAI` has no outcome yet. Nothing is read until it has.
    pub is_joining: bool,
    pub is_closed: bool,
    /// How often a transmit step has processed one of its sessions.
    pub transmit_count: usize,
}

impl SimulatedConnection {
    pub fn new(peer: usize, role: PeerRole, node: usize, latency: Duration) -> Self {
        Self { peer, role, node, latency, state: Rc::default() }
    }

    pub fn state(&self) -> RefMut<'_, ConnectionState> {
        self.state.borrow_mut()
    }
}

impl PartialEq for SimulatedConnection {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.state, &other.state)
    }
}

impl Connection for SimulatedConnection {
    fn encoder(&self) -> &dyn Encoder {
        &JsonLinesEncoder
    }

    fn capacity(&self) -> Capacity {
        Capacity { limit: SEND_QUEUE_BYTES, queued_bytes: self.state().queued_bytes }
    }

    fn is_paused(&self) -> bool {
        self.state().transmit_count += 1;
        false
    }

    fn reserve(&self, byte_count: usize) {
        self.state().queued_bytes += byte_count;
    }

    fn unreserve(&self, byte_count: usize) {
        self.state().queued_bytes -= byte_count;
    }

    fn send(&self, bytes: Vec<u8>, _: Position) {
        self.state().output.extend(bytes);
    }

    fn set_stalled(&self, is_stalled: bool) {
        let count = &mut self.state().stalled_session_count;
        *count = if is_stalled { *count + 1 } else { *count - 1 };
    }
}

struct JsonLinesEncoder;

impl Encoder for JsonLinesEncoder {
    fn encode_data(
        &self,
        output: &mut Vec<u8>,
        header: SessionHeader<'_>,
        frame: &EncodedFrame<'_>,
        sender: Option<SenderRef<'_>>,
        _: bool,
    ) -> usize {
        let start = output.len();
        frame.write(output, header, false);
        if let Some(sender) = sender {
            sender.append_to_envelope(output);
        }
        output.push(b'\n');
        output.len() - start - 1
    }

    fn encode_control(
        &self,
        output: &mut Vec<u8>,
        header: SessionHeader<'_>,
        id_seed: u64,
        timestamp: Timestamp,
        control: &Control,
    ) {
        wire::write_control(output, header, id_seed, timestamp, control);
        output.push(b'\n');
    }
}
