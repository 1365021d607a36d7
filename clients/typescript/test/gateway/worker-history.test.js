// A reply's `messages` against the order that the gateway stored.
import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { dial } from "haip-gateway-client";
import { Gateway, getText } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

const getTexts = (messages) => messages.map(({ text }) => text);

/** `createAnswer` yields the answer to each prompt. `contexts` has each prompt's `messages`. */
async function startFixture(t, createAnswer, workerOptions) {
  const gateway = await Gateway.start(t);
  const contexts = {};
  const reply = (prompt) => ((contexts[prompt.text] = prompt.messages), createAnswer(prompt));
  gateway.createWorker({ reply, ...workerOptions });
  const client = gateway.createClient({ agent: "bot" });
  async function assertOrder(expected) {
    await client.ask("last").text();
    const { messages } = await (await gateway.fetch("/conversations/chat")).json();
    assert.deepEqual(
      contexts.last,
      messages.slice(0, -1).map(({ id, role, text, sender }) => ({ id, role, text, sender })),
    );
    assert.deepEqual(getTexts(contexts.last), [...expected, "last"]);
  }
  return { client, contexts, assertOrder };
}

test("an answer that starts first and ends last keeps its position", async (t) => {
  const secondAnswer = Promise.withResolvers();
  const { client, contexts, assertOrder } = await startFixture(t, async function* ({ text }) {
    yield text.replace("q", "a");
    if (text === "q1") yield await secondAnswer.promise;
  });
  const first = client.ask("q1");
  await waitUntil(() => getText(client));
  await client.ask("q2").text();
  secondAnswer.resolve(" end");
  await first.text();
  assert.deepEqual(getTexts(contexts.q2), ["q1", "a1", "q2"]);
  await assertOrder(["q1", "a1 end", "q2", "a2"]);
});

test("a stopped answer precedes the prompt that is sent immediately after the stop", async (t) => {
  const { client, contexts, assertOrder } = await startFixture(t, async function* ({ text, signal }) {
    yield text.replace("q", "a");
    if (text === "q1") yield await once(signal, "abort").then(() => " too late");
  });
  const first = client.ask("q1");
  await first[Symbol.asyncIterator]().next();
  first.cancel();
  await client.ask("q2").text();
  assert.deepEqual(getTexts(contexts.q2), ["q1", "a1", "q2"]);
  await assertOrder(["q1", "a1", "q2", "a2"]);
});

for (const [isCancelled, expected] of [
  [false, ["q1", "q2", "a1", "a2"]],
  [true, ["q1", "q2", "a2"]],
]) {
  test(`an answer that is in flight during ${isCancelled ? "a stop is omitted" : "a prompt follows it"}`, async (t) => {
    let delayedSends;
    const delayingDial = (...parameters) => {
      const socket = dial(...parameters);
      return { ...socket, send: (data) => delayedSends?.push(() => socket.send(data)) ?? socket.send(data) };
    };
    const createAnswer = ({ text }) => {
      if (text === "q1") delayedSends = [];
      return text.replace("q", "a");
    };
    const { client, contexts, assertOrder } = await startFixture(t, createAnswer, { dial: delayingDial });
    const first = client.ask("q1");
    await waitUntil(() => delayedSends?.length);
    if (isCancelled) first.cancel();
    const second = client.ask("q2");
    await waitUntil(() => contexts.q2);
    for (const send of delayedSends) send();
    delayedSends = undefined;
    await Promise.all([first.text(), second.text()]);
    await assertOrder(expected);
  });
}

test("a message that a reply sends through its conversation is included", async (t) => {
  const { client, assertOrder } = await startFixture(t, ({ text, conversation, runId }) => {
    if (text === "q1") conversation.send("note", { runId });
    return text.replace("q", "a");
  });
  await client.ask("q1").text();
  await assertOrder(["q1", "note", "a1"]);
});
