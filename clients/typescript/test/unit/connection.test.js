import assert from "node:assert/strict";
import { test } from "node:test";
import { connect } from "haip-gateway-client";
import { HaipChatTransport } from "haip-gateway-client/ai";
import { FakeGateway } from "../support/fake-gateway.js";

const createExpiringToken = (seconds) =>
  `head.${Buffer.from(JSON.stringify({ exp: Date.now() / 1000 + seconds })).toString("base64url")}.signature`;

test("the token is sent as a subprotocol, and the URL keeps its path prefix", async (t) => {
  const gateway = new FakeGateway(t);
  await gateway.connect({ url: "https://example.test/chat/", token: "a.b.c\n", conversation: "a&b" });
  assert.equal(gateway.socket.url.href, "wss://example.test/chat/haip/websocket?conversation=a%26b");
  assert.deepEqual(gateway.socket.protocols, ["haip", "token.a.b.c"]);
});

test("an invalid url throws synchronously", () => {
  assert.throws(() => connect({ url: "localhost:8080", token: "a.b.c" }), /url must start with/);
});

test("retries back off with jitter up to maxBackoffMs, and wake skips the delay", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ maxBackoffMs: 1000 });
  const random = t.mock.method(Math, "random");
  for (const [randomValue, wait] of [
    [1, 250],
    [1, 500],
    [1, 1000],
    [1, 1000],
    [0, 250],
  ]) {
    random.mock.mockImplementation(() => randomValue);
    const failed = gateway.socket;
    failed.events.close(1006, "");
    await gateway.advanceTime(wait - 1);
    assert.equal(gateway.socket, failed);
    await gateway.advanceTime(1);
    assert.notEqual(gateway.socket, failed);
  }
  gateway.socket.events.close(1006, "");
  client.wake();
  await gateway.advanceTime(0);
  assert.equal(gateway.sockets.length, 7);
});

for (const [code, reason, expected] of [
  [4001, "", "TAKEN_OVER"],
  [4002, "", "TOKEN_EXPIRED"],
  [1008, "bad signature", "UNAUTHORIZED"],
  [1008, "LIMIT_EXCEEDED", "LIMIT_EXCEEDED"],
]) {
  test(`close ${code} ${reason} stops the client with ${expected}`, async (t) => {
    const gateway = new FakeGateway(t);
    const client = await gateway.connect();
    const answer = client.ask("hello");
    gateway.socket.events.close(code, reason);
    await gateway.advanceTime(11_000);
    assert.deepEqual([client.state.status, client.state.reason.code, gateway.sockets.length], ["closed", expected, 1]);
    for (const promise of [client.ready, answer.stored, answer.text(), client.send("later")]) {
      await assert.rejects(promise, { code: expected });
    }
  });
}

for (const [code, reason] of [
  [1012, ""],
  [1013, ""],
  [1008, "SEQ_VIOLATION"],
  [1008, "FLOW_CONTROL_VIOLATION"],
]) {
  test(`close ${code} ${reason} is followed by a resume`, async (t) => {
    const gateway = new FakeGateway(t);
    await gateway.connect();
    gateway.socket.completeHandshake();
    gateway.socket.events.close(code, reason);
    await gateway.advanceTime(250);
    gateway.socket.completeHandshake();
    const [first, second] = gateway.sockets.map(({ sent }) => sent[0]);
    assert.deepEqual([second.session, second.payload.last_rx_seq], [first.session, "1"]);
  });
}

test("an idle socket is pinged, and replaced only if the ping times out", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ idleMs: 1000, timeoutMs: 500 });
  const { socket } = gateway;
  socket.completeHandshake();
  await gateway.advanceTime(1000);
  assert.equal(socket.sent.at(-1).type, "PING");
  socket.sendFrame("PONG");
  await gateway.advanceTime(1950);
  assert.equal(client.state.status, "online");
  await gateway.advanceTime(50);
  assert.deepEqual([client.state.status, socket.closed], ["reconnecting", true]);
});

test("a slow upload that is progressing does not time out", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ idleMs: 1000, timeoutMs: 500 });
  gateway.socket.completeHandshake();
  for (let left = 10; left > 0; left--) {
    gateway.socket.bufferedBytes = left;
    await gateway.advanceTime(500);
  }
  assert.equal(client.state.status, "online");
});

test("a handshake times out after timeoutMs", async (t) => {
  const gateway = new FakeGateway(t);
  await gateway.connect({ timeoutMs: 500 });
  gateway.socket.events.open();
  await gateway.advanceTime(750);
  assert.deepEqual(
    gateway.sockets.map(({ closed }) => closed),
    [true, false],
  );
});

