import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { EventType, HttpAgent } from "@ag-ui/client";
import {
  createAgent,
  generateCall,
  generateText,
  getSnapshot,
  inRun,
  readStoredTexts,
  reloadAgent,
  sendPrompt,
  startRoute,
  startRouteGateway,
} from "../support/ag-ui.js";
import { Network } from "../support/network.js";

process.env.SUPPRESS_TRANSFORMATION_WARNINGS = "1";

const TOOLS = [{ name: "locate", description: "", parameters: { type: "object" } }];
const IMAGE = { type: "image", source: { type: "data", mimeType: "image/png", value: "A".repeat(40_000) } };

async function recordScenario(agent, runScenario) {
  const events = [];
  // The text of a cancellation is the platform's own.
  const normalize = (event) => (event.code === "abort" ? { type: event.type, code: event.code } : event);
  agent.subscribe({ onEvent: ({ event }) => void events.push(normalize(structuredClone(event))) });
  return { result: await runScenario(agent), events, snapshot: getSnapshot(agent) };
}

/** Disconnects before the first transmission of each data frame, in both directions. */
function createUnreliableNetwork() {
  const network = new Network();
  const seenIds = new Set();
  network.shouldDrop = ({ envelope: { id, type } }) => {
    if (!/^(MESSAGE|RUN|TOOL|EVENT)/.test(type) || seenIds.has(id)) return false;
    seenIds.add(id);
    network.stall();
    queueMicrotask(() => (network.goOffline(), network.goOnline()));
    return true;
  };
  return Object.assign(network, { seenIds });
}

/** The scenario must give the same events, messages, state and requests through each agent, and after a reload. */
async function compareWithHttpAgent(t, respond, runScenario, config) {
  const direct = await startRoute(t, respond);
  const expected = await recordScenario(new HttpAgent({ url: direct.url, threadId: "chat", ...config }), runScenario);
  let gateway;
  for (const network of [undefined, createUnreliableNetwork()]) {
    const route = await startRoute(t, respond);
    gateway = await startRouteGateway(t, route.url);
    const options = { dial: network?.dial, maxBackoffMs: 1 };
    assert.deepEqual(await recordScenario(createAgent(gateway, { ...config, ...options }), runScenario), expected);
    assert.deepEqual(route.bodies, direct.bodies);
    assert.deepEqual(getSnapshot(await reloadAgent(gateway, options)), expected.snapshot);
    assert.notEqual(network?.seenIds.size, 0);
  }
  return { gateway, ...expected };
}

const respondWithCount = inRun(({ runId, messages }) =>
  generateText(`answer-${runId}`, `${messages.length}`, " messages"),
);

function* generateEveryEvent({ runId, messages }) {
  const id = (name) => `${name}-${runId}`;
  yield { type: "MESSAGES_SNAPSHOT", messages: [...messages, { id: id("note"), role: "system", content: "note" }] };
  yield { type: "STEP_STARTED", stepName: "plan" };
  yield { type: "STATE_DELTA", delta: [{ op: "add", path: "/steps/-", value: runId }] };
  yield { type: "REASONING_START", messageId: id("span") };
  yield { type: "REASONING_MESSAGE_START", messageId: id("reasoning"), role: "reasoning" };
  yield { type: "REASONING_MESSAGE_CONTENT", messageId: id("reasoning"), delta: "hmm" };
  yield { type: "REASONING_MESSAGE_END", messageId: id("reasoning") };
  yield { type: "REASONING_ENCRYPTED_VALUE", subtype: "message", entityId: id("reasoning"), encryptedValue: "x" };
  yield { type: "REASONING_MESSAGE_CHUNK", messageId: id("thought"), delta: "so" };
  yield { type: "REASONING_END", messageId: id("span") };
  yield* generateText(id("text"), "é😀 ", '"quoted"\n', "x".repeat(10_000));
  yield* generateCall(id("call"), "weather", id("text"));
  yield { type: "TOOL_CALL_RESULT", messageId: id("result"), toolCallId: id("call"), content: "rain" };
  yield { type: "SUBAGENT_STARTED", subagentRunId: id("first"), name: "research" };
  yield { type: "TEXT_MESSAGE_CHUNK", messageId: id("subagent"), subagentRunId: id("first"), delta: "found" };
  yield { type: "SUBAGENT_FINISHED", subagentRunId: id("first") };
  yield { type: "SUBAGENT_STARTED", subagentRunId: id("second"), name: "research" };
  yield { type: "SUBAGENT_ERROR", subagentRunId: id("second"), message: "failed" };
  yield { type: "TEXT_MESSAGE_CHUNK", messageId: id("chunk"), delta: "one ", timestamp: 1 };
  yield { type: "TEXT_MESSAGE_CHUNK", delta: "two", timestamp: 2 };
  yield { type: "TOOL_CALL_CHUNK", toolCallId: id("chunked"), toolCallName: "weather", delta: "{}" };
  yield { type: "STATE_SNAPSHOT", snapshot: { steps: [runId], document: "y".repeat(100_000) } };
  yield { type: "ACTIVITY_SNAPSHOT", messageId: id("activity"), activityType: "progress", content: { done: 0 } };
  const patch = [{ op: "replace", path: "/done", value: 1 }];
  yield { type: "ACTIVITY_DELTA", messageId: id("activity"), activityType: "progress", patch };
  yield { type: "CUSTOM", name: "custom", value: [1, null] };
  yield { type: "RAW", event: { provider: true } };
  yield { type: "FUTURE_EVENT" };
  yield { type: "STEP_FINISHED", stepName: "plan" };
  return { result: { score: 1 } };
}

