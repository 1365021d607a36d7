//! The negotiation of extensions, and the `chat` extension.

mod events;
mod fixture;
mod imports;
mod negotiation;
mod requests;
mod supersede;
