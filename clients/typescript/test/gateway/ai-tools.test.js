// Client tools of workers and of the model agent, through the transport.
import assert from "node:assert/strict";
import { test } from "node:test";
import { lastAssistantMessageIsCompleteWithToolCalls as sendAutomaticallyWhen } from "ai";
import { startModelGateway } from "../support/chat-backends.js";
import { createPage, listTexts, listToolParts, loadPage, toJson } from "../support/chat-page.js";
import { startConfirmingWorker } from "../support/confirming-worker.js";
import { waitUntil } from "../support/wait-until.js";

const clientTools = ["confirm"];

function confirmCall(page, index, output) {
  return page.addToolOutput({ tool: "confirm", toolCallId: listToolParts(page)[index].toolCallId, output });
}

async function assertFinalTexts(gateway, page, expected) {
  await waitUntil(() => page.status === "ready" && listTexts(page).join() === expected.join());
  assert.deepEqual(toJson((await loadPage(gateway, { clientTools })).messages), toJson(page.messages));
}

test("ignored calls do not block later prompts", async (t) => {
  const page = createPage(await startConfirmingWorker(t), { clientTools, sendAutomaticallyWhen });
  for (const text of [...Array(6).fill("delete"), "hi"]) await page.sendMessage({ text });
  assert.deepEqual([page.error, listTexts(page).at(-1)], [undefined, "hello"]);
});

test("an output after a later message continues its own answer", async (t) => {
  const gateway = await startConfirmingWorker(t);
  const page = createPage(gateway, { clientTools, sendAutomaticallyWhen });
  for (const text of ["delete", "hi"]) await page.sendMessage({ text });
  await confirmCall(page, 0, "yes");
  await page.sendMessage();
  await assertFinalTexts(gateway, page, ["delete", "Sure? yes", "hi", "hello"]);
});

test("outputs for two runs are sent together, and both answers continue", async (t) => {
  const gateway = await startConfirmingWorker(t);
  const page = createPage(gateway, { clientTools, sendAutomaticallyWhen });
  for (const text of ["delete", "delete"]) await page.sendMessage({ text });
  await confirmCall(page, 0, "yes");
  await confirmCall(page, 1, "no");
  await assertFinalTexts(gateway, page, ["delete", "Sure? yes", "delete", "Sure? no"]);
});

for (const hasStoredMessages of [false, true]) {
  test(`a call from before a reload is shown, not run, and can be answered (stored messages: ${hasStoredMessages})`, async (t) => {
    const gateway = await startConfirmingWorker(t);
    const before = createPage(gateway, { clientTools });
    await before.sendMessage({ text: "delete" });
    const options = { clientTools, sendAutomaticallyWhen, onToolCall: assert.fail };
    const page = hasStoredMessages
      ? createPage(gateway, { ...options, messages: toJson(before.messages) })
      : await loadPage(gateway, options);
    await page.resumeStream();
    assert.deepEqual([page.error, toJson(page.messages)], [undefined, toJson(before.messages)]);
    await confirmCall(page, 0, "yes");
    await assertFinalTexts(gateway, page, ["delete", "Sure? yes"]);
  });
}

test("the model agent's call reaches onToolCall, and its output reaches the model", async (t) => {
  const call = { index: 0, id: "call_1", type: "function", function: { name: "locate", arguments: '{"exact":true}' } };
  const { gateway, model } = await startModelGateway(t, (messages) =>
    messages.at(-1).role === "tool" ? ["You are in Oslo"] : [{ tool_calls: [call] }],
  );
  const inputs = [];
  const page = createPage(gateway, {
    sendAutomaticallyWhen,
    onToolCall({ toolCall: { toolCallId, input } }) {
      inputs.push(input);
      void page.addToolOutput({ tool: "locate", toolCallId, output: { city: "Oslo" } });
    },
  });
  await page.sendMessage({ text: "where?" });
  await assertFinalTexts(gateway, page, ["where?", "You are in Oslo"]);
  const [, assistant, result] = JSON.parse(model.requests[1]).messages;
  assert.deepEqual([inputs, model.requests.length], [[{ exact: true }], 2]);
  assert.deepEqual(assistant.tool_calls[0].function, call.function);
  assert.deepEqual([result.tool_call_id, result.content], [assistant.tool_calls[0].id, '{"city":"Oslo"}']);
});
