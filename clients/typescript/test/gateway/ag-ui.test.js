import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import {
  createAgent,
  generateText,
  getContents,
  getSnapshot,
  inRun,
  readStoredTexts,
  reloadAgent,
  sendPrompt,
  startAgentGateway,
  startRoute,
  startRouteGateway,
} from "../support/ag-ui.js";
import { Gateway, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { waitUntil } from "../support/wait-until.js";

/** The route echoes each prompt. The answer to "slow" stops after its first word until `finishSlowAnswer` is called. */
async function startFixture(t, ...flags) {
  const { promise, resolve: finishSlowAnswer } = Promise.withResolvers();
  const respond = inRun(async function* ({ runId, messages }, signal) {
    const { content } = messages.at(-1);
    const events = generateText(`answer-${runId}`, "re: ", content).toArray();
    if (content === "invalid") yield events[1];
    yield* events.slice(0, 2);
    if (content === "slow") await Promise.race([promise, once(signal, "abort")]);
    yield* events.slice(2);
  });
  const route = await startRoute(t, respond);
  return { gateway: await startRouteGateway(t, route.url, ...flags), route, finishSlowAnswer };
}

const waitForPartialAnswer = (agent) => waitUntil(() => getContents(agent).at(-1) === "re: ");

test("a reload in mid-answer follows the run to its end, and detaching does not cancel it", async (t) => {
  const { gateway, finishSlowAnswer } = await startFixture(t);
  const first = createAgent(gateway);
  const running = sendPrompt(first, "slow");
  await waitForPartialAnswer(first);
  await first.detachActiveRun();
  await running;
  first.close();
  const second = createAgent(gateway);
  const connecting = second.connectAgent();
  await waitForPartialAnswer(second);
  finishSlowAnswer();
  await connecting;
  assert.deepEqual(getContents(second), ["slow", "re: slow"]);
  await first.connectAgent();
  assert.deepEqual(getSnapshot(first), getSnapshot(second));
});

test("a run completes exactly once after its session has expired in mid-answer", async (t) => {
  const { gateway, finishSlowAnswer } = await startFixture(t, "--session-ttl", "100ms");
  const network = new Network();
  const agent = createAgent(gateway, { dial: network.dial, maxBackoffMs: 50 });
  await sendPrompt(agent, "first");
  const running = sendPrompt(agent, "slow");
  await waitForPartialAnswer(agent);
  network.goOffline();
  finishSlowAnswer();
  await sleep(1500);
  network.goOnline();
  await running;
  await sendPrompt(agent, "last");
  assert.ok(network.frames.some(({ envelope }) => envelope.payload.code === "RESUME_FAILED"));
  assert.deepEqual(getContents(agent), ["first", "re: first", "slow", "re: slow", "last", "re: last"]);
});

test("abortRun in a second tab cancels the run for both", async (t) => {
  const { gateway, route } = await startFixture(t);
  const [first, second] = [createAgent(gateway), createAgent(gateway)];
  const codes = [];
  const subscriber = { onRunErrorEvent: ({ event }) => void codes.push(event.code) };
  const running = sendPrompt(first, "slow", {}, subscriber);
  await waitForPartialAnswer(first);
  const connecting = second.connectAgent({}, subscriber);
  await waitForPartialAnswer(second);
  second.abortRun();
  await Promise.all([running, connecting, waitUntil(() => route.abortCount)]);
  assert.deepEqual(codes, ["abort", "abort"]);
});

test("a run that is aborted before it is sent never reaches the route", async (t) => {
  const { gateway, route } = await startFixture(t);
  const agent = createAgent(gateway);
  const running = sendPrompt(agent, "aborted");
  agent.abortRun();
  await running;
  await sendPrompt(agent, "next");
  assert.deepEqual(
    route.bodies.map((body) => JSON.parse(body).runId),
    ["run-next"],
  );
});

test("connecting again adds other tabs' turns, drops superseded ones, and keeps an unsent message last", async (t) => {
  const { gateway } = await startFixture(t);
  const first = createAgent(gateway);
  for (const text of ["kept", "replaced"]) await sendPrompt(first, text);
  const second = await reloadAgent(gateway);
  second.setMessages(second.messages.slice(0, 2));
  await sendPrompt(second, "replacement");
  first.addMessage({ id: "unsent", role: "user", content: "unsent" });
  for (let count = 0; count < 2; count++) await first.connectAgent();
  assert.deepEqual(getContents(first), ["kept", "re: kept", "replacement", "re: replacement", "unsent"]);
});

test("a tab that follows a run shows the edit that supersedes it", async (t) => {
  const { gateway } = await startFixture(t);
  const [first, second] = [createAgent(gateway), createAgent(gateway)];
  const running = sendPrompt(first, "slow");
  await waitForPartialAnswer(first);
  const connecting = second.connectAgent();
  await waitForPartialAnswer(second);
  await first.detachActiveRun();
  await running;
  first.setMessages([]);
  await sendPrompt(first, "edited");
  await connecting;
  assert.deepEqual(getContents(second), ["edited", "re: edited"]);
});

test("a turn with invalid events does not make the rest of the thread unreadable", async (t) => {
  t.mock.method(console, "error", () => {});
  const { gateway } = await startFixture(t);
  const agent = createAgent(gateway);
  await assert.rejects(sendPrompt(agent, "invalid"), /TEXT_MESSAGE_CONTENT/);
  await sendPrompt(agent, "valid");
  assert.deepEqual(getContents(await reloadAgent(gateway)), ["invalid", "valid", "re: valid"]);
});

test("a plain client's turns are in the thread, and are not imported again", async (t) => {
  const { gateway } = await startFixture(t);
  assert.equal(await gateway.createClient({ agent: "bot" }).ask("plain").text(), "re: plain");
  const agent = await reloadAgent(gateway);
  await sendPrompt(agent, "next");
  const expected = ["plain", "re: plain", "next", "re: next"];
  assert.deepEqual([getContents(agent), await readStoredTexts(gateway)], [expected, expected]);
});

test("a member of a shared conversation cannot edit another member's message", async (t) => {
  t.mock.method(console, "error", () => {});
  const { gateway } = await startFixture(t);
  const createOptions = (sub) => ({ token: createToken({ sub, conversation: "chat" }) });
  await sendPrompt(createAgent(gateway, createOptions("first")), "original");
  const member = await reloadAgent(gateway, createOptions("second"));
  member.setMessages([{ ...member.messages[0], content: "forged" }]);
  await assert.rejects(member.runAgent(), { code: "UNAUTHORIZED" });
  assert.deepEqual(getContents(await reloadAgent(gateway, createOptions("first"))), ["original", "re: original"]);
});

test("a clone uses its own thread, and a token of another subject is rejected", async (t) => {
  t.mock.method(console, "error", () => {});
  const { gateway } = await startFixture(t);
  let sub = "first";
  const agent = createAgent(gateway, { token: () => createToken({ sub }) });
  const clone = Object.assign(agent.clone(), { threadId: "other" });
  t.after(() => clone.close());
  await Promise.all([sendPrompt(agent, "one"), sendPrompt(clone, "two")]);
  await clone.connectAgent();
  assert.deepEqual(getContents(clone), ["two", "re: two"]);
  sub = "second";
  await assert.rejects(sendPrompt(agent, "three"), { code: "SUBJECT_CHANGED" });
});

test("an agent that writes only text is translated", async (t) => {
  const gateway = await Gateway.start(t);
  const agent = createAgent(gateway, { agent: "echo" });
  for (const text of ["one two", "three"]) await sendPrompt(agent, text);
  assert.deepEqual(getContents(agent), ["one two", "one two", "three", "three"]);
  assert.deepEqual(getSnapshot(await reloadAgent(gateway, { agent: "echo" })), getSnapshot(agent));
});

test("a worker's call to a frontend tool is answered after a reload, in the same run", async (t) => {
  const gateway = await Gateway.start(t);
  gateway.createWorker({
    async *reply({ text, conversation, runId }) {
      if (text !== "where?") return yield text;
      const callId = crypto.randomUUID();
      conversation.callTool({ callId, runId }, "locate", { precise: true });
      yield await new Promise((resolve) =>
        conversation.on("event", (event) => event.type === "tool-done" && resolve(`at ${event.result}`)),
      );
    },
  });
  const parameters = { tools: [{ name: "locate", description: "", parameters: {} }] };
  await sendPrompt(createAgent(gateway), "where?", parameters);
  const agent = await reloadAgent(gateway);
  const [call] = agent.messages.at(-1).toolCalls;
  assert.deepEqual(call.function, { name: "locate", arguments: '{"precise":true}' });
  agent.addMessage({ id: "result", role: "tool", toolCallId: call.id, content: "home" });
  await agent.runAgent(parameters);
  await sendPrompt(agent, "thanks");
  assert.deepEqual(getContents(agent), ["where?", undefined, "home", "at home", "thanks", "thanks"]);
  assert.deepEqual(getSnapshot(await reloadAgent(gateway)), getSnapshot(agent));
});

test("the model agent's call reaches the page, and the page's result reaches the model", async (t) => {
  const call = { index: 0, id: "model-call", function: { name: "locate", arguments: "{}" } };
  const model = await startRoute(t, ({ messages }) => {
    const { role, content } = messages.at(-1);
    const [delta, finish_reason] =
      role === "tool" ? [{ content: `at ${content}` }, "stop"] : [{ tool_calls: [call] }, "tool_calls"];
    return [{ choices: [{ delta, finish_reason }] }];
  });
  const gateway = await startAgentGateway(t, `url = "${model.url}v1"\nmodel = "test"`);
  const agent = createAgent(gateway);
  const parameters = { tools: [{ name: "locate", description: "", parameters: {} }] };
  await sendPrompt(agent, "where?", parameters);
  const [{ id }] = agent.messages.at(-1).toolCalls;
  agent.addMessage({ id: "result", role: "tool", toolCallId: id, content: "home" });
  await agent.runAgent(parameters);
  const { messages } = JSON.parse(model.bodies[1]);
  assert.deepEqual([messages[1].tool_calls[0].id, messages[2].tool_call_id], [id, id]);
  assert.deepEqual(getContents(agent), ["where?", undefined, "home", "at home"]);
  assert.deepEqual(getSnapshot(await reloadAgent(gateway)), getSnapshot(agent));
});
