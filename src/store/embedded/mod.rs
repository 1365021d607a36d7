//! The store that needs no set-up: a directory with a journal and an archive.
//!
//! Every batch goes to the *journal*, one append-only log for all conversations, so one write and one sync serve them
//! all. Checkpoints go to the *archive*, a SQLite file in which each conversation's blobs can be found and erased.
//! A journal segment is deleted once the archive covers it, so start-up reads only the last seconds.

mod archive;
mod checkpoint_writer;
mod clock_file;
mod item;
mod journal;
mod lock;
mod low_space;
mod migration;
mod outbox;
mod recovery;
mod recycled;
mod reserve;
mod schema;
mod segment;
mod store;
mod summaries;

pub use store::EmbeddedStore;
