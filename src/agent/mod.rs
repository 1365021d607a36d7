//! Agents that run inside the gateway: the [`Agent`] trait and its built-in implementations.

mod demo;
mod driver;
mod echo;
mod history;
mod http;
mod interface;
mod message;
mod openai;
mod prompt_queue;
mod raw_json;
mod reply;
mod request;
mod upstream;

pub use async_trait::async_trait;
pub use demo::Demo;
pub(crate) use driver::{Driver, Output};
pub use echo::Echo;
pub use http::{HttpAgent, HttpAgentError, HttpAgentSettings};
pub use interface::{Agent, Prompt, Said};
pub use openai::{OpenAi, OpenAiError, OpenAiSettings};
pub use reply::{Outlet, Reply};
pub use request::{ChatProtocol, ChatRequest};
pub(crate) use request::{RebuildError, TurnLoader, format_worker_request};