test("every event type, with an image, context and forwarded properties", async (t) => {
  const runScenario = async (agent) => {
    const context = [{ description: "page", value: "3" }];
    const first = await sendPrompt(agent, "first", { tools: TOOLS, context, forwardedProps: { z: 1, a: 2 } });
    agent.setState({ ...agent.state, editedByPage: true });
    agent.addMessage({ id: "image", role: "user", content: [{ type: "text", text: "look" }, IMAGE] });
    return [first, await agent.runAgent({ runId: "second" })];
  };
  const { events } = await compareWithHttpAgent(t, inRun(generateEveryEvent), runScenario, {
    initialState: { steps: [] },
  });
  // Subscribers receive chunks in expanded form, and another test has `RUN_ERROR`.
  const missingTypes = Object.values(EventType).filter((type) => !events.some((event) => event.type === type));
  assert.deepEqual(missingTypes.sort(), [
    "REASONING_MESSAGE_CHUNK",
    "RUN_ERROR",
    "TEXT_MESSAGE_CHUNK",
    "TOOL_CALL_CHUNK",
  ]);
});

test("state that the page sets is the base of the next delta", async (t) => {
  const respond = inRun(() => [{ type: "STATE_DELTA", delta: [{ op: "add", path: "/items/-", value: "agent" }] }]);
  const { snapshot } = await compareWithHttpAgent(t, respond, async (agent) => {
    agent.setState({ items: [] });
    await sendPrompt(agent, "first");
    agent.setState({ items: [...agent.state.items, "page"] });
    await sendPrompt(agent, "second");
  });
  assert.deepEqual(snapshot.state, { items: ["agent", "page", "agent"] });
});

const respondWithInterrupt = inRun(function* ({ runId, resume }) {
  if (resume) return yield* generateText(`answer-${runId}`, `approved: ${resume[0].payload}`);
  return { outcome: { type: "interrupt", interrupts: [{ id: `interrupt-${runId}`, reason: "approval" }] } };
});

test("an interrupt is resumed, and a pending one survives a reload", async (t) => {
  const createResume = (agent) => [{ interruptId: agent.pendingInterrupts[0].id, status: "resolved", payload: true }];
  const { gateway } = await compareWithHttpAgent(t, respondWithInterrupt, async (agent) => {
    await sendPrompt(agent, "first");
    await agent.runAgent({ runId: "resume", resume: createResume(agent) });
    await sendPrompt(agent, "second");
  });
  const reloaded = await reloadAgent(gateway);
  await reloaded.runAgent({ resume: createResume(reloaded) });
  assert.deepEqual(await readStoredTexts(gateway), ["first", "approved: true", "second", "approved: true"]);
});

test("a frontend tool's result continues the answer", async (t) => {
  const respond = inRun(({ messages }) =>
    messages.at(-1).role === "tool" ? generateText("answer", messages.at(-1).content) : generateCall("call", "locate"),
  );
  await compareWithHttpAgent(t, respond, async (agent) => {
    await sendPrompt(agent, "where?", { tools: TOOLS });
    agent.addMessage({ id: "result", role: "tool", toolCallId: "call", content: "here" });
    await agent.runAgent({ runId: "continuation", tools: TOOLS });
  });
});

test("a regeneration, an edit and a deletion supersede the old turns", async (t) => {
  const { gateway } = await compareWithHttpAgent(t, respondWithCount, async (agent) => {
    for (const text of ["first", "second", "third", "fourth"]) await sendPrompt(agent, text);
    agent.setMessages(agent.messages.slice(0, -1));
    await agent.runAgent({ runId: "regeneration" });
    agent.setMessages([...agent.messages.slice(0, 4), { ...agent.messages[4], content: "edited" }]);
    await agent.runAgent({ runId: "edit" });
    await sendPrompt(agent, "deleted");
    agent.setMessages(agent.messages.slice(0, -2));
    await sendPrompt(agent, "last");
  });
  const expected = ["first", "1 messages", "second", "3 messages", "edited", "5 messages", "last", "7 messages"];
  assert.deepEqual(await readStoredTexts(gateway), expected);
});

test("messages from before the gateway are imported", async (t) => {
  const initialMessages = ["system", "user", "assistant"].map((role) => ({ id: role, role, content: role }));
  const { gateway } = await compareWithHttpAgent(t, respondWithCount, (agent) => sendPrompt(agent, "new"), {
    initialMessages,
  });
  assert.deepEqual(await readStoredTexts(gateway), ["user", "assistant", "new", "4 messages"]);
});

test("a run error, a rejected request and a cancellation, each followed by another prompt", async (t) => {
  t.mock.method(console, "error", () => {});
  async function* generateUnfinished({ threadId, runId }, signal) {
    yield { type: "RUN_STARTED", threadId, runId };
    yield* generateText(`answer-${runId}`, "partial").take(2);
    if (runId === "run-error") yield { type: "RUN_ERROR", message: "overloaded", code: "busy" };
    else await once(signal, "abort");
  }
  const respond = (input, signal) => {
    if (input.runId === "run-rejected") return 402;
    return (input.runId === "run-last" ? respondWithCount : generateUnfinished)(input, signal);
  };
  const { result } = await compareWithHttpAgent(t, respond, async (agent) => {
    await sendPrompt(agent, "error");
    const { message, status, payload } = await sendPrompt(agent, "rejected").catch((error) => error);
    await sendPrompt(agent, "cancelled", {}, { onTextMessageContentEvent: () => agent.abortRun() });
    await sendPrompt(agent, "last");
    return { message, status, payload };
  });
  assert.equal(result.status, 402);
});
