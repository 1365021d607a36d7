//! The headers of the client's requests, and the HTTP statuses that reject them.

use super::*;
use crate::support::Duration;
use axum::http::{HeaderMap, StatusCode};
use haip_gateway::client::{Error, Runs};

/// Answers every request with `status`. Returns each request's `User-Agent`.
fn serve_status(listener: TcpListener, status: u16) -> Arc<Mutex<Vec<String>>> {
    let user_agents = Arc::new(Mutex::new(Vec::new()));
    let recorded = user_agents.clone();
    let handler = move |headers: HeaderMap| {
        recorded.lock().push(headers.get("user-agent").map_or("", |value| value.to_str().unwrap()).to_owned());
        std::future::ready(StatusCode::from_u16(status).unwrap())
    };
    tokio::spawn(async move { axum::serve(listener, axum::Router::new().fallback(handler)).await });
    user_agents
}

async fn start_mock(status: u16) -> (Options, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (user_options(&listener.local_addr().unwrap().to_string()), serve_status(listener, status))
}

fn has_code(error: &Error, code: u16) -> bool {
    matches!(error, Error::Refused(fault) if fault.code == code.to_string())
}

#[tokio::test]
async fn permanent_status_is_not_retried_and_requests_have_a_user_agent() {
    for status in [301, 400, 404, 410] {
        let (options, user_agents) = start_mock(status).await;
        let errors = [
            wait_for_final_error(&mut Client::start(options.clone(), Join::default())).await,
            with_timeout(Worker::start(options.clone(), "bot").accept()).await.unwrap_err(),
            with_timeout(Runs::new(options).unwrap().follow("r", 0).next()).await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| has_code(error, status)), "{errors:?}");
        assert_eq!(*user_agents.lock(), [concat!("haip-gateway/", env!("CARGO_PKG_VERSION")); 3]);
    }
}

#[tokio::test]
async fn transient_status_is_retried() {
    for status in [408, 429, 502] {
        let (mut options, user_agents) = start_mock(status).await;
        options.max_backoff = Duration::from_millis(1);
        let mut client = Client::start(options, Join::default());
        wait_for_event(&mut client, |_| user_agents.lock().len() > 30).await;
    }
}

#[tokio::test]
async fn permanent_status_on_reconnect_is_retried_twenty_times() {
    let mut gateway = Gateway::start(&[]).await;
    let mut options = user_options(&gateway.address);
    options.max_backoff = Duration::from_millis(1);
    let mut client = Client::connect(options, Join::default()).await.unwrap();
    gateway.kill().await;
    let user_agents = serve_status(TcpListener::bind(&gateway.address).await.unwrap(), 404);
    assert!(has_code(&wait_for_final_error(&mut client).await, 404));
    assert_eq!(user_agents.lock().len(), 21);
}
