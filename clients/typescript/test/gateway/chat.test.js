import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { newId } from "haip-gateway-client";
import { Gateway, getEvents, getText, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { waitUntil } from "../support/wait-until.js";

test("a prompt is echoed, and is reported as stored", async (t) => {
  const client = (await Gateway.start(t)).createClient({ conversation: undefined });
  const answer = client.ask("hello wörld 😀");
  assert.equal(await answer.text(), "hello wörld 😀");
  await answer.stored;
  assert.deepEqual([(await answer.ending).status, client.openRuns, client.errors], ["OK", [], []]);
});

test("text longer than a frame arrives complete", async (t) => {
  const { client, agent } = await (await Gateway.start(t)).connectPair();
  const text = '"é😀\n\u0001'.repeat(80_000);
  assert.ok(Buffer.byteLength(JSON.stringify(text)) > 1 << 20);
  await client.send(text);
  await waitUntil(() => getEvents(agent, "message-end").length);
  assert.ok(getText(agent, "user") === text);
});

test("audio beyond the credit of both directions is echoed byte for byte", async (t) => {
  const client = (await Gateway.start(t)).createClient();
  const chunks = Array.from({ length: 2500 }, () => randomBytes(5000));
  await Promise.all(chunks.map((chunk) => client.sendAudio(chunk, { mime: "audio/opus", durationMs: 20 })));
  await waitUntil(() => getEvents(client, "audio").length === chunks.length);
  assert.ok(Buffer.concat(getEvents(client, "audio").map(({ bytes }) => bytes)).equals(Buffer.concat(chunks)));
});

test("a paused channel waits without blocking another", async (t) => {
  const client = (await Gateway.start(t)).createClient();
  client.pause("AUDIO_OUT");
  await client.sendAudio(randomBytes(10), { mime: "audio/opus" });
  assert.equal(await client.ask("text").text(), "text");
  assert.equal(getEvents(client, "audio").length, 0);
  client.resume("AUDIO_OUT");
  await waitUntil(() => getEvents(client, "audio").length === 1);
});

test("a second device receives events marked as history, and can cancel the answer for both", async (t) => {
  const gateway = await Gateway.start(t);
  const first = gateway.createClient({ agent: "demo" });
  const answer = first.ask("hello");
  await waitUntil(() => getText(first));
  const second = gateway.createClient();
  await second.ready;
  assert.ok(second.events.find(({ text }) => text === "hello").history);
  await waitUntil(() => second.events.some(({ history }) => !history));
  const [followed] = second.openRuns;
  await followed.cancel();
  assert.equal(await followed.text(), await answer.text());
  assert.equal((await answer.ending).status, "CANCELLED");
});

test("a tool call reaches the client and its result reaches the agent", async (t) => {
  const { client, agent } = await (await Gateway.start(t)).connectPair();
  client.on("event", (event) => event.type === "tool-call" && client.finishTool(event, event.params.number * 2));
  const callId = newId();
  agent.callTool({ callId }, "double", { number: 21 });
  const done = await waitUntil(() => getEvents(agent, "tool-done")[0]);
  assert.deepEqual([done.callId, done.status, done.result], [callId, "OK", 42]);
});

test("a frame error rejects its own promise and no other", async (t) => {
  const client = (await Gateway.start(t)).createClient();
  await assert.rejects(client.send("no", { channel: "AGENT" }), { code: "UNAUTHORIZED" });
  assert.equal(await client.ask("yes").text(), "yes");
});

test("a fifth open run is rejected, and the agent never receives its prompt", async (t) => {
  const { client, agent } = await (await Gateway.start(t)).connectPair();
  const answers = ["1", "2", "3", "4", "5"].map((text) => client.ask(text));
  await assert.rejects(answers[4].text(), { code: "RUN_LIMIT_EXCEEDED" });
  await client.send("6");
  await waitUntil(() => getText(agent, "user").endsWith("6"));
  assert.equal(getText(agent, "user"), "12346");
});

test("invalid and expired tokens stop the client with their reason", async (t) => {
  const gateway = await Gateway.start(t);
  await assert.rejects(gateway.createClient({ token: createToken({ aud: "other" }) }).ready, { code: "UNAUTHORIZED" });
  await assert.rejects(gateway.createClient({ token: createToken({ iat: 1, exp: 2 }) }).ready, {
    code: "TOKEN_EXPIRED",
  });
});

test("deleting the conversation stops its client", async (t) => {
  const gateway = await Gateway.start(t);
  const client = gateway.createClient();
  await client.ask("hello").text();
  await gateway.fetch("/conversations/chat", { method: "DELETE" });
  await waitUntil(() => client.state.status === "closed");
  assert.equal(client.state.reason.code, "SESSION_ENDED");
});

test("a history longer than the credit is distinguished from concurrent live frames", async (t) => {
  const gateway = await Gateway.start(t);
  const { client, agent } = await gateway.connectPair();
  await Promise.all(Array.from({ length: 1500 }, () => agent.callTool({ callId: newId() }, "old")));
  const network = new Network();
  network.shouldDrop = ({ outgoing, envelope }) => outgoing && envelope.type !== "HAI";
  const late = gateway.createClient({ dial: network.dial });
  await waitUntil(() => late.events.length);
  await client.send("live");
  network.shouldDrop = () => false;
  await waitUntil(() => late.events.length === 1503);
  const marks = new Set(late.events.map(({ type, history }) => `${type} ${history}`));
  assert.deepEqual(marks, new Set(["tool-call true", "message-start false", "text false", "message-end false"]));
});
