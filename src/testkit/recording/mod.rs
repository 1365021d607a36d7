//! Sessions as JSON Lines. A [`Recorder`] writes them, and [`replay`] replays their agent.
//!
//! A line is `{"at_ms": 120, "from": "agent", "frame": {...}}`, with the base64 of a binary message in `audio`.

mod answers;
mod conversations;
mod format;
mod player;
mod recorder;
mod redactor;
mod seq_order;
mod token_scanner;

pub use answers::Answers;
pub use format::{Entry, read};
pub use player::{Speed, replay};
pub use recorder::Recorder;
