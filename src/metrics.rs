//! The gateway's metrics. No label's cardinality grows with the number of users.

use crate::wire::{Channel, Channels, Credit};
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

/// In seconds. The protocol's clock counts milliseconds, so finer buckets would be empty.
const LATENCY_BUCKETS: [f64; 12] = [0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

pub(crate) struct Metrics {
    pub registry: Registry,
    pub connections: IntGauge,
    pub connections_opened: IntCounter,
    pub conversations: IntGauge,
    pub tasks: IntGauge,
    /// By `side`.
    pub sessions: IntGaugeVec,
    pub received: DirectionMetrics,
    pub sent: DirectionMetrics,
    pub gaps: IntCounter,
    pub replayed_frames: IntCounter,
    /// By `outcome`.
    pub resumes: IntCounterVec,
    /// By `ending`.
    pub runs: IntCounterVec,
    /// These three are by `pool`.
    pub memory: IntGaugeVec,
    pub memory_limit: IntGaugeVec,
    pub memory_pressure: IntCounterVec,
    pub sync_latency: Histogram,
    pub delivery_latency: Histogram,
}

/// The data frames of one direction.
pub(crate) struct DirectionMetrics {
    /// The counters of frames and of bytes, looked up in advance so that counting needs no hashing.
    channels: Vec<(Channel, IntCounter, IntCounter)>,
    pub stalls: IntCounter,
}

impl DirectionMetrics {
    pub fn count(&self, channel: Channel, amount: Credit) {
        if let Some((_, frames, bytes)) = self.channels.iter().find(|(known, ..)| *known == channel) {
            frames.inc_by(amount.frames.unsigned_abs());
            bytes.inc_by(amount.bytes.unsigned_abs());
        }
    }
}

impl Metrics {
    pub fn new(channels: &Channels) -> Self {
        let registry = Registry::new();
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("haip");
        let gauge = |name, help| register_collector(&registry, IntGauge::with_opts(opts(name, help)));
        let counter = |name, help| register_collector(&registry, IntCounter::with_opts(opts(name, help)));
        let counters =
            |name, help, labels: &[&str]| register_collector(&registry, IntCounterVec::new(opts(name, help), labels));
        let gauges =
            |name, help, label: &str| register_collector(&registry, IntGaugeVec::new(opts(name, help), &[label]));
        let outcomes = |name, help, label, values: &[&str]| {
            let counters = counters(name, help, &[label]);
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            counters
        };
        let latency = |name, help| {
            register_collector(
                &registry,
                Histogram::with_opts(HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into())),
            )
        };
        let frames = counters("frames_total", "Data frames, without replays.", &["direction", "channel"]);
        let bytes = counters("bytes_total", "The bytes that those frames were charged.", &["direction", "channel"]);
        let stalls = counters("credit_stalls_total", "Times that frames had to wait for credit.", &["direction"]);
        let direction_metrics = |direction: &str| {
            let get_counter =
                |counters: &IntCounterVec, channel: Channel| counters.with_label_values(&[direction, channel.name()]);
            let channels = channels
                .iter()
                .map(|spec| (spec.channel, get_counter(&frames, spec.channel), get_counter(&bytes, spec.channel)));
            DirectionMetrics { channels: channels.collect(), stalls: stalls.with_label_values(&[direction]) }
        };
        Self {
            connections: gauge("connections", "Open WebSockets."),
            connections_opened: counter("connections_opened_total", "WebSockets opened."),
            conversations: gauge("conversations", "Conversations in this node's memory."),
            tasks: gauge("tasks", "Tasks of the async runtime."),
            sessions: gauges("sessions", "Sessions on this node's sockets.", "side"),
            received: direction_metrics("in"),
            sent: direction_metrics("out"),
            gaps: counter("gaps_total", "Requests that the gateway sent for missing frames."),
            replayed_frames: counter("replayed_frames_total", "Frames sent again, on request or for a resume."),
            resumes: outcomes("resumes_total", "Attempts to resume a session.", "outcome", &["resumed", "failed"]),
            runs: outcomes("runs_total", "Runs that ended.", "ending", &["finished", "cancelled", "error"]),
            memory: gauges("memory_bytes", "Memory charged to the budget.", "pool"),
            memory_limit: gauges("memory_limit_bytes", "The part of --max-memory that a pool has.", "pool"),
            memory_pressure: counters("memory_pressure_total", "Holders closed or delayed for memory.", &["pool"]),
            sync_latency: latency("sync_seconds", "How long an ack or a reply waited for the store."),
            delivery_latency: latency("delivery_seconds", "From a frame's arrival until it is handed to a socket."),
            registry,
        }
    }
}

pub(crate) fn register_collector<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> C {
    let registered = collector.and_then(|collector| registry.register(Box::new(collector.clone())).map(|()| collector));
    registered.expect("the names above are valid and distinct")
}
