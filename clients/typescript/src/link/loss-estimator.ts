/** Each `REPLAY_REQUEST` adds this to the loss score, and each new frame subtracts 1. */
const SCORE_PER_REQUEST = 1000;
const MAX_SCORED_REQUESTS = 8;
/**
 * The gateway closes the socket on a frame that is 1,000 ahead of a gap. The remainder is reserved for control frames.
 */
const WINDOW = 899;
/** Smaller, because replay requests use more of the sequence numbers on a lossy link. */
const WINDOW_AFTER_LOSS = 600;

/** Derives the send window and redundancy from the peer's recent replay requests. */
export class LossEstimator {
  #lossScore = 0;

  recordReplayRequest(): void {
    this.#lossScore = Math.min(this.#lossScore + SCORE_PER_REQUEST, MAX_SCORED_REQUESTS * SCORE_PER_REQUEST);
  }

  recordSend(): void {
    if (this.#lossScore) this.#lossScore--;
  }

  /** The maximum number of frames in flight. */
  get window(): number {
    return this.#lossScore ? WINDOW_AFTER_LOSS : WINDOW;
  }

  /** The gateway repairs one gap per round trip, and discards its reorder buffer on disconnect. */
  get shouldSendTwice(): boolean {
    return this.#lossScore > 2 * SCORE_PER_REQUEST;
  }
}
