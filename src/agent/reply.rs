//! The handles through which an agent sends frames.

use crate::wire::{Channel, Fault, Frame, new_id};
use futures::channel::mpsc::Receiver;
use futures::{StreamExt, future::poll_fn};
use parking_lot::Mutex;
use std::sync::Arc;
use std::task::{Poll, Waker};

/// [`Outlet::ready`] waits while this many bytes are queued.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The memory that a queued frame takes in addition to its payload and audio.
const FRAME_OVERHEAD_BYTES: usize = 256;

/// Sends frames into one conversation. Once the agent is detached from that conversation, they are dropped.
#[derive(Clone, Debug, Default)]
pub struct Outlet(Arc<Mutex<FrameQueue>>);

#[derive(Debug, Default)]
struct FrameQueue {
    frames: Vec<Frame<'static>>,
    queued_bytes: usize,
    driver_waker: Option<Waker>,
    sender_wakers: Vec<Waker>,
    is_closed: bool,
}

impl Outlet {
    /// Sends a frame. A task that sends many should wait for [`ready`](Self::ready) between them.
    pub fn send(&self, frame: Frame<'static>) {
        let mut queue = self.0.lock();
        if !queue.is_closed {
            let audio_bytes = frame.audio.as_ref().map_or(0, |audio| audio.bytes.len());
            queue.queued_bytes += FRAME_OVERHEAD_BYTES + frame.payload().len() + audio_bytes;
            queue.frames.push(frame);
            queue.driver_waker.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Waits until the queue has capacity. Returns false if the agent is detached from the conversation.
    pub async fn ready(&self) -> bool {
        poll_fn(|context| {
            let mut queue = self.0.lock();
            if queue.queued_bytes < MAX_QUEUED_BYTES {
                return Poll::Ready(!queue.is_closed);
            }
            queue.sender_wakers.push(context.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// Removes the queued frames, and registers `driver_waker` for the next one.
    pub(super) fn take_frames(&self, driver_waker: Option<&Waker>) -> Vec<Frame<'static>> {
        let mut queue = self.0.lock();
        (queue.queued_bytes, queue.driver_waker) = (0, driver_waker.cloned());
        queue.sender_wakers.drain(..).for_each(Waker::wake);
        std::mem::take(&mut queue.frames)
    }

    pub(super) fn close(&self) {
        self.0.lock().is_closed = true;
        self.take_frames(None);
    }
}

/// The answer to one message. Every frame sent through it belongs to the answer's run.
#[derive(Debug)]
pub struct Reply {
    outlet: Outlet,
    run_id: String,
    text_message_id: Option<String>,
    audio_message_id: Option<String>,
    tool_frames: Receiver<Frame<'static>>,
}

impl Reply {
    pub(super) fn new(outlet: Outlet, run_id: String, tool_frames: Receiver<Frame<'static>>) -> Self {
        Self { outlet, run_id, text_message_id: None, audio_message_id: None, tool_frames }
    }

    /// Appends to the answer's text.
    pub async fn text(&mut self, text: &str) {
        if self.text_message_id.is_none() {
            let id = new_id();
            self.send(Frame::message_start(Channel::AGENT, &id)).await;
            self.text_message_id = Some(id);
        }
        for part in Frame::message_parts(Channel::AGENT, self.text_message_id.as_deref().unwrap_or_default(), text) {
            self.outlet.send(part.in_run(Some(&self.run_id)));
            self.outlet.ready().await;
        }
    }

    /// Appends to the answer's audio.
    pub async fn audio(&mut self, mime: &str, bytes: Vec<u8>) {
        let message_id = self.audio_message_id.get_or_insert_with(new_id);
        let chunk = Frame::audio_chunk(Channel::AUDIO_OUT, message_id, mime, bytes);
        self.send(chunk).await;
    }

    /// Sends any other frame, such as a `TOOL_CALL` from [`Frame::new`].
    pub async fn send(&mut self, frame: Frame<'static>) {
        self.outlet.send(frame.in_run(Some(&self.run_id)));
        self.outlet.ready().await;
    }

    pub(super) async fn send_all(&mut self, frames: impl Iterator<Item = Frame<'static>>) {
        frames.for_each(|frame| self.outlet.send(frame.in_run(Some(&self.run_id))));
        self.outlet.ready().await;
    }

    /// Waits for a client's next `TOOL_*` frame, such as the `TOOL_DONE` that approves a call.
    pub async fn next_tool_frame(&mut self) -> Frame<'static> {
        match self.tool_frames.next().await {
            Some(frame) => frame,
            None => std::future::pending().await,
        }
    }

    pub(super) fn has_text(&self) -> bool {
        self.text_message_id.is_some()
    }

    /// Sends the run's terminal frame. After an error the messages stay open, so the gateway marks them interrupted.
    pub(super) async fn end_run(mut self, result: Result<(), Fault>) {
        if let Err(fault) = result {
            return self.outlet.send(Frame::run_error(&self.run_id, &fault));
        }
        let messages =
            [(Channel::AGENT, self.text_message_id.take()), (Channel::AUDIO_OUT, self.audio_message_id.take())];
        for (channel, id) in messages {
            if let Some(id) = id {
                self.send(Frame::message_end(channel, &id)).await;
            }
        }
        self.outlet.send(Frame::run_finished(&self.run_id, "OK"));
    }
}
