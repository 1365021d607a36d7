//! `GET /conversations/NAME`: the messages as one JSON document, written a chunk at a time.

use super::conversations::{get_key, require_existing};
use super::timestamp::format_timestamp;
use crate::conversation::transcript::{MessageStatus, TranscriptError, TranscriptItem, TranscriptReader};
use crate::relay::{ConversationHandle, LogView};
use crate::server::caller::User;
use crate::server::error::ApiError;
use crate::server::http_memory::RequestMemory;
use crate::server::request::PathParameter;
use crate::server::state::ServerState;
use crate::store::StoreError;
use crate::wire::json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::sync::Arc;

/// The reader's chunks are joined up to this size, since some have little or no text.
const MIN_CHUNK_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
struct Params {
    limit: Option<NonZeroU64>,
    before: Option<String>,
}

struct TranscriptBody {
    handle: ConversationHandle,
    reader: TranscriptReader,
    active_run: Option<Value>,
    has_limit: bool,
    has_messages: bool,
}

pub(super) async fn get_transcript(
    State(state): State<Arc<ServerState>>,
    User(principal): User,
    PathParameter(name): PathParameter,
    parts: Parts,
) -> Result<Response, ApiError> {
    let Query(Params { limit, before }) = Query::try_from_uri(&parts.uri).map_err(ApiError::invalid)?;
    let handle = require_existing(state.registry.open_latest(get_key(&principal.claims, &name)?).await?, &name)?;
    let (reader, active_run) = handle.with_state(|conversation| {
        let active_run = conversation.open_runs().last().map(
            |run| serde_json::json!({"runId": run.id, "acceptedAt": format_timestamp(run.at, state.registry.clock())}),
        );
        (conversation.read_transcript(limit, before), active_run)
    });
    handle.sync().await?;
    let memory = RequestMemory::new(&state, &principal.claims.sub, &parts.extensions);
    let transcript = TranscriptBody { handle, reader, active_run, has_limit: limit.is_some(), has_messages: false };
    // The status depends on the first chunk. A later error closes the connection before the document ends.
    let body = match transcript.write_chunk(b"{\"messages\":[".into()).await? {
        (whole, None) => Body::from(memory.charge_response(whole)),
        (first, rest) => {
            let rest = stream::try_unfold(rest, async |rest: Option<TranscriptBody>| match rest {
                Some(transcript) => transcript.write_chunk(Vec::new()).await.map(Some),
                None => Ok(None),
            });
            let chunks = stream::iter([Ok(first)]).chain(rest).map_ok(move |chunk| memory.charge_response(chunk));
            Body::from_stream(chunks.map_err(|error| io::Error::other(format!("{error:?}"))))
        }
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

impl TranscriptBody {
    /// Appends the next bytes of the document to `output`. Returns itself too, unless those were the last.
    async fn write_chunk(mut self, mut output: Vec<u8>) -> Result<(Vec<u8>, Option<Self>), ApiError> {
        let has_messages = &mut self.has_messages;
        let write_item = |item: TranscriptItem<'_>, output: &mut Vec<u8>| write_item(item, has_messages, output);
        read_chunk(&self.handle, &mut self.reader, &mut output, write_item).await?;
        if !self.reader.is_finished() {
            return Ok((output, Some(self)));
        }
        output.push(b']');
        if let Some(active_run) = &self.active_run {
            _ = write!(output, ",\"activeRun\":{active_run}");
        }
        if self.has_limit {
            _ = write!(output, ",\"hasMore\":{}", self.reader.has_earlier_messages());
        }
        output.push(b'}');
        Ok((output, None))
    }
}

/// Passes items to `write_item` until `output` has `MIN_CHUNK_BYTES`, or `reader` has finished.
pub(super) async fn read_chunk(
    handle: &ConversationHandle,
    reader: &mut TranscriptReader,
    output: &mut Vec<u8>,
    mut write_item: impl FnMut(TranscriptItem<'_>, &mut Vec<u8>),
) -> Result<(), ApiError> {
    while output.len() < MIN_CHUNK_BYTES && !reader.is_finished() {
        let read = |log: LogView<'_>| {
            let result = reader.read_chunk(log.conversation, &log, &mut |item| write_item(item, output));
            result.map(|is_complete| is_complete.then_some(())).transpose()
        };
        handle.wait_for_entries(read).await?.map_err(|error| match error {
            TranscriptError::UnknownMessage(_) => ApiError::invalid(error),
            TranscriptError::Evicted => ApiError::gone(error),
            TranscriptError::Corrupt(error) => StoreError::from(error).into(),
        })?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

fn write_item(item: TranscriptItem<'_>, has_messages: &mut bool, output: &mut Vec<u8>) {
    match item {
        TranscriptItem::Start(message) => {
            if std::mem::replace(has_messages, true) {
                output.push(b',');
            }
            let encoded = serde_json::to_string(&message).unwrap_or_default();
            output.push(b'{');
            for (name, value) in json::parse_members(&encoded).unwrap_or_default() {
                if name != "text" {
                    _ = write!(output, "\"{name}\":{value},");
                }
            }
            output.extend(b"\"text\":\"");
        }
        TranscriptItem::Text(text) => output.extend_from_slice(text),
        TranscriptItem::End(MessageStatus::Complete) => output.extend(b"\"}"),
        TranscriptItem::End(MessageStatus::Streaming) => output.extend(b"\",\"isStreaming\":true}"),
        TranscriptItem::End(MessageStatus::Interrupted) => output.extend(b"\",\"interrupted\":true}"),
    }
}
