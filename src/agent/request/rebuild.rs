//! Rebuilds a run's request from the chain of stored deltas that ends in it.

use super::chat_request::ChatRequest;
use super::delta::{ListBuilder, MessageHeader, RequestDelta};
use super::error::RebuildError;
use super::ownership::OwnedMessages;
use crate::conversation::{StoredRequest, StoredTurns};

/// How many times larger than its stored chain a list may be. Repeated ranges would otherwise let a few kilobytes,
/// which is all that the sender's quotas count, take the memory of the largest body.
const MAX_EXPANSION_FACTOR: usize = 2;

pub(super) fn rebuild_request(turns: &StoredTurns, run_id: &str) -> Result<ChatRequest, RebuildError> {
    rebuild_with_subjects(turns, run_id).map(|(request, _)| request)
}

/// Formats `{protocol, body, messages?, subjects}`. `messages` is omitted if the body has the list.
pub(crate) fn format_worker_request(turns: &StoredTurns, run_id: &str) -> Result<String, RebuildError> {
    let (request, subjects) = rebuild_with_subjects(turns, run_id)?;
    let (protocol, body, subjects) = (request.protocol(), request.body(), serde_json::to_string(&subjects)?);
    let (key, list) = if request.has_messages_in_body() { ("", "") } else { (r#","messages":"#, request.messages()) };
    Ok(format!(r#"{{"protocol":"{protocol}","body":{body}{key}{list},"subjects":{subjects}}}"#))
}

/// Also returns the subject that supplied each message of the list.
fn rebuild_with_subjects<'a>(
    turns: &'a StoredTurns,
    run_id: &str,
) -> Result<(ChatRequest, Vec<&'a str>), RebuildError> {
    let index = turns.requests.iter().position(|request| request.run_id == run_id).ok_or(RebuildError::NotFound)?;
    let (delta, mut list) = resolve_list(&turns.requests[..=index])?;
    let owned_messages = OwnedMessages::collect(turns, delta.protocol);
    let subjects = owned_messages.restore_messages(&mut list, &turns.requests[index].subject)?;
    let rejected = turns.requests[..index].iter().filter(|request| request.is_rejected);
    let rejected_ids = rejected.filter_map(find_newest_message_id).collect();
    Ok((ChatRequest::new(delta.protocol, delta.body.get(), &list)?.with_rejected_ids(rejected_ids), subjects))
}

/// Returns the last of `requests` with its whole message list.
pub(super) fn resolve_list(requests: &[StoredRequest]) -> Result<(RequestDelta<'_>, Vec<&str>), RebuildError> {
    // A base precedes its dependents, so one backward pass finds the chain, and it cannot have a cycle.
    let mut newest_first = requests.iter().rev();
    let last = newest_first.next().ok_or(RebuildError::NotFound)?;
    let (mut bases, mut base_id) = (Vec::new(), last.base.as_deref());
    while let Some(run_id) = base_id {
        let base = newest_first.find(|request| request.run_id == run_id).ok_or(RebuildError::BaseUnavailable)?;
        base_id = base.base.as_deref();
        bases.push(base);
    }

    let stored_bytes = last.json.len() + bases.iter().map(|base| base.json.len()).sum::<usize>();
    let mut builder = ListBuilder::default();
    for base in bases.into_iter().rev() {
        // A base's error is not this request's, which can be repeated without the base.
        let result = RequestDelta::parse(&base.json).and_then(|delta| builder.apply_delta(&delta));
        result.map_err(|_| RebuildError::BaseUnavailable)?;
    }
    let delta = RequestDelta::parse(&last.json)?;
    builder.apply_delta(&delta)?;
    let list = builder.into_list();
    if list.iter().map(|message| message.len()).sum::<usize>() > MAX_EXPANSION_FACTOR * stored_bytes {
        return Err(RebuildError::BaseUnavailable);
    }
    Ok((delta, list))
}

fn find_newest_message_id(request: &StoredRequest) -> Option<String> {
    let literal = RequestDelta::parse(&request.json).ok()?.literals().next_back()?;
    Some(MessageHeader::parse(literal)?.id()?.into_owned())
}
