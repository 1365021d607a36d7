//! Credit and pauses.

use crate::testkit::check::scripted_peer::{INITIAL_CREDIT, RuleError, RuleResult, ScriptedPeer};
use crate::wire::{Control, Credit};

/// Exhausting more frame credit than this would take too long.
const MAX_CREDIT: i64 = 10_000;
/// Six messages of this size exceed the checker's byte credit by more than one message.
const LARGE_MESSAGE_BYTES: usize = 16_000;

fn get_peer_credit(peer: &ScriptedPeer) -> Option<Credit> {
    peer.peer_hello.as_ref()?.hello()?.credit
}

pub(super) async fn check_frame_limit(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.measure_echo_latency().await?;
    let (position, channel) = (peer.receive_log.position(), peer.remote_channels().text);
    peer.faults.withhold_credit_on = Some(channel);
    // Each echo is at least two frames.
    let texts = ["one", "two", "three", "four", "five", "six"];
    for text in texts {
        peer.send_message([text]).await?;
    }
    let count_frames = |peer: &ScriptedPeer| peer.receive_log.frames_since(position, channel).count();
    // The second round fails a peer that treats a grant as unlimited, or as a new initial credit.
    for extra_frames in [0, 1] {
        if extra_frames > 0 {
            peer.send_grant(channel, Credit::new(extra_frames, 0)).await;
        }
        let limit = (INITIAL_CREDIT.frames + extra_frames) as usize;
        let expected = format!("{limit} frames on {channel}, which is all the credit");
        peer.wait_until(&expected, |peer| (count_frames(peer) >= limit).then_some(())).await?;
        peer.wait_for_idle().await?;
        peer.require(count_frames(peer) == limit, expected, format!("{} frames", count_frames(peer)))?;
    }
    peer.faults.withhold_credit_on = None;
    peer.grant_credit().await;
    peer.expect_echo(position, &texts).await
}

pub(super) async fn check_byte_limit(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    if get_peer_credit(peer).is_some_and(|credit| credit.bytes < 2 * INITIAL_CREDIT.bytes) {
        return Err(RuleError::Skip("the peer's initial_credit_bytes is under 128 KiB"));
    }
    peer.measure_echo_latency().await?;
    let (position, channel) = (peer.receive_log.position(), peer.remote_channels().text);
    peer.faults.withhold_bytes_on = Some(channel);
    let texts = ["a", "b", "c", "d", "e", "f"].map(|letter| letter.repeat(LARGE_MESSAGE_BYTES));
    for text in &texts {
        peer.send_message([text.as_str()]).await?;
    }
    // Only the text is counted, since HAIP leaves open whether the envelope costs credit.
    let count_bytes = |peer: &ScriptedPeer| -> usize {
        peer.receive_log.frames_since(position, channel).map(|frame| frame.escaped_text().len()).sum()
    };
    let expected = format!("the first echo on {channel}");
    peer.wait_until(&expected, |peer| (count_bytes(peer) >= LARGE_MESSAGE_BYTES).then_some(())).await?;
    // A slow peer may pause between messages, so wait until one complete idle period passes without text.
    let mut byte_count = 0;
    while byte_count < count_bytes(peer) {
        byte_count = count_bytes(peer);
        peer.wait_for_idle().await?;
    }
    // The last frame may overdraw the balance.
    let is_within_limit = byte_count <= INITIAL_CREDIT.bytes as usize + LARGE_MESSAGE_BYTES;
    let expected = format!("at most one frame past the {} bytes of credit on {channel}", INITIAL_CREDIT.bytes);
    peer.require(is_within_limit, expected, format!("{byte_count} bytes of text"))?;
    peer.faults.withhold_bytes_on = None;
    peer.grant_credit().await;
    peer.expect_echo(position, &texts.each_ref().map(String::as_str)).await
}

pub(super) async fn check_grants(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let credit = get_peer_credit(peer).map(|credit| credit.frames).filter(|frames| *frames <= MAX_CREDIT);
    let credit = credit.ok_or(RuleError::Skip("the peer's initial_credit_messages is absent or over 10,000"))?;
    // Twice the credit, since the first grant may only raise the channel to its quota.
    let (position, part_count) = (peer.receive_log.position(), 2 * credit as usize + 1);
    peer.send_message(std::iter::repeat_n("x", part_count)).await?;
    peer.expect_echo(position, &[&"x".repeat(part_count)]).await
}

pub(super) async fn check_pause(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.measure_echo_latency().await?;
    let (position, channel) = (peer.receive_log.position(), peer.remote_channels().text);
    peer.send_control(Control::Pause(channel)).await;
    peer.send_message(["after the pause"]).await?;
    peer.wait_for_idle().await?;
    let frame_count = peer.receive_log.frames_since(position, channel).count();
    let expected = format!("no frame on {channel} while it is paused");
    let is_paused = peer.require(frame_count == 0, expected, format!("{frame_count} frames"));
    // A pause must not block the other channels.
    let is_responsive = peer.ping().await;
    peer.send_control(Control::Resume(channel)).await;
    is_paused.and(is_responsive).and(peer.expect_echo(position, &["after the pause"]).await)
}
