//! Selects the earlier messages for a request.

use super::message::{ModelMessage, ModelRole};

/// The divisors of the history's size for successive fallback requests.
const SIZE_DIVISORS: [usize; 3] = [2, 8, 32];

/// The history of one request.
pub(super) struct RequestContext<'a> {
    exchanges: Vec<Exchange<'a>>,
}

/// Messages that are included or omitted together: prompts with their answers, or one unanswered prompt.
#[derive(Clone, Copy)]
struct Exchange<'a> {
    messages: &'a [ModelMessage<'a>],
    is_answered: bool,
    text_bytes: usize,
}

impl<'a> RequestContext<'a> {
    /// Returns the contexts to try while the server rejects the request, each smaller than the one before: the newest
    /// `max_bytes` of `history`, the same without unanswered prompts, fractions of that, and an empty one.
    ///
    /// Unanswered prompts are omitted first because no server has accepted them, so they may be the cause.
    pub fn list_candidates(history: &'a [ModelMessage<'a>], max_bytes: usize) -> Vec<Self> {
        let mut exchanges = split_exchanges(history);
        let full = Self::select_newest(&exchanges, max_bytes);
        exchanges.retain(|exchange| exchange.is_answered);
        let answered = Self::select_newest(&exchanges, max_bytes);
        let answered_bytes = answered.text_bytes();
        let fractions = SIZE_DIVISORS.map(|divisor| Self::select_newest(&exchanges, answered_bytes / divisor));
        let empty = Self { exchanges: Vec::new() };
        let mut candidates: Vec<Self> = [full, answered].into_iter().chain(fractions).chain([empty]).collect();
        candidates.dedup_by_key(|context| (context.text_bytes(), context.count_images()));
        candidates
    }

    /// An exchange that alone exceeds `max_bytes` is skipped, so that it does not displace the older ones.
    fn select_newest(exchanges: &[Exchange<'a>], max_bytes: usize) -> Self {
        let mut remaining_bytes = max_bytes;
        let newest_first = exchanges.iter().rev().filter(|exchange| exchange.text_bytes <= max_bytes);
        let selected = newest_first.map_while(|exchange| {
            remaining_bytes = remaining_bytes.checked_sub(exchange.text_bytes)?;
            Some(*exchange)
        });
        let mut exchanges: Vec<Exchange<'a>> = selected.collect();
        exchanges.reverse();
        Self { exchanges }
    }

    pub fn text_bytes(&self) -> usize {
        self.exchanges.iter().map(|exchange| exchange.text_bytes).sum()
    }

    pub fn has_unanswered_prompt(&self) -> bool {
        let unanswered = self.exchanges.iter().filter(|exchange| !exchange.is_answered);
        unanswered.flat_map(|exchange| exchange.messages).any(|message| !message.is_blank())
    }

    fn count_images(&self) -> usize {
        self.exchanges.iter().flat_map(|exchange| exchange.messages).map(|message| message.image_urls.len()).sum()
    }

    /// Returns the request's turns, ending with `current`. Many chat templates require non-blank turns that alternate
    /// and start with the user's, so blank messages are omitted and consecutive ones of one role are joined.
    pub fn build_turns(&self, current: &[ModelMessage<'a>]) -> Vec<ModelMessage<'a>> {
        let messages = self.exchanges.iter().flat_map(|exchange| exchange.messages);
        let messages =
            messages.filter(|message| !message.is_blank()).skip_while(|message| message.role != ModelRole::User);
        let mut turns: Vec<ModelMessage<'a>> = Vec::new();
        for message in messages.chain(current).cloned() {
            match turns.last_mut() {
                Some(last) if last.role == message.role && last.role != ModelRole::Tool => last.append_message(message),
                _ => turns.push(message),
            }
        }
        turns
    }
}

impl<'a> Exchange<'a> {
    fn new(messages: &'a [ModelMessage<'a>], is_answered: bool) -> Self {
        let text_bytes = messages.iter().filter(|message| !message.is_blank()).map(ModelMessage::text_bytes).sum();
        Self { messages, is_answered, text_bytes }
    }
}

/// Where consecutive prompts outnumber the answers that follow them, the first ones count as unanswered.
fn split_exchanges<'a>(history: &'a [ModelMessage<'a>]) -> Vec<Exchange<'a>> {
    let mut exchanges = Vec::new();
    for group in history.chunk_by(|earlier, later| earlier.role == ModelRole::User || later.role != ModelRole::User) {
        let prompt_count = group.iter().take_while(|message| message.role == ModelRole::User).count();
        let (unanswered, answered) = group.split_at(prompt_count.saturating_sub(group.len() - prompt_count));
        exchanges.extend(unanswered.chunks(1).map(|prompt| Exchange::new(prompt, false)));
        exchanges.push(Exchange::new(answered, true));
    }
    exchanges
}
