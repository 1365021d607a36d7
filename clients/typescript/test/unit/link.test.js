// Link behavior that the shared vectors do not specify.
import assert from "node:assert/strict";
import { test } from "node:test";
import { ScriptedLink } from "../support/scripted-link.js";

const buildHello = (seq, last_rx_seq) => ({
  seq,
  type: "HAI",
  payload: { capabilities: { binary_frames: true }, last_rx_seq },
});
const buildPart = (text, message_id = "m") => ({
  channel: "USER",
  type: "MESSAGE_PART",
  payload: { message_id, text },
});
const takeSentTypes = (peer) => peer.takeOutput().sent.map(({ type }) => type);

function createConnectedLink() {
  const peer = new ScriptedLink();
  peer.open();
  peer.receive(buildHello(1));
  peer.takeOutput();
  return peer;
}

test("a send settles on ack, not before", () => {
  const peer = createConnectedLink();
  const frames = [peer.send(buildPart("a")), peer.send(buildPart("b"))];
  peer.receive({ seq: 2, type: "PONG", ack: "2" });
  assert.deepEqual([frames[0].outcome, frames[1].outcome], ["stored", undefined]);
});

test("an ack that overtakes a rejection does not report the frame as stored", () => {
  const peer = createConnectedLink();
  const frame = peer.send(buildPart("a"));
  peer.receive({ seq: 3, type: "PONG", ack: "2" });
  peer.receive({ seq: 2, type: "ERROR", payload: { code: "LIMIT_EXCEEDED", detail: { related_id: frame.id } } });
  assert.equal(frame.outcome, "LIMIT_EXCEEDED");
});

test("a frame rejected for lack of credit stays pending for the resume", () => {
  const peer = createConnectedLink();
  const frame = peer.send(buildPart("a"));
  peer.receive({ seq: 2, type: "ERROR", payload: { code: "FLOW_CONTROL_VIOLATION", related_id: frame.id } });
  assert.deepEqual([frame.outcome, peer.reported], [undefined, ["FLOW_CONTROL_VIOLATION"]]);
});

test("fewer than 900 frames are unacknowledged", () => {
  const peer = createConnectedLink();
  for (let index = 0; index < 1500; index++) peer.send(buildPart("a"));
  assert.equal(peer.takeOutput().sent.at(-1).seq, "899");
  peer.receive({ seq: 2, type: "PONG", ack: "100" });
  assert.equal(peer.takeOutput().sent.at(-1).seq, "999");
});

test("credit is returned in UTF-8 bytes", () => {
  const peer = createConnectedLink();
  const frame = { id: "i", session: "s", seq: 2, ts: "0", ...buildPart("é".repeat(600_000)) };
  peer.receive(frame);
  const add_bytes = Buffer.byteLength(JSON.stringify(frame));
  assert.deepEqual(peer.takeOutput().sent[0].payload, { channel: "USER", add_messages: 1, add_bytes });
});

test("a run's frames wait for its start, and its terminal frame waits for them", () => {
  const peer = createConnectedLink();
  const receiveFlowControl = (seq, type, channel) => peer.receive({ seq, type, payload: { channel } });
  receiveFlowControl(2, "PAUSE_CHANNEL", "SYSTEM");
  peer.send({ channel: "SYSTEM", type: "RUN_STARTED", payload: {}, run_id: "r" });
  peer.send({ ...buildPart("a"), run_id: "r" });
  peer.send({ channel: "SYSTEM", type: "RUN_FINISHED", payload: {}, run_id: "r" });
  assert.deepEqual(takeSentTypes(peer), []);
  receiveFlowControl(3, "PAUSE_CHANNEL", "USER");
  receiveFlowControl(4, "RESUME_CHANNEL", "SYSTEM");
  assert.deepEqual(takeSentTypes(peer), ["RUN_STARTED"]);
  receiveFlowControl(5, "RESUME_CHANNEL", "USER");
  assert.deepEqual(takeSentTypes(peer), ["MESSAGE_PART", "RUN_FINISHED"]);
});

test("a pause is probed until acknowledged, and resent on a new socket", () => {
  const peer = createConnectedLink();
  peer.link.setPaused("AGENT", true, 0);
  peer.advanceTime(1000);
  peer.open();
  assert.deepEqual(takeSentTypes(peer), ["PAUSE_CHANNEL", "PING", "HAI", "PAUSE_CHANNEL"]);
});

test("after 1009 the oversized frame and the rest of its message become PINGs", () => {
  const peer = createConnectedLink();
  const frames = [
    peer.send(buildPart("x".repeat(5000))),
    peer.send(buildPart("tail")),
    peer.send(buildPart("other", "n")),
  ];
  peer.link.disconnect();
  peer.link.markLargestOversized();
  peer.open();
  peer.takeOutput();
  peer.receive(buildHello(2, "1"));
  assert.deepEqual(
    peer.takeOutput().sent.map(({ seq, type }) => `${seq} ${type}`),
    ["2 PING", "3 PING", "4 MESSAGE_PART"],
  );
  assert.deepEqual(
    frames.map(({ outcome }) => outcome),
    ["TOO_LARGE", "TOO_LARGE", undefined],
  );
});

