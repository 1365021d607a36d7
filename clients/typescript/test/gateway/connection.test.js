import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { connect } from "haip-gateway-client";
import { Gateway, getEvents, getText, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { startStatusServer, startThrottledProxy } from "../support/proxy.js";
import { waitUntil } from "../support/wait-until.js";

describe("a slow link", { concurrency: true }, () => {
  // Each transfer takes at least 4 s, which is more than twice idleMs + timeoutMs.
  const timeouts = { idleMs: 300, timeoutMs: 1500 };

  test("downloads a large history frame on one socket", async (t) => {
    const gateway = await Gateway.start(t);
    const text = "x".repeat(900_000);
    await (await gateway.connectPair()).client.send(text);
    const proxy = await startThrottledProxy(gateway, { downloadRate: 220_000 });
    const client = gateway.createClient({ url: proxy.url, ...timeouts });
    await client.ready;
    assert.deepEqual([getText(client, "user") === text, proxy.connectionCount], [true, 1]);
  });

  test("uploads a large frame on one socket", async (t) => {
    const gateway = await Gateway.start(t);
    const proxy = await startThrottledProxy(gateway, { uploadRate: 220_000 });
    const { client, agent } = await gateway.connectPair({ url: proxy.url, ...timeouts });
    const result = "é😀".repeat(150_000);
    await client.finishTool({ callId: "call" }, result);
    const done = await waitUntil(() => getEvents(agent, "tool-done")[0]);
    assert.deepEqual([done.result === result, proxy.connectionCount], [true, 1]);
  });

  test("completes an interrupted upload that outlasts the gateway's gap timeout, once and in order", async (t) => {
    const gateway = await Gateway.start(t);
    const proxy = await startThrottledProxy(gateway, { uploadRate: 75_000 });
    const network = new Network();
    const { client, agent } = await gateway.connectPair({ url: proxy.url, dial: network.dial });
    await client.ready;
    // The gateway buffers the small frame behind the gap, and then loses the socket.
    network.shouldDrop = ({ envelope }) => envelope.payload.call_id === "large";
    client.finishTool({ callId: "large" }, "x".repeat(900_000));
    client.finishTool({ callId: "small" }, "x");
    await waitUntil(() => network.frames.some(({ envelope }) => envelope.type === "REPLAY_REQUEST"));
    network.goOffline();
    const stored = client.finishTool({ callId: "queued" }, "x");
    network.shouldDrop = () => false;
    network.goOnline();
    await stored;
    await waitUntil(() => getEvents(agent, "tool-done").length >= 3);
    const callIds = getEvents(agent, "tool-done").map(({ callId }) => callId);
    assert.deepEqual([callIds, proxy.connectionCount], [["large", "small", "queued"], 2]);
  });

  test("delivers a worker's large handshake on one socket", async (t) => {
    const gateway = await Gateway.start(t, "--agent-grace", "1s");
    const { client, worker, agent } = await gateway.connectPair();
    await agent.send("x".repeat(240_000));
    worker.close();
    await assert.rejects(client.ask("lost").text(), { code: "AGENT_LOST" });
    const proxy = await startThrottledProxy(gateway, { downloadRate: 60_000 });
    const successor = gateway.createWorker({ url: proxy.url, ...timeouts });
    const conversation = new Promise((resolve) => successor.on("conversation", resolve));
    client.send("next");
    assert.deepEqual([(await conversation).earlier[0].text.length, proxy.connectionCount], [240_000, 1]);
  });
});

for (const [status, code] of [
  [404, "UPGRADE_REFUSED"],
  [400, "UPGRADE_REFUSED"],
  [403, "UNAUTHORIZED"],
]) {
  test(`HTTP status ${status} stops the client with ${code}`, async (t) => {
    const server = await startStatusServer(t, status);
    const client = connect({ url: server.url, token: createToken() });
    await assert.rejects(client.ask("hello").stored, { code, message: new RegExp(`HTTP status ${status}`) });
    assert.deepEqual([client.state.status, server.requestCount], ["closed", 1]);
  });
}

for (const status of [429, 502]) {
  test(`HTTP status ${status} is retried`, async (t) => {
    const server = await startStatusServer(t, status);
    const client = connect({ url: server.url, token: createToken(), maxBackoffMs: 10 });
    t.after(() => client.close());
    await waitUntil(() => server.requestCount > 20);
    assert.equal(client.state.status, "reconnecting");
  });
}

test("a wrong path prefix stops a worker", async (t) => {
  const gateway = await Gateway.start(t);
  await assert.rejects(gateway.createWorker({ url: `${gateway.url}/wrong` }).stopped, { code: "UPGRADE_REFUSED" });
});

test("a token that is not valid yet is retried", async (t) => {
  let nbf = Math.floor(Date.now() / 1000) + 3600;
  const client = (await Gateway.start(t)).createClient({ token: () => createToken({ nbf }) });
  await waitUntil(() => client.state.reason);
  assert.deepEqual([client.state.status, client.state.reason.code], ["reconnecting", "TOKEN_NOT_YET_VALID"]);
  nbf = 0;
  assert.equal(await client.ask("hello").text(), "hello");
});
