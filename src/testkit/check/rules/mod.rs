//! The rules. Most apply to both servers and clients.

mod audio;
mod credit;
mod handshake;
mod order;
mod resume;

use super::scripted_peer::{RuleResult, ScriptedPeer};
use super::{Origin, PeerUnderTest};
use futures::future::BoxFuture;

/// One requirement on a peer.
pub struct Rule {
    /// Its name in reports and in [`Options::only`](super::Options::only).
    pub name: &'static str,
    /// What the peer must do.
    pub summary: &'static str,
    /// Whether it can only be observed in a peer that echoes.
    pub needs_echo: bool,
    origins: [Option<Origin>; 2],
    pub(super) run: fn(&mut ScriptedPeer) -> BoxFuture<'_, RuleResult>,
}

impl Rule {
    /// The specification that requires this rule of `subject`, if any.
    pub fn origin(&self, subject: PeerUnderTest) -> Option<Origin> {
        self.origins[subject as usize]
    }
}

const HAIP: Option<Origin> = Some(Origin::Haip);
const GATEWAY: Option<Origin> = Some(Origin::Gateway);
const NONE: Option<Origin> = None;
const ECHO: bool = true;
const ANY: bool = false;

macro_rules! rules {
    ($($name:literal $server:ident $client:ident $echo:ident $run:path: $summary:literal,)*) => {
        &[$(Rule {
            name: $name,
            summary: $summary,
            needs_echo: $echo,
            origins: [$server, $client],
            run: |peer| Box::pin($run(peer)),
        },)*]
    };
}

/// Every rule. The columns give its origin for a server and for a client, and whether it needs an echo.
pub static RULES: &[Rule] = rules! {
    "hello"          HAIP    HAIP    ANY  handshake::check_hello:
        "opens with a HAI that has seq 1",
    "version"        HAIP    NONE    ANY  handshake::check_version:
        "refuses another major version with VERSION_INCOMPATIBLE",
    "envelope"       HAIP    HAIP    ANY  handshake::check_envelope:
        "writes every envelope field in its proper form",
    "ping"           HAIP    HAIP    ANY  handshake::check_ping:
        "answers PING with a PONG that has the same nonce",
    "numbering"      HAIP    HAIP    ANY  order::check_numbering:
        "numbers all its frames in one sequence, with no gap",
    "reorder"        HAIP    HAIP    ECHO order::check_reorder:
        "delivers frames in the order of their seq",
    "duplicate"      HAIP    HAIP    ECHO order::check_duplicate:
        "delivers a repeated frame once",
    "gap"            HAIP    HAIP    ANY  order::check_gap:
        "requests a missing frame, after a short or a long gap",
    "replay"         HAIP    HAIP    ANY  order::check_replay:
        "answers REPLAY_REQUEST with the same frames",
    "resume"         HAIP    HAIP    ECHO resume::check_resume:
        "goes on with its session after a cut in mid-message",
    "resend"         HAIP    GATEWAY ANY  resume::check_resend:
        "sends again what came after the other end's last_rx_seq",
    "resume-unknown" HAIP    NONE    ANY  resume::check_unknown:
        "refuses to resume an unknown session with RESUME_FAILED",
    "credit"         HAIP    HAIP    ECHO credit::check_frame_limit:
        "stops when its credit is spent, and goes on when it gets more",
    "credit-bytes"   HAIP    HAIP    ECHO credit::check_byte_limit:
        "stops when its byte credit is spent",
    "grant"          HAIP    HAIP    ANY  credit::check_grants:
        "gives credit back with FLOW_UPDATE",
    "pause"          HAIP    HAIP    ECHO credit::check_pause:
        "holds a paused channel, and loses nothing on it",
    "audio"          HAIP    HAIP    ECHO audio::check_binary:
        "takes audio as an envelope and a binary message",
    "audio-base64"   HAIP    HAIP    ECHO audio::check_base64:
        "takes audio as base64 in the payload",
    "hello-first"    GATEWAY NONE    ANY  handshake::check_hello_first:
        "refuses a first frame that is not HAI",
    "refusal"        GATEWAY NONE    ANY  order::check_unknown_type:
        "refuses an unknown type, which still consumes its seq",
    "ack"            GATEWAY GATEWAY ANY  order::check_ack:
        "acknowledges data unprompted, and never past a gap",
    "ask-again"      GATEWAY GATEWAY ANY  order::check_repeated_request:
        "repeats a REPLAY_REQUEST that got no answer",
    "behind-gap"     GATEWAY GATEWAY ANY  order::check_behind_gap:
        "answers a PING that is behind a gap",
    "last-frame"     GATEWAY GATEWAY ECHO order::check_tail_probe:
        "follows an unacknowledged last frame with a PING",
    "audio-length"   GATEWAY NONE    ANY  audio::check_length:
        "refuses audio whose length is not bin_len",
    "takeover"       GATEWAY NONE    ANY  resume::check_takeover:
        "closes a session's older socket with 4001",
    "rejoin"         NONE    GATEWAY ANY  resume::check_rejoin:
        "starts a new session after RESUME_FAILED",
};
