//! Session resumption.

use crate::testkit::check::PeerUnderTest;
use crate::testkit::check::receive_log::LogPosition;
use crate::testkit::check::scripted_peer::{RuleResult, ScriptedPeer};
use crate::wire::{CloseCode, ErrorCode, Fault, Seq};

/// Drops the connection and resumes on a new one. Returns the peer's `last_rx_seq`.
async fn reconnect(peer: &mut ScriptedPeer) -> RuleResult<Option<Seq>> {
    let (session, received, acked) = (peer.session.clone(), peer.receive_log.received(), peer.receive_log.acked);
    peer.drop_connection();
    peer.open().await?;
    peer.handshake().await?;
    let hello = peer.wait_until("a HAI", |peer| peer.peer_hello.clone()).await?;
    let last_rx = hello.hello().and_then(|hello| hello.last_rx);
    peer.require(hello.packet.session == session, "a HAI for the same session", "a new session")?;
    peer.require(last_rx.is_some() || peer.subject() == PeerUnderTest::Server, "last_rx_seq in the HAI", &hello.text)?;
    // A client may restart its own `seq`, as a reloaded page does.
    let is_reload = peer.subject() == PeerUnderTest::Client && hello.seq() == Seq(1);
    peer.require(hello.seq() > received || is_reload, format!("a HAI with a seq above {received}"), &hello.text)?;
    let expected = format!("a last_rx_seq of at least {acked}, which was acknowledged");
    peer.require(last_rx.is_none_or(|last_rx| last_rx >= acked), expected, &hello.text)?;
    Ok(last_rx)
}

pub(super) async fn check_resume(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let position = peer.receive_log.position();
    let (start, [before, after], _) = peer.prepare_message(["before the cut, ", "and after"]).await?;
    peer.transmit_all([start, before]).await;
    // Lets the peer process these frames, so that it has state to preserve.
    peer.faults.ignore_replay_requests = true;
    peer.wait_for_idle().await?;
    peer.faults.ignore_replay_requests = false;
    let last_rx = reconnect(peer).await?.unwrap_or_default();
    peer.require(last_rx < after, format!("a last_rx_seq below {after}, which was lost"), last_rx.to_string())?;
    peer.expect_echo(position, &["before the cut, and after"]).await
}

pub(super) async fn check_resend(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.faults.omit_acks = true;
    let before = peer.receive_log.position();
    let frames = peer.elicit_frames().await?;
    peer.receive_log.truncate(before);
    let position = peer.receive_log.position();
    reconnect(peer).await?;
    peer.expect_retransmission(position, &frames).await
}

pub(super) async fn check_unknown(peer: &mut ScriptedPeer) -> RuleResult {
    peer.open().await?;
    let hello = peer.prepare_hello(Some(Seq(7)));
    peer.corrupt_envelope(hello, |frame| frame["seq"] = "5".into());
    peer.transmit(hello).await;
    peer.expect_error(LogPosition::default(), ErrorCode::ResumeFailed).await
}

pub(super) async fn check_takeover(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let older = peer.socket.take();
    peer.ensure_connected().await?;
    let _newer = std::mem::replace(&mut peer.socket, older);
    let expected = "close 4001 on the older socket";
    let (code, reason) = peer.wait_until(expected, |peer| peer.close.clone()).await?;
    peer.require(code == CloseCode::Replaced as u16, expected, format!("close {code} {reason}"))
}

pub(super) async fn check_rejoin(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.ping().await?;
    let session = peer.session.clone();
    peer.drop_connection();
    peer.open().await?;
    let last_rx = peer.peer_hello.as_ref().and_then(|received| received.hello()?.last_rx).unwrap_or_default();
    let rejection =
        peer.prepare_control(&Fault::new(ErrorCode::ResumeFailed, "the checker discarded the session").into());
    peer.corrupt_envelope(rejection, |frame| frame["seq"] = last_rx.next().to_string().into());
    peer.transmit(rejection).await;
    peer.close_with_error(ErrorCode::ResumeFailed).await;
    peer.ensure_connected().await?;
    let hello = peer.wait_until("a HAI", |peer| peer.peer_hello.clone()).await?;
    let is_new = hello.seq() == Seq(1) && (peer.session != session || peer.newest_seq() == Seq(1));
    peer.require(is_new, "the HAI of a new session", &hello.text)?;
    peer.elicit_frames().await.map(drop)
}
