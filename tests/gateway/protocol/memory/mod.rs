//! No subject can exhaust the gateway's memory.

mod abuse;
mod budget;
mod fixture;
mod history;
mod transcript;
