//! Writes format-1 values as format 2. It names tags, not the current types, so new fields do not affect it.

use super::types::{
    Agent, Channel, ConnectionState, Control, Conversation, Cursor, Fault, Limits, Log, Messages, Page, Run, SentItem,
    Session, View, decode_entries, decode_next,
};
use crate::format::DecodeError;
use crate::format::v2::append_sent_page;
use crate::format::v2::codec::{Field, Message};
use crate::wire::PeerRole;

/// The first state-machine version of format 2.
const STATE_MACHINE_VERSION: u32 = 1;

/// The encoded fields of a message.
struct Encoded(Vec<u8>);

impl Message<'_> for Encoded {
    fn body_len(&self) -> usize {
        self.0.len()
    }

    fn encode_body(&self, output: &mut Vec<u8>) {
        output.extend_from_slice(&self.0);
    }

    fn decode_body(body: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(body.to_vec()))
    }
}

macro_rules! fields {
    ($($tag:literal => $value:expr),+ $(,)?) => {{
        let mut output = Vec::new();
        $(Field::encode_field(&$value, $tag, &mut output);)+
        Encoded(output)
    }};
}

/// Unlike a field, a variant is written even if it is empty.
fn encode_variant<'a>(tag: u32, body: impl Message<'a>) -> Encoded {
    let mut output = Vec::new();
    Some(body).encode_field(tag, &mut output);
    Encoded(output)
}

fn map_to_vec<T, U>(values: impl IntoIterator<Item = T>, convert: impl FnMut(T) -> U) -> Vec<U> {
    values.into_iter().map(convert).collect()
}

pub fn encode_snapshot(state: &Conversation) -> Result<Vec<u8>, DecodeError> {
    let metadata = state.metadata.as_ref().map(|metadata| {
        fields!(1 => metadata.name, 2 => metadata.subject, 3 => metadata.is_shared, 4 => metadata.agent, 5 => metadata.seed)
    });
    let sessions = state.sessions.iter().map(encode_session).collect::<Result<Vec<Encoded>, DecodeError>>()?;
    let runs = &state.runs;
    let snapshot = fields! {
        1 => STATE_MACHINE_VERSION,
        2 => metadata,
        3 => encode_limits(&state.limits),
        4 => state.now,
        5 => encode_log(&state.log)?,
        6 => (sessions, state.last_session_number),
        7 => encode_messages(&state.messages),
        8 => fields!(1 => map_to_vec(&runs.runs, |run| encode_run(state, run)), 2 => runs.open_starts, 3 => runs.rejected_id_hashes),
        9 => encode_agent(&state.agent),
        10 => state.cancelled_before,
        11 => state.last_frame_at,
        12 => state.dirty_since,
        13 => state.collected_at,
        14 => state.lookup_keys_indexed_at,
        30 => encode_legacy_subjects(state),
    };
    Ok(snapshot.0)
}

/// Format-1 entries have no subject, so the subjects that are still known are recorded for them.
fn encode_legacy_subjects(state: &Conversation) -> Encoded {
    let Some(metadata) = &state.metadata else { return Encoded(Vec::new()) };
    let sessions = state.sessions.iter().filter(|session| metadata.is_shared || session.role == PeerRole::Agent);
    let subjects = map_to_vec(sessions, |session| {
        (session.number, if session.is_built_in { metadata.agent.clone() } else { session.subject.clone() })
    });
    fields!(1 => (!metadata.is_shared).then(|| metadata.subject.clone()), 2 => subjects)
}

fn encode_limits(limits: &Limits) -> Encoded {
    fields! {
        1 => limits.session_ttl,
        2 => limits.replay_window,
        3 => limits.agent_grace,
        4 => limits.retention,
        5 => limits.max_size,
        6 => limits.max_audio_size,
        7 => limits.max_message_size,
        8 => limits.max_json_depth,
        9 => limits.max_open_messages,
        10 => limits.max_runs,
        11 => limits.max_sessions,
    }
}

