// Each scenario runs through `DefaultChatTransport` and through the gateway, and both must have the same outcome.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { Chat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { dial } from "haip-gateway-client";
import { createAnswerChunks, createTextChunks, startBackend, startRouteGateway } from "../support/chat-backends.js";
import {
  createIdGenerator,
  createPage,
  createTransport,
  listToolParts,
  loadPage,
  toJson,
} from "../support/chat-page.js";
import { EVERY_CHUNK } from "../support/ui-chunks.js";
import { waitUntil } from "../support/wait-until.js";

const IMAGE = { type: "file", mediaType: "image/png", filename: "a.png", url: `data:;base64,${"QUJD".repeat(40_000)}` };
const CALL = { type: "tool-input-available", toolCallId: "call", toolName: "refund", input: { amount: 5 } };
const APPROVAL = { type: "tool-approval-request", toolCallId: "call", approvalId: "approval", signature: "signed" };

const answerWithText = (_, index) =>
  createAnswerChunks(`answer-${index}`, ...createTextChunks("t", "Answer ", `${index}`));
const answerWithoutId = (_, index) => createAnswerChunks(undefined, ...createTextChunks("t", `Answer ${index}`));

/** The first answer has `chunks`. A request that continues a message gets `continuation`. */
const answerInTwoParts = (chunks, continuation, messageId) => (body, index) => {
  if (index === 0) return createAnswerChunks(messageId, ...chunks);
  if (!body.messageId) return answerWithText(body, index);
  const [start, ...rest] = createAnswerChunks(messageId, ...createTextChunks("t", "Continued"));
  return [start, ...continuation, ...rest];
};

async function sendPrompts(chat, ...texts) {
  for (const text of texts) await chat.sendMessage({ text });
}

const waitForContinuation = (chat) =>
  waitUntil(() => chat.status === "ready" && JSON.stringify(chat.messages).includes("Continued"));

async function respondToApproval(chat, approved) {
  await sendPrompts(chat, "refund");
  await chat.addToolApprovalResponse({ id: "approval", approved, reason: "checked" });
  await waitForContinuation(chat);
}

const OUTPUT = { type: "tool-output-available", toolCallId: "call", output: "refunded" };

const SCENARIOS = {
  "every chunk type": {
    respond: (body, index) => (index ? answerWithText(body, index) : EVERY_CHUNK),
    run: (chat) => sendPrompts(chat, "everything", "next"),
  },
  "files, metadata and bodies": {
    options: { body: async () => ({ tenant: "t", model: "small" }) },
    async run(chat) {
      await chat.sendMessage(
        { text: "look \ud83d", files: [IMAGE], metadata: { 2: 1, a: 1e21 } },
        { body: { model: "x" } },
      );
      await chat.sendMessage({ files: [IMAGE] });
    },
  },
  prepareSendMessagesRequest: {
    options: {
      prepareSendMessagesRequest: ({ id, messages, requestMetadata }) => ({
        body: { id, message: messages.at(-1), requestMetadata },
      }),
    },
    async run(chat) {
      await chat.sendMessage({ text: "one" }, { metadata: "m" });
      await sendPrompts(chat, "two");
    },
  },
  "initial messages": {
    messages: [
      { id: "system", role: "system", parts: [{ type: "text", text: "Be brief" }] },
      { id: "old-1", role: "user", parts: [{ type: "text", text: "Earlier" }, IMAGE] },
      { id: "old-2", role: "assistant", parts: [{ type: "reasoning", text: "hmm" }] },
    ],
    run: (chat) => sendPrompts(chat, "one", "two"),
  },
  "an edit": {
    async run(chat) {
      await sendPrompts(chat, "one", "two", "three");
      await chat.sendMessage({ text: "edited", messageId: chat.messages[2].id });
      await sendPrompts(chat, "four");
    },
  },
  regenerations: {
    async run(chat) {
      await sendPrompts(chat, "one", "two", "three");
      await chat.regenerate();
      await chat.regenerate({ messageId: chat.messages[3].id });
      await chat.regenerate({ messageId: chat.messages[2].id });
    },
  },
  "deleted messages": {
    async run(chat) {
      await sendPrompts(chat, "one", "two");
      chat.messages = chat.messages.slice(0, 2);
      await sendPrompts(chat, "three");
    },
  },
  "a granted approval": {
    respond: answerInTwoParts([CALL, APPROVAL], [OUTPUT], "answer"),
    run: (chat) => respondToApproval(chat, true),
  },
  "a denied approval, from a route that sends no id": {
    respond: answerInTwoParts([CALL, APPROVAL], [{ type: "tool-output-denied", toolCallId: "call" }]),
    run: (chat) => respondToApproval(chat, false),
  },
  "an approval after a later message": {
    respond: answerInTwoParts([CALL, APPROVAL], [OUTPUT], "answer"),
    async run(chat) {
      await sendPrompts(chat, "refund", "later");
      await chat.addToolApprovalResponse({ id: "approval", approved: true });
      await chat.sendMessage();
    },
  },
  "a client tool": {
    respond: answerInTwoParts([CALL], [], "answer"),
    runTool: (chat, { toolCallId }) => void chat.addToolOutput({ tool: "refund", toolCallId, output: "done" }),
    run: (chat) => sendPrompts(chat, "refund").then(() => waitForContinuation(chat)),
  },
  "a route that sends no id": {
    respond: answerWithoutId,
    hasLocalLastId: true,
    async run(chat) {
      await sendPrompts(chat, "one", "two", "three");
      await chat.regenerate();
    },
  },
  "an error chunk, and a retry": {
    respond: (body, index) =>
      index === 1
        ? answerWithText(body, index)
        : [...answerWithText(body, index).slice(0, 4), { type: "error", errorText: "overloaded" }],
    async run(chat) {
      await sendPrompts(chat, "one");
      await chat.regenerate();
      await sendPrompts(chat, "two");
    },
  },
  "an abort chunk": {
    respond: (body, index) => [...answerWithText(body, index).slice(0, 4), { type: "abort", reason: "timeout" }],
    run: (chat) => sendPrompts(chat, "one", "two"),
  },
  "a 402 response, and a retry": {
    respond: (body, index) => (index ? answerWithText(body, index) : { status: 402, text: "Out of Credits" }),
    async run(chat) {
      await sendPrompts(chat, "one");
      await chat.sendMessage();
    },
  },
};

