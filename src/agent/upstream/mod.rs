//! What agents behind an HTTP endpoint share: the request, its retries, the event stream, stalls and errors.

mod client;
mod error;
mod retry;
mod sse;
mod stream;

pub(super) use client::{DEFAULT_STALL_TIMEOUT, UpstreamClient, UpstreamSettings, build_authorization, parse_http_url};
pub(super) use error::{ErrorBody, UpstreamError};
pub(super) use retry::{is_transient, is_unprocessed};
pub(super) use stream::EventStream;
