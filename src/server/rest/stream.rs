//! A run's event stream. A subscriber is only an offset in the log, so a slow one costs one chunk of memory.

use super::event::{EventWriter, remove_client_text};
use super::runs;
use super::transcript::read_chunk;
use crate::conversation::transcript::{TranscriptItem, TranscriptReader};
use crate::conversation::{Entry, Offset};
use crate::relay::{ConversationHandle, LogView};
use crate::server::caller::User;
use crate::server::error::ApiError;
use crate::server::http_memory::RequestMemory;
use crate::server::limits::ConnectionPermit;
use crate::server::request::PathParameter;
use crate::server::state::ServerState;
use crate::store::StoreError;
use crate::wire::{Frame, PeerRole, Timestamp, new_id};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde::Deserialize;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEP_ALIVE: &[u8] = b": keep-alive\n\n";
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
struct Params {
    after: Option<String>,
}

pub(super) async fn stream_events(
    State(state): State<Arc<ServerState>>,
    User(principal): User,
    PathParameter(run_id): PathParameter,
    Parts { uri, headers, extensions, .. }: Parts,
) -> Result<Response, ApiError> {
    let _permit = state.quotas.open_stream(&principal.claims.sub)?;
    let memory = RequestMemory::new(&state, &principal.claims.sub, &extensions);
    let handle = runs::find_run_conversation(&state, &principal.claims, &run_id).await?;
    let (run, end, start_offset) = handle
        .with_state(|conversation| {
            Some((conversation.run(&run_id)?.clone(), conversation.log().end(), conversation.log().start_offset()))
        })
        .ok_or_else(|| ApiError::run_not_found(&run_id))?;
    let Query(params) = Query::<Params>::try_from_uri(&uri).map_err(ApiError::invalid)?;
    let cursor = params.after.as_deref().map(str::as_bytes).or(headers.get("last-event-id").map(|id| id.as_bytes()));
    let after = cursor.map_or(Ok(0), |cursor| parse_cursor(cursor, run.events))?;
    let is_current = after == run.events;
    if is_current && run.end.is_some() && params.after.is_none() {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }

    let next_offset = if is_current { end } else { run.start };
    let is_finished = is_current && run.end.is_some();
    let mut subscriber = Subscriber {
        state: state.clone(),
        handle,
        run_id,
        run_start: run.start,
        next_offset,
        last_sequence: after,
        is_finished,
        summary: None,
        _permit,
    };
    // The response status depends on whether the first event is still stored.
    let first = if next_offset < start_offset { subscriber.next_chunk().await? } else { None };
    let rest =
        stream::unfold(subscriber, async |mut subscriber| Some((subscriber.next_chunk().await.ok()??, subscriber)));
    let stop = async move { _ = tokio::time::timeout_at(principal.expires_at, state.stopping.cancelled()).await };
    let chunks = stream::iter(first).chain(rest).take_until(stop);
    let body = chunks.map(move |chunk| Ok::<_, Infallible>(memory.charge_response(chunk)));
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL.as_str(), "no-cache, no-transform"),
        // Disables nginx's response buffering.
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}

fn parse_cursor(cursor: &[u8], newest: u64) -> Result<u64, ApiError> {
    let number =
        str::from_utf8(cursor).ok().and_then(|text| text.parse::<u64>().ok().filter(|n| n.to_string() == text));
    match number {
        Some(number) if number <= newest => Ok(number),
        Some(number) => Err(ApiError::invalid(format!("the cursor {number} is past the newest event, {newest}"))),
        None => Err(ApiError::invalid(format!(
            "the cursor \"{}\" must be a decimal number without a sign or a leading zero",
            cursor.escape_ascii()
        ))),
    }
}

struct Subscriber {
    state: Arc<ServerState>,
    handle: ConversationHandle,
    run_id: String,
    run_start: Offset,
    next_offset: Offset,
    /// The sequence of the last event written.
    last_sequence: u64,
    is_finished: bool,
    summary: Option<Box<PendingSummary>>,
    _permit: ConnectionPermit,
}

/// The rest of a terminal event whose summary is the run's text, which can be far larger than a chunk.
struct PendingSummary {
    text: TranscriptReader,
    /// The event's bytes after that text.
    suffix: Vec<u8>,
}