test("after 1009 a received frame is not discarded, and the next largest is marked oversized", () => {
  const peer = createConnectedLink();
  const frames = [peer.send(buildPart("x".repeat(5000))), peer.send(buildPart("tail"))];
  const outcomes = [2, 3].map((seq) => {
    peer.link.disconnect();
    peer.link.markLargestOversized();
    peer.open();
    peer.receive(buildHello(seq, "2"));
    return frames.map(({ outcome }) => outcome);
  });
  assert.deepEqual(outcomes, [
    [undefined, undefined],
    [undefined, "TOO_LARGE"],
  ]);
  assert.equal(peer.send({ ...buildPart(), type: "MESSAGE_END" }).outcome, "TOO_LARGE");
});

test("the ack on a retransmitted frame does not hide a later rejection", () => {
  const peer = createConnectedLink();
  const frame = peer.send(buildPart("a"));
  peer.open();
  peer.receive({ ...buildHello(4, "2"), ack: "2" });
  peer.receive({ seq: 2, type: "PONG", ack: "2" });
  peer.receive({ seq: 3, type: "ERROR", ack: "2", payload: { code: "LIMIT_EXCEEDED", related_id: frame.id } });
  assert.equal(frame.outcome, "LIMIT_EXCEEDED");
});

for (const [name, sockets, delivered] of [
  ["replaces a lost retransmission", [6], [2, 3, 4]],
  ["is not used if its seq may have been reused", [3], [2]],
  ["is not used after a socket that received no HAI", [undefined, 6], [2]],
]) {
  test(`a frame that was buffered at a disconnect ${name}`, () => {
    const peer = createConnectedLink();
    peer.receive({ seq: 3, ...buildPart("a") });
    for (const seq of sockets) {
      peer.open();
      if (seq) peer.receive(buildHello(seq, "1"));
    }
    for (const seq of [sockets[0] === 3 ? 5 : 4, 2]) peer.receive({ seq, ...buildPart("a") });
    assert.deepEqual(
      peer.takeOutput().delivered.map(({ seq }) => seq),
      delivered,
    );
  });
}

test("a last_rx_seq below the acknowledged seq fails the session", () => {
  const peer = createConnectedLink();
  peer.send(buildPart("a"));
  peer.receive({ seq: 2, type: "PONG", ack: "2" });
  peer.open();
  peer.receive(buildHello(3, "1"));
  assert.equal(peer.failure, "RESUME_FAILED");
});

test("REPLAY_TOO_OLD is fatal only when a gap depends on it", () => {
  const peer = createConnectedLink();
  const receiveTooOld = (seq) => peer.receive({ seq, type: "ERROR", payload: { code: "REPLAY_TOO_OLD" } });
  receiveTooOld(2);
  assert.deepEqual([peer.failure, peer.reported], [undefined, ["REPLAY_TOO_OLD"]]);
  peer.receive({ seq: 30, type: "PONG" });
  receiveTooOld(31);
  assert.equal(peer.failure, "REPLAY_TOO_OLD");
});

test("a later gap is requested once more than 10 frames have followed it", () => {
  const peer = createConnectedLink();
  for (const seq of [3, 5, 9, 11, 12, 19]) peer.receive({ seq, ...buildPart("a") });
  assert.deepEqual(
    peer.takeOutput().sent.map(({ payload }) => payload),
    [
      { from_seq: "2", to_seq: "2" },
      { from_seq: "4", to_seq: "4" },
      { from_seq: "6", to_seq: "8" },
    ],
  );
});

test("frames beyond the reorder buffer limit are dropped and requested again", () => {
  const peer = createConnectedLink();
  for (let seq = 3; seq <= 9000; seq++) peer.receive({ seq, ...buildPart("a") });
  peer.receive({ seq: 2, ...buildPart("a") });
  const { sent, delivered } = peer.takeOutput();
  assert.equal(delivered.at(-1).seq, 8194);
  assert.deepEqual(sent.at(-1).payload, { from_seq: "8195", to_seq: "9000" });
});

test("audio is sent as base64 to a peer that did not offer binary", () => {
  const peer = new ScriptedLink();
  peer.open();
  peer.receive({ seq: 1, type: "HAI" });
  peer.send({ channel: "AUDIO_IN", type: "AUDIO_CHUNK", payload: { mime: "audio/wav" }, audio_base64: "AP+A" });
  const { payload, bin_len } = peer.takeOutput().sent.at(-1);
  assert.deepEqual([payload.data, bin_len], ["AP+A", undefined]);
});

test("a slow resend is requested once, and again only after a later frame shows that it was lost", () => {
  const peer = createConnectedLink();
  peer.open();
  peer.receive(buildHello(3, "1"));
  peer.takeOutput();
  peer.advanceTime(3000);
  assert.deepEqual(takeSentTypes(peer), ["REPLAY_REQUEST", "PING", "PING"]);
  peer.receive({ seq: 4, type: "PONG" });
  peer.advanceTime(1000);
  assert.deepEqual(takeSentTypes(peer), ["REPLAY_REQUEST"]);
});
