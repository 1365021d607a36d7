import { setImmediate as flushTasks } from "node:timers/promises";
import { connect } from "haip-gateway-client";

/** Scripted sockets, on mocked timers. */
export class FakeGateway {
  sockets = [];

  constructor(t) {
    this.t = t;
    t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
    t.mock.method(performance, "now", () => Date.now());
  }

  /** The latest socket. */
  get socket() {
    return this.sockets.at(-1);
  }

  get options() {
    const dial = (...parts) => this.sockets[this.sockets.push(new FakeSocket(...parts)) - 1];
    return { url: "ws://gateway.test", token: "a.b.c", dial };
  }

  async connect(options) {
    const client = connect({ ...this.options, ...options });
    this.t.after(() => client.close());
    await this.advanceTime(0);
    return client;
  }

  async advanceTime(ms) {
    await flushTasks();
    for (let remainingMs = ms; remainingMs > 0; remainingMs -= 50) {
      this.t.mock.timers.tick(Math.min(remainingMs, 50));
      await flushTasks();
    }
  }

  /** Rejects the client's resume, and completes the next session's handshake with `history`. */
  async loseSession(history, capabilities) {
    this.socket.events.close(1006, "");
    await this.advanceTime(250);
    this.socket.events.open();
    this.socket.sendFrame("ERROR", { code: "RESUME_FAILED", message: "unknown session" });
    await this.advanceTime(0);
    this.socket.completeHandshake({ history_frames: history.length, ...capabilities });
    for (const frame of history) this.socket.sendFrame(...frame);
    await this.advanceTime(0);
  }
}

class FakeSocket {
  sent = [];
  closed = false;
  bufferedBytes = 0;
  #seq = 0;

  constructor(url, protocols, events) {
    Object.assign(this, { url: new URL(url), protocols, events });
  }

  send(data) {
    if (typeof data === "string") this.sent.push(JSON.parse(data));
  }

  buffered() {
    return this.bufferedBytes;
  }

  close() {
    this.closed = true;
  }

  /** The data frames that the client has sent. */
  get data() {
    return this.sent.filter(({ type }) => /^(MESSAGE_|AUDIO_|RUN_|TOOL_|EVENT)/.test(type));
  }

  completeHandshake(capabilities) {
    this.events.open();
    this.#seq = Number(this.sent[0].payload.last_rx_seq ?? 0);
    const conversation = { id: "id", name: "name" };
    this.sendFrame("HAI", { capabilities: { binary_frames: true, conversation, ...capabilities } });
  }

  sendFrame(type, payload = {}, extraFields = {}) {
    const seq = String(++this.#seq);
    this.events.message(JSON.stringify({ id: `in-${seq}`, seq, channel: "AGENT", type, payload, ...extraFields }));
  }

  ackAll() {
    this.sendFrame("PONG", {}, { ack: this.sent.at(-1).seq });
  }
}