/// The result of one read of the log.
enum ReadOutcome {
    Events(Vec<u8>),
    TerminalFrame(Offset, Timestamp, Box<Frame<'static>>),
    Erased,
    Trimmed,
    Corrupt(StoreError),
}

impl Subscriber {
    /// The next bytes of the stream, or `None` after its terminal event.
    async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        if self.summary.is_some() {
            return self.append_summary(Vec::new()).await.map(Some);
        }
        if self.is_finished {
            return Ok(None);
        }
        let clock = self.state.registry.clock();
        let writer = EventWriter { clock, run_id: &self.run_id, allowed_fields: &self.state.settings.sse_fields };
        let mut chunk = Vec::new();
        while chunk.is_empty() {
            let read = |log: LogView<'_>| {
                read_events(log, &writer, self.run_start, &mut self.next_offset, &mut self.last_sequence)
            };
            let Ok(outcome) = tokio::time::timeout(KEEP_ALIVE_INTERVAL, self.handle.wait_for_entries(read)).await
            else {
                return Ok(Some(KEEP_ALIVE.into()));
            };
            match outcome? {
                ReadOutcome::Events(events) => chunk = events,
                ReadOutcome::TerminalFrame(offset, at, frame) => {
                    let placeholder = new_id();
                    writer.write_terminal_event(&mut chunk, self.last_sequence + 1, at, &frame, &placeholder);
                    let is_placeholder = |window: &[u8]| window == placeholder.as_bytes();
                    if let Some(index) = chunk.windows(placeholder.len()).position(is_placeholder) {
                        let suffix = chunk.split_off(index + placeholder.len());
                        chunk.truncate(index);
                        let text = self.handle.with_state(|state| state.read_answers(self.run_start..offset));
                        self.summary = Some(Box::new(PendingSummary { text, suffix }));
                    }
                    self.is_finished = true;
                }
                ReadOutcome::Erased => {
                    writer.write_cancellation(
                        &mut chunk,
                        self.last_sequence + 1,
                        clock.now(),
                        "the conversation was deleted",
                    );
                    self.is_finished = true;
                }
                ReadOutcome::Trimmed => return Err(create_trimmed_error()),
                ReadOutcome::Corrupt(error) => return Err(error.into()),
            }
            tokio::task::consume_budget().await;
        }
        self.handle.sync().await?;
        self.append_summary(chunk).await.map(Some)
    }

    /// Appends the next bytes of the pending summary to `chunk`, if there is one.
    async fn append_summary(&mut self, mut chunk: Vec<u8>) -> Result<Vec<u8>, ApiError> {
        let Some(summary) = &mut self.summary else { return Ok(chunk) };
        let write_text = |item: TranscriptItem<'_>, output: &mut Vec<u8>| {
            if let TranscriptItem::Text(text) = item {
                output.extend_from_slice(text);
            }
        };
        read_chunk(&self.handle, &mut summary.text, &mut chunk, write_text).await?;
        if let Some(summary) = self.summary.take_if(|summary| summary.text.is_finished()) {
            chunk.extend(summary.suffix);
        }
        Ok(chunk)
    }
}

/// Reads events from the block at `next_offset`. Returns `None` until the log grows or the block is loaded.
fn read_events(
    log: LogView<'_>,
    writer: &EventWriter<'_>,
    run: Offset,
    next_offset: &mut Offset,
    last_sequence: &mut u64,
) -> Option<ReadOutcome> {
    let Some(run_state) = log.conversation.run(writer.run_id).filter(|run_state| run_state.start == run) else {
        return Some(ReadOutcome::Erased);
    };
    let log_end = log.conversation.log().end();
    if run_state.events == *last_sequence {
        *next_offset = log_end;
        return None;
    }
    if *next_offset >= log_end {
        return Some(ReadOutcome::Trimmed);
    }
    let ((block, end), mut events) = (log.log_block_at(*next_offset)?, Vec::new());
    for entry in block.entries_from(*next_offset) {
        let Entry { offset, at: time, role, run: entry_run, event, frame, .. } = match entry {
            Ok(entry) => entry,
            Err(error) => return Some(ReadOutcome::Corrupt(error.into())),
        };
        let Some(sequence) = event.filter(|sequence| entry_run == Some(run) && *sequence > *last_sequence) else {
            continue;
        };
        if sequence > *last_sequence + 1 {
            return Some(ReadOutcome::Trimmed);
        }
        if !events.is_empty() && (events.len() >= CHUNK_BYTES || frame.kind.ends_run()) {
            *next_offset = offset;
            return Some(ReadOutcome::Events(events));
        }
        if frame.kind.ends_run() {
            let frame = frame.unpack();
            let frame = if role == Some(PeerRole::Client) { remove_client_text(&frame) } else { frame.into_owned() };
            return Some(ReadOutcome::TerminalFrame(offset, time, Box::new(frame)));
        }
        writer.write_activity(&mut events, sequence, time, &frame.unpack());
        *last_sequence = sequence;
    }
    *next_offset = end;
    Some(ReadOutcome::Events(events))
}

fn create_trimmed_error() -> ApiError {
    ApiError::gone("the events after this cursor have been trimmed from the log")
}
