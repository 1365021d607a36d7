//! Invariants for arbitrary input. The property tests and the fuzz targets share this file.

use super::journal::{self, HEADER};
use futures::executor::block_on;
use haip_gateway::internal::link::{FrameSink, Link, Policy};
use haip_gateway::store::{EmbeddedStore, Key, LogStore, Position, StoreError, Subscriber};
use haip_gateway::wire::History;
use haip_gateway::wire::{
    self, Body, Channel, Channels, Control, Credit, Fault, Frame, FrameAssembler, InboundFrame, Timestamp,
};
use haip_gateway::wire::{EncodedFrame, PeerRole, Seq, SessionHeader, json};
use std::fs;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Each line is a text message. A data frame that is accepted reads back the same once the gateway has written it.
pub fn parsers(bytes: &[u8]) {
    let (channels, mut reader) = (Channels::default(), FrameAssembler::default());
    for line in String::from_utf8_lossy(bytes).lines() {
        _ = (line.parse::<History>(), Fault::from_payload(line));
        reader.push_text(line, Some(&channels), check_forwarding);
        if let Body::Data(frame) = wire::parse(line, None).body
            && frame.audio.is_none()
            && let Ok(members) = json::parse_members(line)
        {
            assert_eq!(frame.payload(), members["payload"].get());
        }
        check_forwarding(reader.push_binary(b"four"));
    }
}

fn check_forwarding(inbound: InboundFrame<'_>) {
    let (mut out, header) =
        (Vec::new(), SessionHeader { session: &json::escape(&inbound.session), seq: Seq(2), ack: Seq(1) });
    match &inbound.body {
        Body::Data(frame) => {
            let audio = wire::write_frame(&mut out, header, frame, true).map(<[u8]>::to_vec);
            let Body::Data(reparsed) = wire::parse(str::from_utf8(&out).unwrap(), None).body else {
                panic!("{frame:?} was accepted, and its copy is not");
            };
            assert_eq!((&reparsed.id, reparsed.kind, &reparsed.run_id), (&frame.id, frame.kind, &frame.run_id));
            assert_eq!(reparsed.payload(), frame.payload());
            assert_eq!(audio.as_deref(), frame.audio.as_ref().map(|audio| &*audio.bytes));
            check_storage_round_trip(frame, header);
        }
        Body::Control(Control::Ping(payload)) => {
            wire::write_control(&mut out, header, 1, Timestamp(1), &Control::Pong(payload.clone()));
        }
        Body::Invalid(fault) => wire::write_control(&mut out, header, 1, Timestamp(1), &(**fault).clone().into()),
        Body::Control(_) => return,
    }
    serde_json::from_slice::<&serde_json::value::RawValue>(&out).expect("the gateway writes JSON");
}

fn check_storage_round_trip(frame: &Frame<'_>, header: SessionHeader<'_>) {
    let stored = EncodedFrame::from(frame.clone());
    let encoded = EncodedFrame::from_bytes(stored.as_bytes()).unwrap();
    assert_eq!(encoded.unpack(), *frame);
    assert_eq!((encoded.topic(), encoded.escaped_text()), (frame.topic(), frame.escaped_text().as_bytes()));
    assert_eq!(encoded.topic_bytes(), frame.topic().as_bytes());
    for binary in [false, true] {
        let (mut direct, mut replayed) = (Vec::new(), Vec::new());
        assert_eq!(encoded.write(&mut replayed, header, binary), wire::write_frame(&mut direct, header, frame, binary));
        assert_eq!(replayed, direct);
    }
}

#[derive(Default)]
struct DeliveryChecker {
    newest: Seq,
    waiting: Credit,
}

impl FrameSink for DeliveryChecker {
    fn unconsumed(&self, _: Channel) -> Credit {
        self.waiting
    }

    fn oldest_retained(&self) -> Seq {
        Seq(1)
    }

    fn deliver(&mut self, seq: Seq, frame: Frame<'_>, cost: Credit) {
        assert!(seq > self.newest && frame.id == seq.to_string(), "{seq} came after {}", self.newest);
        self.newest = seq;
        self.waiting += cost;
    }

    fn handle_error(&mut self, _: Fault) {}
}

