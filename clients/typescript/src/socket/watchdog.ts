const PROBE_LIMIT_FACTOR = 4;
/** With the default `timeoutMs`, enough for a 1 MiB message at 2 kB/s. */
const MAX_PROBE_LIMIT = 64;
const TIMELY_CYCLES_BEFORE_RESET = 3;
/** The slowest upload that is assumed when the socket cannot report upload progress: 8 kB/s. */
const MIN_UPLOAD_BYTES_PER_MS = 8;

export interface WatchdogHost {
  /** Sends something that the peer responds to. */
  sendProbe(): void;
  getBufferedBytes(): number;
  onTimeout(): void;
}

/**
 * Detects a half-open socket.
 *
 * After `idleMs` without a message it sends a probe every `timeoutMs`, which also keeps the gateway from timing out
 * this end. The socket times out after `#probeLimit` consecutive probes during which no byte moved.
 *
 * A browser reports only complete messages, so a large message on a slow link looks like a dead link. Each timeout
 * therefore multiplies `#probeLimit` for the following sockets, until the message fits. Timely messages reset it.
 */
export class Watchdog {
  #timer: ReturnType<typeof setTimeout> | undefined;
  // Flags, so that a busy socket does not reset a timer for every frame.
  #hasReceivedMessage = false;
  #hasReceivedBytes = false;
  #probeLimit = 1;
  #timelyCycleCount = 0;
  #uploadDeadline = 0;

  constructor(
    private readonly host: WatchdogHost,
    private readonly idleMs: number,
    private readonly timeoutMs: number,
  ) {}

  recordMessage(): void {
    this.#hasReceivedMessage = true;
  }

  recordBytes(): void {
    this.#hasReceivedBytes = true;
  }

  /** Defers any timeout until a message of `byteCount` bytes could have been uploaded on a slow link. */
  recordUpload(byteCount: number): void {
    this.#uploadDeadline = Math.max(this.#uploadDeadline, performance.now() + byteCount / MIN_UPLOAD_BYTES_PER_MS);
  }

  start(): void {
    this.#waitForMessage(this.idleMs, true, () => this.#probe(this.timeoutMs, 1, true));
  }

  /** Probes now, and waits at most `timeoutMs` for the first response. */
  probeNow(timeoutMs: number): void {
    this.#probe(Math.min(timeoutMs, this.timeoutMs), 1, false);
  }

  stop(): void {
    clearTimeout(this.#timer);
    this.#uploadDeadline = this.#timelyCycleCount = 0;
  }

  #probe(waitMs: number, probeCount: number, isTimely: boolean): void {
    this.host.sendProbe();
    const initialBufferedBytes = this.host.getBufferedBytes();
    this.#waitForMessage(waitMs, isTimely, () => {
      this.#timelyCycleCount = 0;
      const bufferedBytes = this.host.getBufferedBytes();
      const isUploading = bufferedBytes > 0 && bufferedBytes < initialBufferedBytes;
      if (this.#hasReceivedBytes || isUploading || performance.now() < this.#uploadDeadline) {
        this.#probe(this.timeoutMs, 1, false);
      } else if (probeCount < this.#probeLimit) this.#probe(this.timeoutMs, probeCount + 1, false);
      else {
        this.#probeLimit = Math.min(this.#probeLimit * PROBE_LIMIT_FACTOR, MAX_PROBE_LIMIT);
        this.host.onTimeout();
      }
    });
  }

  /** `isTimely`: a message during this wait would have kept the socket open with a probe limit of 1. */
  #waitForMessage(waitMs: number, isTimely: boolean, onSilence: () => void): void {
    clearTimeout(this.#timer);
    this.#hasReceivedMessage = this.#hasReceivedBytes = false;
    this.#timer = setTimeout(() => {
      if (this.#hasReceivedMessage) {
        if (isTimely && ++this.#timelyCycleCount >= TIMELY_CYCLES_BEFORE_RESET) this.#probeLimit = 1;
        this.start();
      } else onSilence();
    }, waitMs);
  }
}
