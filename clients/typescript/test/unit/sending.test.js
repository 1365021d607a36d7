import assert from "node:assert/strict";
import { test } from "node:test";
import { FakeGateway } from "../support/fake-gateway.js";

test("long text is split under the frame limit, never inside a character", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  gateway.socket.completeHandshake();
  const text = `x${"😀".repeat(100_000)}${"\u0001".repeat(400_000)}`;
  client.send(text);
  const parts = gateway.socket.data.map(({ payload }) => payload.text ?? "");
  assert.equal(parts.join(""), text);
  assert.ok(
    parts.every((buildPart) => buildPart.isWellFormed() && Buffer.byteLength(JSON.stringify(buildPart)) < 100 << 10),
  );
});

test("a full queue rejects an entire message, and has capacity again after the ack", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ maxQueuedFrames: 5 });
  const errors = [];
  client.on("error", ({ code }) => errors.push(code));
  const first = client.send("one");
  await assert.rejects(client.send("two"), { code: "QUEUE_FULL" });
  const capacity = client.room();
  gateway.socket.completeHandshake();
  gateway.socket.ackAll();
  await Promise.all([first, capacity]);
  assert.deepEqual([gateway.socket.data.length, errors], [3, ["QUEUE_FULL"]]);
});

test("a message that has lost a part can never be ended", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ maxQueuedBytes: 1000 });
  gateway.socket.completeHandshake();
  const writer = client.startMessage();
  writer.write("fits");
  writer.write("x".repeat(2000));
  await assert.rejects(writer.end("tail"), { code: "QUEUE_FULL" });
  assert.deepEqual(
    gateway.socket.data.map(({ type }) => type),
    ["MESSAGE_START", "MESSAGE_PART"],
  );
});

test("frames over the gateway's size limits are rejected locally", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  gateway.socket.completeHandshake();
  await assert.rejects(client.sendAudio(new Uint8Array((4 << 20) + 1), { mime: "audio/wav" }), { code: "TOO_LARGE" });
  await assert.rejects(client.finishTool({ callId: "c" }, "é".repeat(600_000)), { code: "TOO_LARGE" });
  assert.deepEqual(gateway.socket.data, []);
});

test("a buffer may be reused while its frame is queued", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  const bytes = Buffer.from("first");
  client.sendAudio(bytes, { mime: "audio/wav" });
  bytes.write("later");
  gateway.socket.completeHandshake({ binary_frames: false });
  assert.equal(atob(gateway.socket.data[0].payload.data), "first");
});

test("a rejected prompt fails its answer and does not leave the run open", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  const { socket } = gateway;
  socket.completeHandshake();
  const answer = client.ask("hello");
  socket.sendFrame("ERROR", { code: "LIMIT_EXCEEDED", message: "too long", related_id: socket.data[2].id });
  await assert.rejects(answer.text(), { code: "LIMIT_EXCEEDED" });
  assert.deepEqual([socket.data.at(-1).type, client.openRuns], ["RUN_CANCEL", []]);
});

test("a surrogate pair that is split across parts is delivered in one event", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  const texts = [];
  client.on("event", (event) => event.type === "text" && texts.push(event.text));
  gateway.socket.completeHandshake();
  gateway.socket.sendFrame("MESSAGE_START", { message_id: "m", text: "a\ud83d" });
  gateway.socket.sendFrame("MESSAGE_PART", { message_id: "m", text: "\ude00b" });
  assert.deepEqual(texts, ["a", "😀b"]);
});
