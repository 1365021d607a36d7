//! Golden bytes for each stored type, and the rules that let the format grow.

use super::codec::{Field, Message};
use super::{
    Attach, Batch, Block, Command, ConversationMetadata, CreateRun, Cursor, DeferredRunEnd, Entry, FinishedMessage,
    Limits, PeerHello, PostMessages, RefusedFrame, STATE_MACHINE_VERSION, SentBatch, SentItem, SentItems, Visibility,
    append_sent_page, find_sent_page,
};
use crate::format::{DecodeError, NodeId, Offset, RequestId, SessionEpoch, SessionNumber};
use crate::wire::{
    Channel, Control, Credit, EncodedFrame, Extension, ExtensionSet, Fault, Frame, Hello, History, Kind, PeerRole, Seq,
    Timestamp,
};
use std::time::Duration;

const NOW: Timestamp = Timestamp(1_700_000_000_000);

/// Checks both directions against `golden.txt`. Lines are only added to that file: stored data has these bytes.
macro_rules! assert_golden {
    ($type:ty, $name:expr, $value:expr) => {{
        let (value, bytes): ($type, _) = ($value, read_golden($name));
        assert_eq!(format_hex(&value.encode_to_vec()), format_hex(&bytes), "{}", $name);
        assert_eq!(format!("{:?}", <$type>::decode_body(&bytes).unwrap()), format!("{value:?}"));
    }};
}

fn read_golden(name: &str) -> Vec<u8> {
    let hex = include_str!("golden.txt").lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    let digit_pairs = hex.unwrap_or_default().as_bytes().chunks(2);
    digit_pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn build_frame() -> EncodedFrame<'static> {
    let mut frame = Frame::message_parts(Channel::AGENT, "m", "text").next().unwrap().in_run(Some("r"));
    (frame.id, frame.ts) = ("00112233-4455-6677-8899-aabbccddeeff".into(), NOW);
    frame.into()
}

fn build_entry(offset: u64) -> Entry<'static> {
    Entry {
        offset: Offset(offset),
        at: NOW,
        role: Some(PeerRole::Agent),
        sender_session: Some(SessionNumber(2)),
        is_audio: true,
        run: Some(Offset(0)),
        message: Some(Offset(4)),
        event: Some(5),
        frame: build_frame(),
        visibility: Visibility::Normal,
        subject: None,
        claims: None,
    }
}

fn build_batch(command: &Command<'_>) -> Vec<u8> {
    let mut batch = Vec::new();
    Batch::push(&mut batch, 7, NOW, command);
    batch
}

