const INITIAL_DELAY_MS = 1000;
const MAX_DELAY_MS = 16_000;

/** Loss of the last frame leaves no gap. This schedules a `PING` after it, so that the peer detects one. */
export class TailLossProbe {
  #awaitedSeq = 0;
  #lastSentAt = 0;
  #delayMs = INITIAL_DELAY_MS;

  recordSend(now: number): void {
    this.#lastSentAt = now;
  }

  /** Probes until `seq` is acknowledged. */
  awaitAck(seq: number): void {
    this.#awaitedSeq = seq;
    this.#delayMs = INITIAL_DELAY_MS;
  }

  restart(now: number): void {
    this.#lastSentAt = now;
    this.#delayMs = INITIAL_DELAY_MS;
  }

  getDeadline(acked: number): number {
    return acked < this.#awaitedSeq ? this.#lastSentAt + this.#delayMs : Infinity;
  }

  backOff(): void {
    this.#delayMs = Math.min(this.#delayMs * 2, MAX_DELAY_MS);
  }
}
