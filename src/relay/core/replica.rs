//! This node's copy of a conversation, with the commands that it has proposed and the blocks that it has cached.

use super::action::Action;
use super::checkpointer::Checkpointer;
use super::context::Context;
use super::log_view::LogView;
use super::pending_batches::PendingBatches;
use super::read_cache::{CacheItems, CacheKey, ReadCache};
use super::storage_status::StorageStatus;
use super::summary_publisher::SummaryPublisher;
use crate::conversation::{
    Batch, BlobId, Command, ConnectionState, Conversation, DecodeError, Effect, NodeId, Offset, RequestId, Session,
    SessionEpoch,
};
use crate::metrics::Metrics;
use crate::store::{Checkpoint, Position, StoreError};
use crate::wire::Timestamp;

pub(super) struct Replica {
    conversation: Conversation,
    /// The position of the last batch applied.
    position: Position,
    pending: PendingBatches,
    cache: ReadCache,
    checkpointer: Checkpointer,
    publisher: SummaryPublisher,
    storage_status: StorageStatus,
    has_proposed_limits: bool,
}

/// The result of applying a batch.
pub(super) struct AppliedBatch {
    pub effects: Vec<Effect>,
    /// Whether any session may now have more to send, or capacity to receive more.
    pub has_changes: bool,
    pub is_own: bool,
    /// The range of this node's sessions that may have waited for the batch.
    pub waiting_range: Option<(SessionEpoch, SessionEpoch)>,
    pub previous_position: Position,
}

/// What a session may read and write while it is processed.
pub(super) struct SessionContext<'a> {
    pub log: LogView<'a>,
    pub pending: &'a mut PendingBatches,
    /// The position of the last batch applied.
    pub position: Position,
    pub storage_status: StorageStatus,
    pub metrics: &'a Metrics,
    pub now: Timestamp,
    pub wall_time: Timestamp,
}

impl Replica {
    pub fn new(seed: u64) -> Self {
        Self {
            conversation: Conversation::default(),
            position: Position(0),
            pending: PendingBatches::new(seed),
            cache: ReadCache::default(),
            checkpointer: Checkpointer::default(),
            publisher: SummaryPublisher::default(),
            storage_status: StorageStatus::Available,
            has_proposed_limits: false,
        }
    }

    pub fn conversation(&self) -> &Conversation {
        &self.conversation
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn pending(&self) -> &PendingBatches {
        &self.pending
    }

    pub fn cache(&self) -> &ReadCache {
        &self.cache
    }

    pub fn log_view(&self, now: Timestamp) -> LogView<'_> {
        LogView::new(&self.conversation, &self.cache, now)
    }

    pub fn session_context<'a>(&'a mut self, context: Context<'a>) -> SessionContext<'a> {
        let Context { now, wall_time, config, .. } = context;
        let log = LogView::new(&self.conversation, &self.cache, now);
        let (pending, position) = (&mut self.pending, self.position);
        SessionContext {
            log,
            pending,
            position,
            storage_status: self.storage_status,
            metrics: &config.metrics,
            now,
            wall_time,
        }
    }

    pub fn restore(&mut self, position: Position, snapshot: &[u8]) -> Result<(), DecodeError> {
        (self.conversation, self.position) = (Conversation::restore(snapshot)?, position);
        self.checkpointer = Checkpointer::restored(position, snapshot.len(), &self.conversation);
        self.publisher.record_owner(&self.conversation);
        Ok(())
    }

    /// Keeps the conversation open until a checkpoint covers the batches applied so far.
    pub fn require_checkpoint(&mut self) {
        self.checkpointer.require(self.position);
    }

    /// Applies the stream's next batch.
    pub fn apply(&mut self, position: Position, bytes: &[u8], now: Timestamp) -> Result<AppliedBatch, DecodeError> {
        let batch = Batch::open(bytes)?;
        let is_own = self.pending.is_own(&batch);
        let has_changes = self.conversation.apply(batch)?;
        self.checkpointer.record_batch(bytes.len());
        self.publisher.record_batch(&mut self.conversation, bytes.len());
        let previous_position = std::mem::replace(&mut self.position, position);
        for (info, block) in std::mem::take(&mut self.conversation.pending_writes().sealed) {
            self.cache.insert_sealed(&info, block, now);
        }
        let effects = self.conversation.take_effects();
        for effect in &effects {
            match effect {
                Effect::CheckpointDue => self.checkpointer.request(),
                Effect::SessionRemoved(..) if !self.conversation.exists() => self.cache.clear(),
                _ => {}
            }
        }
        let mut waiting_range = None;
        if is_own {
            waiting_range = self.pending.mark_applied(bytes.len());
            self.require_checkpoint();
        }
        Ok(AppliedBatch { effects, has_changes, is_own, waiting_range, previous_position })
    }