#[test]
fn commands_match_their_golden_bytes() {
    let (session_epoch, request_id) = (SessionEpoch { number: SessionNumber(1), epoch: 2 }, RequestId(3));
    let metadata = ConversationMetadata {
        name: "n".into(),
        subject: "s".into(),
        is_shared: true,
        agent: "a".into(),
        seed: 9,
        is_agent_required: false,
    };
    let cursor = Cursor {
        partial_entries: Vec::new(),
        next: Offset(9),
        blocked_channels: vec![(Channel::intern("CUSTOM").unwrap(), Offset(7))],
        deferred_run_ends: vec![DeferredRunEnd { offset: Offset(8), run: Offset(6), channel: Channel::SYSTEM }],
        awaits_history_end: false,
    };
    let mut sends = SentBatch::default();
    [4, 5].into_iter().for_each(|offset| sends.push_entry(Offset(offset)));
    sends.close();
    let limits = Limits {
        session_ttl: Duration::new(1, 500),
        replay_window: Duration::from_secs(2),
        agent_grace: Duration::from_secs(3),
        retention: Duration::from_secs(4),
        max_size: 5,
        max_audio_size: 6,
        max_message_size: 7,
        max_json_depth: 8,
        max_open_messages: 9,
        max_runs: 10,
        max_sessions: 11,
        reports_runs: false,
    };
    let attach = Attach {
        node: NodeId(4),
        role: PeerRole::Client,
        subject: Some("s".into()),
        id: "i".into(),
        hello: Some(PeerHello {
            seq: Seq(1),
            id: "h".into(),
            last_rx: Some(Seq(0)),
            extensions: ExtensionSet::NONE,
            claims: None,
        }),
        join: Some((metadata.clone(), History::Compact)),
    };
    let messages = vec![FinishedMessage { id: "m".into(), is_from_user: true, text: "t".into() }];
    let posted =
        PostMessages { metadata: ConversationMetadata { is_agent_required: true, ..metadata.clone() }, messages };
    let request = CreateRun {
        metadata,
        run_id: "r".into(),
        message_id: "m".into(),
        prompt: "p".into(),
        key: Some("k".into()),
        claims: None,
    };
    for (name, command) in [
        ("frame", Command::Frame { session_epoch, seq: Seq(300), size: 4, frame: build_frame() }),
        (
            "progress",
            Command::Progress { session_epoch, received: Seq(3), rejections_sent_through: Seq(2), cursor, sends },
        ),
        ("set_limits", Command::SetLimits(limits)),
        ("attach", Command::Attach(request_id, Box::new(attach))),
        ("detach", Command::Detach(session_epoch)),
        ("replace_session", Command::ReplaceSession { subject: "s", id: "i" }),
        ("start_response", Command::StartResponse { session_epoch, message: Offset(5) }),
        ("create_run", Command::CreateRun(request_id, Box::new(request))),
        ("cancel_run", Command::CancelRun(request_id, "r", "")),
        ("erase", Command::Erase(request_id)),
        ("tick", Command::Tick),
        ("post_messages", Command::PostMessages(request_id, Box::new(posted))),
        ("remove_run_reports", Command::RemoveRunReports(request_id, Offset(5))),
        (
            "refuse_frame",
            Command::RefuseFrame(Box::new(RefusedFrame {
                session_epoch,
                seq: Seq(3),
                kind: Kind::MessagePart,
                run_id: Some("r".into()),
                topic: "m".into(),
                fault: Fault::custom("C", "m"),
            })),
        ),
        ("set_extensions", Command::SetExtensions(session_epoch, Extension::ALL.into_iter().collect())),
    ] {
        assert_golden!(Command<'_>, name, command);
    }
    for (name, history) in
        [("history_after", History::After("m".into())), ("history_none", History::None), ("history_all", History::All)]
    {
        assert_golden!(History, name, history);
    }
}

#[test]
fn entries_and_sent_items_match_their_golden_bytes() {
    assert_golden!(Entry<'_>, "entry", build_entry(300));
    assert_golden!(SentItem, "sent_entries", SentItem::Entries(Offset(4), 2));
    let hello = Hello {
        compatible: true,
        accepts: [Kind::Hai, Kind::MessagePart, Kind::ToolSchema].into_iter().collect(),
        binary_frames: true,
        credit: Some(Credit::new(1, 2)),
        last_rx: Some(Seq(3)),
        capabilities: "{}".into(),
        extensions: ExtensionSet::NONE,
    };
    let fault = Fault { oldest_seq: Some(Seq(4)), ..Fault::custom("C", "m").with_related_id("i") };
    for (name, control) in [
        ("sent_hello", Control::Hello(Box::new(hello))),
        ("sent_ping", Control::Ping("{}".into())),
        ("sent_pong", Control::Pong("{}".into())),
        ("sent_error", fault.into()),
        ("sent_replay", Control::Replay(Seq(1), Some(Seq(2)))),
        ("sent_grant", Control::Grant(Channel::USER, Credit::new(1, 2))),
        ("sent_pause", Control::Pause(Channel::AGENT)),
        ("sent_resume", Control::Resume(Channel::AGENT)),
    ] {
        assert_golden!(SentItem, name, SentItem::Control(NOW, control));
    }
}

#[test]
fn a_batch_and_a_sent_log_blob_match_their_golden_bytes() {
    let batch = b"\x0a\x0b\x08\x01\x10\x07\x18\x80\xd0\x95\xff\xbc\x31\x62\x00";
    let opened = Batch::open(batch).unwrap();
    assert_eq!((opened.version, opened.origin, opened.at), (1, 7, NOW));
    assert!(matches!(Vec::from_iter(opened)[..], [Ok(Command::Tick)]));
    assert_eq!(build_batch(&Command::Tick)[4..], batch[4..]);

    let mut blob = Vec::new();
    append_sent_page(&mut blob, SessionNumber(1), b"a");
    append_sent_page(&mut blob, SessionNumber(2), b"b");
    assert_eq!(blob, b"\x0a\x05\x08\x01\x12\x01a\x0a\x05\x08\x02\x12\x01b");
    assert_eq!(find_sent_page(&blob, SessionNumber(2)).unwrap(), b"b");
    assert!(find_sent_page(&blob, SessionNumber(3)).is_err());
}

#[test]
fn unknown_fields_are_skipped_and_absent_fields_have_defaults() {
    let mut body = Vec::new();
    1_u64.encode_field(1, &mut body);
    "unknown".encode_field(2, &mut body);
    2_u64.encode_field(3, &mut body);
    3_u64.encode_field(20, &mut body);
    4_u64.encode_field(21, &mut body);
    5_u64.encode_field(300, &mut body);

    super::macros::message! {
        #[derive(Debug, Default, PartialEq)]
        struct Example {
            3 => present: u64,
            4 => absent: u64,
            5 => optional: Option<u64>,
            6 => nested: (Box<str>, Vec<Offset>),
            21 => two_byte_key: u64,
        }
    }
    assert_eq!(Example::decode_body(&body).unwrap(), Example { present: 2, two_byte_key: 4, ..Example::default() });
    assert_eq!(Example::default().encode_to_vec(), b"");
}

#[test]
fn an_unknown_command_is_skipped_but_an_unknown_sent_item_is_an_error() {
    let mut batch = build_batch(&Command::Tick);
    "unknown".encode_field(1000, &mut batch);
    Batch::push(&mut batch, 7, NOW, &Command::Erase(RequestId(1)));
    assert!(matches!(Vec::from_iter(Batch::open(&batch).unwrap())[..], [Ok(Command::Tick), Ok(Command::Erase(_))]));
    assert!(SentItems(b"\x7a\x00").next().unwrap().is_err());
}

#[test]
fn a_batch_for_a_newer_state_machine_is_refused() {
    let mut batch = build_batch(&Command::Tick);
    batch[3] += 1;
    let (required, supported) = (STATE_MACHINE_VERSION + 1, STATE_MACHINE_VERSION);
    assert_eq!(Batch::open(&batch).unwrap_err(), DecodeError::UnsupportedVersion { required, supported });
}

#[test]
fn a_truncated_command_or_block_is_an_error() {
    let frame = read_golden("frame");
    (0..frame.len()).for_each(|len| assert!(Command::decode_body(&frame[..len]).is_err(), "{len} bytes"));
    let mut block = Block::default();
    block.push(&build_entry(1));
    let blob = block.into_blob();
    (1..blob.len()).for_each(|len| assert!(Block::from_blobs([blob[..len].to_vec()]).is_err(), "{len} bytes"));
}

#[test]
fn blobs_merge_in_offset_order() {
    let mut block = Block::default();
    [0, 1, 2, 5].into_iter().for_each(|offset| block.push(&build_entry(offset)));
    let merged = Block::from_blobs(<[Vec<u8>; 2]>::from(block.split_audio(&[0, 2]))).unwrap();
    let list_offsets =
        |from| merged.entries_from(Offset(from)).map(|entry| entry.unwrap().offset.0).collect::<Vec<_>>();
    assert_eq!((list_offsets(0), list_offsets(3)), (vec![0, 1, 2, 5], vec![5]));
}
