import assert from "node:assert/strict";
import { test } from "node:test";
import { convertToModelMessages, createUIMessageStreamResponse, streamText } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { ChatLog } from "../../dist/chat/chat-log.js";
import {
  createAgent,
  generateText,
  getSnapshot,
  inRun,
  readStoredTexts,
  reloadAgent,
  sendPrompt,
} from "../support/ag-ui.js";
import { Gateway, createToken } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

const createMessage = (id, role, text, ...parts) => ({ id, role, parts: [{ type: "text", text }, ...parts] });
const USER = { role: "user", subject: "tester" };
const AGENT = { role: "agent", subject: "fleet" };
const CHUNKS = [
  { type: "start", messageId: "answer" },
  { type: "data-title", data: "x".repeat(2 << 20) },
  { type: "text-start", id: "text" },
  { type: "text-delta", id: "text", delta: "Hello" },
  { type: "text-end", id: "text" },
  { type: "tool-input-available", toolCallId: "call", toolName: "find", input: {} },
  { type: "tool-output-available", toolCallId: "call", output: 1 },
  { type: "finish" },
];

async function startFixture(t, createOutput) {
  const gateway = await Gateway.start(t);
  const fixture = { gateway, prompts: [], errors: [] };
  const reply = (prompt) => (fixture.prompts.push(prompt), createOutput(prompt));
  const worker = gateway.createWorker({ token: createToken({ sub: "fleet", role: "agent" }), reply });
  worker.on("error", (error) => fixture.errors.push(error.cause?.message ?? error.code));
  fixture.openLog = async (claims) => {
    const log = new ChatLog(
      { url: gateway.url, token: createToken(claims), conversation: "chat", agent: "bot" },
      "ai-sdk",
    );
    t.after(() => log.client.close());
    await log.client.ready;
    return log;
  };
  return fixture;
}

function sendTurn(log, messages = [createMessage("u1", "user", "hi")], options) {
  const last = messages.at(-1);
  const prompt = last.role === "user" ? last.parts[0].text : undefined;
  return log.send({ body: { model: "large", messages }, messages, prompt, ...options });
}

const readEntries = (turn) => Array.fromAsync(turn.events());
const getChunks = (entries) => entries.flatMap((entry) => entry.native ?? []);

test("a reply gets the page's body, files and ids, and the token's claims", async (t) => {
  const { prompts, openLog } = await startFixture(t, () => "noted");
  const log = await openLog({ plan: "pro" });
  const file = { mediaType: "image/png", filename: "a.png", url: `data:image/png;base64,${"A".repeat(3 << 20)}` };
  const messages = [
    createMessage("u1", "user", "first"),
    createMessage("a1", "assistant", "noted"),
    createMessage("a2", "assistant", "written by the page"),
    createMessage("u2", "user", "look", { type: "file", ...file }),
  ];
  await readEntries(sendTurn(log, messages.slice(0, 1)));
  await readEntries(sendTurn(log, messages));
  assert.equal(prompts.length, 2);
  const { text, messageId, files, body, uiMessages, sender, claims } = prompts[1];
  assert.deepEqual([text, messageId, files, sender, claims.plan], ["look", "u2", [file], USER, "pro"]);
  assert.deepEqual([body, uiMessages], [{ model: "large", messages }, messages]);
  assert.deepEqual(
    prompts[1].messages,
    messages.map(({ id, role, parts }) => ({ id, role, text: parts[0].text, sender: id === "a1" ? AGENT : USER })),
  );
});

test("each message of a shared list has the subject that wrote it", async (t) => {
  const { prompts, openLog } = await startFixture(t, () => "noted");
  const messages = [];
  for (const sub of ["first", "second"]) {
    messages.push(createMessage(sub, "user", sub));
    await readEntries(sendTurn(await openLog({ sub, conversation: "chat" }), messages));
  }
  assert.deepEqual(
    prompts[1].messages.map(({ sender }) => sender.subject),
    ["first", "second"],
  );
});

test("an edit, a continuation and a plain prompt are each answered once, with the surviving messages", async (t) => {
  const { gateway, prompts, openLog } = await startFixture(t, ({ text }) => `re: ${text}`);
  const log = await openLog();
  const first = sendTurn(log);
  await readEntries(first);
  const edited = createMessage("u1", "user", "edited");
  await readEntries(sendTurn(log, [edited], { supersedes: first }));
  await readEntries(sendTurn(log, [edited, createMessage("a1", "assistant", "re: edited")]));
  await gateway.createClient().ask("plain").text();
  assert.deepEqual(
    prompts.map(({ messageId, messages }) => [messageId === undefined, ...messages.map(({ text }) => text)]),
    [
      [false, "hi"],
      [false, "edited"],
      [true, "edited", "re: edited"],
      [false, "edited", "re: edited", "re: ", "plain"],
    ],
  );
  assert.deepEqual(
    [prompts[3].body, prompts[3].claims.sub, prompts[3].uiMessages.at(-1).parts],
    [{}, "tester", [{ type: "text", text: "plain" }]],
  );
});

