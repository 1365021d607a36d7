// The client's handling of history after a lost session, against a scripted gateway.
import assert from "node:assert/strict";
import { test } from "node:test";
import { FakeGateway } from "../support/fake-gateway.js";

const buildStart = (message_id, text) => ["MESSAGE_START", { message_id, text }];
const buildEnd = (message_id) => ["MESSAGE_END", { message_id }];
const asHistory = ({ type, payload, id, run_id, channel }) => [type, payload, { id, run_id, channel }];

async function joinConversation(t, options) {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect(options);
  const log = [];
  client.on("event", (event) => log.push(`${event.history ? "old" : "live"} ${event.text ?? event.type}`));
  client.on("error", ({ code }) => log.push(code));
  gateway.socket.completeHandshake();
  return { gateway, client, log };
}

test("only missed frames are delivered, marked as history", async (t) => {
  const { gateway, log } = await joinConversation(t);
  const buildCall = (id) => ["TOOL_CALL", { call_id: id, tool: "pay" }, { id }];
  for (const frame of [buildStart("a", "one"), buildEnd("a"), buildCall("seen"), buildStart("b", "tw")])
    gateway.socket.sendFrame(...frame);
  log.length = 0;
  await gateway.loseSession([buildCall("seen"), buildStart("b", "two thr"), buildCall("missed")]);
  gateway.socket.sendFrame("MESSAGE_PART", { message_id: "b", text: "ee" });
  assert.deepEqual(log, ["old o thr", "old tool-call", "live ee"]);
  assert.equal(gateway.socket.url.search, "?conversation=name&history=after%3Aa");
});

test("a prompt that was stored but not acknowledged is not resent", async (t) => {
  const { gateway, client, log } = await joinConversation(t);
  const answer = client.ask("hello");
  await gateway.loseSession(gateway.socket.data.map(asHistory));
  await answer.stored;
  assert.deepEqual([gateway.socket.data, log, answer.ended], [[], [], false]);
});

test("history is requested from before an unacknowledged message, even if its answer has arrived", async (t) => {
  const { gateway, client } = await joinConversation(t);
  for (const frame of [buildStart("a", "one"), buildEnd("a")]) gateway.socket.sendFrame(...frame);
  client.send("hello");
  for (const frame of [buildStart("b", "answer"), buildEnd("b")]) gateway.socket.sendFrame(...frame);
  await gateway.loseSession([]);
  assert.equal(gateway.socket.url.searchParams.get("history"), "after:a");
});

test("a partially sent message restarts with a new id at the same queue position", async (t) => {
  const { gateway, client } = await joinConversation(t);
  const writer = client.startMessage();
  const firstId = writer.id;
  writer.write("one ");
  gateway.socket.ackAll();
  const promises = [writer.end("two"), client.send("next")];
  await gateway.loseSession([[...buildStart(firstId, "one "), { channel: "USER" }]]);
  const { data } = gateway.socket;
  assert.deepEqual(
    data.map(({ type, payload }) => payload.text ?? type),
    ["MESSAGE_START", "one two", "MESSAGE_END", "MESSAGE_START", "next", "MESSAGE_END"],
  );
  assert.notEqual(data[0].payload.message_id, firstId);
  gateway.socket.ackAll();
  await Promise.all(promises);
});

test("unacknowledged audio is rejected, and unsent audio is sent", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  gateway.socket.completeHandshake({ flow_control: { initial_credit_messages: 1, initial_credit_bytes: 100 } });
  const [unacknowledged] = [1, 2].map((length) => client.sendAudio(new Uint8Array(length), { mime: "audio/opus" }));
  await gateway.loseSession([]);
  await assert.rejects(unacknowledged, { code: "SESSION_LOST" });
  assert.deepEqual(
    gateway.socket.data.map(({ bin_len }) => bin_len),
    [2],
  );
});

test("an answer whose conversation was replaced fails with HISTORY_LOST", async (t) => {
  const { gateway, client, log } = await joinConversation(t);
  const answer = client.ask("hello");
  gateway.socket.ackAll();
  await gateway.loseSession([], { conversation: { id: "another", name: "name" } });
  await assert.rejects(answer.text(), { code: "HISTORY_LOST" });
  assert.deepEqual(log, ["HISTORY_LOST"]);
});

test("if the history anchor was trimmed, the client reports HISTORY_LOST and requests compact history", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ history: "after:gone" });
  const errors = [];
  client.on("error", ({ code }) => errors.push(code));
  gateway.socket.events.open();
  gateway.socket.sendFrame("ERROR", { code: "RESUME_FAILED", message: "trimmed" });
  await gateway.advanceTime(250);
  assert.deepEqual([errors, gateway.socket.url.searchParams.get("history")], [["HISTORY_LOST"], "compact"]);
});

test("pauses outlive the session, and text channels are paused only after its history", async (t) => {
  const { gateway, client } = await joinConversation(t);
  const getPausedChannels = () =>
    gateway.socket.sent.flatMap(({ type, payload }) => (type === "PAUSE_CHANNEL" ? payload.channel : []));
  client.pause("AGENT");
  client.pause("AUDIO_OUT");
  await gateway.loseSession([buildStart("a", "one")], { history_frames: 2 });
  assert.deepEqual(getPausedChannels(), ["AUDIO_OUT"]);
  gateway.socket.sendFrame(...buildEnd("a"));
  assert.deepEqual(getPausedChannels(), ["AUDIO_OUT", "AGENT"]);
});
