import type { Frame } from "haip-gateway-client";
import type { FrameDirection } from "./socket-interceptor.js";

export interface TraceEntry {
  frame: Frame;
  outgoing: boolean;
  label: FrameDirection | "buffered" | "replayed";
}

/** Classifies each frame on the wire, and counts gaps, replays and resumes. */
export class Trace {
  gaps = 0;
  replayed = 0;
  resumes = 0;
  #session = "";
  #highest = { sent: 0, onWire: 0, arrived: 0 };

  /** `inOrderSeq` is the client's last in-order `seq` before `frame`. */
  record(frame: Frame, direction: FrameDirection, inOrderSeq: number): TraceEntry {
    const { seq, type } = frame;
    const outgoing = direction === "out";
    if (outgoing && frame.session !== this.#session) {
      this.#session = frame.session;
      this.#highest = { sent: 0, onWire: 0, arrived: 0 };
    }
    const highest = this.#highest;
    const side = outgoing ? "sent" : "onWire";
    const isReplay = seq <= highest[side];
    highest[side] = Math.max(highest[side], seq);
    if (direction === "lost") return { frame, outgoing, label: "lost" };
    if (!outgoing) {
      if (seq > highest.arrived + 1) this.gaps++;
      if (type === "HAI" && !isReplay && seq > 1) this.resumes++;
      highest.arrived = Math.max(highest.arrived, seq);
    }
    if (isReplay) this.replayed++;
    const isBuffered = !outgoing && seq > inOrderSeq + 1;
    return { frame, outgoing, label: isReplay ? "replayed" : isBuffered ? "buffered" : direction };
  }
}