for (const [name, createOutput] of Object.entries({
  "an iterable": () => CHUNKS,
  "a ReadableStream": async () => ReadableStream.from(CHUNKS),
  "a Response": () => createUIMessageStreamResponse({ stream: ReadableStream.from(CHUNKS) }),
})) {
  test(`${name} of UI message chunks reaches the page, a reload and the plain view`, async (t) => {
    const { gateway, openLog } = await startFixture(t, createOutput);
    const entries = await readEntries(sendTurn(await openLog()));
    assert.deepEqual([getChunks(entries), entries.at(-1).status], [CHUNKS, "OK"]);
    assert.deepEqual(getChunks((await openLog()).turns[0].entries), CHUNKS);
    assert.deepEqual(await readStoredTexts(gateway), ["hi", "Hello"]);
  });
}

test("the documented streamText reply answers a plain client", async (t) => {
  const usage = { inputTokens: { total: 1 }, outputTokens: { total: 1 } };
  const doStream = ({ prompt }) => ({
    stream: ReadableStream.from([
      { type: "text-start", id: "text" },
      { type: "text-delta", id: "text", delta: prompt.map(({ content }) => content[0].text).join("+") },
      { type: "text-end", id: "text" },
      { type: "finish", finishReason: { unified: "stop" }, usage },
    ]),
  });
  const model = new MockLanguageModelV4({ doStream });
  const { gateway } = await startFixture(t, async ({ uiMessages, signal }) =>
    streamText({ model, messages: await convertToModelMessages(uiMessages), abortSignal: signal }).toUIMessageStream(),
  );
  const client = gateway.createClient({ agent: "bot" });
  assert.deepEqual([await client.ask("a").text(), await client.ask("b").text()], ["a", "a+a+b"]);
});

test("a request that fails to load is retried, and one whose base is gone is sent again whole", async (t) => {
  const { prompts, errors, openLog } = await startFixture(t, () => "noted");
  const log = await openLog();
  const messages = ["u1", "u2"].map((id) => createMessage(id, "user", id));
  await readEntries(sendTurn(log, messages.slice(0, 1)));
  const statuses = [503, 410];
  t.mock.method(globalThis, "fetch", async () => new Response("", { status: statuses.shift() }), { times: 2 });
  assert.equal((await readEntries(sendTurn(log, messages))).at(-1).status, "OK");
  assert.deepEqual([statuses, errors, prompts.length, prompts[1].uiMessages], [[], [], 2, messages]);
  assert.deepEqual(
    (await openLog()).turns.map(({ request }) => request.literals.length),
    [1, 2],
  );
});

test("a cancel cancels a stream that is waiting for its next chunk", async (t) => {
  let isCancelled = false;
  const source = { start: (controller) => controller.enqueue(CHUNKS[0]), cancel: () => void (isCancelled = true) };
  const { openLog, errors } = await startFixture(t, () => new ReadableStream(source));
  const turn = sendTurn(await openLog());
  await waitUntil(() => turn.entries.length);
  await turn.cancel();
  await waitUntil(() => isCancelled);
  assert.deepEqual(errors, []);
});

test("an error chunk or a 4xx body reaches the page, and any other failure only the worker", async (t) => {
  const outputs = [
    [{ type: "error", errorText: "overloaded" }],
    new Response("no credit", { status: 402 }),
    new Response("secret", { status: 500 }),
    new Response("not SSE"),
    [new Uint8Array(1)],
  ];
  const { openLog, errors } = await startFixture(t, () => outputs.shift());
  const log = await openLog();
  const outcomes = [];
  while (outputs.length) {
    const entries = await readEntries(sendTurn(log));
    outcomes.push(entries.map((entry) => entry.native?.errorText ?? entry.data ?? entry.error.message));
  }
  const generic = ["the agent could not answer"];
  const rejected = ["no credit", "the agent rejected the request with HTTP status 402"];
  assert.deepEqual(outcomes, [["overloaded", "overloaded"], rejected, generic, generic, generic]);
  assert.match(errors.join("\n"), /500: secret\n.*text\/event-stream\n.*object with a `type`$/);
});

test("a worker answers an AG-UI page with AG-UI events", async (t) => {
  const respond = inRun(function* ({ state }) {
    yield { type: "STATE_SNAPSHOT", snapshot: { count: state.count + 1 } };
    yield* generateText("answer", "done");
  });
  const { gateway, prompts } = await startFixture(t, ({ body }) => respond(body));
  const agent = createAgent(gateway, { initialState: { count: 1 } });
  const image = { type: "image", source: { type: "data", mimeType: "image/png", value: "AAAA" } };
  agent.addMessage({ id: "image", role: "user", content: [image] });
  await agent.runAgent();
  assert.deepEqual(prompts[0].files, [
    { url: "data:image/png;base64,AAAA", mediaType: "image/png", filename: undefined },
  ]);
  assert.deepEqual([agent.state, agent.messages.at(-1).content], [{ count: 2 }, "done"]);
  assert.deepEqual(getSnapshot(await reloadAgent(gateway)), getSnapshot(agent));
});

test("a worker without reply gets an edited prompt with the surviving context", async (t) => {
  const gateway = await Gateway.start(t);
  gateway.createWorker().on("conversation", (conversation) => {
    conversation.on("event", ({ type, runId }) => {
      if (type !== "message-end") return;
      conversation.send(`after [${conversation.earlier.map(({ text }) => text)}]`, { runId });
      conversation.finishRun(runId);
    });
  });
  const agent = createAgent(gateway);
  for (const text of ["kept", "replaced"]) await sendPrompt(agent, text);
  agent.setMessages(agent.messages.slice(0, 2));
  await sendPrompt(agent, "replacement");
  assert.equal(agent.messages.at(-1).content, "after [kept,after []]");
});