/// The recorded sizes stay those of format 1, so that the conversion puts no conversation over a limit.
fn encode_log(log: &Log) -> Result<Encoded, DecodeError> {
    let blocks = map_to_vec(&log.blocks, |block| {
        fields! {
            1 => block.block_id,
            2 => block.first,
            3 => block.end,
            4 => block.text_size,
            5 => block.audio_size,
            6 => block.compacted_size,
        }
    });
    Ok(fields! {
        1 => log.end,
        2 => encode_entries(&log.tail)?,
        3 => log.tail_audio_indexes,
        4 => log.unsealed_size,
        5 => (log.last_filled_at, log.is_high_rate),
        6 => log.next_block_id,
        7 => blocks,
        8 => log.sent_log_block_ids,
        9 => log.start_offset,
        10 => log.history_start_offset,
        11 => log.text_size,
        12 => log.history_size,
        13 => log.audio_size,
    })
}

pub fn encode_entries(blob: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut output = Vec::with_capacity(blob.len());
    for entry in decode_entries(blob)? {
        let Encoded(encoded) = fields! {
            1 => entry.offset,
            2 => entry.at,
            3 => entry.role,
            4 => entry.sender_session,
            5 => entry.is_audio,
            6 => entry.run,
            7 => entry.message,
            8 => entry.event,
            9 => entry.frame,
        };
        output.extend((encoded.len() as u32).to_le_bytes());
        output.extend(encoded);
    }
    Ok(output)
}

fn encode_session(session: &Session) -> Result<Encoded, DecodeError> {
    let encode_page = |page: &Page| (page.first, page.last_sent_at, page.offsets);
    let sent_log = fields! {
        1 => session.sent_log.sent,
        2 => map_to_vec(&session.sent_log.sealed_pages, |(block_id, page)| (*block_id, encode_page(page))),
        3 => session.sent_log.open_page.as_ref().map(encode_page),
        4 => encode_sent_items(&session.sent_log.open_items)?,
    };
    let connection = match session.connection {
        ConnectionState::Attached(node) => encode_variant(1, fields!(1 => node)),
        ConnectionState::Detached(since) => encode_variant(2, fields!(1 => since)),
    };
    let view = match &session.view {
        View::Raw => encode_variant(1, Encoded(Vec::new())),
        View::Compact(from, earlier_starts) => {
            encode_variant(2, fields!(1 => fields!(1 => *from, 2 => *earlier_starts)))
        }
        View::Handover(message_starts) => encode_variant(3, fields!(1 => *message_starts)),
    };
    Ok(fields! {
        1 => session.number,
        2 => session.epoch,
        3 => session.id,
        4 => session.subject,
        5 => session.role,
        6 => session.is_built_in,
        7 => connection,
        8 => session.first_hello_hash,
        9 => session.received,
        10 => map_to_vec(&session.rejections, |(seq, fault)| (*seq, encode_fault(fault))),
        11 => sent_log,
        12 => encode_cursor(&session.cursor),
        13 => session.start,
        14 => session.join_offset,
        15 => view,
    })
}

fn encode_cursor(cursor: &Cursor) -> Encoded {
    fields! {
        1 => cursor.next,
        2 => map_to_vec(&cursor.blocked_channels, |&(Channel(channel), offset)| (channel, offset)),
        3 => map_to_vec(&cursor.deferred_run_ends, |&(offset, run, Channel(channel))| (offset, run, channel)),
    }
}

pub fn encode_sent_log_blob(mut blob: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut output = Vec::with_capacity(blob.len());
    while !blob.is_empty() {
        let (session_number, items) = decode_next(&mut blob)?;
        append_sent_page(&mut output, session_number, &encode_sent_items(items)?);
    }
    Ok(output)
}

