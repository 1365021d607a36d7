//! Sockets that are dropped, idle or rejected.

use super::*;
use crate::support::{Duration, Peer, numbered_strings};
use haip_gateway::client::{Error, Token};
use haip_gateway::internal::link::Endpoint;
use haip_gateway::wire::{self, Channel, Frame, Timestamp};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

#[tokio::test]
async fn both_directions_survive_disconnects_and_a_killed_gateway() {
    let mut gateway = Gateway::start(&[]).await;
    let (worker, mut client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let (mut up, mut down) = (client.stream_text(None), bot.stream_text(None));
    let parts = numbered_strings(0..3000);
    let writing = async {
        for (index, part) in parts.iter().enumerate() {
            up.write(part).await.unwrap();
            down.write(part).await.unwrap();
            match index {
                500 => client.cut(),
                1000 => worker.cut(),
                1500 | 2500 => gateway.restart().await,
                2000 => client.flush().await.unwrap(),
                _ => {}
            }
        }
    };
    with_timeout(writing).await;
    let stored = [up.end().await.unwrap(), down.end().await.unwrap()];
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::MessageEnd).await), parts.concat());
    assert_eq!(join_text(&read_frames_until(&mut bot, Kind::MessageEnd).await), parts.concat());
    assert_eq!(with_timeout(futures::future::join_all(stored)).await, [Ok(()), Ok(())]);
}

#[tokio::test]
async fn a_lost_last_frame_is_recovered_in_each_direction() {
    let gateway = Gateway::start(&[]).await;
    let proxy = TestProxy::start(&gateway).await;
    let (_worker, mut client, mut bot) = connect_pair(&proxy.address, &gateway.address).await;
    let has_lost = Arc::new([AtomicBool::new(false), AtomicBool::new(false)]);
    let losses = has_lost.clone();
    proxy.drop_frames(move |direction, text| {
        text.contains(r#""type":"MESSAGE_END""#) && !losses[direction as usize].swap(true, Ordering::SeqCst)
    });
    client.send_text("up", None).await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut bot, Kind::MessageEnd).await), "up");
    bot.send_text("down", None).await.unwrap();
    let events =
        wait_for_event(&mut client, |event| matches!(event, Event::Frame(f) if f.kind == Kind::MessageEnd)).await;
    assert!(!events.iter().any(|event| matches!(event, Event::Reconnecting { .. })));
    assert!(has_lost.iter().all(|lost| lost.load(Ordering::SeqCst)));
}

/// This uses a simulated clock, because a loaded machine cannot guarantee the timing.
#[test]
fn lost_last_frame_is_recovered_within_two_seconds_and_probing_stops() {
    let (mut ends, start) = ([(); 2].map(|()| Endpoint::new("s".into(), None)), Timestamp(1_000_000));
    ends.iter_mut().for_each(|end| end.open(start));
    ends[0].send(Frame::message_end(Channel::USER, "m"));
    let (mut now, mut is_lost, mut arrivals) = (start, false, Vec::new());
    loop {
        for from in [0, 1].repeat(4) {
            while let Some(sent) = ends[from].poll_transmit(now).unwrap() {
                if !sent.text.contains(r#""type":"MESSAGE_END""#) || std::mem::replace(&mut is_lost, true) {
                    ends[1 - from].receive(wire::parse(&sent.text, None), now).unwrap();
                }
            }
        }
        while let Some(event) = ends[1].poll_event() {
            arrivals.extend(
                matches!(event, haip_gateway::internal::link::Event::Frame(..)).then(|| start.duration_until(now)),
            );
        }
        let Some(deadline) = ends.iter().filter_map(Endpoint::deadline).min() else { break };
        assert!(
            deadline > now && start.duration_until(deadline) < Duration::from_secs(3),
            "an idle session still sets timers"
        );
        now = deadline;
    }
    assert!(
        matches!(arrivals[..], [after] if after > Duration::ZERO && after < Duration::from_secs(2)),
        "{arrivals:?}"
    );
}

#[tokio::test]
async fn idle_socket_is_replaced() {
    let gateway = Gateway::start(&[]).await;
    let proxy = TestProxy::start(&gateway).await;
    let mut options = user_options(&proxy.address);
    options.silence_limit = Duration::from_secs(1);
    let mut client = Client::connect(options, Join::default()).await.unwrap();
    let mut stall = Some([Duration::from_secs(3600); 2]);
    proxy.set_rule(move |_, _| Verdict { stall: stall.take().unwrap_or_default(), ..Verdict::default() });
    client.ask("still there?").await.unwrap();
    let silent = Error::Disconnected("no bytes were received within `silence_limit`".into());
    wait_for_event(&mut client, |event| matches!(event, Event::Reconnecting { cause, .. } if *cause == silent)).await;
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), "still there?");
}

