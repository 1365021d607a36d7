import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";
import { createToken } from "./gateway.js";

/** Headless Chromium, from `CHROMIUM` or `PATH`, with a fake microphone that beeps. */
export function launchBrowser() {
  const candidatePaths = process.env.PATH.split(delimiter).map((directory) => join(directory, "chromium"));
  const executablePath = process.env.CHROMIUM ?? candidatePaths.find(existsSync);
  assert.ok(executablePath, "install chromium, or set CHROMIUM to a browser");
  const args = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-quic"];
  return chromium.launch({ executablePath, args });
}

export const buildPlaygroundUrl = (gateway, settings) =>
  `http://${gateway.address}/#${new URLSearchParams({ token: createToken(), ...settings })}`;

/** Opens a tab. The test fails if the page throws or violates its content security policy. */
export async function openTab(t, browser, options) {
  const context = await browser.newContext(options);
  const pageErrors = [];
  context.setDefaultTimeout(30_000);
  context.on("weberror", (error) => pageErrors.push(error.error().message));
  context.on("console", (line) => /Content Security Policy/.test(line.text()) && pageErrors.push(line.text()));
  t.after(async () => {
    await context.close();
    assert.deepEqual(pageErrors, []);
  });
  return context.newPage();
}

export async function sendMessage(page, text) {
  await page.getByRole("textbox", { name: "Message" }).fill(text);
  await page.keyboard.press("Enter");
}
