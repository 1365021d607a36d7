//! The API for a product's backend: the role `service`, listings, posted messages, entitlements and webhooks.

mod clients;
mod entitlements;
mod fixture;
mod listing;
mod messages;
mod service;
mod webhooks;
