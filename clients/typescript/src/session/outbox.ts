import { HaipError } from "../errors.js";
import type { OutgoingFrame } from "../link/outgoing.js";
import { type Deferred, createDeferred } from "../promises.js";
import { getUtf8Length } from "../wire/bytes.js";
import type { Payload } from "../wire/frame.js";
import { newId } from "../wire/id.js";
import type { UnsequencedFrame } from "../wire/writer.js";

/** The gateway accepts 1 MiB of text; 4 KiB is reserved for the envelope. */
const MAX_PAYLOAD_BYTES = (1 << 20) - 4096;
const MAX_AUDIO_BYTES = 4 << 20;

export interface QueueOptions {
  /** The maximum number of unacknowledged frames, online or offline. Default 10,000. */
  maxQueuedFrames?: number;
  /** The maximum total size of those frames. Default 32 MiB. */
  maxQueuedBytes?: number;
}

export interface OutboxHost {
  /** Called before `frames` are enqueued. */
  onEnqueue(frames: readonly OutgoingFrame[]): void;
  /** A send has failed. Its promise is rejected too, but need not have been awaited. */
  reportError(error: HaipError): void;
}

/** All frames that the application has sent and the gateway has not stored yet. It outlives a session. */
export class Outbox {
  /** In send order. */
  pending = new Set<OutgoingFrame>();
  #bytes = 0;
  #target: ((frame: OutgoingFrame) => void) | undefined;
  #closeError: HaipError | undefined;
  #capacityAvailable: Deferred<void> | undefined;
  readonly #maxFrames: number;
  readonly #maxBytes: number;

  constructor(
    options: QueueOptions,
    private readonly host: OutboxHost,
  ) {
    this.#maxFrames = options.maxQueuedFrames ?? 10_000;
    this.#maxBytes = options.maxQueuedBytes ?? 32 << 20;
  }

  /**
   * Enqueues all frames or none, and resolves when all are stored. `onFailure` is called synchronously on the first
   * rejection, which a promise cannot do.
   */
  enqueue(unsequencedFrames: UnsequencedFrame[], onFailure?: (error: HaipError) => void): Promise<void> {
    const outcome = createDeferred();
    const batch = this.#createBatch(unsequencedFrames, (error) => {
      if (!error) {
        outcome.resolve();
        return;
      }
      onFailure?.(error);
      outcome.reject(error);
      if (!this.#closeError) this.host.reportError(error);
    });
    const rejection = this.#closeError ?? batch.oversized ?? this.#checkCapacity(unsequencedFrames.length, batch.bytes);
    if (rejection) batch.finish(rejection);
    else {
      this.host.onEnqueue(batch.frames);
      this.#bytes += batch.bytes;
      for (const frame of batch.frames) this.pending.add(frame);
      for (const frame of batch.frames) this.#target?.(frame);
    }
    return outcome.promise;
  }

  /**
   * Call while detached. Inserts new frames at the position of `oldFrames`, which settle with the new frames' result.
   */
  replace(
    oldFrames: OutgoingFrame[],
    unsequencedFrames: UnsequencedFrame[],
    onFailure: (error: HaipError) => void,
  ): void {
    const batch = this.#createBatch(unsequencedFrames, (error) => {
      if (error) onFailure(error);
      for (const frame of oldFrames) frame.settle(error);
    });
    this.host.onEnqueue(batch.frames);
    this.#bytes += batch.bytes;
    const all = [...this.pending];
    const index = oldFrames[0] ? all.indexOf(oldFrames[0]) : 0;
    this.pending = new Set([...all.slice(0, index), ...batch.frames, ...all.slice(index)]);
    for (const frame of oldFrames) this.pending.delete(frame);
  }

  /** Passes all pending and future frames to `target`. */
  attach(target: (frame: OutgoingFrame) => void): void {
    this.#target = target;
    for (const frame of [...this.pending]) {
      frame.isSequenced = false;
      target(frame);
    }
  }

  detach(): void {
    this.#target = undefined;
  }

  /** Resolves when the outbox is at most half full. */
  waitForCapacity(): Promise<void> {
    return this.#hasCapacity ? Promise.resolve() : (this.#capacityAvailable ??= createDeferred()).promise;
  }

  close(error: HaipError): void {
    this.#closeError = error;
    for (const frame of this.pending) frame.settle(error);
  }

  get #hasCapacity(): boolean {
    return this.pending.size <= this.#maxFrames / 2 && this.#bytes <= this.#maxBytes / 2;
  }

  #checkCapacity(frames: number, bytes: number): HaipError | undefined {
    if (this.pending.size + frames <= this.#maxFrames && this.#bytes + bytes <= this.#maxBytes) return undefined;
    const limits = `maxQueuedFrames (${this.#maxFrames}) or maxQueuedBytes (${this.#maxBytes})`;
    return new HaipError("QUEUE_FULL", `${frames} more frames of ${bytes} bytes would exceed ${limits}`);
  }

  #createBatch(unsequencedFrames: UnsequencedFrame[], onSettled: (error?: HaipError) => void): Batch {
    let unsettledCount = unsequencedFrames.length;
    let finished = false;
    const finish = (error?: HaipError) => {
      if (finished) return;
      finished = true;
      onSettled(error);
    };
    const batch: Batch = { frames: [], bytes: 0, oversized: undefined, finish };
    for (const unsequencedFrame of unsequencedFrames) {
      // Copied, so that the caller may reuse its objects and buffers while the frame is queued.
      const json = JSON.stringify(unsequencedFrame.payload);
      const audio = unsequencedFrame.audio && new Uint8Array(unsequencedFrame.audio);
      const payloadBytes = getUtf8Length(json);
      const audioBytes = audio?.length ?? 0;
      if (payloadBytes > MAX_PAYLOAD_BYTES || audioBytes > MAX_AUDIO_BYTES) {
        const sizes = `${payloadBytes} bytes of JSON and ${audioBytes} of audio`;
        const limits = `the limits are ${MAX_PAYLOAD_BYTES} and ${MAX_AUDIO_BYTES}`;
        batch.oversized = new HaipError("TOO_LARGE", `${unsequencedFrame.type} has ${sizes}; ${limits}`);
      }
      let settled = false;
      const settle = (error?: HaipError) => {
        if (settled) return;
        settled = true;
        this.#remove(frame, payloadBytes + audioBytes);
        const failure = unsequencedFrame.isOptional ? undefined : error;
        if (--unsettledCount === 0 || failure) finish(failure);
      };
      const frame = {
        ...unsequencedFrame,
        payload: JSON.parse(json) as Payload,
        audio,
        id: newId(),
        isSequenced: false,
        settle,
      };
      batch.frames.push(frame);
      batch.bytes += payloadBytes + audioBytes;
    }
    return batch;
  }

  #remove(frame: OutgoingFrame, bytes: number): void {
    this.pending.delete(frame);
    this.#bytes -= bytes;
    if (!this.#hasCapacity) return;
    this.#capacityAvailable?.resolve();
    this.#capacityAvailable = undefined;
  }
}

interface Batch {
  frames: OutgoingFrame[];
  bytes: number;
  oversized: HaipError | undefined;
  finish(error?: HaipError): void;
}
