import { HaipError } from "../errors.js";
import type { Frame } from "../wire/frame.js";
import { FrameReader } from "../wire/reader.js";
import { type EncodedFrame, LARGE_MESSAGE_LENGTH, getEncodedLength } from "../wire/writer.js";
import { type RetryPolicy, classifyClose, classifyHttpStatus } from "./close-action.js";
import type { Dial, Socket } from "./socket.js";
import { TokenProvider, type TokenSource, getNotBefore, getRenewalDelay, isFatalTokenError } from "./token.js";
import { addWakeListener } from "./wake.js";
import { Watchdog } from "./watchdog.js";

export const DEFAULT_TIMEOUT_MS = 10_000;
const INITIAL_BACKOFF_MS = 250;
const WAKE_TIMEOUT_MS = 3000;
/** For a URL that has worked before: some proxies respond with 404 while their backend restarts. */
const MAX_UPGRADE_REFUSALS = 12;

export interface ConnectionOptions {
  /** The gateway, such as `wss://chat.example.com`. */
  url: string | URL;
  token: TokenSource;
  /** A socket that receives no message for a whole period of this length is pinged. Default 15,000. */
  idleMs?: number;
  /** The timeout for a handshake or a ping. Default 10,000. */
  timeoutMs?: number;
  /** The maximum delay between two connection attempts. Default 10,000. */
  maxBackoffMs?: number;
  /** Opens sockets; for a proxy or a test. */
  dial?: Dial;
}

export type State =
  { status: "connecting" | "online"; reason?: undefined } | { status: "reconnecting" | "closed"; reason: HaipError };

export interface ConnectionHost {
  getUrl(): string;
  /** Must start the handshake, and call `markEstablished` when it completes. */
  onOpen(): void;
  receive(frame: Frame): void;
  /** Sends something that the gateway responds to. */
  sendProbe(): void;
  onDisconnect(reason: HaipError): void;
  onStateChange(state: State): void;
}

/** Keeps one authenticated socket open, and reconnects after every recoverable error. */
export class Connection {
  state: State = { status: "connecting" };
  #socket: Socket | undefined;
  /** Identifies the current attempt, so that late callbacks from an old socket or token request are ignored. */
  #attempt = 0;
  #failureCount = 0;
  /** How many more HTTP refusals are retried. */
  #remainingRefusals = 0;
  #isWaitingToRetry = false;
  /** What the current socket has received since the handshake timer was set. */
  #handshakeInput: "none" | "bytes" | "message" = "none";
  /** The next of: the retry, the handshake timeout, the token renewal. */
  #timer: ReturnType<typeof setTimeout> | undefined;
  #token = "";
  readonly #tokens: TokenProvider;
  readonly #timeoutMs: number;
  readonly #watchdog: Watchdog;
  readonly #removeWakeListener = addWakeListener(() => this.wake());

