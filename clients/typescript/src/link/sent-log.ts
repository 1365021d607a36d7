import { getUtf8Length } from "../wire/bytes.js";
import type { EncodedFrame } from "../wire/writer.js";
import type { OutgoingFrame } from "./outgoing.js";

export interface SentEntry {
  seq: number;
  encodedFrame: EncodedFrame;
  /** Absent for a control frame. */
  frame: OutgoingFrame | undefined;
}

/** All sequenced frames that the peer has not acknowledged. */
export class SentLog {
  acked = 0;
  /** The `last_rx_seq` of the peer's latest `HAI`. Those frames may not be stored yet. */
  peerReceivedSeq = 0;
  #entries: SentEntry[] = [];

  get lastSeq(): number {
    return this.acked + this.#entries.length;
  }

  get unacked(): readonly SentEntry[] {
    return this.#entries;
  }

  /** The largest data frame, relative to its size limit, that the peer is not known to have received. */
  get largest(): { seq: number; size: number } | undefined {
    let largest;
    for (const { seq, encodedFrame, frame } of this.getRange(this.peerReceivedSeq + 1, Infinity)) {
      // The limit for binary is four times that for text.
      const size = frame ? Math.max(getUtf8Length(encodedFrame.text), (encodedFrame.binary?.length ?? 0) / 4) : 0;
      if (size > (largest?.size ?? 0)) largest = { seq, size };
    }
    return largest;
  }

  push(sent: SentEntry): void {
    this.#entries.push(sent);
  }

  /** Both bounds are inclusive. Acknowledged frames are omitted. */
  getRange(from: number, to: number): SentEntry[] {
    return this.#entries.slice(Math.max(0, from - this.acked - 1), Math.max(0, to - this.acked));
  }

  acknowledge(ack: number): void {
    const released = this.#entries.splice(0, ack - this.acked);
    this.acked += released.length;
    for (const { frame } of released) frame?.settle();
  }
}
