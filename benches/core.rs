//! The cost of one frame in each layer, without sockets: parsing, writing, reordering, applying and storing it.

use criterion::{BatchSize, Criterion, Throughput};
use haip_gateway::internal::conversation::{
    Attach, Batch, BlobId, Command, Conversation, ConversationMetadata, NodeId, PeerHello, RequestId,
};
use haip_gateway::internal::link::{Endpoint, Event};
use haip_gateway::store::{Checkpoint, EmbeddedStore, Key, Position, Store, StoreError, Subscriber};
use haip_gateway::wire::{
    Channel, Channels, EncodedFrame, Frame, History, PeerRole, Seq, SessionHeader, Timestamp, new_id, parse,
    write_frame,
};
use std::hint::black_box;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const NOW: Timestamp = Timestamp(1_700_000_000_000);
const FRAME_COUNT: usize = 500;

fn main() {
    let defaults =
        Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    let mut criterion = defaults.sample_size(20).configure_from_args();
    bench_wire(&mut criterion);
    bench_link(&mut criterion);
    bench_conversation(&mut criterion);
    bench_store(&mut criterion);
    criterion.final_summary();
}

fn build_part(text: &str) -> Frame<'static> {
    Frame::message_parts(Channel::AGENT, &new_id(), text).next().unwrap()
}

fn bench_wire(criterion: &mut Criterion) {
    let frames = [
        ("token", build_part(" a few words of an answer")),
        ("non-ascii", build_part("回答のいくつかの")),
        ("escaped", build_part("\"a\"\n\t\"few\" \\ words\n")),
        ("64KiB", build_part(&"a".repeat(64 << 10))),
        ("base64-audio", Frame::audio_chunk(Channel::AUDIO_OUT, &new_id(), "audio/pcm", vec![7; 640])),
    ];
    let (session, channels, mut group) = (new_id(), Channels::default(), criterion.benchmark_group("wire"));
    let header = SessionHeader { session: &session, seq: Seq(1234), ack: Seq(56) };
    for (name, frame) in frames {
        let mut out = Vec::new();
        write_frame(&mut out, header, &frame, false);
        let text = String::from_utf8(out.clone()).unwrap();
        assert!(matches!(parse(&text, Some(&channels)).body, haip_gateway::wire::Body::Data(_)));
        group.throughput(Throughput::Bytes(text.len() as u64));
        group.bench_function(format!("parse/{name}"), |bencher| {
            bencher.iter(|| parse(black_box(&text), Some(&channels)));
        });
        group.bench_function(format!("write/{name}"), |bencher| {
            bencher.iter(|| {
                out.clear();
                write_frame(&mut out, header, black_box(&frame), false);
            });
        });
    }
}

/// An endpoint on a new connection.
fn open_endpoint() -> Endpoint {
    let mut endpoint = Endpoint::new("session".into(), None);
    endpoint.open(NOW);
    endpoint
}

fn drain_transmits(endpoint: &mut Endpoint) -> Vec<String> {
    std::iter::from_fn(|| endpoint.poll_transmit(NOW).unwrap()).map(|transmit| transmit.text).collect()
}

fn bench_link(criterion: &mut Criterion) {
    let mut sender = open_endpoint();
    sender.receive(parse(&drain_transmits(&mut open_endpoint())[0], None), NOW).unwrap();
    (0..FRAME_COUNT).for_each(|_| _ = sender.send(build_part(" word")));
    let in_order = drain_transmits(&mut sender);
    let mut group = criterion.benchmark_group("link");
    group.throughput(Throughput::Elements(FRAME_COUNT as u64));
    for (name, span) in [("in-order", 1), ("swapped-pairs", 2), ("reversed", FRAME_COUNT)] {
        let mut texts = in_order.clone();
        texts[1..].chunks_mut(span).for_each(<[String]>::reverse);
        let prepare = || {
            let mut receiver = open_endpoint();
            // Its `HAI`, which the sender's frames acknowledge.
            drain_transmits(&mut receiver);
            (receiver, texts.iter().map(|text| parse(text, None)).collect::<Vec<_>>())
        };
        group.bench_function(name, |bencher| {
            let sequence = |(mut receiver, frames): (Endpoint, Vec<_>)| {
                frames.into_iter().for_each(|frame| receiver.receive(frame, NOW).unwrap());
                let events = std::iter::from_fn(|| receiver.poll_event());
                assert_eq!(events.filter(|event| matches!(event, Event::Frame(..))).count(), FRAME_COUNT);
            };
            bencher.iter_batched(prepare, sequence, BatchSize::LargeInput);
        });
    }
}

