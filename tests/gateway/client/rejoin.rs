//! A client whose session is lost rejoins, and no message is duplicated or lost.

use super::*;
use crate::support::{Duration, Value, sleep};
use haip_gateway::client::{Error, History};
use haip_gateway::wire::{Channel, Frame};

struct RejoinFixture {
    gateway: Gateway,
    proxy: Arc<TestProxy>,
    _worker: Worker,
    client: Client,
    bot: Conversation,
}

impl RejoinFixture {
    async fn new(flags: &[&str]) -> Self {
        let gateway = Gateway::start(flags).await;
        let proxy = TestProxy::start(&gateway).await;
        let (_worker, client, bot) = connect_pair(&proxy.address, &gateway.address).await;
        Self { gateway, proxy, _worker, client, bot }
    }

    /// Sends a sentinel message, and returns the complete user messages that reached the agent before it.
    async fn collect_prompts(&mut self) -> Vec<String> {
        self.client.send_text("last", None).await.unwrap();
        let (mut frames, mut prompts) = (Vec::new(), Vec::new());
        loop {
            frames.extend(read_frames_until(&mut self.bot, Kind::MessageEnd).await);
            let id = frames.last().unwrap().topic();
            match frames.iter().filter(|f| f.topic() == id).map(|f| f.text()).collect::<String>() {
                prompt if prompt == "last" => return prompts,
                prompt => prompts.push(prompt),
            }
        }
    }
}

/// Makes the gateway reject the client's resume, by setting `last_rx_seq` to a frame that was never sent.
fn lose_session(proxy: &TestProxy, client: &Client) {
    let mut is_cut = false;
    proxy.set_rule(move |direction, parcel| {
        let mut frame: Value = serde_json::from_str(get_envelope(parcel)).unwrap();
        if !is_cut && direction == Direction::Up && frame["payload"].get("last_rx_seq").is_some() {
            frame["payload"]["last_rx_seq"] = "999999".into();
            (*parcel, is_cut) = (Parcel::text(frame.to_string()), true);
        }
        Verdict { drop: !is_cut, ..Verdict::default() }
    });
    client.cut();
}

fn is_rejoin(event: &Event) -> bool {
    matches!(event, Event::Joined { is_rejoin: true })
}

#[tokio::test]
async fn answer_continues_at_its_offset_after_the_session_expires() {
    let mut fixture = RejoinFixture::new(&["--session-ttl", "300ms"]).await;
    let RejoinFixture { client, bot, proxy, .. } = &mut fixture;
    let (run, _) = client.ask("question").await.unwrap();
    read_frames_until(bot, Kind::MessageEnd).await;
    let call = |id| Frame::new(Channel::AGENT, Kind::ToolCall, &json!({"call_id": id, "tool": "t"})).unwrap();
    bot.send_text("done, ", Some(&run)).await.unwrap();
    let mut answer = bot.stream_text(Some(&run));
    answer.write("\"seen\" é, ").await.unwrap();
    bot.send(call("first").in_run(Some(&run))).await.unwrap();
    let mut frames = read_frames_until(client, Kind::ToolCall).await;

    go_offline(proxy, client).await;
    answer.write("missed, ").await.unwrap();
    bot.send(call("second").in_run(Some(&run))).await.unwrap();
    sleep(Duration::from_secs(2)).await;
    proxy.drop_frames(|_, _| false);
    frames.extend(read_frames_until(client, Kind::ToolCall).await);
    assert!(frames.last().unwrap().is_history, "the session was resumed, not lost");
    answer.write("live").await.unwrap();
    answer.end().await.unwrap();
    bot.finish_run(&run, Ok(())).await.unwrap();
    frames.extend(read_frames_until(client, Kind::RunFinished).await);

    assert_eq!(join_text(&frames), "done, \"seen\" é, missed, live");
    let count = |kind| frames.iter().filter(|frame| frame.kind == kind).count();
    assert_eq!([Kind::RunStarted, Kind::MessageStart, Kind::MessageEnd, Kind::ToolCall].map(count), [0, 2, 2, 3]);
    // The new session takes over both calls, and runs only the one that it had not run.
    let live_calls = frames.iter().filter(|frame| frame.kind == Kind::ToolCall && !frame.is_history);
    assert_eq!(live_calls.map(|call| call.topic()).collect::<Vec<_>>(), ["first", "second"]);
}

#[tokio::test]
async fn partly_sent_message_is_resent_under_a_new_id() {
    let mut fixture = RejoinFixture::new(&[]).await;
    let mut message = fixture.client.stream_text(None);
    for part in ["one ", "two "] {
        message.write(part).await.unwrap();
        with_timeout(fixture.client.flush()).await.unwrap();
        lose_session(&fixture.proxy, &fixture.client);
        message.write("and ").await.unwrap();
        wait_for_event(&mut fixture.client, is_rejoin).await;
    }
    message.write("three").await.unwrap();
    assert_eq!(with_timeout(message.end().await.unwrap()).await, Ok(()));
    assert_eq!(fixture.collect_prompts().await, ["one and two and three"]);
}

