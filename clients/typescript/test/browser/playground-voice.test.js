// Hold to talk, and the open-microphone call.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { newId } from "haip-gateway-client";
import { launchBrowser } from "../support/browser.js";
import { getEvents, waitForConversation } from "../support/gateway.js";
import { installToneMicrophone, setToneGain } from "../support/microphone.js";
import { clickButton, openPlayground } from "../support/playground.js";
import { waitUntil } from "../support/wait-until.js";

const browser = await launchBrowser();
after(() => browser.close());

const waitForHint = (page, text) => page.locator("#voice-hint", { hasText: text }).waitFor();

async function pressTalkButton(page) {
  await page.getByRole("button", { name: "Hold to talk" }).focus();
  await page.keyboard.down("Space");
}

/** Counts the chunks that the page plays from now on, in `window.playedChunkCount`. */
const countPlayedChunks = (page) =>
  page.evaluate(() => {
    const { start } = AudioBufferSourceNode.prototype;
    window.playedChunkCount = 0;
    AudioBufferSourceNode.prototype.start = function (time) {
      window.playedChunkCount++;
      start.call(this, time);
    };
  });
const getPlayedChunkCount = (page) => page.evaluate(() => window.playedChunkCount);

test("Hold to talk explains the permission prompt, a short press and a refusal", async (t) => {
  const { page } = await openPlayground(t, browser, { agent: "echo" });
  await page.evaluate(() => {
    const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = (constraints) =>
      (window.permission = Promise.withResolvers()).promise.then(() => getUserMedia(constraints));
  });
  await clickButton(page, "Hold to talk");
  await waitForHint(page, "Allow it if the browser asks");
  await page.evaluate(() => window.permission.resolve());
  await waitForHint(page, "Hold the button down");
  await clickButton(page, "Call");
  await waitForHint(page, "Allow it if the browser asks");
  await page.evaluate(() => window.permission.reject(new Error("Permission denied")));
  await waitForHint(page, "No microphone: Permission denied");
  await page.getByRole("button", { name: "Call" }).waitFor();
});

test("Hold to talk reports an agent that ignores audio, until it replies", async (t) => {
  const { gateway, page } = await openPlayground(t, browser, { agent: "bot" });
  const agent = await waitForConversation(gateway.createWorker());
  await pressTalkButton(page);
  await waitUntil(() => getEvents(agent, "audio").length > 20);
  await page.keyboard.up("Space");
  await waitForHint(page, "No reply to your audio yet");
  agent.send("late");
  await page.locator("#voice-hint:empty").waitFor({ state: "attached" });
});

test("a second tab does not play the echo of the first tab's recording", async (t) => {
  const { page } = await openPlayground(t, browser, { agent: "echo" });
  const secondTab = await page.context().newPage();
  await secondTab.goto(page.url());
  await secondTab.getByRole("textbox", { name: "Message" }).click();
  await Promise.all([page, secondTab].map(countPlayedChunks));
  await pressTalkButton(page);
  await secondTab.locator(".assistant.voice", { hasText: /Voice, [1-9]/ }).waitFor();
  assert.equal(await getPlayedChunkCount(page), 0);
  await page.keyboard.up("Space");
  await waitUntil(async () => (await getPlayedChunkCount(page)) >= 50);
  assert.equal(await getPlayedChunkCount(secondTab), 0);
});

test("a call sends each utterance as Opus, and speech interrupts the agent", async (t) => {
  const { gateway, page } = await openPlayground(t, browser, { agent: "bot" });
  const agent = await waitForConversation(gateway.createWorker());
  await page.evaluate(installToneMicrophone);
  await countPlayedChunks(page);
  await clickButton(page, "Call");
  await waitForHint(page, "Listening");
  await setToneGain(page, 0.3);
  await waitUntil(() => getEvents(agent, "audio").length > 25);
  await setToneGain(page, 0);
  await waitUntil(() => getEvents(agent, "message-end").length === 1);

  const runId = newId();
  const packets = getEvents(agent, "audio");
  agent.startRun(runId);
  for (let index = 0; index < 900; index++) {
    const { bytes, mime } = packets[index % packets.length];
    agent.sendAudio(bytes, { mime, runId });
  }
  await page.locator(".assistant.voice", { hasText: "Voice, 18.0 s" }).waitFor();
  await waitUntil(async () => (await getPlayedChunkCount(page)) === 900);
  assert.deepEqual(getEvents(agent, "run-cancel"), []);
  await setToneGain(page, 0.3);
  const cancel = await waitUntil(() => getEvents(agent, "run-cancel")[0]);
  assert.ok(cancel.runId === runId && cancel.playedMs > 0 && cancel.playedMs < 18_000, `played ${cancel.playedMs} ms`);
  await page.locator("#stop:disabled").waitFor();

  await clickButton(page, "Hang up");
  await waitUntil(() => getEvents(agent, "message-end").length === 2);
  const utteranceIds = new Set(getEvents(agent, "audio").map(({ messageId }) => messageId));
  assert.deepEqual(
    [...utteranceIds],
    getEvents(agent, "message-end").map(({ messageId }) => messageId),
  );
  assert.deepEqual(new Set(packets.map(({ mime }) => mime)), new Set(["audio/opus"]));
  assert.equal(await page.evaluate(() => window.microphoneStream.active), false);
});