    /// Proposes `command`, to be applied under this node's limits.
    pub fn propose(&mut self, command: &Command<'_>, context: Context<'_>) {
        let limits = &context.config.limits;
        let has_current_limits = self.conversation.exists() && self.conversation.limits() == limits;
        // Only once, so that nodes with different limits do not overwrite each other's indefinitely.
        if !has_current_limits && !std::mem::replace(&mut self.has_proposed_limits, true) {
            self.pending.push(context.now, &Command::SetLimits(limits.clone()));
        }
        self.pending.push(context.now, command);
    }

    /// Proposes a command whose outcome is reported under the returned id.
    pub fn propose_request<'c>(
        &mut self,
        build_command: impl FnOnce(RequestId) -> Command<'c>,
        context: Context<'_>,
    ) -> RequestId {
        let request_id = self.pending.allocate_request_id();
        self.propose(&build_command(request_id), context);
        request_id
    }

    /// Proposes to detach the sessions whose connections were on `node`.
    pub fn detach_node(&mut self, node: NodeId, context: Context<'_>) {
        let sessions = self.conversation.sessions().iter();
        let orphans = sessions.filter(|session| session.connection == ConnectionState::Attached(node));
        for session_epoch in orphans.map(Session::session_epoch).collect::<Vec<_>>() {
            self.propose(&Command::Detach(session_epoch), context);
        }
    }

    pub fn take_batch(&mut self) -> Option<Vec<u8>> {
        self.pending.take_batch()
    }

    pub fn publisher(&self) -> &SummaryPublisher {
        &self.publisher
    }

    pub fn set_storage_status(&mut self, status: StorageStatus) {
        self.storage_status = status;
    }

    /// Returns the action that stores a summary or a checkpoint, if one is due.
    pub fn poll_save<C>(&mut self, now: Timestamp) -> Option<Action<C>> {
        if self.publisher.is_publishing() {
            return None;
        }
        let checkpoint = self.checkpointer.poll_checkpoint(&mut self.conversation, self.position, now);
        self.publisher.poll_action(&self.conversation, checkpoint, now)
    }

    /// Returns the checkpoint that can now be saved.
    pub fn handle_summary_result(&mut self, is_stored: bool, now: Timestamp) -> Option<Box<Checkpoint>> {
        let checkpoint = self.publisher.handle_result(is_stored, now)?;
        if !is_stored {
            self.handle_checkpoint_result(false, now);
        }
        is_stored.then_some(checkpoint)
    }

    pub fn handle_checkpoint_result(&mut self, is_saved: bool, now: Timestamp) {
        self.checkpointer.handle_result(is_saved, &mut self.conversation, now);
    }

    /// A copy of a blob that no saved checkpoint has yet.
    pub fn copy_unsaved_blob(&mut self, blob_id: BlobId) -> Option<Vec<u8>> {
        self.conversation.pending_writes().puts.iter().find(|(id, _)| *id == blob_id).map(|(_, bytes)| bytes.to_vec())
    }

    pub fn poll_load(&mut self) -> Option<CacheKey> {
        self.cache.poll_load()
    }

    pub fn handle_load_result(&mut self, key: CacheKey, result: Result<CacheItems, StoreError>, now: Timestamp) {
        self.cache.handle_load_result(key, result, now);
    }

    /// Evicts expired items, and the newly sealed blocks for whose end `is_fully_read` holds. Returns when the cache or
    /// the checkpointer next needs processing.
    pub fn evict_cached(&mut self, is_fully_read: impl Fn(Offset) -> bool, now: Timestamp) -> Option<Timestamp> {
        self.cache.evict_sealed(is_fully_read);
        let retry_at = self.checkpointer.deadline().filter(|_| !self.publisher.is_publishing());
        [self.cache.evict_expired(now), retry_at, self.publisher.deadline()].into_iter().flatten().min()
    }

    /// Whether everything proposed is applied and saved, and no load is outstanding.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
            && self.checkpointer.is_idle()
            && !self.publisher.is_publishing()
            && !self.cache.is_loading()
    }
}