#[tokio::test]
async fn fully_sent_message_arrives_once_however_much_was_stored() {
    for lost_from in ["MESSAGE_START", "MESSAGE_END", "nothing"] {
        let mut fixture = RejoinFixture::new(&[]).await;
        let (end_sent, mut is_losing) = (Arc::new(tokio::sync::Notify::new()), false);
        let end = end_sent.clone();
        fixture.proxy.drop_frames(move |direction, text| {
            is_losing |= text.contains(&format!(r#""type":"{lost_from}""#));
            if text.contains(r#""type":"MESSAGE_END""#) {
                end.notify_one();
            }
            is_losing || direction == Direction::Down
        });
        let (_, stored) = fixture.client.ask("once").await.unwrap();
        with_timeout(end_sent.notified()).await;
        let mut prompts = Vec::new();
        match lost_from {
            "nothing" => prompts.push(join_text(&read_frames_until(&mut fixture.bot, Kind::MessageEnd).await)),
            _ => drop(read_frames_until(&mut fixture.bot, Kind::RunStarted).await),
        }
        lose_session(&fixture.proxy, &fixture.client);
        assert_eq!(with_timeout(stored).await, Ok(()), "{lost_from}");
        prompts.extend(fixture.collect_prompts().await);
        assert_eq!(prompts, ["once"], "{lost_from}");
    }
}

#[tokio::test]
async fn a_duplicate_that_history_did_not_show_counts_as_stored() {
    let mut fixture = RejoinFixture::new(&[]).await;
    fixture.proxy.drop_frames(|direction, _| direction == Direction::Down);
    let stored = fixture.client.send_text("once", None).await.unwrap();
    read_frames_until(&mut fixture.bot, Kind::MessageEnd).await;
    lose_session(&fixture.proxy, &fixture.client);
    let mut refuse_resume = std::mem::replace(&mut *fixture.proxy.rule.lock(), Box::new(|_, _| Verdict::default()));
    let duplicates = Arc::new(Mutex::new(0));
    let seen = duplicates.clone();
    fixture.proxy.set_rule(move |direction, parcel| {
        *seen.lock() += usize::from(get_envelope(parcel).contains("DUPLICATE_MESSAGE"));
        let without_extension = get_envelope(parcel).replace(r#","history_end""#, "");
        *parcel = Parcel::text(without_extension.replace(r#""history_frames":2"#, r#""history_frames":0"#));
        refuse_resume(direction, parcel)
    });
    assert_eq!(with_timeout(stored).await, Ok(()));
    assert_eq!((fixture.collect_prompts().await, *duplicates.lock()), (vec![], 1));
}

#[tokio::test]
async fn audio_that_may_not_have_arrived_is_reported() {
    let mut fixture = RejoinFixture::new(&[]).await;
    fixture.proxy.drop_frames(|direction, _| direction == Direction::Down);
    let stored = fixture.client.send_audio("a", "audio/pcm", b"speech", None).await.unwrap();
    read_frames_until(&mut fixture.bot, Kind::AudioChunk).await;
    lose_session(&fixture.proxy, &fixture.client);
    assert_eq!(with_timeout(stored).await, Err(Error::AudioLost));
}

#[tokio::test]
async fn history_none_also_applies_to_a_rejoin() {
    let RejoinFixture { proxy, bot, gateway: _gateway, _worker, client: _first } = RejoinFixture::new(&[]).await;
    with_timeout(bot.send_text("before", None).await.unwrap()).await.unwrap();
    let mut client =
        Client::connect(user_options(&proxy.address), Join::conversation("c").history(History::None)).await.unwrap();
    bot.send_text("seen", None).await.unwrap();
    read_frames_until(&mut client, Kind::MessageEnd).await;
    lose_session(&proxy, &client);
    bot.send_text("missed", None).await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::MessageEnd).await), "missed");
}

/// Disconnects `client`, and keeps it offline until the proxy's rule changes.
async fn go_offline(proxy: &TestProxy, client: &mut Client) {
    proxy.set_rule(|_, _| Verdict { cut: true, ..Verdict::default() });
    client.cut();
    wait_for_event(client, |event| matches!(event, Event::Reconnecting { .. })).await;
}

#[tokio::test]
async fn queued_message_is_not_sent_after_the_conversation_is_deleted() {
    let mut fixture = RejoinFixture::new(&[]).await;
    let RejoinFixture { gateway, proxy, client, .. } = &mut fixture;
    go_offline(proxy, client).await;
    let receipt = client.send_text("queued", None).await.unwrap();
    assert_eq!(gateway.http("DELETE", "/conversations/c", &json!({})).send().await.unwrap().status(), 204);
    proxy.drop_frames(|_, _| false);
    assert!(matches!(with_timeout(receipt).await, Err(Error::Ended(_))));
    assert!(matches!(wait_for_final_error(client).await, Error::Ended(_)));
    assert_eq!(gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn queued_message_is_sent_after_the_conversation_expires() {
    let mut fixture = RejoinFixture::new(&["--session-ttl", "300ms", "--retention", "1s"]).await;
    let RejoinFixture { gateway, proxy, client, .. } = &mut fixture;
    with_timeout(client.send_text("expired", None).await.unwrap()).await.unwrap();
    go_offline(proxy, client).await;
    let receipt = client.send_text("queued", None).await.unwrap();
    let get_conversation = async || gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap();
    with_timeout(async {
        while get_conversation().await.status() != 404 {
            sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
    proxy.drop_frames(|_, _| false);
    assert!(wait_for_event(client, is_rejoin).await.iter().any(|event| matches!(event, Event::HistoryLost)));
    assert_eq!(with_timeout(receipt).await, Ok(()));
    let transcript = get_conversation().await.text().await.unwrap();
    assert_eq!(["expired", "queued"].map(|text| transcript.matches(text).count()), [0, 1], "{transcript}");
}
