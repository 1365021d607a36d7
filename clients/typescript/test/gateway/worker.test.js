import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Gateway, getEvents, getText, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { waitUntil } from "../support/wait-until.js";

test("one worker answers many conversations, each with its own context", async (t) => {
  const gateway = await Gateway.start(t);
  gateway.createWorker({ reply: ({ conversation, messages }) => `${conversation.name}:${messages.length}` });
  const names = Array.from({ length: 20 }, (_, index) => `chat-${index}`);
  const askTwice = async (conversation) => {
    const client = gateway.createClient({ agent: "bot", conversation });
    return [await client.ask("a").text(), await client.ask("b").text()];
  };
  assert.deepEqual(
    await Promise.all(names.map(askTwice)),
    names.map((name) => [`${name}:1`, `${name}:3`]),
  );
});

test("a message outside any run gets a run, and a long reply waits for queue capacity", async (t) => {
  const gateway = await Gateway.start(t);
  const parts = Array.from({ length: 1000 }, (_, index) => `${index} `);
  gateway.createWorker({ reply: () => parts, maxQueuedFrames: 400 });
  const client = gateway.createClient({ agent: "bot" });
  const answer = new Promise((done) => client.on("answer", done));
  client.send("go");
  assert.equal(await (await answer).text(), parts.join(""));
});

test("a cancel aborts the reply's signal", async (t) => {
  const gateway = await Gateway.start(t);
  let aborted = false;
  gateway.createWorker({
    async *reply({ signal }) {
      yield "first";
      await once(signal, "abort");
      aborted = true;
      yield "too late";
    },
  });
  const client = gateway.createClient({ agent: "bot" });
  const answer = client.ask("go");
  await waitUntil(() => getText(client));
  await answer.cancel();
  await waitUntil(() => aborted);
  assert.equal(await answer.text(), "first");
});

test("a reply that throws fails its run without exposing the cause to the client", async (t) => {
  const gateway = await Gateway.start(t);
  const worker = gateway.createWorker({
    *reply() {
      yield "partial";
      throw new Error("secret key");
    },
  });
  const reported = new Promise((done) => worker.on("error", done));
  const client = gateway.createClient({ agent: "bot" });
  await assert.rejects(client.ask("go").text(), { code: "AGENT_FAILED", message: "the agent could not answer" });
  assert.deepEqual([getText(client), (await reported).cause.message], ["partial", "secret key"]);
});

test("a worker resumes mid-message after a disconnect", async (t) => {
  const network = new Network();
  const { client, agent } = await (await Gateway.start(t)).connectPair({}, { dial: network.dial });
  const writer = agent.startMessage();
  await writer.write("a");
  network.stall();
  writer.write("b");
  network.goOffline();
  await client.send("meanwhile");
  network.goOnline();
  await writer.end("c");
  await waitUntil(() => getEvents(client, "message-end").length && getEvents(agent, "message-end").length);
  assert.deepEqual([getText(client), getText(agent, "user")], ["abc", "meanwhile"]);
});

test("a lost worker's run fails, and the next worker receives the earlier messages", async (t) => {
  const gateway = await Gateway.start(t, "--agent-grace", "1s");
  const { client, worker, agent } = await gateway.connectPair();
  const answer = client.ask("first");
  await waitUntil(() => getEvents(agent, "message-end").length);
  await agent.send("half", { runId: answer.runId });
  worker.close();
  await assert.rejects(answer.text(), { code: "AGENT_LOST" });
  gateway.createWorker({ reply: ({ messages }) => messages.map(({ text }) => text).join() });
  assert.equal(await client.ask("second").text(), "first,half,second");
});

test("a released conversation ends for the worker", async (t) => {
  const { client, agent } = await (await Gateway.start(t, "--session-ttl", "1s")).connectPair();
  const ended = new Promise((done) => agent.on("end", done));
  client.close();
  assert.equal((await ended).code, "SESSION_ENDED");
  await assert.rejects(agent.send("late"), { code: "SESSION_ENDED" });
});

test("a worker with a user token stops with UNAUTHORIZED", async (t) => {
  const worker = (await Gateway.start(t)).createWorker({ token: createToken() });
  const { status, reason } = await new Promise((done) => worker.on("state", done));
  assert.deepEqual([status, reason.code], ["closed", "UNAUTHORIZED"]);
  await assert.rejects(worker.stopped, reason);
});

test("closing a worker resolves its stopped promise", async (t) => {
  const { worker } = await (await Gateway.start(t)).connectPair();
  worker.close();
  assert.equal(await worker.stopped, undefined);
});
