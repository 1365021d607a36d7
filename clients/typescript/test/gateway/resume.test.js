import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { newId } from "haip-gateway-client";
import { Gateway, getEvents, getText, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { waitUntil } from "../support/wait-until.js";

const SHORT_SESSIONS = ["--session-ttl", "1s"];

/** Keeps the client offline until its session has expired, and runs `whileOffline` during that time. */
async function expireSession(client, network, whileOffline) {
  let rejoined = false;
  client.on("joined", (joined) => (rejoined ||= joined.rejoined));
  network.goOffline();
  await Promise.all([whileOffline?.(), sleep(3500)]);
  network.shouldDrop = () => false;
  network.goOnline();
  await waitUntil(() => rejoined);
}

describe("recovery", { concurrency: true }, () => {
  for (const signal of ["SIGKILL", "SIGTERM"]) {
    test(`client and worker resume mid-message after ${signal}`, async (t) => {
      const gateway = await Gateway.start(t);
      const { client, agent } = await gateway.connectPair();
      const writers = [client.startMessage(), agent.startMessage()];
      const words = Array.from({ length: 600 }, (_, index) => `${index} `);
      const write = (some) => writers.forEach((writer) => some.forEach((word) => writer.write(word)));
      write(words.slice(0, 300));
      await waitUntil(() => getText(client));
      const restarted = gateway.restart(signal);
      write(words.slice(300));
      await Promise.all([restarted, ...writers.map((writer) => writer.end())]);
      await waitUntil(() => getEvents(client, "message-end").length && getEvents(agent, "message-end").length);
      assert.deepEqual([getText(client), getText(agent, "user")], [words.join(""), words.join("")]);
    });
  }

  test("a half-open socket is detected, and its lost frames are retransmitted", async (t) => {
    const network = new Network();
    const client = (await Gateway.start(t)).createClient({ dial: network.dial, idleMs: 200, timeoutMs: 1500 });
    await client.ready;
    network.stall();
    assert.equal(await client.ask("anyone?").text(), "anyone?");
  });

  for (const [type, outgoing] of [
    ["MESSAGE_END", true],
    ["RUN_FINISHED", false],
  ]) {
    test(`a lost last ${type} is recovered on the same socket`, async (t) => {
      const network = new Network();
      let losses = 0;
      network.shouldDrop = (frame) => frame.outgoing === outgoing && frame.envelope.type === type && losses++ === 0;
      const client = (await Gateway.start(t)).createClient({ dial: network.dial, idleMs: 60_000 });
      assert.equal(await client.ask("last").text(), "last");
      assert.equal(losses, 2);
      assert.equal(network.frames.filter(({ envelope }) => envelope.type === "HAI").length, 2);
    });
  }

  test("an idle session sends no frames", async (t) => {
    const network = new Network();
    const client = (await Gateway.start(t)).createClient({ dial: network.dial });
    const answer = client.ask("hello");
    await Promise.all([answer.text(), answer.stored]);
    // The last acknowledgements follow the answer, however long that took.
    await sleep(2500);
    const before = network.frames.length;
    await sleep(2500);
    assert.deepEqual(network.frames.slice(before), []);
  });

  test("short-lived tokens are renewed mid-message", async (t) => {
    let issued = 0;
    const fetchToken = () => (issued++, createToken({ ttlSeconds: 3 }));
    const { client, agent } = await (await Gateway.start(t)).connectPair({ token: fetchToken });
    const writer = agent.startMessage();
    let sent = "";
    for (let index = 0; issued < 4; index++) {
      sent += `${index} `;
      await Promise.all([writer.write(`${index} `), sleep(50)]);
    }
    await waitUntil(() => getText(client).length >= sent.length);
    assert.deepEqual([getText(client), client.errors], [sent, []]);
  });

  test("after the session expires the answer continues, and the new session takes over a missed tool call", async (t) => {
    const network = new Network();
    const { client, agent } = await (await Gateway.start(t, ...SHORT_SESSIONS)).connectPair({ dial: network.dial });
    await agent.send("Earlier. ");
    const answer = client.ask("question");
    const { runId } = answer;
    await answer.stored;
    const writer = agent.startMessage({ runId });
    agent.callTool({ callId: newId(), runId }, "seen");
    writer.write("one ");
    await waitUntil(() => getText(client).endsWith("one "));
    await expireSession(client, network, async () => {
      await agent.callTool({ callId: newId(), runId }, "missed");
      await writer.write("two ");
    });
    writer.end("three");
    agent.finishRun(runId);
    assert.equal(await answer.text(), "one two three");
    assert.deepEqual([getText(client), getText(client, "user"), client.errors], ["Earlier. one two three", "", []]);
    const calls = getEvents(client, "tool-call").map(({ tool, history }) => [tool, history]);
    assert.deepEqual(calls, [
      ["seen", false],
      ["missed", true],
      ["missed", false],
    ]);
  });

  test("after the session expires, stored, partially sent and unsent messages each arrive once", async (t) => {
    const network = new Network();
    const gateway = await Gateway.start(t, ...SHORT_SESSIONS);
    const client = gateway.createClient({ dial: network.dial });
    await client.ready;
    let ends = 0;
    network.shouldDrop = ({ outgoing, envelope }) => !outgoing || (envelope.type === "MESSAGE_END" && ends++ > 0);
    const answers = [client.ask("stored"), client.ask("half-sent")];
    await waitUntil(async () => (await (await gateway.fetch("/conversations/chat")).text()).includes("half-sent"));
    await expireSession(client, network, () => answers.push(client.ask("unsent")));
    await Promise.all(answers.map(({ stored }) => stored));
    assert.deepEqual(await Promise.all(answers.map((answer) => answer.text())), ["stored", "half-sent", "unsent"]);
    assert.deepEqual([getEvents(client, "run-end").length, getText(client, "user"), client.errors], [3, "", []]);
  });

  test("a client that names no conversation rejoins the shared one in its token", async (t) => {
    const network = new Network();
    const gateway = await Gateway.start(t, ...SHORT_SESSIONS);
    const connectMember = (sub, dial) =>
      gateway.createClient({ conversation: undefined, token: createToken({ sub, conversation: "room" }), dial });
    const client = connectMember("one", network.dial);
    await client.ask("before ").text();
    await expireSession(client, network, () => connectMember("two").ask("meanwhile").text());
    assert.deepEqual([getText(client), getText(client, "user"), client.errors], ["before meanwhile", "meanwhile", []]);
  });

  test("a client whose conversation was deleted while it was offline stops, and does not recreate it", async (t) => {
    const network = new Network();
    const gateway = await Gateway.start(t);
    const client = gateway.createClient({ agent: "demo", dial: network.dial });
    const answer = client.ask("hello");
    await answer.stored;
    network.goOffline();
    const queued = client.ask("queued");
    await gateway.fetch("/conversations/chat", { method: "DELETE" });
    network.goOnline();
    await assert.rejects(answer.text(), { code: "SESSION_ENDED" });
    await assert.rejects(queued.stored, { code: "SESSION_ENDED" });
    assert.equal((await gateway.fetch("/conversations/chat")).status, 404);
  });
});
