//! The Rust client and worker, against a real gateway.

mod connection;
mod credentials;
mod limits;
mod packet_loss;
mod rejoin;
mod runs;
mod senders;
mod sending;
mod slow_link;
mod upgrade;
mod worker;

use crate::support::{Gateway, TEST_TIMEOUT, json, sign_token};
use haip_gateway::client::{Client, Conversation, Event, Join, Options, Received, Session, Worker};
use haip_gateway::testkit::proxy::{self, Tap, Verdict};
use haip_gateway::testkit::{Direction, Parcel};
use haip_gateway::wire::Kind;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::net::TcpListener;

pub async fn with_timeout<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, work).await.expect("the operation exceeded TEST_TIMEOUT")
}

fn user_options(address: &str) -> Options {
    Options::new(&format!("ws://{address}"), sign_token(&json!({}))).unwrap()
}

fn agent_options(address: &str) -> Options {
    Options::new(&format!("ws://{address}"), sign_token(&json!({"role": "agent"}))).unwrap()
}

async fn connect_client(address: &str, conversation: &str) -> Client {
    let mut client =
        Client::connect(user_options(address), Join::conversation(conversation).agent("bot")).await.unwrap();
    wait_for_event(&mut client, |event| matches!(event, Event::Connected(_))).await;
    client
}

/// A worker for `bot`, a client in conversation `c`, and the worker's end of it.
async fn connect_pair(client_address: &str, worker_address: &str) -> (Worker, Client, Conversation) {
    let mut worker = Worker::connect(agent_options(worker_address), "bot").await.unwrap();
    let client = connect_client(client_address, "c").await;
    let conversation = with_timeout(worker.accept()).await.unwrap();
    (worker, client, conversation)
}

/// Returns the events up to the first one that `is_last` accepts.
async fn wait_for_event(session: &mut Session, mut is_last: impl FnMut(&Event) -> bool) -> Vec<Event> {
    let mut events = Vec::new();
    while !events.last().is_some_and(&mut is_last) {
        events.push(with_timeout(session.next_event()).await.unwrap());
    }
    events
}

/// Returns the frames up to the first of type `kind`. Panics on an error event.
async fn read_frames_until(session: &mut Session, kind: Kind) -> Vec<Received> {
    let events = wait_for_event(session, |event| matches!(event, Event::Frame(frame) if frame.kind == kind)).await;
    let frame = |event| match event {
        Event::Frame(frame) => Some(frame),
        Event::Error(_) | Event::HistoryLost => panic!("{event:?}"),
        _ => None,
    };
    events.into_iter().filter_map(frame).collect()
}

fn join_text(frames: &[Received]) -> String {
    frames.iter().map(|frame| frame.text()).collect()
}

type Rule = Box<dyn FnMut(Direction, &mut Parcel) -> Verdict + Send>;

/// A proxy whose rule a test can change.
pub struct TestProxy {
    pub address: String,
    rule: Mutex<Rule>,
}

impl TestProxy {
    pub async fn start(gateway: &Gateway) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, rule) = (listener.local_addr().unwrap().to_string(), Box::new(|_, _: &mut _| Verdict::default()));
        let proxy = Arc::new(Self { address, rule: Mutex::new(rule) });
        tokio::spawn(proxy::serve(listener, format!("ws://{}", gateway.address).parse().unwrap(), proxy.clone()));
        proxy
    }

    pub fn set_rule(&self, rule: impl FnMut(Direction, &mut Parcel) -> Verdict + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }

    /// Drops each frame that `is_lost` selects.
    pub fn drop_frames(&self, mut is_lost: impl FnMut(Direction, &str) -> bool + Send + 'static) {
        self.set_rule(move |direction, parcel| Verdict {
            drop: is_lost(direction, get_envelope(parcel)),
            ..Verdict::default()
        });
    }
}

impl Tap for TestProxy {
    type Socket = ();

    fn frame(&self, (): &mut (), direction: Direction, parcel: &mut Parcel) -> Verdict {
        self.rule.lock()(direction, parcel)
    }
}

fn get_envelope(parcel: &Parcel) -> &str {
    parcel.text.as_deref().unwrap_or_default()
}

async fn wait_for_final_error(session: &mut Session) -> haip_gateway::client::Error {
    loop {
        if let Err(error) = with_timeout(session.next_event()).await {
            return error;
        }
    }
}