/** Returns everything that the app can observe. */
async function runScenario(transport, { run, runTool, messages }) {
  const calls = [];
  const chat = new Chat({
    id: "chat",
    transport,
    messages: structuredClone(messages),
    generateId: createIdGenerator("client-"),
    sendAutomaticallyWhen: (event) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(event) ||
      (!!runTool && lastAssistantMessageIsCompleteWithToolCalls(event)),
    onToolCall: ({ toolCall }) => (calls.push(toJson(toolCall)), runTool?.(chat, toolCall)),
    onData: (part) => calls.push(toJson(part)),
    onFinish: (event) => calls.push(toJson({ ...event, messages: undefined })),
    onError: ({ name, message, statusCode }) => calls.push({ name, message, statusCode }),
  });
  await run(chat);
  return { messages: toJson(chat.messages), status: chat.status, calls };
}

/** A `dial` that disconnects instead of forwarding a data frame, once for each frame in each direction. */
function createDisconnectingDial() {
  const droppedIds = new Set();
  const disconnectingDial = (url, protocols, events) => {
    let isClosed = false;
    const shouldForward = (data, direction) => {
      const { id, type } = JSON.parse(data);
      if (!isClosed && /^(MESSAGE|RUN|TOOL|EVENT)/.test(type) && !droppedIds.has(direction + id)) {
        droppedIds.add(direction + id);
        isClosed = true;
        setImmediate(() => events.close(1006, ""));
      }
      return !isClosed;
    };
    const socket = dial(url, protocols, {
      ...events,
      message: (data) => shouldForward(data, "in") && events.message(data),
    });
    return { ...socket, send: (data) => shouldForward(data, "out") && socket.send(data) };
  };
  return { dial: disconnectingDial, droppedIds };
}

describe("with a disconnect at every frame", { concurrency: 4 }, () => {
  for (const [name, { respond = answerWithText, options, ...scenario }] of Object.entries(SCENARIOS)) {
    test(name, async (t) => {
      const directRoute = await startBackend(t, respond);
      const expected = await runScenario(new DefaultChatTransport({ api: directRoute.url, ...options }), scenario);
      const { gateway, route } = await startRouteGateway(t, respond);
      const { dial, droppedIds } = createDisconnectingDial();
      const transport = createTransport(gateway, { ...options, dial, maxBackoffMs: 1 });
      assert.deepEqual(await runScenario(transport, scenario), expected);
      assert.deepEqual(route.requests, directRoute.requests);
      assert.ok(droppedIds.size > 10);
      for (const reader of [transport, createTransport(gateway)]) {
        const messages = toJson(await reader.loadMessages("chat"));
        if (scenario.hasLocalLastId) messages.at(-1).id = expected.messages.at(-1).id;
        assert.deepEqual(messages, expected.messages);
      }
    });
  }
});

for (const [name, respond] of Object.entries({
  "an answer": () => EVERY_CHUNK,
  "a continuation": (_, index) =>
    index
      ? [OUTPUT, ...createAnswerChunks("answer", ...createTextChunks("t", "One", "two"))]
      : [...EVERY_CHUNK, CALL, APPROVAL],
})) {
  test(`a reload after each chunk of ${name} completes it, and runs no tool`, async (t) => {
    const run = async (chat) => {
      await sendPrompts(chat, "everything");
      if (listToolParts(chat).at(-1).state !== "approval-requested") return;
      await chat.addToolApprovalResponse({ id: "approval", approved: true });
      await chat.sendMessage();
    };
    const direct = new Chat({
      transport: new DefaultChatTransport({ api: (await startBackend(t, respond)).url }),
      generateId: createIdGenerator("client-"),
      id: "chat",
    });
    await run(direct);

    const pages = [];
    const { gateway } = await startRouteGateway(t, async function* (body, index) {
      const chunks = respond(body, index);
      for (const chunk of chunks) {
        if (chunks.at(-1) !== APPROVAL) pages.push(await loadPage(gateway, { onToolCall: assert.fail }));
        yield chunk;
      }
    });
    await run(createPage(gateway, { generateId: createIdGenerator("client-") }));
    assert.ok(pages.length > 5);
    for (const page of pages) {
      await page.resumed;
      assert.deepEqual([page.error, toJson(page.messages)], [undefined, toJson(direct.messages)]);
    }
  });
}
