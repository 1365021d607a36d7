// `useHaipChat` under React's StrictMode. Each rendered hook is a tab.
import assert from "node:assert/strict";
import { PassThrough } from "node:stream";
import { test } from "node:test";
import { lastAssistantMessageIsCompleteWithToolCalls as sendAutomaticallyWhen } from "ai";
import { HaipChatTransport, useHaipChat } from "haip-gateway-client/react";
import { JSDOM } from "jsdom";
import { StrictMode, createElement } from "react";
import { createRoot } from "react-dom/client";
import { renderToString } from "react-dom/server";
import { createAnswerChunks, createTextChunks, startRouteGateway } from "../support/chat-backends.js";
import { fetchStoredTexts, listTexts, listToolParts, toJson } from "../support/chat-page.js";
import { startConfirmingWorker } from "../support/confirming-worker.js";
import { Gateway, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { waitUntil } from "../support/wait-until.js";

globalThis.window = new JSDOM("").window;

/** Returns the hook's latest result, with `render(options)` and `unmount()`. The transport is new on every render. */
async function renderChat(gateway, options, transportOptions) {
  const root = createRoot(globalThis.window.document.createElement("div"));
  // An unmounted chat retries its unacknowledged sends, until its token is rejected.
  const token = () => (gateway.t.signal.aborted ? "" : createToken());
  const tab = { unmount: () => root.unmount() };
  function Component(props) {
    const transport = new HaipChatTransport({
      url: gateway.url,
      token,
      agent: "bot",
      clientTools: ["confirm"],
      ...transportOptions,
    });
    Object.assign(tab, useHaipChat({ id: "chat", transport, ...options, ...props }));
  }
  tab.render = (props) => root.render(createElement(StrictMode, null, createElement(Component, props)));
  gateway.t.after(tab.unmount);
  tab.render();
  await waitUntil(() => tab.id);
  return tab;
}

async function waitForState(tab, status, texts) {
  const getState = () => [tab.status, listTexts(tab)];
  await waitUntil(() => JSON.stringify(getState()) === JSON.stringify([status, texts])).catch(() => {});
  assert.deepEqual(getState(), [status, texts]);
}

/** A tab whose answer, from a route that sends no id, has started. */
async function startPartialAnswer(t, options) {
  const chunks = createAnswerChunks(undefined, ...createTextChunks("t", "one ", "two"));
  const stream = new PassThrough({ objectMode: true });
  const write = (...values) => values.forEach((value) => stream.write(value));
  const { gateway, route } = await startRouteGateway(t, (_, index) => (index ? chunks : stream));
  const tab = await renderChat(gateway, options);
  void tab.sendMessage({ text: "question" });
  write(...chunks.slice(0, 4));
  await waitForState(tab, "streaming", ["question", "one "]);
  return { gateway, route, tab, write, finish: () => (write(...chunks.slice(4)), stream.end()) };
}

test("a second tab follows an answer, a later turn and an edit, with the same ids", async (t) => {
  const { gateway, tab, write, finish } = await startPartialAnswer(t);
  const calls = [];
  const other = await renderChat(gateway, {
    onData: ({ data }) => calls.push(data),
    onFinish: ({ message }) => calls.push(message.id),
  });
  await waitForState(other, "streaming", ["question", "one "]);
  write({ type: "data-toast", data: "saved", transient: true });
  finish();
  for (const each of [tab, other]) await waitForState(each, "ready", ["question", "one two"]);
  assert.deepEqual(calls, ["saved", tab.messages[1].id]);

  await other.sendMessage({ text: "next" });
  await waitForState(tab, "ready", ["question", "one two", "next", "one two"]);
  await tab.sendMessage({ text: "edited", messageId: tab.messages[0].id });
  for (const each of [tab, other]) await waitForState(each, "ready", ["edited", "one two"]);
  assert.deepEqual(toJson(other.messages), toJson(tab.messages));
});

test("navigating away does not cancel the answer, and navigating back resumes it", async (t) => {
  const finished = [];
  const { route, tab, finish } = await startPartialAnswer(t, { onFinish: ({ isAbort }) => finished.push(isAbort) });
  tab.render({ id: "other" });
  await waitForState(tab, "ready", []);
  tab.render({ id: "chat" });
  await waitForState(tab, "streaming", ["question", "one "]);
  finish();
  await waitForState(tab, "ready", ["question", "one two"]);
  assert.deepEqual([route.abortCount, finished], [0, [false]]);
});

test("a prompt is sent even if the component unmounts at once, and then its socket closes", async (t) => {
  const gateway = await Gateway.start(t);
  const tab = await renderChat(gateway, {}, { agent: "echo" });
  void tab.sendMessage({ text: "bye" });
  tab.unmount();
  await waitUntil(async () => (await fetchStoredTexts(gateway)).join() === "bye,bye");
  await waitUntil(async () => (await (await gateway.fetch("/health")).json()).activeConnections === 0);
});

for (const isResumed of [false, true]) {
  test(`stop cancels ${isResumed ? "a resumed" : "the tab's own"} answer in every tab`, async (t) => {
    const { gateway, route, tab } = await startPartialAnswer(t);
    const other = await renderChat(gateway);
    await waitForState(other, "streaming", ["question", "one "]);
    await (isResumed ? other : tab).stop();
    await waitUntil(() => route.abortCount === 1);
    for (const each of [tab, other]) await waitForState(each, "ready", ["question", "one "]);
  });
}

test("a followed answer that fails is an error", async (t) => {
  const { gateway, write } = await startPartialAnswer(t);
  const other = await renderChat(gateway);
  await waitForState(other, "streaming", ["question", "one "]);
  write({ type: "error", errorText: "overloaded" });
  await waitForState(other, "error", ["question", "one "]);
  assert.equal(other.error.message, "overloaded");
});

test("a prompt that precedes the history is sent after it, with the initial messages", async (t) => {
  const messages = [{ id: "greeting", role: "assistant", parts: [{ type: "text", text: "Hi" }] }];
  const { gateway, route } = await startRouteGateway(t, () =>
    createAnswerChunks(undefined, ...createTextChunks("t", "ok")),
  );
  await (await renderChat(gateway, { messages })).sendMessage({ text: "first" });
  const token = Promise.withResolvers();
  const tab = await renderChat(gateway, { messages }, { token: () => (t.signal.aborted ? "" : token.promise) });
  void tab.sendMessage({ text: "second" });
  await waitForState(tab, "submitted", ["Hi", "second"]);
  assert.equal(tab.isHistoryLoaded, false);
  token.resolve(createToken());
  await waitUntil(() => tab.isHistoryLoaded);
  await waitForState(tab, "ready", ["Hi", "first", "ok", "second", "ok"]);
  assert.deepEqual(listTexts(JSON.parse(route.requests[1])), ["Hi", "first", "ok", "second"]);
});

test("local changes survive another tab's turn, and clearing the chat supersedes it", async (t) => {
  const gateway = await Gateway.start(t);
  const [tab, other] = [
    await renderChat(gateway, {}, { agent: "echo" }),
    await renderChat(gateway, {}, { agent: "echo" }),
  ];
  await tab.sendMessage({ text: "one" });
  await waitForState(other, "ready", ["one", "one"]);
  other.setMessages(([first]) => [{ ...first, parts: [{ type: "text", text: "local" }] }]);
  await gateway.createClient().ask("two").text();
  await waitForState(other, "ready", ["local", "two", "two"]);
  other.setMessages([]);
  await other.sendMessage({ text: "three" });
  for (const each of [tab, other]) await waitForState(each, "ready", ["three", "three"]);
});

test("a tool runs in one tab, and in another once that tab has closed", async (t) => {
  const gateway = await startConfirmingWorker(t);
  const callers = [];
  const tab = await renderChat(gateway, { onToolCall: () => void callers.push("first") });
  const other = await renderChat(gateway, {
    sendAutomaticallyWhen,
    onToolCall({ toolCall: { toolCallId } }) {
      callers.push("second");
      void other.addToolOutput({ tool: "confirm", toolCallId, output: "yes" });
    },
  });
  await tab.sendMessage({ text: "delete" });
  await waitForState(other, "ready", ["delete", "Sure? "]);
  assert.deepEqual(callers, ["first"]);
  tab.unmount();
  await waitForState(other, "ready", ["delete", "Sure? yes"]);
  assert.deepEqual(callers, ["first", "second"]);
});

test("an output after a later message reaches the worker without another request", async (t) => {
  const tab = await renderChat(await startConfirmingWorker(t), { sendAutomaticallyWhen });
  for (const text of ["delete", "hi"]) await tab.sendMessage({ text });
  await waitForState(tab, "ready", ["delete", "Sure? ", "hi", "hello"]);
  await tab.addToolOutput({ tool: "confirm", toolCallId: listToolParts(tab)[0].toolCallId, output: "yes" });
  await waitForState(tab, "ready", ["delete", "Sure? yes", "hi", "hello"]);
});

test("a new login replaces the previous user's messages", async (t) => {
  const gateway = await Gateway.start(t);
  const createLogin = (sub) => ({
    transport: new HaipChatTransport({
      url: gateway.url,
      token: () => (t.signal.aborted ? "" : createToken({ sub })),
      agent: "echo",
    }),
  });
  const tab = await renderChat(gateway, createLogin("first"));
  await tab.sendMessage({ text: "private" });
  await waitForState(tab, "ready", ["private", "private"]);
  tab.render(createLogin("second"));
  await waitForState(tab, "ready", []);
  await tab.sendMessage({ text: "hi" });
  await waitForState(tab, "ready", ["hi", "hi"]);
});

test("an answer outlives a string token that a render has refreshed", async (t) => {
  const chunks = createAnswerChunks(undefined, ...createTextChunks("t", "one ", "two"));
  const stream = new PassThrough({ objectMode: true });
  const { gateway, route } = await startRouteGateway(t, () => stream);
  const shortLivedToken = createToken({ ttlSeconds: 3 });
  const transportOptions = { token: shortLivedToken };
  const tab = await renderChat(gateway, {}, transportOptions);
  const expiredTab = await renderChat(gateway, {}, { token: shortLivedToken });
  void tab.sendMessage({ text: "question" });
  transportOptions.token = createToken();
  await waitUntil(() => route.requests.length === 1);
  tab.render();
  await waitUntil(() => expiredTab.status === "error");
  for (const chunk of chunks) stream.write(chunk);
  stream.end();
  await waitForState(tab, "ready", ["question", "one two"]);
});

test("a string token that is refreshed after its expiry clears the error", async (t) => {
  const transportOptions = { token: createToken({ ttlSeconds: 2 }) };
  const tab = await renderChat(await Gateway.start(t), {}, transportOptions);
  await waitForState(tab, "error", []);
  assert.equal(tab.error.code, "TOKEN_EXPIRED");
  transportOptions.token = createToken();
  tab.render();
  await waitForState(tab, "ready", []);
});

test("a rejected token is an error", async (t) => {
  const tab = await renderChat(await Gateway.start(t), {}, { token: `${createToken()}x` });
  await waitForState(tab, "error", []);
  assert.equal(tab.error.code, "UNAUTHORIZED");
});

test("rendering on a server opens no socket", () => {
  const transport = new HaipChatTransport({ url: "ws://127.0.0.1", token: assert.fail, dial: assert.fail });
  const messages = [{ id: "m", role: "user", parts: [{ type: "text", text: "initial" }] }];
  const Component = () => listTexts(useHaipChat({ id: "chat", transport, messages })).join();
  assert.equal(renderToString(createElement(Component)), "initial");
});

test("an answer that the app stores under its own id is shown once", async (t) => {
  const { gateway, tab, finish } = await startPartialAnswer(t);
  finish();
  await waitForState(tab, "ready", ["question", "one two"]);
  const other = await renderChat(gateway, { messages: [tab.messages[0], { ...tab.messages[1], id: "row-2" }] });
  await other.sendMessage({ text: "next" });
  await waitForState(other, "ready", ["question", "one two", "next", "one two"]);
});

test("a route's client tool runs once after a reload that interrupted it", async (t) => {
  const call = { type: "tool-input-available", toolCallId: "call", toolName: "locate", input: {} };
  const { gateway, route } = await startRouteGateway(t, (_, index) =>
    createAnswerChunks(undefined, ...(index ? createTextChunks("t", "Oslo") : [call])),
  );
  const before = await renderChat(gateway);
  await before.sendMessage({ text: "where?" });
  before.unmount();
  const addOutput = ({ toolCall }) =>
    void tab.addToolOutput({ tool: "locate", toolCallId: toolCall.toolCallId, output: 1 });
  const tab = await renderChat(gateway, { sendAutomaticallyWhen, onToolCall: addOutput });
  await waitForState(tab, "ready", ["where?", "Oslo"]);
  assert.equal(route.requests.length, 2);
});

test("a tab keeps its messages when the conversation expires, and supplies them again", async (t) => {
  const respond = () => createAnswerChunks(undefined, ...createTextChunks("t", "ok"));
  const { gateway, route } = await startRouteGateway(t, respond, "--retention", "1s", "--session-ttl", "1s");
  const network = new Network();
  const tab = await renderChat(gateway, {}, { dial: network.dial, maxBackoffMs: 50 });
  await tab.sendMessage({ text: "one" });
  network.goOffline();
  await waitUntil(async () => (await gateway.fetch("/conversations/chat")).status === 404);
  void tab.sendMessage({ text: "two" });
  await waitForState(tab, "submitted", ["one", "ok", "two"]);
  network.goOnline();
  await waitForState(tab, "ready", ["one", "ok", "two", "ok"]);
  assert.deepEqual(listTexts(JSON.parse(route.requests.at(-1))), ["one", "ok", "two"]);
  await waitForState(await renderChat(gateway), "ready", ["one", "ok", "two", "ok"]);
  assert.deepEqual(await fetchStoredTexts(gateway), ["one", "ok", "two", "ok"]);
});

test("a rejected prompt stays in the chat", async (t) => {
  const gateway = await Gateway.start(t);
  const tab = await renderChat(gateway, {}, { agent: "echo", maxQueuedBytes: 4096 });
  const text = "x".repeat(8192);
  await tab.sendMessage({ text });
  await waitForState(tab, "error", [text]);
  assert.equal(tab.error.code, "QUEUE_FULL");
});
