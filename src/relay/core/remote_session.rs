//! A session on one of this node's connections: its [`Link`], joined to the conversation's log.

use super::action::{Action, ClosedSession};
use super::command_sink::{CommandSink, UnappliedCosts};
use super::connection::{Connection, encode_unrecorded_error};
use super::frame_writer::{FrameWriter, Output};
use super::handshake::PendingHandshake;
use super::pending_batches::BatchNumber;
use super::replica::SessionContext;
use super::session_driver::{LinkProgress, SessionDriver};
use crate::conversation::{Command, Session, SessionEpoch};
use crate::link::Link;
use crate::metrics::Metrics;
use crate::prefetch;
use crate::store::Position;
use crate::wire::{
    CloseCode, Control, ExtensionSet, Fault, InboundFrame, PeerRole, Seq, SessionHeader, Timestamp, json,
};
use smallvec::SmallVec;

/// The transmit cost after which a fan-out, or the low-priority scheduler, yields to other work. About 0.1 ms.
pub(crate) const WORK_BUDGET: usize = 128 << 10;
/// The cost of one write to a connection, as an equivalent number of bytes.
const WRITE_COST: usize = 8 << 10;

pub(super) struct RemoteSession<C: Connection> {
    driver: SessionDriver,
    role: PeerRole,
    connection: C,
    link: Link,
    phase: Phase,
    escaped_session_id: Box<str>,
    id_seed: u64,
    /// The `received` of the newest `Progress` command.
    recorded_received: Seq,
    unapplied: UnappliedCosts,
    /// The seq received as of each position that is not synced yet.
    unsynced: SmallVec<(Position, Seq), 1>,
    /// Encoded frames that wait for the batch that records them.
    staged: SmallVec<(BatchNumber, Vec<u8>), 1>,
    scheduling: SchedulingState,
    /// What the peer has sent while its storage was exhausted.
    overdraft_bytes: u32,
    is_stalled: bool,
    /// Whether a `WaitForCapacity` action is outstanding.
    is_write_blocked: bool,
    is_disconnected: bool,
}

/// ```text
/// Handshaking ──> Established ──> Closing    the session can be resumed
///      └───────────────┴────────> Ended      the conversation has removed the session
/// ```
enum Phase {
    Handshaking(Box<PendingHandshake>),
    Established,
    /// Its last frames and its `Detach` are being stored.
    Closing(CloseCode, String),
    /// The peer is sent this error, with this seq, once everything that it sent can be acknowledged.
    Ended(Box<Fault>, Seq),
}

/// A session's state in the node's low-priority scheduler.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SchedulingState {
    Unscheduled,
    Queued,
    /// It stays admitted while it waits for a load.
    Admitted,
}

/// The state of one transmit step, across its sessions.
pub(super) struct TransmitStep {
    pub synced_position: Position,
    pub has_agent: bool,
    /// Whether the conversation has so many sessions that [`WORK_BUDGET`] applies.
    pub is_fan_out: bool,
    /// The bytes encoded so far, plus `WRITE_COST` for each session that was sent any.
    pub cost: usize,
}

impl<C: Connection> RemoteSession<C> {
    /// Every frame that `session` has received was appended at or before `received_position`.
    pub fn new(
        session: &Session,
        connection: C,
        mut link: Link,
        handshake: PendingHandshake,
        id_seed: u64,
        received_position: Position,
    ) -> Self {
        session.rejections.iter().for_each(|(seq, fault)| link.reject_delivered(*seq, fault.clone()));
        Self {
            driver: SessionDriver::new(session),
            role: session.role,
            connection,
            link,
            phase: Phase::Handshaking(Box::new(handshake)),
            escaped_session_id: json::escape(&session.id).into(),
            id_seed,
            recorded_received: session.received,
            unapplied: SmallVec::new(),
            unsynced: [(received_position, session.received)].into(),
            staged: SmallVec::new(),
            scheduling: SchedulingState::Unscheduled,
            overdraft_bytes: 0,
            is_stalled: false,
            is_write_blocked: false,
            is_disconnected: false,
        }
    }

