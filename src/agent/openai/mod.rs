//! An agent for any server with OpenAI's chat completions API.

mod agent;
mod completion;
mod context;
mod message;
mod page_messages;
mod rejection;
mod settings;
mod tool_calls;

pub use agent::OpenAi;
pub use settings::{OpenAiError, OpenAiSettings};