/// Each four bytes are one input to the gateway's end of a link: an operation, a seq, a number and a delay.
pub fn link(script: &[u8]) {
    let policy = Arc::new(Policy::Gateway { channels: Channels::default(), peer: PeerRole::Client });
    let (mut now, mut sink) = (Timestamp(1), DeliveryChecker::default());
    let (mut link, mut arrived) = (Link::new(policy.clone(), Seq(0), Seq(0), now), std::collections::HashSet::new());
    for &[operation, seq_selector, number, wait] in script.as_chunks().0 {
        let (before, (next, _)) = (link.received(), link.next_seq_and_ack());
        let to_edge_value = |byte: u8| if byte > 247 { u64::MAX >> (255 - byte) } else { u64::from(byte % 16) };
        let seq = if seq_selector > 251 {
            to_edge_value(seq_selector)
        } else {
            (before.0 + u64::from(seq_selector % 8)).saturating_sub(1)
        };
        let seq = if link.is_handshake_complete() || seq > before.0 { seq } else { before.0 + 1 };
        let number = to_edge_value(number);
        let (kind, payload) = match operation % 10 {
            _ if !link.is_handshake_complete() => {
                ("HAI", r#""haip_version":"1.1.2","accept_major":[1],"accept_events":[]"#.into())
            }
            0 => ("PING", String::new()),
            1 => ("REPLAY_REQUEST", format!(r#""from_seq":"{}","to_seq":"{number}""#, operation / 10)),
            2 => ("FLOW_UPDATE", format!(r#""channel":"AGENT","add_messages":{number},"add_bytes":{number}"#)),
            3 => (
                ["PAUSE_CHANNEL", "RESUME_CHANNEL", "UNKNOWN"][usize::from(operation % 3)],
                r#""channel":"AGENT""#.into(),
            ),
            _ => ("MESSAGE_PART", r#""message_id":"m","text":"t""#.into()),
        };
        let ack = if operation == 255 { number } else { number % next.0 };
        let numbers = format!(r#""id":"{seq}","seq":"{seq}","ack":"{ack}","ts":"1""#);
        let text = format!(r#"{{{numbers},"session":"s","channel":"USER","type":"{kind}","payload":{{{payload}}}}}"#);
        arrived.insert(seq);
        let received = link.receive(wire::parse(&text, None), now, &mut sink);
        now = now + Duration::from_millis(if wait > 240 { 4000 } else { wait.into() });
        sink.waiting = if wait == 0 { Credit::new(1000, 0) } else { Credit::default() };
        let is_ok = received.and_then(|()| link.advance(now, &mut sink)).is_ok();
        assert!(link.received() >= before && (before.0..link.received().0).all(|seq| arrived.contains(&(seq + 1))));
        if is_ok && operation != 254 {
            drain_link(&mut link, &sink, now);
        } else {
            link = Link::new(policy.clone(), link.received(), link.next_seq_and_ack().0.previous(), now);
        }
    }
}

fn drain_link(link: &mut Link, sink: &DeliveryChecker, now: Timestamp) {
    link.set_stored(link.received());
    for count in 0.. {
        let Some(control) = link.poll_control(now, link.received(), sink) else { break };
        assert!(count < 1000, "the link sends control frames indefinitely");
        link.on_control_sent(&control, now);
    }
    while let Some((seq, _)) = link.next_replay() {
        assert!(seq < link.next_seq_and_ack().0, "{seq} was never sent");
        link.on_replayed(seq, now);
    }
    if link.is_handshake_complete() && link.can_send(Channel::AGENT, now) {
        link.on_data_sent(Channel::AGENT, 100, now);
    }
    assert!(link.next_seq_and_ack().1 <= link.received(), "the link acknowledges what it lacks");
}

struct NoopSubscriber;

impl Subscriber for NoopSubscriber {
    fn on_batches(&self, _: Vec<(Position, Vec<u8>)>) {}
    fn on_error(&self, _: StoreError) {}
}

/// Stores a batch for each byte after the first five, which select the synced length and the corruption.
pub fn recovery(script: &[u8]) {
    let Some((&[synced, corruption, high, low, mask], sizes)) = script.split_first_chunk() else { return };
    let (directory, key) = (tempfile::tempdir().unwrap(), Key::from_parts(&["conversation"]));
    let batches: Vec<Vec<u8>> = (0..32).zip(sizes).map(|(index, size)| vec![index; usize::from(*size) + 1]).collect();
    let store = EmbeddedStore::open(directory.path(), false).unwrap();
    let path = fs::read_dir(directory.path().join("journal")).unwrap().next().unwrap().unwrap().path();
    let mut ends = vec![HEADER];
    for batch in &batches {
        store.flush(store.append(key, batch).unwrap()).unwrap();
        ends.push(path.metadata().unwrap().len() as usize);
    }
    drop(store);

    let (mut segment, synced) = (fs::read(&path).unwrap(), usize::from(synced) % ends.len());
    assert_eq!(journal::synced_length(&segment), segment.len());
    journal::set_synced_length(&mut segment, ends[synced]);
    let at = usize::from(u16::from_be_bytes([high, low])) % segment.len();
    segment[at] ^= mask.max(1);
    match corruption % 3 {
        0 => segment.truncate(at),
        1 => segment[at + 1..].fill(corruption),
        _ => {}
    }
    fs::write(&path, segment).unwrap();

    let store = match EmbeddedStore::open(directory.path(), false) {
        Err(StoreError::Corrupt(_)) if at < ends[synced] => EmbeddedStore::open(directory.path(), true).unwrap(),
        Ok(store) if at >= ends[synced] => store,
        other => panic!("with {} bytes synced, corruption at {at} gave {:?}", ends[synced], other.map(drop)),
    };
    let mut expected = batches[..ends[1..].partition_point(|end| *end <= at)].to_vec();
    assert_eq!(stored(&store, key), expected);

    // What is written after a recovery survives the next one.
    expected.push(b"later".into());
    store.append(key, b"later");
    drop(store);
    assert_eq!(stored(&EmbeddedStore::open(directory.path(), false).unwrap(), key), expected);
}

/// The batches that no checkpoint covers.
pub fn stored(store: &EmbeddedStore, key: Key) -> Vec<Vec<u8>> {
    let opened = block_on(store.open(key, Weak::<NoopSubscriber>::new())).unwrap();
    opened.batches.into_iter().map(|(_, batch)| batch).collect()
}
