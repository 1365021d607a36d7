//! The handshake, and the envelope format.

use crate::testkit::check::receive_log::ReceivedFrame;
use crate::testkit::check::scripted_peer::{RuleResult, ScriptedPeer};
use crate::wire::{Body, Control, ErrorCode, Seq, json};

pub(super) async fn check_hello(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    let first = peer.wait_until("a HAI", |peer| peer.peer_hello.clone()).await?;
    peer.require(first.seq() == Seq(1), "seq 1 on the first HAI", format!("seq {}", first.seq()))?;
    let frame: serde_json::Value = serde_json::from_str(&first.text).unwrap_or_default();
    let version = &frame["payload"]["haip_version"];
    let is_known = version.as_str().is_some_and(|version| version.starts_with("1."));
    peer.require(is_known, "a haip_version of 1.x", version.to_string())
}

pub(super) async fn check_version(peer: &mut ScriptedPeer) -> RuleResult {
    peer.open().await?;
    let hello = peer.prepare_hello(None);
    peer.corrupt_envelope(hello, |frame| {
        frame["payload"]["haip_version"] = "99.0.0".into();
        frame["payload"]["accept_major"] = [99].into();
    });
    peer.transmit(hello).await;
    peer.expect_fatal_error(ErrorCode::VersionIncompatible).await
}

pub(super) async fn check_hello_first(peer: &mut ScriptedPeer) -> RuleResult {
    peer.open().await?;
    peer.send_control(Control::Ping("{}".into())).await;
    peer.expect_fatal_error(ErrorCode::ProtocolViolation).await
}

pub(super) async fn check_ping(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    peer.ping().await
}

pub(super) async fn check_envelope(peer: &mut ScriptedPeer) -> RuleResult {
    peer.ensure_connected().await?;
    // Report a malformed frame first, since it is the likely cause of a missing echo.
    let elicited = peer.elicit_frames().await;
    for received in &peer.receive_log.arrived {
        if let Some(expected) = find_violation(received, &peer.session) {
            return Err(peer.build_failure(expected, &received.text));
        }
    }
    elicited.map(drop)
}

/// The gateway's parser is lenient, so the strict formats are checked here. Returns what was expected.
fn find_violation(received: &ReceivedFrame, session: &str) -> Option<String> {
    if let Body::Invalid(fault) = &received.packet.body {
        return Some(format!("a valid frame, but {}", fault.message));
    }
    let members = json::parse_members(&received.text).unwrap_or_default();
    let is_malformed = |name: &&str, fits: fn(&str) -> bool| {
        members.get(*name).is_some_and(|value| !json::strip_quotes(value.get()).is_some_and(fits))
    };
    let is_decimal = |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    let number = ["seq", "ack", "ts"].into_iter().find(|name| is_malformed(name, is_decimal));
    let id = ["id", "session", "run_id"].into_iter().find(|name| is_malformed(name, json::is_uuid));
    number
        .map(|name| format!("`{name}` as a decimal string"))
        .or(id.map(|name| format!("`{name}` as a UUID")))
        .or((received.packet.session != session).then(|| "the same `session` on every frame".into()))
}
