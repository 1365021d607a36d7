//! Access to a conversation for a request or a handshake.

use super::blob_reader::run_blocking;
use super::live_conversation::{Core, LiveConversation, OutboundQueue};
use super::outbound_queue::ConnectionSlot;
use super::storage_quota::StorageError;
use crate::conversation::history::Message;
use crate::conversation::{Attach, Command, Conversation, Offset, Outcome, RequestId, StoredTurns};
use crate::relay::core::{LoadState, LogView, StorageStatus};
use crate::store::{Key, StoreError};
use crate::wire::InboundFrame;
use std::sync::Arc;

/// Keeps a conversation live on this node for as long as it exists.
pub(crate) struct ConversationHandle(Arc<LiveConversation>);

impl ConversationHandle {
    /// Waits for `conversation` to load. `None` means that it has closed for being idle, and must be loaded again.
    pub(super) async fn acquire(conversation: Arc<LiveConversation>) -> Result<Option<Self>, StoreError> {
        conversation.with_core(Core::add_handle);
        let handle = Self(conversation);
        let is_open = handle.0.wait_until(|core, _| match core.load_state() {
            LoadState::Loading(_) => None,
            LoadState::Open => Some(Ok(true)),
            LoadState::Closed => Some(Ok(false)),
            LoadState::Failed(error) => Some(Err((**error).clone())),
        });
        Ok(is_open.await?.then_some(handle))
    }

    pub fn key(&self) -> Key {
        self.0.key()
    }

    /// Calls `query` on the conversation's current state, under its lock.
    pub fn with_state<T>(&self, query: impl FnOnce(&Conversation) -> T) -> T {
        self.0.with_core(|core| query(core.conversation()))
    }

    /// Attaches the session whose `HAI` is `hello`. The result arrives as an event in `queue`.
    pub fn attach_session(&self, queue: Arc<OutboundQueue>, attach: Attach, hello: InboundFrame<'static>) {
        self.0.update(|core, context| core.handle_hello(ConnectionSlot::new(queue), attach, hello, context));
    }

    /// Appends a command that has no outcome.
    pub fn submit_command(&self, command: &Command<'_>) {
        self.0.update(|core, context| core.submit_command(command, context));
    }

    /// Appends a command, and returns its outcome once that is durable.
    pub async fn execute_command<'c>(
        &self,
        build_command: impl FnOnce(RequestId) -> Command<'c>,
    ) -> Result<Outcome, StoreError> {
        self.0.node().store.check_health()?;
        self.apply_command(build_command).await
    }

    /// Deletes the conversation on behalf of `subject`, also on a full store. Returns whether it existed.
    pub async fn erase(&self, subject: &str) -> Result<bool, StoreError> {
        self.0.node().store.check_availability()?;
        // Runs are cancelled first, so that the agent stops and every reader receives a terminal frame.
        for run_id in self.with_state(|state| state.open_runs().map(|run| run.id.clone()).collect::<Vec<_>>()) {
            self.apply_command(|request| Command::CancelRun(request, &run_id, subject)).await?;
        }
        Ok(matches!(self.apply_command(Command::Erase).await?, Outcome::Erased))
    }

    /// Reads the storage status of `owner` from the store, so it includes what other nodes have stored.
    pub async fn read_storage_status(&self, owner: Key) -> Result<StorageStatus, StoreError> {
        let node = self.0.node();
        node.storage_quota.read_status(owner, &*node.store).await
    }

    /// Fails unless `owner` may store new data.
    pub async fn check_storage(&self, owner: Key) -> Result<(), StorageError> {
        Ok(self.read_storage_status(owner).await?.check_new_data()?)
    }

    async fn apply_command<'c>(
        &self,
        build_command: impl FnOnce(RequestId) -> Command<'c>,
    ) -> Result<Outcome, StoreError> {
        let (store, key) = (&self.0.node().store, self.key());
        let outcome = self.0.submit_request(build_command).await;
        let outcome = outcome.map_err(|_| {
            StoreError::Unavailable(format!("conversation {key} was aborted before applying the command"))
        })?;
        // This also waits for the index entries that the command has added.
        store.catch_up(key).await?;
        self.0.wait_until(|core, _| (!core.is_publishing_summary()).then_some(())).await;
        self.sync().await.map(|()| outcome)
    }

    /// Waits until the conversation's current state is durable.
    pub async fn sync(&self) -> Result<(), StoreError> {
        self.0.node().sync(self.0.with_core(|core| core.position())).await
    }

    /// Calls `read` until it returns a value: again each time the log grows, or a block that it missed is loaded.
    pub async fn wait_for_entries<T>(&self, mut read: impl FnMut(LogView<'_>) -> Option<T>) -> Result<T, StoreError> {
        let mut load_marker = None;
        self.0.wait_until(|core, context| core.try_read_log(&mut load_marker, &mut read, context).transpose()).await
    }

    /// Returns the requests and messages that are not superseded.
    pub async fn load_turns(&self) -> Result<StoredTurns, StoreError> {
        self.0.load_turns().await
    }

    /// Returns the messages that start at `from` or later, and the offset before which they have been evicted.
    pub async fn read_report_messages(&self, from: Offset) -> Result<(Vec<Message>, Offset), StoreError> {
        let plan_blobs = |core: &Core| {
            let plan = core.conversation().plan_report_read(from);
            (plan.blobs().to_vec(), (plan, core.conversation().log().history_start_offset()))
        };
        let (blobs, (plan, history_start_offset)) = self.0.read_blobs(plan_blobs).await?;
        Ok((run_blocking(move || plan.messages(blobs)).await?, history_start_offset))
    }

    pub(super) fn notify_due(&self) {
        self.0.update(|core, _| core.handle_due());
    }
}

impl Drop for ConversationHandle {
    fn drop(&mut self) {
        self.0.update(|core, _| core.remove_handle());
    }
}
