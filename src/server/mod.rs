//! The gateway as a service: its listener, sockets and REST API.

mod auth;
mod caller;
mod client;
mod connection_handler;
mod error;
mod gateway;
mod health;
mod http_memory;
mod limits;
mod listener;
mod memory;
mod origin;
mod playground;
mod request;
mod rest;
mod router;
mod settings;
mod socket;
mod socket_adapter;
mod state;
mod stats;
mod tls;
mod upgrade;
mod webhook;
mod websocket_encoder;
mod websocket_reader;
mod worker;

pub use crate::conversation::ConversationLimits;
pub use auth::{Auth, Claims, Jwks, JwksError, SecretTooShort, TokenRole};
pub use gateway::Gateway;
pub use limits::Limits;
pub use listener::bind;
pub use settings::Settings;
pub use tls::{Tls, TlsError};
pub use webhook::{Webhook, WebhookError};
