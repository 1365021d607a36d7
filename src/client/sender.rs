//! The sending half of a session.

use super::outbox::{OutboundFrame, ReceiptSender};
use super::shared_session::{SessionState, SharedSession};
use super::{Error, Receipt};
use crate::wire::{Channel, Credit, ErrorCode, Fault, Frame, Kind, PeerRole, new_id};
use crate::wire::{MAX_BINARY_BYTES, MAX_ID_CHARS, MAX_PART_BYTES};
use smallvec::SmallVec;
use std::sync::Arc;

/// Small enough that other channels, and a cancel, do not wait long behind one chunk.
const AUDIO_CHUNK_BYTES: usize = 64 << 10;
const MAX_MIME_BYTES: usize = 255;
const MAX_PAYLOAD_BYTES: usize = MAX_PART_BYTES + 1024;

/// Sends into a session. Clones can be used from any task.
///
/// Each send waits while [`max_unstored`](super::Options::max_unstored) is exceeded, then queues all of its frames
/// atomically, so it is safe to cancel. It returns a [`Receipt`], which completes when they are stored.
#[derive(Clone)]
pub struct Sender(pub(super) Arc<SharedSession>);

impl Sender {
    /// Sends any data frame.
    pub async fn send(&self, frame: Frame<'static>) -> Result<Receipt, Error> {
        self.send_all([frame]).await
    }

    /// Sends data frames, with one receipt for them all.
    pub async fn send_all(&self, frames: impl IntoIterator<Item = Frame<'static>>) -> Result<Receipt, Error> {
        let (receipt_sender, receipt) = ReceiptSender::new();
        self.enqueue_frames(frames.into_iter().collect(), &receipt_sender).await.map(|()| receipt)
    }

    /// Sends a whole text message of any length.
    pub async fn send_text(&self, text: &str, run_id: Option<&str>) -> Result<Receipt, Error> {
        self.send_all(self.build_message(text, run_id)).await
    }

    /// Starts a text message that is streamed in parts.
    pub fn stream_text(&self, run_id: Option<&str>) -> MessageWriter {
        let ((receipt_sender, receipt), run_id) = (ReceiptSender::new(), run_id.map(Into::into));
        MessageWriter { sender: self.clone(), id: new_id(), run_id, has_started: false, receipt_sender, receipt }
    }

    /// Sends more of the audio `message_id`, in as many chunks as it takes.
    pub async fn send_audio(
        &self,
        message_id: &str,
        mime: &str,
        bytes: &[u8],
        run_id: Option<&str>,
    ) -> Result<Receipt, Error> {
        let chunk = |bytes: &[u8]| Frame::audio_chunk(self.audio_channel(), message_id, mime, bytes.into());
        let chunks: Vec<_> = bytes.chunks(AUDIO_CHUNK_BYTES).map(|bytes| chunk(bytes).in_run(run_id)).collect();
        self.send_all(chunks).await
    }

    /// Marks the audio `message_id` as complete.
    pub async fn end_audio(&self, message_id: &str, run_id: Option<&str>) -> Result<Receipt, Error> {
        self.send(Frame::message_end(self.audio_channel(), message_id).in_run(run_id)).await
    }

    /// Opens a run with this prompt, and returns the run's id. If the prompt is refused, the run is cancelled.
    pub async fn ask(&self, prompt: &str) -> Result<(String, Receipt), Error> {
        let (receipt_sender, receipt) = ReceiptSender::new();
        let run_id = receipt_sender.run_id.get_or_init(new_id).clone();
        let frames = [Frame::run_started(&run_id)].into_iter().chain(self.build_message(prompt, Some(&run_id)));
        self.enqueue_frames(frames.collect(), &receipt_sender).await.map(|()| (run_id, receipt))
    }

    /// Opens a run, and returns its id.
    pub async fn start_run(&self) -> Result<(String, Receipt), Error> {
        let run_id = new_id();
        self.send(Frame::run_started(&run_id)).await.map(|receipt| (run_id, receipt))
    }

    /// Ends a run with the status `OK`, or with an error that every client sees.
    pub async fn finish_run(&self, run_id: &str, outcome: Result<(), Fault>) -> Result<Receipt, Error> {
        let ending = outcome.map_or_else(|e| Frame::run_error(run_id, &e), |()| Frame::run_finished(run_id, "OK"));
        self.send(ending).await
    }

    /// Cancels a run for every device. `played_ms` tells the agent how much of its audio was played.
    pub async fn cancel(&self, run_id: &str, played_ms: Option<u64>) -> Result<Receipt, Error> {
        self.send(Frame::run_cancel(run_id, played_ms)).await
    }

    /// Pauses or resumes `channel`. A pause survives reconnects, and does not apply to history.
    pub fn set_paused(&self, channel: Channel, is_paused: bool) {
        let mut state = self.0.state.lock();
        state.set_paused(channel, is_paused);
        self.0.schedule(&mut state);
    }

    /// Waits until every sent frame is acknowledged or has failed. A failure is reported by its receipt and an event.
    pub async fn flush(&self) -> Result<(), Error> {
        self.wait_until(|state| state.outbox.load().frames == 0).await
    }

