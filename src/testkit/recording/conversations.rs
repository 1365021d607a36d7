//! Extracts each conversation's data frames from a recording. No I/O and no clock.

use super::Entry;
use crate::wire::{Body, Capabilities, Channel, Control, Frame, Kind, PeerRole, Seq};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

/// A data frame, with the role of its original sender.
pub(super) struct RecordedFrame<'a> {
    pub at: Duration,
    /// The time of the first frame of its session, of any type.
    pub session_started_at: Duration,
    pub sender: PeerRole,
    pub frame: &'a Frame<'static>,
    /// The index of the entry whose time it has.
    entry_index: usize,
    session: &'a str,
}

/// Returns the frames of each conversation, in order of first appearance, without history and duplicates.
///
/// The sessions of one conversation, such as two devices or a client and its worker, are merged.
pub(super) fn split_by_conversation(entries: &[Entry]) -> Vec<Vec<RecordedFrame<'_>>> {
    let mut sessions = HashMap::<&str, Vec<(usize, &Entry)>>::new();
    for (index, entry) in entries.iter().enumerate() {
        sessions.entry(&entry.packet.session).or_default().push((index, entry));
    }
    let mut conversations = HashMap::<String, Vec<RecordedFrame<'_>>>::new();
    for (session, entries) in sessions {
        let hellos = || entries.iter().filter_map(|(_, entry)| get_capabilities(entry));
        let conversation = hellos().find_map(|hello| hello.conversation).map_or_else(|| session.into(), |info| info.id);
        let history_count = hellos().find_map(|hello| hello.history_frames).unwrap_or(0) as usize;
        let frames = conversations.entry(conversation).or_default();
        frames.extend(order_frames(&entries, PeerRole::Client));
        frames.extend(order_frames(&entries, PeerRole::Agent).skip(history_count));
    }
    let mut conversations: Vec<_> = conversations.into_values().filter(|frames| !frames.is_empty()).collect();
    for frames in &mut conversations {
        frames.sort_by_key(|recorded| recorded.entry_index);
        let mut first_sessions = HashMap::new();
        frames.retain(|&RecordedFrame { frame, session, .. }| {
            *first_sessions.entry((&frame.id, frame.ts.0, frame.kind.name(), frame.topic())).or_insert(session)
                == session
        });
    }
    conversations.sort_by_key(|frames| frames[0].entry_index);
    conversations
}

fn get_capabilities(entry: &Entry) -> Option<Capabilities> {
    let Body::Control(Control::Hello(hello)) = &entry.packet.body else { return None };
    Some(hello.capabilities())
}

/// The data frames that `side` sent in one session, in `seq` order and without retransmissions.
fn order_frames<'a>(
    entries: &[(usize, &'a Entry)],
    side: PeerRole,
) -> impl Iterator<Item = RecordedFrame<'a>> + use<'a> {
    // A reloaded page restarts its `seq` at 1, with a new `id`.
    let (mut first_frame_ids, mut seen) = (HashSet::new(), HashSet::new());
    let (mut arrivals, mut frames) = (Vec::new(), Vec::new());
    for &(index, entry) in entries.iter().filter(|(_, entry)| entry.from == side) {
        let packet = &entry.packet;
        if packet.seq == Some(Seq(1)) {
            first_frame_ids.insert(&packet.id);
        }
        if let Body::Data(frame) = &packet.body
            && seen.insert((packet.seq, &packet.id, frame.payload()))
        {
            arrivals.push((index, entry));
            frames.push((first_frame_ids.len(), packet.seq, frame));
        }
    }
    let session_started_at = entries[0].1.at;
    frames.sort_by_key(|(restart_count, seq, _)| (*restart_count, *seq));
    arrivals.into_iter().zip(frames).map(move |((entry_index, entry), (.., frame))| {
        // On a client's socket, the frames of other clients also come from the gateway.
        let is_from_user = [Channel::USER, Channel::AUDIO_IN].contains(&frame.channel) || frame.kind == Kind::RunCancel;
        let sender = if is_from_user { PeerRole::Client } else { side };
        RecordedFrame { at: entry.at, session_started_at, sender, frame, entry_index, session: &entry.packet.session }
    })
}
