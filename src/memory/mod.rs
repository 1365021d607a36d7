//! The node's memory budget: who holds how much, and what happens past a share.

mod budget;
mod pool;
mod system;

pub(crate) use budget::MemoryBudget;
pub(crate) use pool::{Account, Charge, MIN_CHARGE_BYTES, MemoryPool};
pub(crate) use system::read_available_memory;
