// Unsent text, the status of runs, tool calls, and the record of lost frames.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { launchBrowser, sendMessage } from "../support/browser.js";
import { createToken, getEvents, waitForConversation } from "../support/gateway.js";
import {
  clickButton,
  openPlayground,
  startPartialAnswer,
  waitForStatus,
  waitForTexts,
  waitForTranscript,
  waitForValue,
} from "../support/playground.js";
import { waitUntil } from "../support/wait-until.js";

const browser = await launchBrowser();
after(() => browser.close());

const getPrompt = (page) => page.getByRole("textbox", { name: "Message" });

describe("the playground's chat", { concurrency: 2 }, () => {
  test("a reload warns of a message that is still sending, sends it, and keeps the draft", async (t) => {
    const { page } = await openPlayground(t, browser, { agent: "echo" });
    const dialogTypes = [];
    page.on("dialog", (dialog) => (dialogTypes.push(dialog.type()), dialog.accept()));
    await page.locator("#prompt:enabled").waitFor();
    await page.evaluate(() => (WebSocket.prototype.send = () => {}));
    await sendMessage(page, "in flight");
    await getPrompt(page).fill("draft");
    await page.reload();
    await waitForTranscript(page, "in flight", "in flight");
    await page.getByText("Stored", { exact: true }).waitFor();
    await page.reload();
    await waitForTranscript(page, "in flight", "in flight");
    assert.deepEqual([await getPrompt(page).inputValue(), dialogTypes], ["draft", ["beforeunload"]]);
  });

  for (const [description, droppedPattern, expected] of [
    ["a stored message whose ack was not received is not sent again", undefined, ["once", "once"]],
    ["a partly stored message is sent again whole", "MESSAGE_END", ["once", "Stopped", "once", "once"]],
  ]) {
    test(`after a reload, ${description}`, async (t) => {
      const { gateway, page } = await openPlayground(t, browser, { agent: "echo" });
      const observer = gateway.createClient({ conversation: "playground-echo" });
      await Promise.all([observer.ready, page.locator("#prompt:enabled").waitFor()]);
      await page.evaluate((droppedPattern) => {
        const { send } = WebSocket.prototype;
        WebSocket.prototype.send = function (data) {
          this.onmessage = null;
          if (!droppedPattern || !data.includes(droppedPattern)) send.call(this, data);
        };
      }, droppedPattern);
      await sendMessage(page, "once");
      await waitUntil(() => getEvents(observer, droppedPattern ? "text" : "run-end").length);
      await page.getByText("Sending", { exact: true }).waitFor();
      await page.reload();
      await page.locator("#prompt:enabled").waitFor();
      await waitForTranscript(page, ...expected);
    });
  }

  test("a draft survives the token's expiry, and is not given to another subject", async (t) => {
    const { page } = await openPlayground(t, browser, { agent: "echo" });
    const signIn = async (token) => {
      await page.getByLabel("Token or link").fill(token);
      await page.keyboard.press("Enter");
      await waitForStatus(page, "online");
    };
    const replaceToken = (token) =>
      Promise.all([
        page.waitForEvent("load"),
        page.evaluate((token) => (location.hash = `agent=echo&token=${token}`), token),
      ]);
    await getPrompt(page).fill("half a thought");
    await replaceToken(createToken({ ttlSeconds: 3 }));
    await page.getByRole("alert").getByText("TOKEN_EXPIRED").waitFor();
    assert.equal(await page.getByLabel("Your unsent text").inputValue(), "half a thought");
    await signIn(createToken({ sub: "other" }));
    assert.equal(await getPrompt(page).inputValue(), "");
    await replaceToken(createToken());
    await waitForValue(() => getPrompt(page).inputValue(), "half a thought");
  });

  test("a draft survives the deletion of its conversation", async (t) => {
    const { gateway, page } = await openPlayground(t, browser, { agent: "echo" });
    await getPrompt(page).fill("draft");
    await gateway.fetch("/conversations/playground-echo", { method: "DELETE" });
    await clickButton(page, "Reconnect with the same token");
    await waitForStatus(page, "online");
    assert.equal(await getPrompt(page).inputValue(), "draft");
  });

  test("a refused message returns to the box, with the reason on the message", async (t) => {
    const { page } = await startPartialAnswer(t, browser, { flags: ["--max-concurrent-runs", "1"] });
    await sendMessage(page, "one too many");
    await page.locator(".message", { hasText: "one too many" }).getByText("Not sent. RUN_LIMIT_EXCEEDED").waitFor();
    assert.equal(await getPrompt(page).inputValue(), "one too many");
    await waitForTranscript(page, "question", "one ", "one too many");
  });

  test("shows a pause, and what Stop did during it", async (t) => {
    const { page, writer } = await startPartialAnswer(t, browser);
    await clickButton(page, "Pause AGENT");
    await waitForTranscript(page, "question", "one ", "AGENT is paused");
    await page.locator("#frames").getByText("PAUSE_CHANNEL").waitFor();
    await writer.write("two");
    await clickButton(page, "Stop");
    await waitForTranscript(page, "question", "one ", "Stop sent. Resume AGENT to receive the end.");
    await clickButton(page, "Resume");
    await waitForTranscript(page, "question", "one two", "Stopped");
    await page.getByRole("button", { name: "Pause AGENT" }).waitFor();
  });

  test("shows a run's end below that run's last message, also in history", async (t) => {
    const { page, agent, runId } = await startPartialAnswer(t, browser);
    await sendMessage(page, "second");
    const second = await waitUntil(() => getEvents(agent, "message-end")[1]);
    await sendMessage(page, "third");
    const third = await waitUntil(() => getEvents(agent, "message-end")[2]);
    agent.send("three", { runId: third.runId });
    agent.finishRun(third.runId);
    agent.failRun(second.runId, { code: "BROKEN", message: "no answer" });
    agent.finishRun(runId, { status: "CANCELLED" });
    const expected = ["question", "one ", "Stopped", "second", "BROKEN: no answer", "third", "three"];
    await waitForTranscript(page, ...expected);
    await page.reload();
    await waitForTranscript(page, ...expected);
  });

  test("shows that it waits for the agent, and the progress of tool calls", async (t) => {
    const { gateway, page } = await openPlayground(t, browser, { agent: "bot" });
    await sendMessage(page, "weather?");
    await waitForTranscript(page, "weather?", "Waiting for bot… Is its worker running?");
    const agent = await waitForConversation(gateway.createWorker());
    const { runId } = await waitUntil(() => getEvents(agent, "message-end")[0]);
    const call = { callId: "call", runId };
    const waitForTools = (...expected) => waitForValue(() => page.locator(".tool-status").allTextContents(), expected);
    agent.callTool(call, "get_weather", { city: "<b>Oslo</b>" });
    agent.updateTool(call, { progress: 40 });
    await waitForTools("40%");
    await waitForTranscript(page, "weather?");
    agent.finishTool(call, "rain");
    await waitForTranscript(page, "weather?", "Waiting for bot…");
    await page.getByText("get_weather", { exact: true }).click();
    assert.deepEqual(await page.locator(".tool pre").allInnerTexts(), ['{\n  "city": "<b>Oslo</b>"\n}', "rain"]);
    agent.callTool({ callId: "unanswered", runId }, "get_time");
    agent.finishRun(runId);
    await waitForTools("done", "no result");
    await waitForTranscript(page, "weather?");
  });

  test("keeps the record of a lost frame, and lists FLOW_UPDATE only on request", async (t) => {
    const { page, writer } = await startPartialAnswer(t, browser);
    const writeParts = async (word) => {
      for (let index = 0; index < 250; index++) writer.write(word);
      await page.locator(".assistant", { hasText: word.repeat(250) }).waitFor();
    };
    const flowUpdateRows = page.locator("#frames tr:not(:has(.chip))", { hasText: "FLOW_UPDATE" });
    await clickButton(page, "Lose next frame");
    await writeParts("a");
    await writeParts("b");
    await page.locator("#frames").getByText('"b"').first().waitFor();
    assert.match(await page.locator("#losses").textContent(), /^lost seq \d+ [A-Z_]+ replayed after \d+ ms$/);
    assert.equal(await flowUpdateRows.count(), 0);
    await page.getByLabel("List FLOW_UPDATE").check();
    await writeParts("c");
    await flowUpdateRows.first().waitFor();
    writer.end();
    await waitForTexts(page, "question", `one ${["a", "b", "c"].map((word) => word.repeat(250)).join("")}`);
  });
});
