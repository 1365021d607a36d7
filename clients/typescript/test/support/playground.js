// Helpers for the tests that drive the playground.
import assert from "node:assert/strict";
import { openTab, buildPlaygroundUrl, sendMessage } from "./browser.js";
import { Gateway, getEvents, waitForConversation } from "./gateway.js";
import { waitUntil } from "./wait-until.js";

export const getTexts = (page) => page.locator(".message .text").allTextContents();
export const readCounter = async (page, id) => Number(await page.locator(`#${id}`).textContent());
export const clickButton = (page, name) => page.getByRole("button", { name, exact: true }).click();
export const waitForStatus = (page, name) => page.locator(`#status[data-status=${name}]`).waitFor();

/** Polls until `getValue` resolves to `expected`. On a timeout, the assertion shows the difference. */
export const waitForValue = (getValue, expected) =>
  waitUntil(async () => JSON.stringify(await getValue().catch(String)) === JSON.stringify(expected)).catch(async () =>
    assert.deepEqual(await getValue(), expected),
  );
export const waitForTexts = (page, ...expected) => waitForValue(() => getTexts(page), expected);

/** Waits for the messages and the non-empty notes, in display order. */
export const waitForTranscript = (page, ...expected) =>
  waitForValue(() => page.locator("#messages :is(.text, .note:not(:empty))").allTextContents(), expected);

export async function openPlayground(t, browser, settings, { flags = [], ...contextOptions } = {}) {
  const gateway = await Gateway.start(t, ...flags);
  const page = await openTab(t, browser, contextOptions);
  await page.goto(buildPlaygroundUrl(gateway, settings));
  await waitForStatus(page, "online");
  return { gateway, page };
}

/** A page that has sent a prompt, and an agent whose unfinished answer the test controls. */
export async function startPartialAnswer(t, browser, options) {
  const { gateway, page } = await openPlayground(t, browser, { agent: "bot" }, options);
  const agent = await waitForConversation(gateway.createWorker());
  await sendMessage(page, "question");
  const { runId } = await waitUntil(() => getEvents(agent, "message-end")[0]);
  const writer = agent.startMessage({ runId });
  writer.write("one ");
  await waitForTexts(page, "question", "one ");
  return { gateway, page, agent, writer, runId };
}
