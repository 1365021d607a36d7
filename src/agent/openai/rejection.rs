//! Separates errors that a request's content causes from errors of the server.
//!
//! Servers share no error code for a full context or a filtered prompt, so this matches statuses and keywords.

use crate::agent::upstream::{UpstreamError, is_transient};

const SIZE_KEYWORDS: &[&str] =
    &["too large", "must be reduced", "context_length", "context length", "context size", "context window"];
const FILTER_KEYWORDS: &[&str] = &["content_filter", "content_policy", "flagged", "data_inspection_failed"];

/// Whether the server rejected the request's messages, so that only a request with other messages can succeed.
pub(super) fn is_content_rejection(error: &UpstreamError) -> bool {
    match error {
        UpstreamError::Status { status, .. } if matches!(status.as_u16(), 400 | 413 | 422) => true,
        // OpenAI reports a request over the tokens-per-minute limit as 429, and OpenRouter a flagged one as 403.
        UpstreamError::Status { body, .. } | UpstreamError::Reported(body) => {
            body.contains_any(SIZE_KEYWORDS) || body.contains_any(FILTER_KEYWORDS)
        }
        _ => false,
    }
}

/// Whether `error` can come from either the messages or the server: a firewall's 403, a filter's 451, a chat template's
/// 500. It justifies omitting only unanswered prompts, one of which could otherwise fail every later request.
pub(super) fn may_be_content_rejection(error: &UpstreamError) -> bool {
    match error {
        UpstreamError::Status { status, retry_after: None, .. } => matches!(status.as_u16(), 403 | 451 | 500),
        UpstreamError::Reported(_) => true,
        _ => false,
    }
}

/// A completion request has no side effects, so every transient error is retried.
pub(super) fn is_retryable(error: &UpstreamError) -> bool {
    is_transient(error) && !is_content_rejection(error)
}