fn encode_sent_items(mut items: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut output = Vec::with_capacity(items.len());
    while !items.is_empty() {
        match decode_next(&mut items)? {
            SentItem::Entries(first, count) => (first, count).encode_field(1, &mut output),
            SentItem::Control(timestamp, control) => (timestamp, encode_control(control)).encode_field(2, &mut output),
        }
    }
    Ok(output)
}

fn encode_control(control: Control) -> Encoded {
    match control {
        Control::Hello(hello) => {
            let hello = fields! {
                1 => hello.compatible,
                2 => hello.accepts,
                3 => hello.binary_frames,
                4 => hello.credit,
                5 => hello.last_rx,
                6 => hello.capabilities,
            };
            encode_variant(1, fields!(1 => hello))
        }
        Control::Ping(payload) => encode_variant(2, fields!(1 => payload)),
        Control::Pong(payload) => encode_variant(3, fields!(1 => payload)),
        Control::Error(fault) => encode_variant(4, fields!(1 => encode_fault(&fault))),
        Control::Replay(from, to) => encode_variant(5, (from, to)),
        Control::Grant(Channel(channel), credit) => encode_variant(6, (channel, credit)),
        Control::Pause(Channel(channel)) => encode_variant(7, fields!(1 => channel)),
        Control::Resume(Channel(channel)) => encode_variant(8, fields!(1 => channel)),
    }
}

fn encode_fault(fault: &Fault) -> Encoded {
    fields!(1 => fault.code, 2 => fault.message, 3 => fault.related_id, 4 => fault.oldest_seq)
}

fn encode_messages(messages: &Messages) -> Encoded {
    let open = map_to_vec(&messages.open, |message| {
        fields! {
            1 => message.id,
            2 => message.id_hash,
            3 => message.start,
            4 => message.channel.0,
            5 => message.role,
            6 => message.subject,
            7 => message.writer,
            8 => message.run,
            9 => message.size,
        }
    });
    let ended = map_to_vec(
        &messages.ended,
        |message| fields!(1 => message.id_hash, 2 => message.start, 3 => message.end, 4 => message.size),
    );
    fields!(1 => open, 2 => ended, 3 => messages.has_evicted, 4 => messages.discarded, 5 => messages.open_audio_streams)
}

fn encode_run(state: &Conversation, run: &Run) -> Encoded {
    let is_open_and_shared = run.end.is_none() && state.metadata.as_ref().is_some_and(|metadata| metadata.is_shared);
    let is_opener = |session: &&Session| session.role == PeerRole::Client && Some(session.number) == run.opener;
    let opener = if is_open_and_shared { state.sessions.iter().find(is_opener) } else { None };
    let last_entries = map_to_vec(
        &run.last_entries,
        |last| fields!(1 => last.channel.0, 2 => last.is_audio, 3 => last.offset, 4 => last.sole_writer),
    );
    fields! {
        1 => run.id,
        2 => run.start,
        3 => run.at,
        4 => run.end,
        5 => run.events,
        6 => run.start_channel.0,
        7 => run.opener,
        8 => run.idempotency_key_hash,
        9 => run.is_claimed,
        10 => run.is_audio_discarded,
        11 => last_entries,
        13 => opener.map(|session| session.subject.clone()),
    }
}

fn encode_agent(agent: &Agent) -> Encoded {
    let backlog = map_to_vec(&agent.backlog, |&(offset, Channel(channel), size)| (offset, channel, size));
    let backlog_totals = map_to_vec(&agent.backlog_totals, |&(Channel(channel), total)| (channel, total));
    let prompts = map_to_vec(
        &agent.prompts,
        |prompt| fields!(1 => prompt.start, 2 => prompt.end, 3 => prompt.run, 4 => prompt.at),
    );
    fields! {
        1 => agent.session_number,
        2 => agent.absent_since,
        3 => (backlog, backlog_totals),
        4 => prompts,
        5 => agent.answered_before,
        6 => agent.notified_before,
        7 => agent.is_built_in,
    }
}
