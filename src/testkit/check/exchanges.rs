//! Frame exchanges that the rules share.

use super::PeerUnderTest;
use super::receive_log::{LogPosition, ReceivedFrame};
use super::scripted_peer::{RuleResult, ScriptedPeer};
use crate::wire::{Channel, Control, ErrorCode, Frame, Seq, new_id};
use serde_json::Value;
use std::sync::Arc;
use std::time::Instant;

/// The channels that one side sends on.
#[derive(Clone, Copy)]
pub(super) struct ChannelPair {
    pub text: Channel,
    pub audio: Channel,
}

const CLIENT: ChannelPair = ChannelPair { text: Channel::USER, audio: Channel::AUDIO_IN };
const AGENT: ChannelPair = ChannelPair { text: Channel::AGENT, audio: Channel::AUDIO_OUT };

impl ScriptedPeer {
    pub fn local_channels(&self) -> ChannelPair {
        if self.subject() == PeerUnderTest::Server { CLIENT } else { AGENT }
    }

    pub fn remote_channels(&self) -> ChannelPair {
        if self.subject() == PeerUnderTest::Server { AGENT } else { CLIENT }
    }

    /// Assigns `seq` values to a message's start, parts and end, without sending them.
    pub async fn prepare_message<const N: usize>(&mut self, parts: [&str; N]) -> RuleResult<(Seq, [Seq; N], Seq)> {
        let (id, channel, mut seqs) = (new_id(), self.local_channels().text, [Seq(0); N]);
        let start = self.prepare_data(Frame::message_start(channel, &id), false).await?;
        for (seq, text) in seqs.iter_mut().zip(parts) {
            for part in Frame::message_parts(channel, &id, text) {
                *seq = self.prepare_data(part, false).await?;
            }
        }
        Ok((start, seqs, self.prepare_data(Frame::message_end(channel, &id), false).await?))
    }

    pub async fn transmit_all(&mut self, seqs: impl IntoIterator<Item = Seq>) {
        for seq in seqs {
            self.transmit(seq).await;
        }
    }

    /// Sends a complete message.
    pub async fn send_message(&mut self, parts: impl IntoIterator<Item = &str>) -> RuleResult {
        let (id, channel) = (new_id(), self.local_channels().text);
        let parts: Vec<_> = parts.into_iter().flat_map(|text| Frame::message_parts(channel, &id, text)).collect();
        for frame in
            [Frame::message_start(channel, &id)].into_iter().chain(parts).chain([Frame::message_end(channel, &id)])
        {
            let seq = self.prepare_data(frame, false).await?;
            self.transmit(seq).await;
        }
        Ok(())
    }

    /// Waits for the echo of exactly `texts`, if the peer echoes.
    pub async fn expect_echo(&mut self, position: LogPosition, texts: &[&str]) -> RuleResult {
        if !self.options.echoes {
            return Ok(());
        }
        let (expected, channel) =
            (format!("the echo {texts:?} on {}", self.remote_channels().text), self.remote_channels().text);
        let all = |peer: &Self| {
            Some(peer.receive_log.messages_since(position, channel)).filter(|all| all.len() >= texts.len())
        };
        let received = self.wait_until(&expected, all).await?;
        self.require(received == texts, expected, format!("{received:?}"))
    }

    /// Sends a `PING`, and waits for a `PONG` with the same payload.
    pub async fn ping(&mut self) -> RuleResult {
        let (position, nonce) = (self.receive_log.position(), new_id());
        self.send_control(Control::Ping(format!(r#"{{"nonce":"{nonce}"}}"#))).await;
        let has_nonce =
            |payload: &str| serde_json::from_str::<Value>(payload).is_ok_and(|json| json["nonce"] == *nonce);
        let is_reply = |control: &Control| matches!(control, Control::Pong(payload) if has_nonce(payload));
        self.wait_until("a PONG with the PING's nonce", |peer| {
            peer.receive_log.controls_since(position).any(is_reply).then_some(())
        })
        .await
    }

    /// Causes the peer to send some frames, and returns them.
    pub async fn elicit_frames(&mut self) -> RuleResult<Vec<Arc<ReceivedFrame>>> {
        let position = self.receive_log.position();
        if self.options.echoes {
            self.send_message(["tell me ", "something"]).await?;
            self.expect_echo(position, &["tell me something"]).await?;
        } else {
            self.ping().await?;
        }
        let frames: Vec<_> = self.receive_log.in_order.iter().skip(position.in_order).cloned().collect();
        self.require(!frames.is_empty(), "frames that follow on from the HAI", "a gap")?;
        Ok(frames)
    }

    /// Times one echo, so that [`wait_for_idle`](Self::wait_for_idle) does not mistake a slow peer for a blocked one.
    pub async fn measure_echo_latency(&mut self) -> RuleResult {
        let started_at = Instant::now();
        self.elicit_frames().await?;
        self.echo_latency = started_at.elapsed();
        Ok(())
    }

    /// Waits for an `ERROR` with `code`, and then for the peer to close the socket.
    pub async fn expect_fatal_error(&mut self, code: ErrorCode) -> RuleResult {
        self.expect_error(LogPosition::default(), code).await?;
        let expected = format!("the socket to close after {}", code.name());
        self.wait_until(&expected, |peer| peer.close.as_ref().map(drop)).await
    }

    /// Waits for each of `frames` to be retransmitted unchanged.
    pub async fn expect_retransmission(&mut self, position: LogPosition, frames: &[Arc<ReceivedFrame>]) -> RuleResult {
        for frame in frames {
            let expected = format!("frame {} again, with the same id and payload", frame.seq());
            let copy = |peer: &Self| {
                peer.receive_log.arrived_since(position).find(|received| received.seq() == frame.seq()).cloned()
            };
            let copy = self.wait_until(&expected, copy).await?;
            self.require(frame.is_same_frame(&copy), expected, &copy.text)?;
        }
        Ok(())
    }

    /// Waits for an `ERROR`, which must have `code`.
    pub async fn expect_error(&mut self, position: LogPosition, code: ErrorCode) -> RuleResult {
        let expected = format!("ERROR {}", code.name());
        let error = |control: &Control| if let Control::Error(fault) = control { Some(fault.clone()) } else { None };
        let fault =
            self.wait_until(&expected, |peer| peer.receive_log.controls_since(position).find_map(error)).await?;
        self.require(fault.is(code), expected, format!("ERROR {fault}"))
    }

    /// Waits for an `ack` that covers `seq`.
    pub async fn expect_ack(&mut self, seq: Seq) -> RuleResult {
        self.wait_until(&format!("an ack of frame {seq}"), |peer| (peer.receive_log.acked >= seq).then_some(())).await
    }
}
