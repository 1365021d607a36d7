//! Charges a built-in agent's messages to its conversation's account, and decides when it may read more.
//!
//! Past the share, one of the account's agents at a time reads large messages. The other messages wait in their logs,
//! where they consume their senders' credit. An idle agent drops its history, and loads it for its next message.

use crate::memory::{Account, Charge, MIN_CHARGE_BYTES};
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

/// What an agent's session reports about its conversation.
pub(super) trait AgentAccount {
    fn get_account(&self) -> Arc<Account>;
    /// Whether any account can be over its share. It takes no lock.
    fn is_pool_contended(&self) -> bool;
    /// The bytes of clients' messages that the agent has not read.
    fn unread_bytes(&self) -> usize;
}

#[derive(Default)]
pub(super) struct AgentMemory {
    /// The bytes of the messages that are open, queued or being answered.
    prompt_bytes: usize,
    charge: Option<Box<Charge>>,
    overdraft: Option<Box<OwnedSemaphorePermit>>,
}

impl AgentMemory {
    /// Whether the agent may read messages now.
    pub fn try_admit_input(&mut self, session: &impl AgentAccount) -> bool {
        if self.overdraft.is_some() || !session.is_pool_contended() {
            return true;
        }
        let account = session.get_account();
        if !account.is_over_share() || self.prompt_bytes + session.unread_bytes() < MIN_CHARGE_BYTES {
            return true;
        }
        self.overdraft = account.try_acquire_overdraft().map(Box::new);
        self.overdraft.is_some()
    }

    /// Whether an idle agent must drop a history of `byte_count` bytes.
    pub fn must_drop_history(byte_count: usize, session: &impl AgentAccount) -> bool {
        byte_count >= MIN_CHARGE_BYTES && session.is_pool_contended() && session.get_account().is_over_share()
    }

    pub fn has_overdraft(&self) -> bool {
        self.overdraft.is_some()
    }

    pub fn record_usage(&mut self, prompt_bytes: usize, history_bytes: usize, session: &impl AgentAccount) {
        self.prompt_bytes = prompt_bytes;
        self.overdraft.take_if(|_| prompt_bytes < MIN_CHARGE_BYTES);
        if prompt_bytes + history_bytes < MIN_CHARGE_BYTES {
            self.charge = None;
        } else {
            let charge = self.charge.get_or_insert_with(|| Box::new(session.get_account().create_charge()));
            charge.set_size(prompt_bytes + history_bytes);
        }
    }
}