test("the token is renewed before it expires", async (t) => {
  const gateway = new FakeGateway(t);
  await gateway.connect({ token: () => createExpiringToken(8) });
  gateway.socket.completeHandshake();
  await gateway.advanceTime(7000);
  assert.equal(gateway.sockets.length, 2);
  assert.notEqual(gateway.sockets[0].protocols[1], gateway.sockets[1].protocols[1]);
});

test("a token function that fails is retried", async (t) => {
  const gateway = new FakeGateway(t);
  let calls = 0;
  const client = await gateway.connect({ token: async () => (calls++ ? "a.b.c" : assert.fail("offline")) });
  assert.equal(client.state.reason.code, "TOKEN_UNAVAILABLE");
  await gateway.advanceTime(250);
  gateway.socket.completeHandshake();
  assert.equal(client.state.status, "online");
});

test("malformed messages do not affect other frames", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  const events = [];
  client.on("event", ({ type }) => events.push(type));
  gateway.socket.completeHandshake();
  const orphan = JSON.stringify({ seq: "2", type: "AUDIO_CHUNK", bin_len: 3 });
  for (const message of ["{not json", "null", "[]", new Uint8Array(3), orphan, new Uint8Array(2), orphan]) {
    gateway.socket.events.message(message);
  }
  gateway.socket.sendFrame("SOMETHING_NEW");
  gateway.socket.sendFrame("RUN_STARTED", null, { run_id: "r" });
  assert.deepEqual(events, ["run-start"]);
});

test("an unclosed transport keeps its socket only while a run is open", async (t) => {
  const gateway = new FakeGateway(t);
  const loaded = new HaipChatTransport({ ...gateway.options, idleMs: 1e6 }).loadMessages("chat");
  await gateway.advanceTime(0);
  gateway.socket.completeHandshake();
  assert.deepEqual(await loaded, []);
  gateway.socket.sendFrame("RUN_STARTED", {}, { run_id: "r" });
  await gateway.advanceTime(60_000);
  assert.equal(gateway.socket.closed, false);
  gateway.socket.sendFrame("RUN_FINISHED", {}, { run_id: "r" });
  await gateway.advanceTime(60_000);
  assert.equal(gateway.socket.closed, true);
});

/** Advances time until the current socket closes, and returns the elapsed milliseconds. */
async function measureTimeout(gateway) {
  const { socket } = gateway;
  const startedAt = Date.now();
  while (!socket.closed) await gateway.advanceTime(100);
  return Date.now() - startedAt;
}

test("a download that is progressing keeps the socket open and pinged, until it stalls", async (t) => {
  const gateway = new FakeGateway(t);
  await gateway.connect({ idleMs: 1000, timeoutMs: 500 });
  const { socket } = gateway;
  socket.completeHandshake();
  for (let step = 0; step < 10; step++) {
    socket.events.progress();
    await gateway.advanceTime(500);
  }
  assert.equal(socket.sent.filter(({ type }) => type === "PING").length, 9);
  assert.equal(await measureTimeout(gateway), 500);
});

test("without progress events the timeout grows after each expiry, and timely messages reset it", async (t) => {
  const gateway = new FakeGateway(t);
  await gateway.connect({ idleMs: 1000, timeoutMs: 500 });
  const timeouts = [];
  for (const messageCount of [0, 0, 1, 3]) {
    gateway.socket.completeHandshake();
    for (let index = 0; index < messageCount; index++) {
      gateway.socket.sendFrame("PONG");
      await gateway.advanceTime(1000);
    }
    timeouts.push(await measureTimeout(gateway));
    await gateway.advanceTime(250);
  }
  assert.deepEqual(timeouts, [1500, 3000, 9000, 1500]);
});

test("without WebSocket pings a large upload defers the timeout in proportion to its size", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ idleMs: 1000, timeoutMs: 500 });
  gateway.socket.completeHandshake();
  client.sendAudio(new Uint8Array(80_000), { mime: "audio/wav" });
  assert.equal(await measureTimeout(gateway), 10_500);
});

test("a 404 from a URL that has worked is retried a limited number of times", async (t) => {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect({ maxBackoffMs: 50 });
  gateway.socket.completeHandshake();
  gateway.socket.events.close(1006, "");
  for (let attempt = 0; attempt < 20; attempt++) {
    await gateway.advanceTime(50);
    gateway.socket.events.close(1006, "", 404);
  }
  const { status, reason } = client.state;
  assert.deepEqual([status, reason.code, gateway.sockets.length], ["closed", "UPGRADE_REFUSED", 14]);
});

test("a token that is not valid yet is kept if its replacement becomes valid later", async (t) => {
  const gateway = new FakeGateway(t);
  await gateway.connect({ token: () => `head.${btoa(`{"nbf":${Date.now() + 1e5}}`).replaceAll("=", "")}.signature` });
  gateway.socket.events.close(1008, "the token is not valid yet");
  await gateway.advanceTime(250);
  assert.deepEqual(gateway.sockets[1].protocols, gateway.sockets[0].protocols);
});
