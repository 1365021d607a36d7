// With each kind of agent, the model sees what the page shows, and every other reader sees the same.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import {
  createAnswerChunks,
  createTextChunks,
  startModelGateway,
  startRouteGateway,
} from "../support/chat-backends.js";
import { createPage, createTransport, fetchStoredTexts, listTexts, loadPage, toJson } from "../support/chat-page.js";
import { Gateway, createToken } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

const IMAGE = { type: "file", mediaType: "image/png", url: "data:image/png;base64,iVBORw0KGgo=" };

/** Each starts a gateway whose agent answers with `respond(texts, input)`. */
const AGENTS = {
  async "an HTTP agent"(t, respond) {
    const answer = (body, index) =>
      createAnswerChunks(`answer-${index}`, ...createTextChunks("t", respond(listTexts(body), body)));
    return (await startRouteGateway(t, answer)).gateway;
  },
  async "the model agent"(t, respond) {
    const getText = ({ content }) =>
      Array.isArray(content) ? content.map(({ text }) => text ?? "").join("") : content;
    return (await startModelGateway(t, (messages) => [respond(messages.map(getText), messages)])).gateway;
  },
  async "a worker"(t, respond) {
    const gateway = await Gateway.start(t);
    const reply = ({ messages, files }) =>
      respond(
        messages.map(({ text }) => text),
        files,
      );
    const worker = gateway.createWorker({ reply });
    await waitUntil(() => worker.state.status === "online");
    return gateway;
  },
};

for (const [agentName, startAgent] of Object.entries(AGENTS)) {
  async function startFixture(t, pageOptions) {
    const requests = [];
    const gateway = await startAgent(t, (texts, input) => `answer ${requests.push({ texts, input })}`);
    const page = createPage(gateway, pageOptions);
    const assertTexts = async (expected) => {
      assert.deepEqual([page.error, listTexts(page)], [undefined, expected]);
      assert.deepEqual(requests.at(-1).texts, expected.slice(0, -1));
      assert.deepEqual(await fetchStoredTexts(gateway), expected);
      assert.deepEqual(toJson((await loadPage(gateway)).messages), toJson(page.messages));
    };
    return { gateway, page, requests, assertTexts };
  }

  describe(agentName, { concurrency: 4 }, () => {
    test("an edit and a regeneration supersede the old turns", async (t) => {
      const { page, assertTexts } = await startFixture(t);
      for (const text of ["one", "two", "three"]) await page.sendMessage({ text });
      await page.sendMessage({ text: "edited", messageId: page.messages[2].id });
      await assertTexts(["one", "answer 1", "edited", "answer 4"]);
      await page.regenerate({ messageId: page.messages[1].id });
      await assertTexts(["one", "answer 5"]);
    });

    test("the page supplies messages from before the adoption, and can edit them", async (t) => {
      const createMessage = (text, index) => ({
        id: text,
        role: index % 2 ? "assistant" : "user",
        parts: [{ type: "text", text }],
      });
      const { page, assertTexts } = await startFixture(t, { messages: ["q1", "a1", "q2", "a2"].map(createMessage) });
      await page.sendMessage({ text: "q3" });
      await assertTexts(["q1", "a1", "q2", "a2", "q3", "answer 1"]);
      await page.sendMessage({ text: "edited", messageId: "q2" });
      await assertTexts(["q1", "a1", "edited", "answer 2"]);
    });

    test("the page supplies the messages of a conversation that no longer exists", async (t) => {
      const { gateway, page, assertTexts } = await startFixture(t);
      await page.sendMessage({ text: "one" });
      page.transport.close("chat");
      await gateway.fetch("/conversations/chat", { method: "DELETE" });
      await page.sendMessage({ text: "two" });
      await assertTexts(["one", "answer 1", "two", "answer 2"]);
    });

    test("an image reaches the agent", async (t) => {
      const { page, requests, assertTexts } = await startFixture(t);
      await page.sendMessage({ text: "look", files: [IMAGE] });
      await assertTexts(["look", "answer 1"]);
      assert.ok(JSON.stringify(requests[0].input).includes(IMAGE.url));
    });

    test("a member of a shared conversation cannot rewrite another's messages", async (t) => {
      const { gateway, requests } = await startFixture(t);
      const createMemberToken = (sub) => createToken({ sub, conversation: "chat" });
      const owner = createPage(gateway, { transport: createTransport(gateway, { token: createMemberToken("owner") }) });
      await owner.sendMessage({ text: "mine" });
      const member = await loadPage(gateway, { token: createMemberToken("member") });
      await member.sendMessage({ text: "rewritten", messageId: member.messages[0].id });
      assert.deepEqual([member.error?.code, requests.length], ["UNAUTHORIZED", 1]);

      member.messages = toJson(owner.messages);
      member.messages[1].parts = [{ type: "text", text: "rewritten" }];
      await member.sendMessage({ text: "theirs" });
      const reloaded = await loadPage(gateway, { token: createMemberToken("owner") });
      assert.deepEqual(listTexts(reloaded), ["mine", "answer 1", "theirs", "answer 2"]);
    });
  });
}

test("a worker that returns a UI message stream gets the page's body and ids, and can use approvals", async (t) => {
  const gateway = await Gateway.start(t);
  const prompts = [];
  const call = { type: "tool-input-available", toolCallId: "call", toolName: "refund", input: {} };
  const approval = { type: "tool-approval-request", toolCallId: "call", approvalId: "approval" };
  const output = { type: "tool-output-available", toolCallId: "call", output: "refunded" };
  gateway.createWorker({
    reply(prompt) {
      const chunks = prompts.push(prompt) === 1 ? [call, approval] : [output, ...createTextChunks("t", "Done")];
      return ReadableStream.from(createAnswerChunks("answer", ...chunks));
    },
  });
  const page = createPage(gateway);
  await page.sendMessage({ text: "refund" }, { body: { model: "large" } });
  await page.addToolApprovalResponse({ id: "approval", approved: true });
  await page.sendMessage();
  assert.deepEqual([page.error, listTexts(page)], [undefined, ["refund", "Done"]]);
  assert.deepEqual([prompts[0].body.model, prompts[0].messageId], ["large", page.messages[0].id]);
  assert.equal(prompts[1].uiMessages[1].parts[1].state, "approval-responded");
  assert.deepEqual(toJson((await loadPage(gateway)).messages), toJson(page.messages));
});
