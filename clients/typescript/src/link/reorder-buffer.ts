import type { Frame } from "../wire/frame.js";

const REORDER_TIMEOUT_MS = 500;
const REQUEST_RETRY_INTERVAL_MS = 1000;
const REORDER_DISTANCE = 10;
// These exceed `RECEIVE_WINDOW`, so only a peer that ignores credit reaches them.
const MAX_BUFFERED_FRAMES = 8192;
const MAX_BUFFERED_BYTES = 32 << 20;
const MAX_RETAINED_BYTES = 4 << 20;

type Range = [from: number, to: number];
export type SeqClass = "in-order" | "out-of-order" | "duplicate" | "dropped";

/** Reorders incoming frames, and schedules replay requests for gaps. */
export class ReorderBuffer {
  inOrderSeq = 0;
  /** The time of the next replay request for the first gap. */
  deadline = Infinity;
  #buffered = new Map<number, Frame>();
  #bufferedBytes = 0;
  #highestSeq = 0;
  #requestedToSeq = 0;
  /** Timer-driven requests on this socket. */
  #requestCount = 0;
  /** The `seq` of the peer's `HAI` on this socket, or 0 before it arrives. */
  #helloSeq = 0;
  /** Equals `#helloSeq` while the peer is expected to retransmit earlier frames without a request; otherwise 0. */
  #resendBefore = 0;
  /**
   * Frames that were buffered when earlier sockets disconnected, in descending `seq`. The peer retransmits them all,
   * and a retained frame replaces a retransmission that is lost. Without them, each socket on a lossy link would
   * progress only to its first loss.
   */
  #retainedFrames: Frame[] = [];

  /**
   * An `in-order` frame is counted and must be handled immediately. `popInOrder` then returns its buffered successors.
   */
  accept(frame: Frame): SeqClass {
    const { seq } = frame;
    if (seq <= this.inOrderSeq || this.#buffered.has(seq)) return "duplicate";
    this.#highestSeq = Math.max(this.#highestSeq, seq);
    if (this.#helloSeq && seq !== this.#helloSeq) this.#restoreRetainedFrames(seq);
    if (seq === this.inOrderSeq + 1) {
      this.inOrderSeq = seq;
      return "in-order";
    }
    // The retransmission has skipped a frame, so that frame was lost again.
    if (seq < this.#resendBefore && seq - this.inOrderSeq > REORDER_DISTANCE)
      this.#requestedToSeq = this.#resendBefore = 0;
    if (this.#buffered.size >= MAX_BUFFERED_FRAMES || this.#bufferedBytes > MAX_BUFFERED_BYTES) return "dropped";
    this.#bufferFrame(frame);
    return "out-of-order";
  }

  popInOrder(): Frame | undefined {
    const frame = this.#buffered.get(this.inOrderSeq + 1);
    if (!frame) return undefined;
    this.#buffered.delete(++this.inOrderSeq);
    this.#bufferedBytes -= frame.cost;
    return frame;
  }

  /** The peer retransmits all frames before its `HAI` without a request. */
  expectRetransmission(helloSeq: number, now: number): void {
    this.#helloSeq = this.#resendBefore = helloSeq;
    this.#retainedFrames = this.#retainedFrames.filter(({ seq }) => seq < helloSeq);
    this.#requestedToSeq = helloSeq - 1;
    this.#requestCount = 0;
    this.deadline = now + REQUEST_RETRY_INTERVAL_MS;
  }

  /** Updates `deadline`. Call after handling a received frame. */
  updateDeadline(progressed: boolean, now: number): void {
    const ahead = this.#highestSeq - this.inOrderSeq;
    if (ahead <= 0) this.deadline = Infinity;
    else if (this.inOrderSeq >= this.#requestedToSeq) {
      this.deadline = Math.min(this.deadline, ahead > REORDER_DISTANCE ? now : now + REORDER_TIMEOUT_MS);
    } else if (progressed) this.deadline = now + REQUEST_RETRY_INTERVAL_MS;
  }

  /** The next range to request, if a request is due. */
  pollRequest(now: number): Range | undefined {
    if (now < this.deadline) return this.#pollLaterRequest();
    this.#requestCount++;
    this.#requestedToSeq = Math.min(this.#highestSeq, this.#findBufferedSeqAfter(this.inOrderSeq) - 1);
    this.deadline = now + REQUEST_RETRY_INTERVAL_MS;
    return [this.inOrderSeq + 1, this.#requestedToSeq];
  }

  /** The peer is resending after its `HAI`, the range was already requested, and no later frame has arrived. */
  get isResendInFlight(): boolean {
    return this.inOrderSeq < this.#resendBefore && this.#buffered.size === 1 && this.#requestCount > 1;
  }

  get isWaitingForReplay(): boolean {
    return this.inOrderSeq < this.#requestedToSeq;
  }

  /** Resets the per-socket state. */
  disconnect(): void {
    // A peer that lost its log reuses sequence numbers. Only its next `HAI` shows which.
    const remaining = this.#helloSeq ? [...this.#retainedFrames, ...this.#buffered.values()] : [];
    const unique = new Map(remaining.filter(({ seq }) => seq > this.inOrderSeq).map((frame) => [frame.seq, frame]));
    let bytes = 0;
    this.#retainedFrames = [...unique.values()]
      .sort((left, right) => left.seq - right.seq)
      .filter((frame, index) => index < MAX_BUFFERED_FRAMES && (bytes += frame.cost) <= MAX_RETAINED_BYTES)
      .reverse();
    this.#buffered.clear();
    this.#bufferedBytes = this.#requestedToSeq = this.#helloSeq = this.#resendBefore = 0;
    this.#highestSeq = this.inOrderSeq;
    this.deadline = Infinity;
  }

  /**
   * The first gap after the requested ranges, once more than `REORDER_DISTANCE` frames follow it. Pipelining these
   * requests avoids one round trip per gap on a lossy link.
   */
  #pollLaterRequest(): Range | undefined {
    if (!this.isWaitingForReplay || this.#requestedToSeq < this.#resendBefore) return undefined;
    while (this.#buffered.has(this.#requestedToSeq + 1)) this.#requestedToSeq++;
    if (this.#highestSeq - this.#requestedToSeq <= REORDER_DISTANCE) return undefined;
    const from = this.#requestedToSeq + 1;
    const to = this.#findBufferedSeqAfter(from) - 1;
    return this.#highestSeq - to > REORDER_DISTANCE ? [from, (this.#requestedToSeq = to)] : undefined;
  }

  #findBufferedSeqAfter(seq: number): number {
    let first = Infinity;
    for (const bufferedSeq of this.#buffered.keys()) if (bufferedSeq > seq && bufferedSeq < first) first = bufferedSeq;
    return first;
  }

  #bufferFrame(frame: Frame): void {
    this.#buffered.set(frame.seq, frame);
    this.#bufferedBytes += frame.cost;
  }

  /** Moves the retained frames that precede `seq` into the reorder buffer. */
  #restoreRetainedFrames(seq: number): void {
    for (let retained; (retained = this.#retainedFrames.at(-1)) && retained.seq <= seq; this.#retainedFrames.pop()) {
      if (retained.seq > this.inOrderSeq && retained.seq < seq && !this.#buffered.has(retained.seq))
        this.#bufferFrame(retained);
    }
  }
}
