// The transport's streams: stop, resume, failures and disposal.
import assert from "node:assert/strict";
import { test } from "node:test";
import { lastAssistantMessageIsCompleteWithToolCalls } from "ai";
import { newId } from "haip-gateway-client";
import { createPage, createTransport, fetchStoredTexts, listTexts, loadPage, toJson } from "../support/chat-page.js";
import { Gateway, createToken, getEvents, waitForConversation } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

/** A page that has sent a prompt, and an agent that has started its answer. */
async function startPartialAnswer(t, options) {
  const gateway = await Gateway.start(t);
  const opened = waitForConversation(gateway.createWorker());
  const page = createPage(gateway, options);
  const done = page.sendMessage({ text: "question" });
  const agent = await opened;
  const { runId } = await waitUntil(() => getEvents(agent, "message-end")[0]);
  const writer = agent.startMessage({ runId });
  writer.write("one ");
  await waitUntil(() => listTexts(page)[1] === "one ");
  const finish = () => (writer.end("two"), agent.finishRun(runId));
  return { gateway, page, done, agent, runId, finish };
}

test("after two completed runs there is no stream to resume", async (t) => {
  const gateway = await Gateway.start(t);
  const page = createPage(gateway, { agent: "echo" });
  await page.sendMessage({ text: "first" });
  await page.sendMessage({ text: "second" });
  assert.deepEqual([page.status, listTexts(page)], ["ready", ["first", "first", "second", "second"]]);
  const reloaded = createPage(gateway, { agent: "echo" });
  reloaded.messages = await reloaded.transport.loadMessages("chat");
  for (const { transport } of [page, reloaded])
    assert.equal(await transport.reconnectToStream({ chatId: "chat" }), null);
  assert.deepEqual(listTexts(reloaded), listTexts(page));
});

test("a gateway restart does not interrupt a streaming answer", async (t) => {
  const { gateway, page, done, finish } = await startPartialAnswer(t);
  await gateway.restart();
  finish();
  await done;
  assert.deepEqual([page.status, listTexts(page)], ["ready", ["question", "one two"]]);
});

test("stop cancels the run", async (t) => {
  const { page, agent, runId } = await startPartialAnswer(t);
  await page.stop();
  assert.equal((await waitUntil(() => getEvents(agent, "run-cancel")[0])).runId, runId);
  assert.deepEqual([page.status, listTexts(page)], ["ready", ["question", "one "]]);
});

test("a reloaded page resumes twice without duplicating the text, cancelling the run or rerunning a tool", async (t) => {
  const { gateway, page, agent, runId, finish } = await startPartialAnswer(t);
  const call = { callId: newId(), runId };
  agent.callTool(call, "search", { query: "q" });
  await agent.finishTool(call, "found");
  page.transport.close("chat");
  const reloaded = createPage(gateway, { messages: structuredClone(page.messages), onToolCall: assert.fail });
  const first = reloaded.resumeStream();
  await waitUntil(() => reloaded.status === "streaming");
  const second = reloaded.resumeStream();
  await first;
  await waitUntil(() => reloaded.status === "streaming");
  finish();
  await second;
  assert.deepEqual([reloaded.status, listTexts(reloaded)], ["ready", ["question", "one two"]]);
  assert.equal(reloaded.lastMessage.parts.find(({ type }) => type === "tool-search").output, "found");
  assert.deepEqual(getEvents(agent, "run-cancel"), []);
});

test("cancel stops a resumed answer", async (t) => {
  const { gateway, agent } = await startPartialAnswer(t);
  const reloaded = createPage(gateway);
  const resumed = reloaded.resumeStream();
  await waitUntil(() => reloaded.status === "streaming");
  await Promise.all([reloaded.transport.cancel("chat"), resumed]);
  await waitUntil(() => getEvents(agent, "run-cancel").length);
  assert.deepEqual([reloaded.status, listTexts(reloaded)], ["ready", ["one "]]);
});

test("a failed run and a closed connection are errors, not truncated answers", async (t) => {
  const failed = await startPartialAnswer(t);
  failed.agent.failRun(failed.runId, { code: "UPSTREAM", message: "the model is away" });
  const closed = await startPartialAnswer(t);
  closed.page.transport.close("chat");
  await Promise.all([failed.done, closed.done]);
  assert.deepEqual([failed.page.status, failed.page.error.message], ["error", "the model is away"]);
  assert.deepEqual([closed.page.status, closed.page.error.code], ["error", "CLOSED"]);
});

for (const renewed of [false, true]) {
  test(`a client tool runs once, and its message continues${renewed ? " with the next render's transport" : ""}`, async (t) => {
    let runs = 0;
    const clientTools = ["locate"];
    const { gateway, page, agent, runId, finish } = await startPartialAnswer(t, {
      clientTools,
      sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithToolCalls,
      onToolCall({ toolCall: { toolCallId } }) {
        runs++;
        if (renewed) page.transport = createPage(gateway, { clientTools }).transport;
        page.addToolOutput({ tool: "locate", toolCallId, output: "Oslo" });
      },
    });
    agent.callTool({ callId: newId(), runId }, "locate");
    assert.equal((await waitUntil(() => getEvents(agent, "tool-done")[0])).result, "Oslo");
    finish();
    await waitUntil(() => page.status === "ready" && listTexts(page)[1] === "one two");
    assert.deepEqual([runs, page.messages.length, getEvents(agent, "tool-done").length], [1, 2, 1]);
  });
}

