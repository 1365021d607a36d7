//! Audio as binary messages and as base64.

use crate::testkit::check::scripted_peer::{RuleError, RuleResult, ScriptedPeer};
use crate::wire::{ErrorCode, Frame, Seq, new_id};

/// Every byte value, so that audio which is decoded as text cannot be echoed unchanged.
fn generate_audio() -> Vec<u8> {
    (0..=u8::MAX).collect()
}

async fn prepare_chunk(peer: &mut ScriptedPeer, binary: bool) -> RuleResult<Seq> {
    peer.ensure_connected().await?;
    if binary
        && !peer.peer_hello.as_ref().and_then(|received| received.hello()).is_some_and(|hello| hello.binary_frames)
    {
        return Err(RuleError::Skip("the peer's HAI does not offer binary_frames"));
    }
    peer.prepare_data(
        Frame::audio_chunk(peer.local_channels().audio, &new_id(), "audio/opus", generate_audio()),
        binary,
    )
    .await
}

async fn round_trip(peer: &mut ScriptedPeer, binary: bool) -> RuleResult {
    let chunk = prepare_chunk(peer, binary).await?;
    let (position, channel) = (peer.receive_log.position(), peer.remote_channels().audio);
    peer.transmit(chunk).await;
    let expected = format!("the same 256 bytes of audio on {channel}");
    let echo =
        |peer: &ScriptedPeer| peer.receive_log.frames_since(position, channel).find_map(|frame| frame.audio.clone());
    let bytes = peer.wait_until(&expected, echo).await?.bytes;
    let same = bytes.iter().zip(generate_audio()).take_while(|(echoed, sent)| *echoed == sent).count();
    peer.require(
        *bytes == generate_audio(),
        expected,
        format!("{} bytes, which differ from byte {same} on", bytes.len()),
    )
}

pub(super) async fn check_binary(peer: &mut ScriptedPeer) -> RuleResult {
    round_trip(peer, true).await
}

pub(super) async fn check_base64(peer: &mut ScriptedPeer) -> RuleResult {
    round_trip(peer, false).await
}

pub(super) async fn check_length(peer: &mut ScriptedPeer) -> RuleResult {
    let chunk = prepare_chunk(peer, true).await?;
    let position = peer.receive_log.position();
    peer.corrupt_envelope(chunk, |frame| frame["bin_len"] = 100.into());
    peer.transmit(chunk).await;
    peer.expect_error(position, ErrorCode::BinaryFrameError).await
}
