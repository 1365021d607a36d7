//! The node's queue for low-priority output. A few bytes from a peer can cause a large replay or fan-out, so such work
//! runs one budget at a time, and yields to every other task in between.

use crate::relay::core::WORK_BUDGET;
use crate::wire::Timestamp;
use parking_lot::Mutex;
use std::collections::VecDeque;
use tokio::sync::Notify;

/// This many replays in a millisecond bypass an empty queue. Each fills at most one send queue.
const MAX_IMMEDIATE_REPLAYS_PER_MS: u8 = 2;

pub(super) struct LowPriorityScheduler<Job> {
    state: Mutex<State<Job>>,
    job_added: Notify,
}

struct State<Job> {
    queue: VecDeque<Job>,
    current_millisecond: Timestamp,
    immediate_replay_count: u8,
}

impl<Job> LowPriorityScheduler<Job> {
    pub fn new() -> Self {
        let state = State { queue: VecDeque::new(), current_millisecond: Timestamp(0), immediate_replay_count: 0 };
        Self { state: Mutex::new(state), job_added: Notify::new() }
    }

    /// Returns whether a replay may run at once, and counts it if so.
    pub fn try_admit_replay(&self, now: Timestamp) -> bool {
        let mut state = self.state.lock();
        if now > state.current_millisecond {
            (state.current_millisecond, state.immediate_replay_count) = (now, 0);
        }
        let is_admitted = state.queue.is_empty() && state.immediate_replay_count < MAX_IMMEDIATE_REPLAYS_PER_MS;
        state.immediate_replay_count += u8::from(is_admitted);
        is_admitted
    }

    pub fn enqueue(&self, job: Job) {
        self.state.lock().queue.push_back(job);
        self.job_added.notify_one();
    }

    /// Passes each job to `execute`, which returns its cost. It never returns.
    pub async fn run(&self, execute: impl Fn(Job) -> usize) {
        loop {
            let mut total_cost = 0;
            while total_cost < WORK_BUDGET {
                let job = self.state.lock().queue.pop_front();
                let Some(job) = job else {
                    self.job_added.notified().await;
                    break;
                };
                // A job that sent nothing has usually started a read from the store.
                total_cost += Some(execute(job)).filter(|cost| *cost > 0).unwrap_or(WORK_BUDGET / 2);
            }
            // The runtime resumes this task only after it has polled the sockets and run the tasks that they woke.
            tokio::task::yield_now().await;
        }
    }
}