test("disposing one chat does not interrupt another chat of the same transport", async (t) => {
  const { gateway, page, done, finish } = await startPartialAnswer(t);
  const other = createPage(gateway, { id: "other", transport: page.transport });
  await other.transport.loadMessages("other");
  await other.dispose();
  finish();
  await done;
  assert.deepEqual([page.status, listTexts(page)], ["ready", ["question", "one two"]]);
  assert.equal((await page.transport.loadMessages("chat")).length, 2);
});

test("disposing a chat cancels its run and closes its socket", async (t) => {
  const { gateway, page, agent } = await startPartialAnswer(t);
  const getConnectionCount = async () => (await (await gateway.fetch("/health")).json()).activeConnections;
  const initialCount = await getConnectionCount();
  await page.dispose();
  await waitUntil(() => getEvents(agent, "run-cancel").length);
  await waitUntil(async () => (await getConnectionCount()) === initialCount - 1);
});

test("an answer that ends just before the resume is completed", async (t) => {
  const { gateway, page, done, finish } = await startPartialAnswer(t);
  const messages = structuredClone(page.messages);
  const [loaded, stored] = [createPage(gateway), createPage(gateway, { messages })];
  loaded.messages = await loaded.transport.loadMessages("chat");
  finish();
  await done;
  for (const reloaded of [loaded, stored]) {
    assert.deepEqual(listTexts(reloaded), ["question", "one "]);
    await reloaded.resumeStream();
    assert.deepEqual([reloaded.status, listTexts(reloaded)], ["ready", ["question", "one two"]]);
    assert.equal(await reloaded.transport.reconnectToStream({ chatId: "chat" }), null);
  }
});

test("a resume completes every open answer, even after one that fails", async (t) => {
  const { gateway, page, agent, runId } = await startPartialAnswer(t);
  void page.sendMessage({ text: "another" });
  const second = await waitUntil(() => getEvents(agent, "message-end")[1]);
  const reloaded = await loadPage(gateway);
  await agent.failRun(runId, { code: "UPSTREAM", message: "overloaded" });
  agent.send("three", { runId: second.runId });
  agent.finishRun(second.runId);
  await reloaded.resumed;
  assert.deepEqual(
    [reloaded.error.message, listTexts(reloaded)],
    ["overloaded", ["question", "one ", "another", "three"]],
  );
});

test("a page that has only a part of an answer does not truncate it for others", async (t) => {
  const { gateway, page, done, finish } = await startPartialAnswer(t);
  const stale = createPage(gateway, { messages: structuredClone(page.messages) });
  finish();
  await done;
  void stale.sendMessage({ text: "next" });
  const messages = await waitUntil(async () => {
    const messages = await page.transport.loadMessages("chat");
    return messages.length === 3 && messages;
  });
  assert.deepEqual(listTexts({ messages }), ["question", "one two", "next"]);
});

test("a chat that starts without messages supersedes nothing", async (t) => {
  const gateway = await Gateway.start(t);
  const page = createPage(gateway, { agent: "echo" });
  await page.sendMessage({ text: "first" });
  await createPage(gateway, { transport: page.transport }).sendMessage({ text: "second" });
  assert.deepEqual(listTexts(await loadPage(gateway, { agent: "echo" })), ["first", "first", "second", "second"]);
});

test("the turns of a client without the SDK are loaded", async (t) => {
  const gateway = await Gateway.start(t);
  await gateway.createClient({ agent: "echo" }).ask("plain").text();
  const page = await loadPage(gateway, { agent: "echo" });
  await page.sendMessage({ text: "next" });
  assert.deepEqual(listTexts(page), ["plain", "plain", "next", "next"]);
  assert.deepEqual(toJson((await loadPage(gateway, { agent: "echo" })).messages), toJson(page.messages));
  assert.deepEqual(await fetchStoredTexts(gateway), listTexts(page));
});

test("a prompt does not supersede an answer that the page has not shown yet", async (t) => {
  const gateway = await Gateway.start(t);
  const opened = waitForConversation(gateway.createWorker());
  let nextToken = createToken();
  const page = createPage(gateway, { transport: createTransport(gateway, { token: () => nextToken }) });
  const firstDone = page.sendMessage({ text: "first" });
  const agent = await opened;
  const { runId } = await waitUntil(() => getEvents(agent, "message-end")[0]);
  void page.sendMessage({ text: "second" });
  await waitUntil(() => getEvents(agent, "message-end")[1]);
  // The first answer arrives while the third request waits for its token.
  nextToken = firstDone.then(() => createToken());
  void page.sendMessage({ text: "third" });
  agent.send("answer", { runId });
  agent.finishRun(runId);
  await waitUntil(() => getEvents(agent, "message-end")[2]);
  assert.deepEqual(await fetchStoredTexts(gateway), ["first", "second", "answer", "third"]);
});
