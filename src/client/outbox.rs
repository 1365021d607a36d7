//! The frames that the application has sent and the gateway has not acknowledged.

use super::Error;
use super::keys::hash_id;
use crate::link::{Endpoint, SendId};
use crate::wire::{Credit, ErrorCode, Fault, Frame, Kind};
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use tokio::sync::oneshot;

/// More than the messages that a gateway lets a session have open.
const MAX_TRUNCATED_MESSAGES: usize = 1024;

/// Completes when the gateway has stored what was sent, or when it is known that it will not. It may be dropped.
#[derive(Debug)]
pub struct Receipt(oneshot::Receiver<Result<(), Error>>);

impl Future for Receipt {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or(Err(Error::Closed)))
    }
}

/// Completes a [`Receipt`] when dropped. Each frame holds a reference until it is acknowledged or fails.
#[derive(Debug)]
pub(super) struct ReceiptSender {
    outcome: Option<oneshot::Sender<Result<(), Error>>>,
    pub failure: OnceLock<Error>,
    /// The run that these frames open and are the prompt of.
    pub run_id: OnceLock<String>,
}

impl ReceiptSender {
    pub fn new() -> (Arc<Self>, Receipt) {
        let (sender, receiver) = oneshot::channel();
        (Arc::new(Self { outcome: Some(sender), failure: OnceLock::new(), run_id: OnceLock::new() }), Receipt(receiver))
    }

    /// Returns whether this is its first failure.
    pub fn fail(&self, error: &Error) -> bool {
        self.failure.set(error.clone()).is_ok()
    }
}

impl Drop for ReceiptSender {
    fn drop(&mut self) {
        if let Some(outcome) = self.outcome.take() {
            _ = outcome.send(self.failure.take().map_or(Ok(()), Err));
        }
    }
}

/// An outbound frame that no endpoint currently owns.
pub(super) struct OutboundFrame {
    pub frame: Frame<'static>,
    pub receipt_sender: Arc<ReceiptSender>,
    /// Whether a lost session sent it, so that it may be stored already.
    pub was_sent: bool,
}

/// The bookkeeping for a frame that the endpoint owns.
#[derive(Clone)]
pub(super) struct PendingFrame {
    pub receipt_sender: Arc<ReceiptSender>,
    id: u64,
    cost: Credit,
    was_sent: bool,
    pub kind: Kind,
    /// The hash of its `message_id`.
    pub message: u64,
}

#[derive(Default)]
pub(super) struct Outbox {
    pending: BTreeMap<SendId, PendingFrame>,
    /// During a rejoin: every unacknowledged frame, in order.
    held: Option<Vec<OutboundFrame>>,
    load: Credit,
    /// The id hashes of the newest messages from which an oversized frame was discarded.
    truncated_messages: VecDeque<u64>,
}

impl Outbox {
    pub fn load(&self) -> Credit {
        self.load
    }

    pub fn enqueue_frame(&mut self, outbound: OutboundFrame, endpoint: &mut Endpoint) {
        if self.continues_truncated_message(&outbound.frame) {
            outbound.receipt_sender.fail(&too_large_error());
            return;
        }
        let cost = compute_cost(&outbound.frame);
        self.load += cost;
        if let Some(held) = &mut self.held {
            return held.push(outbound);
        }
        let OutboundFrame { frame, receipt_sender, was_sent } = outbound;
        let (id, kind, message) = (hash_id(&frame.id), frame.kind, hash_id(&frame.topic()));
        self.pending.insert(endpoint.send(frame), PendingFrame { receipt_sender, id, cost, was_sent, kind, message });
    }

    pub fn on_acked(&mut self, send_id: SendId) -> Option<PendingFrame> {
        self.pending.remove(&send_id).inspect(|pending| self.load -= pending.cost)
    }

    /// Removes a frame that will never be stored. Later frames of its message are failed too.
    pub fn on_discarded(&mut self, send_id: SendId) -> Option<PendingFrame> {
        let pending = self.on_acked(send_id)?;
        if pending.kind.is_message() && !self.truncated_messages.contains(&pending.message) {
            self.truncated_messages.truncate(MAX_TRUNCATED_MESSAGES);
            self.truncated_messages.push_front(pending.message);
        }
        Some(pending)
    }

    fn continues_truncated_message(&mut self, frame: &Frame<'_>) -> bool {
        if self.truncated_messages.is_empty() || !frame.kind.is_message() {
            return false;
        }
        let message = hash_id(&frame.topic());
        if frame.kind == Kind::MessageStart {
            self.truncated_messages.retain(|truncated_messages| *truncated_messages != message);
        }
        self.truncated_messages.contains(&message)
    }

    /// Whether `fault` only reports that a resent message was already stored.
    pub fn is_expected_duplicate(&self, fault: &Fault) -> bool {
        fault.is(ErrorCode::DuplicateMessage) && self.find_related_frame(fault).is_some_and(|pending| pending.was_sent)
    }

    /// The frame that `fault` refers to. It stays pending, because a rejected frame is acknowledged too.
    pub fn find_related_frame(&self, fault: &Fault) -> Option<&PendingFrame> {
        let id = hash_id(fault.related_id.as_deref()?);
        self.pending.values().find(|pending| pending.id == id)
    }

    /// Moves the unacknowledged frames of `lost_endpoint` to `held`, where later sends queue behind them.
    pub fn hold_unacked(&mut self, lost_endpoint: Endpoint) {
        let held = self.held.get_or_insert_default();
        for unacked in lost_endpoint.into_unacked() {
            if let Some(PendingFrame { receipt_sender, was_sent, .. }) = self.pending.remove(&unacked.send_id) {
                held.push(OutboundFrame {
                    frame: unacked.frame,
                    receipt_sender,
                    was_sent: was_sent || unacked.was_sent,
                });
            }
        }
    }

    /// Ends the rejoin's buffering, and returns the buffered frames.
    pub fn take_held(&mut self) -> Vec<OutboundFrame> {
        let held = self.held.take().unwrap_or_default();
        held.iter().for_each(|outbound| self.load -= compute_cost(&outbound.frame));
        held
    }

    pub fn fail_all(&mut self, error: &Error) {
        let Self { pending, held, .. } = std::mem::take(self);
        let held = held.into_iter().flatten().map(|outbound| outbound.receipt_sender);
        held.chain(pending.into_values().map(|pending| pending.receipt_sender))
            .for_each(|receipt_sender| _ = receipt_sender.fail(error));
    }
}

/// The error of a frame that was discarded as oversized.
pub(super) fn too_large_error() -> Error {
    Error::TooLarge("the gateway closed the socket with code 1009".into())
}

fn compute_cost(frame: &Frame<'_>) -> Credit {
    Credit::frame(frame.payload().len() + frame.audio.as_ref().map_or(0, |audio| audio.bytes.len()))
}
