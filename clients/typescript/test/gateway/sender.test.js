import assert from "node:assert/strict";
import { test } from "node:test";
import { newId } from "haip-gateway-client";
import { Gateway, createToken, getEvents } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

const WORKER_TOKEN = { token: createToken({ sub: "fleet", role: "agent" }) };
const AGENT = { role: "agent", subject: "fleet" };
const getUser = (subject) => ({ role: "user", subject });
const asMember = (sub) => ({ agent: "bot", token: createToken({ sub, conversation: "chat", plan: "pro" }) });

/** Adds the documented listener. Returns the names of the tools that it has run. */
function runTools(client, { isAnswering = true } = {}) {
  const executed = [];
  client.on("event", (event) => {
    if (event.type !== "tool-call" || event.history) return;
    executed.push(event.tool);
    if (isAnswering) client.finishTool(event, "result");
  });
  return executed;
}

test("events and a worker's messages have the token's subject, whatever the author says", async (t) => {
  const gateway = await Gateway.start(t);
  const prompts = [];
  gateway.createWorker({ ...WORKER_TOKEN, reply: (prompt) => (prompts.push(prompt), "answer") });
  const [first, second] = ["first", "second"].map((sub) => gateway.createClient(asMember(sub)));
  await second.ready;
  await first.ask("one", { author: "second" }).text();
  await second.ask("two", { author: "agent" }).text();
  const expected = [getUser("first"), AGENT, getUser("second")];
  assert.deepEqual(
    prompts[1].messages.map(({ sender }) => sender),
    expected,
  );
  assert.deepEqual([prompts[1].sender, prompts[1].claims.plan], [getUser("second"), "pro"]);

  const late = gateway.createClient(asMember("third"));
  await late.ready;
  assert.deepEqual(
    getEvents(late, "text").map(({ sender }) => sender),
    [...expected, AGENT],
  );
  assert.deepEqual(
    getEvents(second, "text").map(({ sender }) => sender),
    [getUser("first"), AGENT, AGENT],
  );
  assert.ok(second.events.every(({ claims, frame }) => !claims && !frame.sender?.claims));
});

test("a member's tool call is not run by another member", async (t) => {
  const gateway = await Gateway.start(t);
  const { client, agent } = await gateway.connectPair(asMember("first"), WORKER_TOKEN);
  const executed = runTools(client);
  const { runId, stored } = client.ask("hello");
  await stored;
  await gateway.createClient(asMember("second")).callTool({ callId: newId() }, "from_member");
  agent.callTool({ callId: newId(), runId }, "from_agent");
  await waitUntil(() => getEvents(agent, "tool-done").length);
  assert.deepEqual(executed, ["from_agent"]);
  assert.deepEqual(getEvents(agent, "tool-done")[0].sender, getUser("first"));
});

test("a call runs in the tab that asked, and in another one if that tab closes", async (t) => {
  const gateway = await Gateway.start(t);
  const { client: asker, agent } = await gateway.connectPair();
  const other = gateway.createClient();
  const executed = [runTools(asker, { isAnswering: false }), runTools(other)];
  await other.ready;
  const { runId, stored } = asker.ask("hello");
  await stored;
  agent.callTool({ callId: newId(), runId }, "confirm");
  await waitUntil(() => executed[0].length && getEvents(other, "tool-call").length);
  assert.deepEqual(executed, [["confirm"], []]);
  asker.close();
  await waitUntil(() => getEvents(agent, "tool-done").length);
  assert.deepEqual(executed, [["confirm"], ["confirm"]]);
});

test("a run that the worker opens belongs to the prompt's sender", async (t) => {
  const gateway = await Gateway.start(t);
  const reply = ({ text, conversation, runId }) => (
    conversation.callTool({ callId: newId(), runId }, text),
    new Promise(() => {})
  );
  gateway.createWorker({ reply });
  const members = ["first", "second"].map((sub) => gateway.createClient(asMember(sub)));
  const executed = members.map((member) => runTools(member));
  await Promise.all(members.map(({ ready }) => ready));
  const unfinished = members[0].startMessage();
  await unfinished.write("first");
  await members[1].send("second");
  await unfinished.end();
  await waitUntil(() => executed.flat().length === 2);
  assert.deepEqual(executed, [["first"], ["second"]]);
});

test("with all history, a cancel during catch-up neither blocks ready nor marks a live call as history", async (t) => {
  const gateway = await Gateway.start(t);
  const { client, agent } = await gateway.connectPair();
  const runId = newId();
  await agent.startRun(runId);
  // More than the receive window, so that most of it is unsent when the cancel arrives.
  const chunkCount = 4000;
  await Promise.all(
    Array.from({ length: chunkCount }, () => agent.sendAudio(new Uint8Array(2), { mime: "audio/pcm", runId })),
  );
  const late = gateway.createClient({ history: "all" });
  const executed = runTools(late);
  const removeListener = late.on("event", ({ type }) => type === "audio" && (removeListener(), late.cancel(runId)));
  await late.ready;
  assert.ok(getEvents(late, "audio").length < chunkCount);
  client.close();
  const answer = late.ask("hello");
  await answer.stored;
  agent.callTool({ callId: newId(), runId: answer.runId }, "live");
  await waitUntil(() => executed.length);
});
