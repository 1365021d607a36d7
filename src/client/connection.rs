//! The task that connects, and reconnects with backoff, for a client or a worker.

use super::driver::ConnectionDriver;
use super::handler::{Disconnect, SessionHandler};
use super::shared_session::ReadyQueue;
use super::socket::{ConnectError, Socket};
use super::token::TokenSource;
use super::{Error, Options};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
/// How many attempts in a row may get a permanent HTTP status from a URL that has worked: about 30 s with the
/// default backoff. Some proxies answer 404 while the gateway behind them restarts.
const MAX_REJECTED_RECONNECTS: u32 = 20;
/// The size of the fragments of a large message. An audio chunk fits in one.
const MAX_FRAGMENT_BYTES: usize = 64 << 10;
const MIN_FRAGMENT_BYTES: usize = 1 << 10;

/// The handle of the connection task. Dropping it closes the socket.
pub(super) struct Connection {
    ready_queue: Arc<ReadyQueue>,
    task: JoinHandle<()>,
    close_guard: DropGuard,
}

/// Resolves to the outcome of the first attempt, unless the connection retries that attempt.
pub(super) type ConnectResult = oneshot::Receiver<Result<(), Error>>;

impl Connection {
    pub fn start(
        options: Options,
        handler: impl SessionHandler,
        ready_queue: Arc<ReadyQueue>,
        retries_first_connect: bool,
    ) -> (Self, ConnectResult) {
        let (shutdown, (result_sender, result)) = (CancellationToken::new(), oneshot::channel());
        let task = ConnectionTask {
            token_source: TokenSource::new(options.token.clone()),
            options,
            handler,
            ready_queue: ready_queue.clone(),
            shutdown: shutdown.clone(),
            token: None,
            result_sender: (!retries_first_connect).then_some(result_sender),
            remaining_rejections: 0,
            fragment_bytes: MAX_FRAGMENT_BYTES,
        };
        (Self { ready_queue, task: tokio::spawn(task.run()), close_guard: shutdown.drop_guard() }, result)
    }

    pub fn drop_socket(&self) {
        self.ready_queue.request_disconnect();
    }

    pub async fn close(self) {
        drop(self.close_guard);
        _ = self.task.await;
    }
}

struct ConnectionTask<H: SessionHandler> {
    options: Options,
    handler: H,
    ready_queue: Arc<ReadyQueue>,
    shutdown: CancellationToken,
    token_source: TokenSource,
    token: Option<String>,
    result_sender: Option<oneshot::Sender<Result<(), Error>>>,
    /// How many more times a [`ConnectError::PermanentStatus`] is retried.
    remaining_rejections: u32,
    fragment_bytes: usize,
}

impl<H: SessionHandler> ConnectionTask<H> {
    async fn run(mut self) {
        let mut backoff = INITIAL_BACKOFF;
        let error = loop {
            let (disconnect, was_accepted) = match self.connect().await {
                Ok(socket) => self.drive_socket(socket).await,
                Err(disconnect) => (disconnect, false),
            };
            if was_accepted && !matches!(disconnect, Disconnect::RetryKeepBackoff(_)) {
                backoff = INITIAL_BACKOFF;
            }
            // Jitter spreads out the reconnects after a gateway restart.
            let delay = backoff.min(self.options.max_backoff).mul_f64(rand::random_range(0.3..1.0));
            let (cause, delay) = match disconnect {
                Disconnect::Stop(error) => break error,
                Disconnect::RetryResetBackoff(error @ Error::TokenExpired) if !self.options.token.is_renewable() => {
                    break error;
                }
                Disconnect::RetryResetBackoff(error @ Error::TooLarge(_)) if !self.mark_largest_oversized() => {
                    break error;
                }
                Disconnect::RetryImmediately(cause) => (cause, Duration::ZERO),
                Disconnect::RetryResetBackoff(cause) | Disconnect::RetryKeepBackoff(cause) => (cause, delay),
            };
            backoff = backoff.saturating_mul(2);
            self.token.take_if(|_| matches!(cause, Error::TokenExpired | Error::Token(_)));
            self.handler.on_disconnect(&cause, delay);
            if !delay.is_zero() && self.shutdown.run_until_cancelled(tokio::time::sleep(delay)).await.is_none() {
                break Error::Closed;
            }
        };
        self.handler.stop(&error);
        if let Some(result_sender) = self.result_sender.take() {
            _ = result_sender.send(Err(error));
        }
    }

    /// Returns false if no data frame can have been too large, in which case the next socket would fail too.
    fn mark_largest_oversized(&self) -> bool {
        let sizes = self.handler.sessions().filter_map(|session| {
            let size = session.state.lock().endpoint.largest_unacked_size()?;
            Some((size, session))
        });
        let largest = sizes.max_by_key(|(size, _)| *size);
        largest.map(|(_, session)| session.state.lock().endpoint.mark_largest_oversized()).is_some()
    }

    async fn connect(&mut self) -> Result<Socket, Disconnect> {
        let url = self.handler.url(&self.options);
        let (options, token_source, token) = (&self.options, &self.token_source, &mut self.token);
        let attempt = async {
            let token = match token {
                Some(token) => token,
                None => token.insert(token_source.fetch_token().await?),
            };
            Socket::connect(options, &url, token, H::READ_BUFFER_BYTES).await
        };
        let result = self.shutdown.run_until_cancelled(attempt).await.ok_or(Disconnect::Stop(Error::Closed))?;
        result.map_err(|error| match error {
            ConnectError::PermanentStatus(fault) if self.remaining_rejections > 0 => {
                self.remaining_rejections -= 1;
                Disconnect::RetryKeepBackoff(fault.into())
            }
            ConnectError::PermanentStatus(fault) => Disconnect::Stop(fault.into()),
            ConnectError::Other(error) if error.is_retryable() && self.result_sender.is_none() => {
                Disconnect::RetryResetBackoff(error)
            }
            ConnectError::Other(error) => Disconnect::Stop(error),
        })
    }

    /// Also returns whether the gateway accepted the socket.
    async fn drive_socket(&mut self, socket: Socket) -> (Disconnect, bool) {
        self.ready_queue.is_disconnect_requested.store(false, Ordering::Release);
        let (result_sender, mut was_accepted) = (&mut self.result_sender, false);
        let on_accepted = || {
            was_accepted = true;
            result_sender.take().into_iter().for_each(|sender| _ = sender.send(Ok(())));
        };
        let (timeout, fragment_bytes) = (self.options.silence_limit, self.fragment_bytes);
        let mut driver =
            ConnectionDriver::new(socket, &mut self.handler, &self.ready_queue, timeout, fragment_bytes, on_accepted);
        let disconnect = driver.run(&self.shutdown).await;
        if driver.has_timed_out() {
            // The uplink may be too slow to carry one fragment within the timeout.
            self.fragment_bytes = (fragment_bytes / 8).max(MIN_FRAGMENT_BYTES);
        }
        drop(driver);
        if was_accepted {
            self.remaining_rejections = MAX_REJECTED_RECONNECTS;
        }
        (disconnect, was_accepted)
    }
}

impl<H: SessionHandler> Drop for ConnectionTask<H> {
    /// The runtime may drop the task, and handles on other threads must not then wait forever.
    fn drop(&mut self) {
        self.handler.stop(&Error::Closed);
    }
}