#[tokio::test]
async fn an_expired_token_is_renewed_if_it_can_be() {
    let gateway = Gateway::start(&[]).await;
    let sign_with_ttl = |seconds| sign_token(&json!({"exp": jsonwebtoken::get_current_timestamp() + seconds}));
    let (mut options, calls) = (user_options(&gateway.address), Arc::new(AtomicU64::new(0)));
    options.token = sign_with_ttl(2).into();
    let mut fixed = Client::start(options.clone(), Join::default());
    let counter = calls.clone();
    let fetch = move || sign_with_ttl(2 + 600 * counter.fetch_add(1, Ordering::SeqCst));
    options.token = Token::from_fn(move || std::future::ready(Ok::<_, Error>(fetch())));
    let mut renewing = Client::start(options, Join::default());

    assert_eq!(wait_for_final_error(&mut fixed).await, Error::TokenExpired);
    wait_for_event(&mut renewing, |event| matches!(event, Event::Reconnecting { cause: Error::TokenExpired, .. }))
        .await;
    renewing.ask("again").await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut renewing, Kind::RunFinished).await), "again");
    assert_eq!(calls.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn a_refusal_or_an_absent_gateway_fails_the_connect() {
    let mut gateway = Gateway::start(&[]).await;
    let refusal = |error: Option<Error>| matches!(error, Some(Error::Refused(fault)) if fault.message.contains("role"));
    assert!(refusal(Client::connect(agent_options(&gateway.address), Join::default()).await.err()));
    assert!(refusal(Worker::connect(user_options(&gateway.address), "bot").await.err()));
    gateway.kill().await;
    assert!(matches!(
        Client::connect(user_options(&gateway.address), Join::default()).await,
        Err(Error::Unreachable(_))
    ));

    let mut retrying = Client::start(user_options(&gateway.address), Join::default());
    retrying.ask("early").await.unwrap();
    wait_for_event(&mut retrying, |event| matches!(event, Event::Reconnecting { .. })).await;
    gateway.restart().await;
    assert_eq!(join_text(&read_frames_until(&mut retrying, Kind::RunFinished).await), "early");
}

#[tokio::test]
async fn a_takeover_or_a_deletion_stops_the_client() {
    let gateway = Gateway::start(&[]).await;
    let mut client = Client::connect(user_options(&gateway.address), Join::default()).await.unwrap();
    let Ok(Event::Connected(capabilities)) = client.next_event().await else { panic!("expected Event::Connected") };
    // A conversation that was given no name has its session's id.
    let other = Peer::new(&capabilities.conversation.unwrap().name, "", json!({}));
    other.reconnect(&gateway).await;
    other.handshake(json!({"last_rx_seq": "1", "capabilities": {"extensions": capabilities.extensions}})).await;
    assert_eq!(wait_for_final_error(&mut client).await, Error::Replaced);
    assert_eq!(client.send_text("late", None).await.err(), Some(Error::Replaced));

    let mut client = connect_client(&gateway.address, "c").await;
    gateway.http("DELETE", "/conversations/c", &json!({})).send().await.unwrap();
    assert!(matches!(wait_for_final_error(&mut client).await, Error::Ended(_)));
}

#[tokio::test]
async fn tls_needs_a_trusted_certificate() {
    let (gateway, directory) = (Gateway::start(&[]).await, tempfile::tempdir().unwrap());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let output =
        std::process::Command::new("openssl").args(request.split(' ')).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let (cert, key) = (directory.path().join("cert"), directory.path().join("key"));
    let chain = vec![CertificateDer::from_pem_file(&cert).unwrap()];
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(chain, PrivateKeyDer::from_pem_file(&key).unwrap()).unwrap();
    let (acceptor, address) = (tokio_rustls::TlsAcceptor::from(Arc::new(config)), gateway.address.clone());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let options = Options::new(&format!("wss://{}", listener.local_addr().unwrap()), sign_token(&json!({}))).unwrap();
    tokio::spawn(async move {
        loop {
            let Ok(mut outer) = acceptor.accept(listener.accept().await.unwrap().0).await else { continue };
            let mut inner = tokio::net::TcpStream::connect(&address).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await });
        }
    });

    let error = Client::connect(options.clone(), Join::default()).await.err().unwrap();
    assert!(error.to_string().contains("certificate"), "{error}");
    assert!(matches!(options.clone().with_ca_file(&key), Err(Error::Options(_))));
    let options = options.with_ca_file(&cert).unwrap();
    let mut client = Client::connect(options.clone(), Join::conversation("c")).await.unwrap();
    client.ask("secret").await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), "secret");
    assert_eq!(haip_gateway::client::Runs::new(options).unwrap().has_conversation("c").await, Ok(true));
}
