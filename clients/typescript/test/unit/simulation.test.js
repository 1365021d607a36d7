// Two links on a simulated network with a virtual clock.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Link } from "../../dist/link/link.js";
import { FrameReader } from "../../dist/wire/reader.js";
import { createSeededRandom } from "../support/random.js";

const CHANNELS = ["USER", "AUDIO_IN"];

class Simulation {
  now = 0;
  inFlight = [];
  deliveredCount = 0;

  constructor(seed, faults) {
    this.random = createSeededRandom(seed);
    this.faults = faults;
    this.endpoints = [0, 1].map((side) => this.#createEndpoint(side));
    this.#connect();
  }

  #createEndpoint(side) {
    const peer = { received: { USER: [], AUDIO_IN: [] }, sent: { USER: [], AUDIO_IN: [] }, stored: 0 };
    peer.link = new Link("session", {
      getTimestamp: () => this.now,
      transmit: (encodedFrame) => this.#transmit(encodedFrame, 1 - side),
      onHandshake() {},
      deliver: ({ channel, payload, audio }) =>
        peer.received[channel]?.push(audio ? Buffer.from(audio).toString() : payload.text),
      reportError: assert.fail,
      onFailure: assert.fail,
    });
    return peer;
  }

  #connect() {
    this.inFlight = [];
    this.opening = true;
    for (const { link } of this.endpoints) link.open(this.now);
    this.opening = false;
  }

  #transmit(encodedFrame, to) {
    const injectsFault = (probability) =>
      !(this.opening && encodedFrame.text.includes('"HAI"')) && this.random() < probability;
    const { rate } = this.faults;
    for (let copies = injectsFault(rate) ? 0 : injectsFault(rate) ? 2 : 1; copies > 0; copies--) {
      const at = this.now + 5 + (injectsFault(rate) ? this.random() * 50 : 0);
      this.inFlight.splice(this.inFlight.findLastIndex((other) => other.at <= at) + 1, 0, { at, to, encodedFrame });
    }
  }

  send(peer, text) {
    const channel = CHANNELS[Math.floor(this.random() * 2)];
    const content =
      channel === "USER"
        ? { type: "MESSAGE_PART", payload: { text } }
        : { type: "AUDIO_CHUNK", payload: {}, audio: new Uint8Array(Buffer.from(text)) };
    peer.sent[channel].push(text);
    peer.link.send({ id: text, channel, ...content, settle: () => peer.stored++ }, this.now);
  }

  /** Runs until `endTime`. Returns true if no event is pending. */
  run(endTime) {
    for (;;) {
      const next = Math.min(this.inFlight[0]?.at ?? Infinity, ...this.endpoints.map(({ link }) => link.deadline));
      this.now = Math.max(this.now, Math.min(next, endTime));
      if (next > endTime) return next === Infinity;
      if (this.inFlight[0]?.at === next) this.#deliver(this.inFlight.shift());
      else for (const { link } of this.endpoints) link.handleTimeout(this.now);
    }
  }

  #deliver({ to, encodedFrame }) {
    const reader = new FrameReader();
    this.endpoints[to].link.receive(reader.read(encodedFrame.text) ?? reader.read(encodedFrame.binary), this.now);
    if (++this.deliveredCount % this.faults.disconnectInterval === 0) this.#connect();
  }
}

function runExchange(seed, frames, faults) {
  const simulation = new Simulation(seed, faults);
  const { endpoints, random } = simulation;
  for (let index = 0; index < frames; index++) {
    for (const peer of endpoints) {
      simulation.send(peer, `frame ${index}`);
      if (random() < 0.02) peer.link.setPaused(CHANNELS[index % 2], random() < 0.5, simulation.now);
    }
    simulation.run(simulation.now + random() * faults.sendIntervalMs);
  }
  for (const { link } of endpoints) for (const channel of CHANNELS) link.setPaused(channel, false, simulation.now);
  assert.ok(simulation.run(simulation.now + 3_600_000), `seed ${seed} never became idle`);
  for (const [side, peer] of endpoints.entries()) {
    assert.deepEqual(endpoints[1 - side].received, peer.sent, `seed ${seed}`);
    assert.equal(peer.stored, frames, `seed ${seed}`);
  }
  return simulation.deliveredCount;
}

test("300 seeds of loss, duplication, reordering, pauses and disconnects deliver each frame once, in order", () => {
  for (let seed = 0; seed < 300; seed++) {
    runExchange(seed, 60, {
      rate: (seed % 4) / 10,
      disconnectInterval: 150 + seed,
      sendIntervalMs: seed % 3 ? 20 : 900,
    });
  }
});

test("10,000 frames each way survive 5% loss, duplication and reordering, with disconnects", () => {
  runExchange(1, 10_000, { rate: 0.05, disconnectInterval: 3000, sendIntervalMs: 1 });
});

test("disconnects about one window apart do not prevent progress", () => {
  for (const disconnectInterval of [300, 1000]) {
    const deliveredCount = runExchange(1, 10_000, { rate: 0.05, disconnectInterval, sendIntervalMs: 0 });
    assert.ok(
      deliveredCount <= 4 * 20_000,
      `${deliveredCount} frames were delivered, with disconnectInterval ${disconnectInterval}`,
    );
  }
});

test("a lost last frame is recovered within 2 s", () => {
  const simulation = new Simulation(1, { rate: 0 });
  const [sender, receiver] = simulation.endpoints;
  simulation.run(100);
  simulation.send(sender, "last");
  simulation.inFlight = [];
  simulation.run(2100);
  assert.deepEqual(Object.values(receiver.received).flat(), ["last"]);
});
