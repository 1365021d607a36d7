//! The state machine that applied format-1 batches, without its outputs and its read paths.
//!
//! The files are layered, and each calls only those before it: `components`, `log`, `append`, `frames`, `eviction`,
//! `sessions`, `commands`.

mod append;
mod commands;
mod components;
mod eviction;
mod frames;
mod log;
mod sessions;