    pub fn driver(&self) -> &SessionDriver {
        &self.driver
    }

    pub fn session_epoch(&self) -> SessionEpoch {
        self.driver.session_epoch()
    }

    pub fn role(&self) -> PeerRole {
        self.role
    }

    pub fn connection(&self) -> &C {
        &self.connection
    }

    pub fn prefetch(&self) {
        prefetch::prefetch_value(&*self.escaped_session_id);
        prefetch::prefetch_value(&*self.unsynced);
        self.connection.prefetch_queue();
    }

    fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Established | Phase::Handshaking(_))
    }

    fn find_active_session<'c>(&self, context: &SessionContext<'c>) -> Option<&'c Session> {
        self.driver.find_session(context.log.conversation).filter(|_| self.is_active())
    }

    /// A deadline that has passed is blocked on the connection, the cache or the store, each of which is an input.
    pub fn deadline_after(&self, now: Timestamp) -> Option<Timestamp> {
        self.link.deadline_after(now).filter(|_| self.is_active())
    }

    /// Whether an `ack` or a final error is waiting for the store to sync.
    pub fn needs_sync(&self, now: Timestamp) -> bool {
        !self.unsynced.is_empty() && (matches!(self.phase, Phase::Ended(..)) || self.link.awaits_storage(now))
    }

    pub fn handle_frame(&mut self, frame: InboundFrame<'_>, context: &mut SessionContext<'_>) {
        let Some(session) = self.find_active_session(context) else { return };
        if matches!(&self.phase, Phase::Handshaking(handshake) if handshake.has_fault()) {
            return;
        }
        if let Err(error) = context.storage_status.charge_overdraft(&frame, &mut self.overdraft_bytes)
            && self.role == PeerRole::Client
        {
            return self.close_with_error(error.into(), context);
        }
        let (now, is_first_frame) = (context.now, !self.link.is_handshake_complete());
        let result =
            self.link.receive(frame, now, &mut CommandSink { session, unapplied: &mut self.unapplied, context });
        if is_first_frame && let Some(extensions) = find_unrecorded_extensions(&self.link, session) {
            context.pending.push(now, &Command::SetExtensions(self.session_epoch(), extensions));
        }
        match (result, &mut self.phase) {
            (Ok(()), _) => {}
            (Err(fault), Phase::Handshaking(handshake)) if self.link.is_handshake_complete() => {
                handshake.defer_fault(fault);
            }
            (Err(fault), _) => self.close_with_error(fault, context),
        }
        self.update_stall(context.metrics);
    }

    pub fn handle_slow_input(&mut self, now: Timestamp) {
        self.link.record_slow_input(now);
    }

    pub fn handle_writable(&mut self) {
        self.is_write_blocked = false;
    }

    pub fn handle_scheduled(&mut self) {
        self.scheduling = SchedulingState::Admitted;
    }

    /// The session closes in the next transmit step. Its last frames are applied by then, so their rejections are
    /// recorded for the resume.
    pub fn handle_disconnect(&mut self) {
        self.is_disconnected = true;
    }

    pub fn handle_rejection(&mut self, seq: Seq, fault: Fault) {
        self.link.reject_delivered(seq, fault);
    }

    /// The conversation has removed the session, whose next seq would have been `next_seq`.
    pub fn handle_removal(&mut self, fault: Fault, next_seq: Seq) {
        self.discard_staged();
        self.phase = Phase::Ended(Box::new(fault), next_seq);
    }

    /// One of this node's batches has been applied. As of it, the session has `received` this seq.
    pub fn handle_own_batch(&mut self, received: Option<Seq>, context: &SessionContext<'_>) {
        while let Some(&(_, channel, cost)) = self.unapplied.first().filter(|item| context.pending.is_applied(item.0)) {
            context.metrics.received.count(channel, cost);
            self.unapplied.remove(0);
        }
        let known = self.unsynced.last().map_or(self.link.next_seq_and_ack().1, |(_, seq)| *seq);
        if let Some(received) = received.filter(|received| *received > known) {
            self.unsynced.push((context.position, received));
        }
        self.release_staged(context);
    }

    /// Drops the encoded frames whose record will never take effect.
    pub fn discard_staged(&mut self) {
        self.staged.drain(..).for_each(|(_, bytes)| self.connection.unreserve(bytes.len()));
    }

    /// Runs the session's part of a transmit step. After `SessionClosed`, the caller must drop the session.
    pub fn transmit(&mut self, step: &mut TransmitStep, context: &mut SessionContext<'_>) -> Option<Action<C>> {
        let is_synced = self.advance_ack(step.synced_position);
        let conversation = context.log.conversation;
        let is_detached = || conversation.session(self.session_epoch().number).is_some_and(|now| !now.is_attached());
        match (&self.phase, self.driver.find_session(conversation)) {
            (Phase::Ended(..), _) if !is_synced => None,
            (Phase::Ended(fault, seq), _) => Some(self.abort_with_error((**fault).clone(), *seq, context.wall_time)),
            (Phase::Closing(code, reason), None) => Some(self.closed_action(*code, reason)),
            (Phase::Closing(..), Some(_)) => None,
            (_, None) if is_detached() => Some(
                self.closed_action(CloseCode::TryLater, "session detached: this node missed its heartbeat timeout"),
            ),
            (_, None) => Some(self.closed_action(CloseCode::Replaced, "the session was resumed on a newer connection")),
            (_, Some(_)) if self.is_disconnected => {
                self.close(CloseCode::TryLater, String::new(), context);
                None
            }
            (_, Some(session)) => self.transmit_frames(session, step, context),
        }
    }

    fn transmit_frames(
        &mut self,
        session: &Session,
        step: &mut TransmitStep,
        context: &mut SessionContext<'_>,
    ) -> Option<Action<C>> {
        // An admitted session ignores a pause, or alternating pauses and queueing could starve it.
        let is_unscheduled = self.scheduling == SchedulingState::Unscheduled;
        if is_unscheduled && self.connection.is_paused() {
            return self.wait_for_capacity();
        }
        // Looking up the next frame for a peer that is not reading would keep its blocks in the cache.
        let is_blocked = self.is_write_blocked && !self.connection.capacity().allows_data(0);
        if is_unscheduled && !is_blocked {
            let is_replay = self.link.next_replay().is_some();
            let has_unread_entries = || {
                session.role == PeerRole::Client
                    && self.driver.cursor().min_offset() < context.log.conversation.log().end()
            };
            if is_replay || step.is_fan_out && step.cost >= WORK_BUDGET && has_unread_entries() {
                self.scheduling = SchedulingState::Queued;
                return Some(Action::Schedule { session_epoch: self.session_epoch(), is_replay });
            }
        }
        if self.scheduling == SchedulingState::Queued {
            return None;
        }
        let (miss_count, mut output) = (context.log.miss_count(), Output::default());
        let result = self.write_frames(session, is_blocked, step.has_agent, &mut output, context);
        let is_write_blocked = output.is_write_blocked;
        step.cost += if output.bytes.is_empty() { 0 } else { output.bytes.len() + WRITE_COST };
        self.stage_output(session, output, context);
        if let Err(fault) = result {
            self.close_with_error(fault, context);
        }
        self.driver.track_cache_misses(context.log, miss_count);
        if !self.driver.is_waiting_for_load() {
            self.scheduling = SchedulingState::Unscheduled;
        }
        self.update_stall(context.metrics);
        if is_write_blocked { self.wait_for_capacity() } else { None }
    }

    fn wait_for_capacity(&mut self) -> Option<Action<C>> {
        let is_new = !std::mem::replace(&mut self.is_write_blocked, true);
        is_new.then(|| Action::WaitForCapacity {
            connection: self.connection.clone(),
            session_epoch: self.session_epoch(),
        })
    }

    fn write_frames(
        &mut self,
        session: &Session,
        is_blocked: bool,
        has_agent: bool,
        output: &mut Output,
        context: &mut SessionContext<'_>,
    ) -> Result<(), Fault> {
        let SessionContext { log, metrics, now, wall_time, .. } = *context;
        let sink = &mut CommandSink { session, unapplied: &mut self.unapplied, context };
        self.link.advance(now, sink)?;
        let (link, escaped_session_id, id_seed) = (&mut self.link, &*self.escaped_session_id, self.id_seed);
        let (encoder, capacity) = (self.connection.encoder(), self.connection.capacity());
        let mut writer = FrameWriter {
            link,
            conversation: log.conversation,
            session,
            escaped_session_id,
            id_seed,
            encoder,
            capacity,
            output,
            metrics,
            now,
            wall_time,
        };
        if let Phase::Handshaking(handshake) = &mut self.phase {
            let Some(hello) = handshake.poll_hello(session, writer.link, log, has_agent)? else { return Ok(()) };
            let deferred_fault = handshake.take_fault();
            self.phase = Phase::Established;
            writer.write_control(Control::Hello(Box::new(hello)));
            deferred_fault.map_or(Ok(()), Err)?;
        }
        let is_negotiated =
            writer.link.is_handshake_complete() && find_unrecorded_extensions(writer.link, session).is_none();
        if is_negotiated && !is_blocked && writer.write_replays(log)? {
            let unread_count = log.conversation.log().end().0.saturating_sub(self.driver.cursor().min_offset().0);
            writer.output.expected_frame_count = usize::try_from(unread_count).unwrap_or(usize::MAX);
            self.driver.read_log(session, log, &mut writer)?;
        }
        // Control frames go last, so that a `PONG` follows the data that the frames before its `PING` unblocked.
        let data_bytes = writer.output.bytes.len();
        while writer.check_control_capacity(data_bytes)
            && let Some(control) = writer.link.poll_control(now, session.received, sink)
        {
            writer.write_control(control);
        }
        Ok(())
    }

    /// Proposes the record of `output`, and stages its bytes until that is applied.
    fn stage_output(&mut self, session: &Session, output: Output, context: &mut SessionContext<'_>) {
        let (Output { bytes, sent, .. }, received) = (output, self.link.received());
        let has_unrecorded_seq = received > self.recorded_received.max(session.received) && self.unapplied.is_empty();
        if !sent.is_empty() || has_unrecorded_seq || self.driver.has_significant_progress(session, context) {
            let rejections_sent_through = self.link.rejections_sent_through(session.received);
            self.driver.record_progress(LinkProgress { received, rejections_sent_through, sent }, context);
            self.recorded_received = received;
        }
        if !bytes.is_empty() {
            context.pending.add_waiter(self.session_epoch());
            self.connection.reserve(bytes.len());
            self.staged.push((context.pending.newest(), bytes));
            self.release_staged(context);
        }
    }

    fn release_staged(&mut self, context: &SessionContext<'_>) {
        while self.staged.first().is_some_and(|(batch, _)| context.pending.is_applied(*batch)) {
            self.connection.send(self.staged.remove(0).1, context.position);
        }
    }

    /// Raises the `ack` to what the store has synced. Returns whether that covers everything received.
    fn advance_ack(&mut self, synced_position: Position) -> bool {
        let count = self.unsynced.iter().take_while(|(position, _)| *position <= synced_position).count();
        if count > 0 {
            self.link.set_stored(self.unsynced[count - 1].1);
            self.unsynced.drain(..count);
        }
        self.unsynced.is_empty()
    }

    fn update_stall(&mut self, metrics: &Metrics) {
        self.connection.set_buffered_input(self.link.buffered_bytes());
        let is_stalled = self.is_active() && self.link.is_stalled();
        if std::mem::replace(&mut self.is_stalled, is_stalled) != is_stalled {
            self.connection.set_stalled(is_stalled);
            metrics.received.stalls.inc_by(is_stalled.into());
        }
    }

    /// Sends a fatal error and detaches the session, which can be resumed.
    pub fn close_with_error(&mut self, fault: Fault, context: &mut SessionContext<'_>) {
        let code = fault.code.clone();
        tracing::debug!(session = ?self.escaped_session_id, %code, "closing a session with a fatal error");
        match &self.phase {
            Phase::Handshaking(handshake) => {
                self.send_unrecorded_error(fault, handshake.rejection_seq(), context.wall_time);
            }
            _ => self.link.queue_control(fault.into()),
        }
        self.close(CloseCode::Refused, code, context);
    }

    /// Detaches the session, which can be resumed. Queued errors get their seqs first, so that they are replayed.
    pub fn close(&mut self, code: CloseCode, reason: String, context: &mut SessionContext<'_>) {
        let Some(session) = self.find_active_session(context) else { return };
        if matches!(self.phase, Phase::Established) {
            let (errors, mut output) = (self.link.take_errors(), Output::default());
            let mut writer = FrameWriter {
                link: &mut self.link,
                conversation: context.log.conversation,
                session,
                escaped_session_id: &self.escaped_session_id,
                id_seed: self.id_seed,
                encoder: self.connection.encoder(),
                capacity: self.connection.capacity(),
                output: &mut output,
                metrics: context.metrics,
                now: context.now,
                wall_time: context.wall_time,
            };
            errors.into_iter().for_each(|error| writer.write_control(error));
            self.stage_output(session, output, context);
        }
        self.driver.detach(context);
        self.phase = Phase::Closing(code, reason);
    }

    /// Sends a fatal error without involving the store. `next_seq` follows the last frame that the peer was sent.
    pub fn abort_with_error(&self, fault: Fault, next_seq: Seq, wall_time: Timestamp) -> Action<C> {
        let action = self.closed_action(CloseCode::Refused, &fault.code);
        let seq = if let Phase::Handshaking(handshake) = &self.phase { handshake.rejection_seq() } else { next_seq };
        self.send_unrecorded_error(fault, seq, wall_time);
        action
    }

    fn send_unrecorded_error(&self, fault: Fault, seq: Seq, wall_time: Timestamp) {
        let header = SessionHeader { session: &self.escaped_session_id, seq, ack: self.link.next_seq_and_ack().1 };
        // The id must differ from that of the recorded frame with this seq, and from other connections' errors.
        let id_seed = self.id_seed.rotate_left(32) ^ !u64::from(self.session_epoch().epoch);
        let encoder = self.connection.encoder();
        self.connection.send_unrecorded(encode_unrecorded_error(encoder, header, id_seed, wall_time, fault));
    }

    pub fn closed_action(&self, code: CloseCode, reason: &str) -> Action<C> {
        let session_id = json::unescape(&self.escaped_session_id).into();
        let session =
            ClosedSession { session_id, session_epoch: Some(self.session_epoch()), code, reason: reason.into() };
        Action::SessionClosed { connection: self.connection.clone(), session: Box::new(session) }
    }
}

/// The extensions in a worker's `HAI`, until its `session` has them. The gateway opens that session before the `HAI`.
fn find_unrecorded_extensions(link: &Link, session: &Session) -> Option<ExtensionSet> {
    let requested = link.peer_extensions().filter(|_| session.role == PeerRole::Agent)?;
    Some(requested.intersection(ExtensionSet::SUPPORTED)).filter(|granted| *granted != session.extensions)
}

impl<C: Connection> Drop for RemoteSession<C> {
    fn drop(&mut self) {
        self.discard_staged();
        if self.is_stalled {
            self.connection.set_stalled(false);
        }
    }
}
