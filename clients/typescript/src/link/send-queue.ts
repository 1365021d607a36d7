import { type Channel, isRunTerminal } from "../wire/frame.js";
import type { OutgoingFrame } from "./outgoing.js";

interface QueuedFrame {
  frame: OutgoingFrame;
  order: number;
}

/**
 * Data frames that have no `seq` yet, in FIFO order. Frames may overtake a blocked channel, unless that would move a
 * frame before its run's start or after its run's terminal frame.
 */
export class SendQueue {
  #channels = new Map<Channel, QueuedFrame[]>();
  #unstartedRuns = new Map<string | undefined, number>();
  #nextOrder = 0;
  #firstOrder = 0;

  push(frame: OutgoingFrame): void {
    const queued = { frame, order: this.#nextOrder++ };
    const queue = this.#channels.get(frame.channel);
    if (queue) queue.push(queued);
    else this.#channels.set(frame.channel, [queued]);
    if (frame.type === "RUN_STARTED" && frame.runId && !this.#unstartedRuns.has(frame.runId)) {
      this.#unstartedRuns.set(frame.runId, queued.order);
    }
  }

  /** Inserts `frames`, in their order, before all queued frames. */
  prepend(frames: OutgoingFrame[]): void {
    for (const frame of frames.toReversed()) {
      const order = --this.#firstOrder;
      const queue = this.#channels.get(frame.channel) ?? [];
      queue.unshift({ frame, order });
      this.#channels.set(frame.channel, queue);
      if (frame.type === "RUN_STARTED" && frame.runId) this.#unstartedRuns.set(frame.runId, order);
    }
  }

  get isEmpty(): boolean {
    return this.#channels.size === 0;
  }

  take(canSend: (channel: Channel) => boolean): OutgoingFrame | undefined {
    let first: QueuedFrame | undefined;
    for (const [channel, [head]] of this.#channels) {
      if (head && head.order < (first?.order ?? Infinity) && canSend(channel) && !this.#isBlockedByRun(head))
        first = head;
    }
    if (!first) return undefined;
    const { frame } = first;
    const queue = this.#channels.get(frame.channel);
    queue?.shift();
    if (!queue?.length) this.#channels.delete(frame.channel);
    if (frame.type === "RUN_STARTED") this.#unstartedRuns.delete(frame.runId);
    return frame;
  }

  remove(matches: (frame: OutgoingFrame) => boolean): OutgoingFrame[] {
    const removed: OutgoingFrame[] = [];
    for (const [channel, queue] of this.#channels) {
      const remaining = queue.filter(({ frame }) => !(matches(frame) && removed.push(frame)));
      if (remaining.length) this.#channels.set(channel, remaining);
      else this.#channels.delete(channel);
    }
    return removed;
  }

  #isBlockedByRun({ frame, order }: QueuedFrame): boolean {
    if (order > (this.#unstartedRuns.get(frame.runId) ?? Infinity)) return true;
    if (!isRunTerminal(frame.type)) return false;
    const precedes = (other: QueuedFrame) => other.order < order && other.frame.runId === frame.runId;
    return [...this.#channels.values()].some((queue) => queue.some(precedes));
  }
}
