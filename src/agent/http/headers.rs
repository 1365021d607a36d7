//! The headers that tell a route whose request it has. No header comes from a client.

use crate::agent::interface::Prompt;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

/// The characters that JavaScript's `encodeURIComponent` escapes.
const URI_COMPONENT: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')');

pub(super) fn build_headers(prompt: &Prompt) -> HeaderMap {
    let texts = [
        ("haip-subject", &prompt.sender),
        ("haip-conversation", &prompt.conversation),
        ("haip-run-id", &prompt.run_id),
    ];
    let texts = texts.map(|(name, text)| (name, utf8_percent_encode(text, URI_COMPONENT).to_string()));
    let claims = prompt.claims.iter().map(|claims| ("haip-claims", BASE64_URL_SAFE_NO_PAD.encode(claims)));
    let build_header = |(name, encoded): (&'static str, String)| {
        (HeaderName::from_static(name), HeaderValue::try_from(encoded).expect("both encodings are visible ASCII"))
    };
    texts.into_iter().chain(claims).map(build_header).collect()
}