    fn build_message(&self, text: &str, run_id: Option<&str>) -> Vec<Frame<'static>> {
        Frame::message(self.text_channel(), &new_id(), text).map(|frame| frame.in_run(run_id)).collect()
    }

    fn text_channel(&self) -> Channel {
        if self.0.role == PeerRole::Client { Channel::USER } else { Channel::AGENT }
    }

    fn audio_channel(&self) -> Channel {
        if self.0.role == PeerRole::Client { Channel::AUDIO_IN } else { Channel::AUDIO_OUT }
    }

    async fn enqueue_frames(
        &self,
        mut frames: SmallVec<Frame<'static>, 1>,
        receipt_sender: &Arc<ReceiptSender>,
    ) -> Result<(), Error> {
        frames.iter().try_for_each(validate_frame)?;
        let mut limit = self.0.max_unstored;
        if matches!(&frames[..], [frame] if frame.kind == Kind::RunCancel) {
            // A cancel must not wait behind a full queue.
            limit += Credit::new(64, MAX_BINARY_BYTES as i64);
        }
        tokio::task::coop::consume_budget().await;
        self.wait_until(|state| {
            let has_capacity = (limit - state.outbox.load()).is_available();
            if has_capacity {
                for frame in frames.drain(..) {
                    state.enqueue_frame(OutboundFrame {
                        frame,
                        receipt_sender: receipt_sender.clone(),
                        was_sent: false,
                    });
                }
                self.0.schedule(state);
            }
            has_capacity
        })
        .await
    }

    async fn wait_until(&self, mut is_done: impl FnMut(&mut SessionState) -> bool) -> Result<(), Error> {
        loop {
            let progress = self.0.progress.notified();
            {
                let mut state = self.0.state.lock();
                if let Some(error) = &state.stop_error {
                    return Err(error.clone());
                }
                if is_done(&mut state) {
                    return Ok(());
                }
            }
            progress.await;
        }
    }
}

impl std::fmt::Debug for Sender {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Sender").finish_non_exhaustive()
    }
}

/// Rejects a frame over the default limits, for which the gateway would close the socket.
fn validate_frame(frame: &Frame<'_>) -> Result<(), Error> {
    let ids = [Some(&frame.id), frame.run_id.as_ref(), frame.thread_id.as_ref()];
    let (parameter, size, limit) = match &frame.audio {
        _ if !frame.kind.is_data() => {
            return Err(Fault::new(ErrorCode::ProtocolViolation, format!("{} is not a data frame", frame.kind)).into());
        }
        Some(audio) if audio.bytes.len() > MAX_BINARY_BYTES => {
            ("audio size in bytes", audio.bytes.len(), MAX_BINARY_BYTES)
        }
        Some(audio) if audio.mime.len() > MAX_MIME_BYTES => {
            ("MIME type length in bytes", audio.mime.len(), MAX_MIME_BYTES)
        }
        _ if frame.payload().len() > MAX_PAYLOAD_BYTES => {
            ("payload size in bytes", frame.payload().len(), MAX_PAYLOAD_BYTES)
        }
        _ if let Some(id) =
            ids.into_iter().flatten().find(|id| id.len() > MAX_ID_CHARS && id.chars().count() > MAX_ID_CHARS) =>
        {
            ("id length in characters", id.chars().count(), MAX_ID_CHARS)
        }
        _ => return Ok(()),
    };
    Err(Error::TooLarge(format!("the {parameter} is {size}, and the limit is {limit}")))
}

/// A text message that is being streamed. If it is dropped before [`end`](Self::end), it stays incomplete.
#[derive(Debug)]
pub struct MessageWriter {
    sender: Sender,
    id: String,
    run_id: Option<String>,
    has_started: bool,
    receipt_sender: Arc<ReceiptSender>,
    receipt: Receipt,
}

impl MessageWriter {
    /// Sends more text. It fails once the gateway has rejected any part.
    pub async fn write(&mut self, text: &str) -> Result<(), Error> {
        let parts = Frame::message_parts(self.sender.text_channel(), &self.id, text).collect();
        self.enqueue_frames(parts).await
    }

    /// Ends the message. The receipt is for all of it.
    pub async fn end(mut self) -> Result<Receipt, Error> {
        self.enqueue_frames([Frame::message_end(self.sender.text_channel(), &self.id)].into()).await?;
        Ok(self.receipt)
    }

    async fn enqueue_frames(&mut self, mut frames: SmallVec<Frame<'static>, 1>) -> Result<(), Error> {
        if let Some(failure) = self.receipt_sender.failure.get() {
            return Err(failure.clone());
        }
        if !self.has_started {
            frames.insert(0, Frame::message_start(self.sender.text_channel(), &self.id));
        }
        frames.iter_mut().for_each(|frame| frame.run_id = self.run_id.clone().map(Into::into));
        self.sender.enqueue_frames(frames, &self.receipt_sender).await?;
        self.has_started = true;
        Ok(())
    }
}