fn apply_command(conversation: &mut Conversation, batch: &mut Vec<u8>, command: &Command<'_>) {
    batch.clear();
    Batch::push(batch, 1, NOW, command);
    conversation.apply(Batch::open(batch).unwrap()).unwrap();
}

/// Encodes a command, applies it, and decodes the entry that it appends.
fn bench_conversation(criterion: &mut Criterion) {
    let metadata = ConversationMetadata {
        name: "c".into(),
        subject: "s".into(),
        is_shared: false,
        agent: "a".into(),
        seed: 1,
        is_agent_required: false,
    };
    let attach = Attach {
        node: NodeId(1),
        role: PeerRole::Client,
        subject: Some("s".into()),
        id: new_id().into(),
        hello: Some(PeerHello {
            seq: Seq(1),
            id: new_id().into(),
            last_rx: None,
            extensions: Default::default(),
            claims: None,
        }),
        join: Some((metadata, History::None)),
    };
    let (attach, message_id) = (Command::Attach(RequestId(1), Box::new(attach)), new_id());
    let frames: Vec<EncodedFrame<'_>> = std::iter::once(Frame::message_start(Channel::USER, &message_id))
        .chain((1..FRAME_COUNT).flat_map(|_| Frame::message_parts(Channel::USER, &message_id, " word")))
        .map(EncodedFrame::from)
        .collect();
    let mut group = criterion.benchmark_group("conversation");
    group.throughput(Throughput::Elements(FRAME_COUNT as u64));
    group.bench_function("apply", |bencher| {
        bencher.iter(|| {
            let (mut conversation, mut batch) = (Conversation::default(), Vec::new());
            apply_command(&mut conversation, &mut batch, &attach);
            let session_epoch = conversation.sessions()[0].session_epoch();
            for (seq, frame) in (2..).map(Seq).zip(&frames) {
                let (offset, frame) = (conversation.log().end(), EncodedFrame::from_bytes(frame.as_bytes()).unwrap());
                apply_command(&mut conversation, &mut batch, &Command::Frame { session_epoch, seq, size: 5, frame });
                black_box(conversation.log().tail().entries_from(offset).next());
            }
            assert_eq!(conversation.log().end().0, FRAME_COUNT as u64);
        });
    });
}

/// The embedded store completes every append synchronously, so it delivers nothing.
struct NoopSubscriber;

impl Subscriber for NoopSubscriber {
    fn on_batches(&self, _: Vec<(Position, Vec<u8>)>) {}
    fn on_error(&self, _: StoreError) {}
}

fn bench_store(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // Not the system's temporary directory, which may be in memory.
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let store: Arc<dyn Store> = Arc::new(EmbeddedStore::open(directory.path(), false).unwrap());
    let key = Key::from_parts(&["bench"]);
    runtime.block_on(store.open(key, Weak::<NoopSubscriber>::new())).unwrap();
    let save = |position, puts| {
        let checkpoint =
            Checkpoint { position, snapshot: vec![0; 512], puts, deletes: Vec::new(), ..Checkpoint::default() };
        runtime.block_on(store.save_checkpoint(key, checkpoint)).unwrap();
    };
    let append = || store.append(key, &[7; 200]).unwrap();

    let mut group = criterion.benchmark_group("store");
    for (name, batches, is_synced) in [("flush-1", 1, false), ("flush-100", 100, false), ("sync-100", 100, true)] {
        group.throughput(Throughput::Elements(batches));
        let measure = |iterations| {
            let start = Instant::now();
            for _ in 0..iterations {
                let position = (0..batches).map(|_| append()).max().unwrap();
                store.flush(position).unwrap();
                if is_synced {
                    runtime.block_on(store.sync(position)).unwrap();
                }
            }
            let elapsed = start.elapsed();
            // Retires the journal, so that the directory stays small.
            save(append(), Vec::new());
            elapsed
        };
        group.bench_function(name, |bencher| bencher.iter_custom(measure));
    }
    let (blob, bytes) = (BlobId(1), bytes::Bytes::from(vec![7; 64 << 10]));
    save(append(), vec![(blob, bytes.clone())]);
    group.throughput(Throughput::Bytes(bytes.len() as u64));
    group.bench_function("read-64KiB", |bencher| {
        bencher.iter(|| runtime.block_on(store.read_blobs(key, vec![blob])).unwrap().remove(0).unwrap());
    });
}
