//! Order, gaps, replay and acknowledgement.

use crate::testkit::check::receive_log::LogPosition;
use crate::testkit::check::scripted_peer::{RuleResult, ScriptedPeer};
use crate::wire::{Control, ErrorCode, Kind, Seq};

pub(super) async fn check_numbering(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let elicited = peer.elicit_frames().await;
    let mut newest = Seq(0);
    for (index, received) in peer.receive_log.arrived.iter().enumerate() {
        let is_duplicate = peer.receive_log.arrived[..index]
            .iter()
            .any(|old| old.seq() == received.seq() && old.is_same_frame(received));
        if !is_duplicate {
            newest = newest.next();
            peer.require(received.seq() == newest, format!("seq {newest}"), format!("seq {}", received.seq()))?;
        }
    }
    elicited.map(drop)
}

pub(super) async fn check_reorder(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let position = peer.receive_log.position();
    let (start, [one, two, three], end) = peer.prepare_message(["one ", "two ", "three"]).await?;
    peer.transmit_all([start, three, end, one, two]).await;
    peer.expect_echo(position, &["one two three"]).await
}

pub(super) async fn check_duplicate(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let position = peer.receive_log.position();
    let (start, [one, two], end) = peer.prepare_message(["just ", "once"]).await?;
    peer.transmit_all([start, one, one, two, one, end]).await;
    peer.transmit_all([start, one, two, end]).await;
    // A second delivery of the first message would be echoed before this one.
    peer.send_message(["the next"]).await?;
    peer.expect_echo(position, &["just once", "the next"]).await
}

/// Sends a message without the first of its `parts`. Returns the log position before it, and the omitted `seq`.
async fn send_with_gap<const N: usize>(peer: &mut ScriptedPeer, parts: [&str; N]) -> RuleResult<(LogPosition, Seq)> {
    let position = peer.receive_log.position();
    let (start, seqs, end) = peer.prepare_message(parts).await?;
    peer.transmit_all([start].into_iter().chain(seqs.into_iter().skip(1)).chain([end])).await;
    Ok((position, seqs[0]))
}

/// Waits for the `count`th `REPLAY_REQUEST` that covers `lost`.
async fn expect_replay_request(peer: &mut ScriptedPeer, position: LogPosition, lost: Seq, count: usize) -> RuleResult {
    let covers = |control: &&Control| match **control {
        Control::Replay(from, to) => from <= lost && to.is_none_or(|to| lost <= to),
        _ => false,
    };
    let expected = format!("{} REPLAY_REQUEST for frame {lost}", if count == 1 { "a" } else { "another" });
    peer.wait_until(&expected, |peer| peer.receive_log.controls_since(position).filter(covers).nth(count - 1).map(drop))
        .await
}

pub(super) async fn check_gap(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    // Only the message's end follows the lost part, so the peer needs a timer to detect the gap.
    let (position, lost) = send_with_gap(peer, ["the last part"]).await?;
    expect_replay_request(peer, position, lost, 1).await?;
    peer.expect_echo(position, &["the last part"]).await?;
    // More than 10 frames follow the lost part, which is beyond the reordering window.
    let parts = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    let (position, lost) = send_with_gap(peer, parts).await?;
    expect_replay_request(peer, position, lost, 1).await?;
    peer.expect_echo(position, &[&parts.concat()]).await
}

pub(super) async fn check_repeated_request(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.faults.ignore_replay_requests = true;
    // With one frame behind the gap, a peer that sends a request for each such frame and has no timer sends only one.
    let (position, lost) = send_with_gap(peer, ["requested twice"]).await?;
    expect_replay_request(peer, position, lost, 1).await?;
    expect_replay_request(peer, position, lost, 2).await?;
    peer.transmit(lost).await;
    peer.expect_echo(position, &["requested twice"]).await
}

pub(super) async fn check_behind_gap(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.faults.ignore_replay_requests = true;
    peer.prepare_control(&Control::Ping("{}".into()));
    peer.ping().await
}

pub(super) async fn check_replay(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    // A peer may discard acknowledged frames.
    peer.faults.omit_acks = true;
    let from = peer.receive_log.received().next();
    let frames = peer.elicit_frames().await?;
    // Without `to_seq`, the range extends to the newest frame.
    for to in [Some(peer.receive_log.received()), None] {
        let position = peer.receive_log.position();
        peer.send_control(Control::Replay(from, to)).await;
        peer.expect_retransmission(position, &frames).await?;
    }
    Ok(())
}

pub(super) async fn check_unknown_type(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let (position, unknown) = (peer.receive_log.position(), peer.prepare_control(&Control::Ping("{}".into())));
    peer.corrupt_envelope(unknown, |frame| frame["type"] = "NO_SUCH_TYPE".into());
    peer.transmit(unknown).await;
    peer.expect_error(position, ErrorCode::UnsupportedType).await?;
    peer.faults.ignore_replay_requests = true;
    peer.send_message(["still here"]).await?;
    peer.expect_ack(peer.newest_seq()).await
}

pub(super) async fn check_ack(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let position = peer.receive_log.position();
    // Until the message ends, an echo peer has no data frame to carry the `ack`.
    let (start, [first, lost, last], end) = peer.prepare_message(["one ", "two ", "three"]).await?;
    peer.faults.ignore_replay_requests = true;
    peer.transmit_all([start, first]).await;
    peer.expect_ack(first).await?;
    peer.transmit(last).await;
    peer.wait_for_idle().await?;
    let acked = peer.receive_log.acked;
    peer.require(acked < lost, format!("no ack of frame {lost}, which was lost"), format!("ack {acked}"))?;
    peer.transmit_all([lost, end]).await;
    peer.expect_echo(position, &["one two three"]).await
}

pub(super) async fn check_tail_probe(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.faults.omit_acks = true;
    let position = peer.receive_log.position();
    peer.send_message(["last"]).await?;
    peer.expect_echo(position, &["last"]).await?;
    let position = peer.receive_log.position();
    let probed = |peer: &ScriptedPeer| {
        peer.receive_log.arrived_since(position).find(|received| received.kind() == Some(Kind::Ping)).map(drop)
    };
    peer.wait_until("a PING after the frames that got no ack", probed).await
}
