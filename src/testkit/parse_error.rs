//! The error for an invalid scenario or recording.

use super::text::sanitize_text;

/// An error in a scenario or a recording, with its line number.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct ParseError {
    /// The one-based line number.
    pub line: usize,
    /// The cause of the error.
    pub cause: String,
}

impl ParseError {
    /// `cause` is sanitized, since it may quote the file.
    pub(super) fn new(line: usize, cause: &str) -> Self {
        Self { line, cause: sanitize_text(cause, 300) }
    }
}
