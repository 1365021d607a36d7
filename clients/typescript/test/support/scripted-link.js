import { Link } from "../../dist/link/link.js";
import { FrameReader } from "../../dist/wire/reader.js";

/** A link on a virtual clock that records all of its output. */
export class ScriptedLink {
  now = 0;
  /** Envelopes sent, and frames delivered, since the last `takeOutput`. */
  #sent = [];
  #delivered = [];
  #sends = 0;
  highestAck = 0;
  reported = [];
  failure;
  link = new Link("session", {
    getTimestamp: () => this.now,
    transmit: ({ text }) => {
      const envelope = JSON.parse(text);
      this.highestAck = Math.max(this.highestAck, Number(envelope.ack));
      this.#sent.push(envelope);
    },
    onHandshake() {},
    deliver: (frame) => frame.type !== "HAI" && this.#delivered.push(frame),
    reportError: (error) => this.reported.push(error.code),
    onFailure: (error) => (this.failure = error.code),
  });

  open() {
    this.link.open(this.now);
  }

  /** Returns the frame, whose `outcome` becomes "stored" or an error code. */
  send({ audio_base64, run_id, ...unsequencedFrame }) {
    const frame = { ...unsequencedFrame, id: `out-${++this.#sends}`, runId: run_id, audio: decode(audio_base64) };
    frame.settle = (error) => (frame.outcome ??= error?.code ?? "stored");
    this.link.send(frame, this.now);
    return frame;
  }

  receive({ audio_base64, ...fields }) {
    const audio = decode(audio_base64);
    const defaults = { id: `in-${fields.seq}`, session: "session", ts: "0", channel: "SYSTEM", payload: {} };
    const reader = new FrameReader();
    const frame = reader.read(JSON.stringify({ ...defaults, bin_len: audio?.length, ...fields }));
    this.link.receive(frame ?? reader.read(audio), this.now);
  }

  advanceTime(ms) {
    const end = this.now + ms;
    while (this.link.deadline <= end) this.link.handleTimeout((this.now = Math.max(this.now, this.link.deadline)));
    this.now = end;
  }

  takeOutput() {
    return { sent: this.#sent.splice(0), delivered: this.#delivered.splice(0) };
  }
}

function decode(base64) {
  return base64 && new Uint8Array(Buffer.from(base64, "base64"));
}