  constructor(
    private readonly options: ConnectionOptions,
    private readonly dial: Dial,
    private readonly host: ConnectionHost,
  ) {
    this.#tokens = new TokenProvider(options.token);
    this.#timeoutMs = options.timeoutMs ?? DEFAULT_TIMEOUT_MS;
    const watchdogHost = {
      sendProbe: () => host.sendProbe(),
      getBufferedBytes: () => this.#socket?.buffered() ?? 0,
      onTimeout: () => this.disconnect(this.#createTimeoutError("ping")),
    };
    this.#watchdog = new Watchdog(watchdogHost, options.idleMs ?? 15_000, this.#timeoutMs);
    void this.#connect();
  }

  /** The `sub` claim, once the first token has been fetched. */
  get subject(): string | undefined {
    return this.#tokens.subject;
  }

  /** The latest socket's token. */
  get token(): string {
    return this.#token;
  }

  transmit(encodedFrame: EncodedFrame): void {
    const { text, binary } = encodedFrame;
    const socket = this.#socket;
    if (!socket) return;
    socket.send(text);
    if (binary) socket.send(binary);
    const length = getEncodedLength(encodedFrame);
    if (length > LARGE_MESSAGE_LENGTH && !socket.ping) this.#watchdog.recordUpload(length);
  }

  /** Sends a WebSocket ping. Its pong also shows that the token was accepted. */
  ping(): void {
    if (this.#socket?.ping) this.#socket.ping();
    else this.markEstablished();
  }

  markEstablished(): void {
    this.#watchdog.recordMessage();
    if (!this.#socket || this.state.status === "online") return;
    clearTimeout(this.#timer);
    this.#remainingRefusals = MAX_UPGRADE_REFUSALS;
    this.#watchdog.start();
    this.#scheduleRenewal();
    this.state = { status: "online" };
    this.host.onStateChange(this.state);
  }

  /** Skips the backoff, or probes a socket that may have died while the device was suspended. */
  wake(): void {
    if (this.state.status === "online") this.#watchdog.probeNow(WAKE_TIMEOUT_MS);
    else if (this.#isWaitingToRetry) void this.#connect();
  }

  /** Closes the socket and, unless `retry` is `never`, opens another after the backoff. */
  disconnect(error: HaipError, retry: RetryPolicy = "reset-backoff"): void {
    if (this.state.status === "closed") return;
    if (this.state.status === "online" && retry === "reset-backoff") this.#failureCount = 0;
    this.#releaseSocket();
    if (retry === "never") this.#removeWakeListener();
    else {
      const maxDelayMs = Math.min(INITIAL_BACKOFF_MS * 2 ** this.#failureCount++, this.options.maxBackoffMs ?? 10_000);
      this.#isWaitingToRetry = true;
      this.#timer = setTimeout(() => void this.#connect(), maxDelayMs * (0.25 + 0.75 * Math.random()));
    }
    const state: State = { status: retry === "never" ? "closed" : "reconnecting", reason: error };
    this.state = state;
    this.host.onDisconnect(error);
    if (this.state === state) this.host.onStateChange(state);
  }

  async #connect(renewedToken?: string): Promise<void> {
    this.#releaseSocket();
    const attempt = this.#attempt;
    this.#startHandshakeTimer();
    const token = renewedToken ?? (await this.#fetchToken());
    if (attempt !== this.#attempt) return;
    if (typeof token !== "string") {
      this.disconnect(token);
      return;
    }
    // If the issuer's clock is ahead, every new token is premature, but the previous one becomes valid.
    const keepsToken = this.state.reason?.code === "TOKEN_NOT_YET_VALID";
    if (!keepsToken || getNotBefore(token) <= getNotBefore(this.#token)) this.#token = token;
    this.#openSocket();
  }

  /** The timer restarts while the first message is still arriving: a worker's `HAI` can be 256 KiB. */
  #startHandshakeTimer(): void {
    this.#handshakeInput = "none";
    this.#timer = setTimeout(() => {
      if (this.#handshakeInput === "bytes") this.#startHandshakeTimer();
      else this.disconnect(this.#createTimeoutError("handshake"));
    }, this.#timeoutMs);
  }

  #openSocket(): void {
    const attempt = this.#attempt;
    const isCurrent = () => attempt === this.#attempt;
    const reader = new FrameReader();
    try {
      const url = this.host.getUrl();
      // As a subprotocol the token stays out of the URLs that proxies log.
      this.#socket = this.dial(url, ["haip", `token.${this.#token}`], {
        open: () => {
          if (isCurrent()) this.host.onOpen();
        },
        message: (data) => {
          if (!isCurrent()) return;
          this.#handshakeInput = "message";
          this.#watchdog.recordMessage();
          const frame = reader.read(data);
          if (frame) this.host.receive(frame);
        },
        progress: () => {
          if (!isCurrent()) return;
          if (this.#handshakeInput === "none") this.#handshakeInput = "bytes";
          this.#watchdog.recordBytes();
        },
        pong: () => {
          if (isCurrent()) this.markEstablished();
        },
        close: (code, reason, httpStatus) => {
          if (!isCurrent()) return;
          const rejection = httpStatus === undefined ? undefined : classifyHttpStatus(httpStatus, url);
          if (rejection) this.disconnect(rejection, this.#remainingRefusals-- > 0 ? "keep-backoff" : "never");
          else {
            const { error, retry } = classifyClose(code, reason, this.#tokens.canRenew);
            this.disconnect(error, retry);
          }
        },
      });
    } catch (cause) {
      this.disconnect(new HaipError("DISCONNECTED", `could not open a socket: ${String(cause)}`, { cause }), "never");
    }
  }

  /** Stops the connection on a fatal error, even if the attempt that requested the token has been superseded. */
  async #fetchToken(): Promise<string | HaipError> {
    const result = await this.#tokens.fetchToken().catch((error: unknown) => error as HaipError);
    if (typeof result !== "string" && isFatalTokenError(result)) this.disconnect(result, "never");
    return result;
  }

  /** If the renewal fails, the socket stays open until the gateway closes it with 4002, and normal retries follow. */
  #scheduleRenewal(): void {
    const delayMs = getRenewalDelay(this.#token, Date.now());
    if (!this.#tokens.canRenew || delayMs === undefined) return;
    const attempt = this.#attempt;
    const replaceToken = (token: string | HaipError) => {
      if (attempt !== this.#attempt || typeof token !== "string" || token === this.#token) return;
      this.disconnect(new HaipError("TOKEN_EXPIRED", "renewing the token"));
      if (this.#isWaitingToRetry) void this.#connect(token);
    };
    this.#timer = setTimeout(() => void this.#fetchToken().then(replaceToken), delayMs);
  }

  #createTimeoutError(operation: string): HaipError {
    return new HaipError("DISCONNECTED", `the ${operation} timed out (timeoutMs is ${this.#timeoutMs})`);
  }

  #releaseSocket(): void {
    this.#attempt++;
    this.#isWaitingToRetry = false;
    clearTimeout(this.#timer);
    this.#watchdog.stop();
    this.#socket?.close();
    this.#socket = undefined;
  }
}
