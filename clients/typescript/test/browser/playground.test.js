import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, describe, test } from "node:test";
import { launchBrowser, openTab, buildPlaygroundUrl, sendMessage } from "../support/browser.js";
import { issueCertificate } from "../support/certificate.js";
import { Gateway, getEvents, createToken } from "../support/gateway.js";
import {
  clickButton,
  getTexts,
  openPlayground,
  readCounter,
  startPartialAnswer,
  waitForStatus,
  waitForTexts,
} from "../support/playground.js";
import { waitUntil } from "../support/wait-until.js";

const browser = await launchBrowser();
after(() => browser.close());

describe("the playground", { concurrency: 2 }, () => {
  test("is served as it is committed", async (t) => {
    const gateway = await Gateway.start(t);
    for (const name of ["index.html", "playground.js", "playground.css"]) {
      const served = await (await gateway.fetch(`/${name.replace("index.html", "")}`)).text();
      const committed = readFileSync(new URL(`../../../../assets/playground/${name}`, import.meta.url), "utf8");
      assert.ok(served === committed, `the binary embeds a different ${name}: rebuild it`);
    }
  });

  test("uses wss:// when it is served over TLS", async (t) => {
    const gateway = await Gateway.start(t, ...issueCertificate().flags);
    const page = await openTab(t, browser, { ignoreHTTPSErrors: true });
    await page.goto(buildPlaygroundUrl(gateway, { agent: "echo" }).replace("http:", "https:"));
    await waitForStatus(page, "online");
    await sendMessage(page, "in private");
    await waitForTexts(page, "in private", "in private");
  });

  test("chats with the demo agent across a disconnect and a reload", async (t) => {
    const { gateway, page } = await openPlayground(t, browser);
    await sendMessage(page, "hello there");
    await page.locator(".assistant[aria-busy] .text:not(:empty)").waitFor();
    await clickButton(page, "Cut connection");
    await waitUntil(async () => (await readCounter(page, "resumes")) === 1);
    await page.reload();
    await page.locator(".assistant:not([aria-busy])").waitFor();
    const { messages } = await (await gateway.fetch("/conversations/playground-demo")).json();
    assert.match(messages[1].text, /hello there/);
    assert.deepEqual(await getTexts(page), ["hello there", messages[1].text]);
  });

  test("replays frames lost in an outage, and sends a prompt typed offline", async (t) => {
    const { page, agent, writer } = await startPartialAnswer(t, browser);
    await clickButton(page, "Cut connection");
    writer.write("two ");
    await sendMessage(page, "typed offline");
    await waitUntil(async () => (await readCounter(page, "resumes")) === 1);
    writer.end("three");
    await waitForTexts(page, "question", "one two three", "typed offline");
    await waitUntil(() => getEvents(agent, "text").some(({ text }) => text === "typed offline"));
    await waitUntil(async () => (await page.getByText("Stored", { exact: true }).count()) === 2);
  });

  test("resumes a streaming answer after a reload", async (t) => {
    const { page, writer } = await startPartialAnswer(t, browser);
    await Promise.all([page.reload(), writer.write("two ")]);
    await waitForTexts(page, "question", "one two ");
    writer.end("three");
    await waitForTexts(page, "question", "one two three");
  });

  test("resumes after a gateway restart", async (t) => {
    const { gateway, page, writer } = await startPartialAnswer(t, browser);
    await gateway.process.kill();
    await waitForStatus(page, "reconnecting");
    writer.end("two");
    await gateway.start();
    await waitForTexts(page, "question", "one two");
  });

  test("shares an answer with a second tab, whose Stop ends it in both", async (t) => {
    const { page, agent, writer } = await startPartialAnswer(t, browser);
    const opened = page.context().waitForEvent("page");
    await page.getByRole("link", { name: "Second tab" }).click();
    const tabs = [page, await opened];
    await waitForTexts(tabs[1], "question", "one ");
    await writer.write("two");
    await clickButton(tabs[1], "Stop");
    await waitUntil(() => getEvents(agent, "run-cancel").length);
    await writer.write(" too late");
    for (const tab of tabs) {
      await tab.getByText("Stopped").waitFor();
      await tab.locator("#stop:disabled").waitFor();
      assert.deepEqual(await getTexts(tab), ["question", "one two"]);
    }
  });

  test("stops the demo agent from the keyboard", async (t) => {
    const { gateway, page } = await openPlayground(t, browser);
    await sendMessage(page, "hello");
    await page.locator(".assistant .text:not(:empty)").waitFor();
    await page.keyboard.press("Escape");
    await page.getByText("Stopped").waitFor();
    const { messages } = await (await gateway.fetch("/conversations/playground-demo")).json();
    assert.deepEqual([messages[1].interrupted, (await getTexts(page))[1]], [true, messages[1].text]);
  });

  test("shows a gap, a pause and a replay in the inspector", async (t) => {
    const { page, writer } = await startPartialAnswer(t, browser);
    const channelView = page.locator("[data-channel=AGENT]");
    await clickButton(page, "Lose next frame");
    for (const word of ["two ", "three "]) writer.write(word);
    await waitForTexts(page, "question", "one two three ");
    for (const mark of ["buffered", "replayed"]) await channelView.locator(`.chip.${mark}`).first().waitFor();
    assert.equal(await readCounter(page, "gaps"), 1);

    await clickButton(page, "Pause AGENT");
    await sendMessage(page, "paused");
    await waitUntil(async () => (await page.getByText("Stored", { exact: true }).count()) === 2);
    await writer.end("four");
    const replayed = await readCounter(page, "replayed");
    await clickButton(page, "Replay last 10");
    await waitUntil(async () => (await readCounter(page, "replayed")) > replayed);
    assert.deepEqual(await getTexts(page), ["question", "one two three ", "paused"]);
    await clickButton(page, "Resume AGENT");
    await waitForTexts(page, "question", "one two three four", "paused");
  });

  test("sends microphone audio and receives its echo", async (t) => {
    const { gateway, page } = await openPlayground(t, browser, { agent: "echo" });
    const listener = gateway.createClient({ conversation: "playground-echo" });
    await listener.ready;
    await page.getByRole("button", { name: "Hold to talk" }).focus();
    await page.keyboard.down("Space");
    await page.locator(".user.voice", { hasText: /Voice, [2-9]/ }).waitFor();
    await page.keyboard.up("Space");
    await page.locator("#stop:enabled").waitFor();
    await waitUntil(async () => new Set(await getTexts(page)).size === 1);
    assert.equal((await getTexts(page)).length, 2);
    const chunks = getEvents(listener, "audio");
    assert.deepEqual([chunks[0].mime, chunks[0].bytes.length], ["audio/pcm;rate=16000", 640]);
    assert.ok(
      chunks.some(({ bytes }) => bytes.some(Boolean)),
      "the microphone was silent",
    );
    assert.deepEqual(listener.errors, []);
    assert.equal(await page.locator(".note:not(:empty)").count(), 0);
  });

  test("shows markup as text, at phone width without overflow", async (t) => {
    const { page } = await openPlayground(t, browser, { agent: "echo" }, { viewport: { width: 360, height: 740 } });
    const markup = `<img src=x onerror="document.title='owned'"><b>bold</b> &amp; ${"w".repeat(200)}`;
    await sendMessage(page, markup);
    await waitForTexts(page, markup, markup);
    assert.equal(await page.locator("main img, main b").count(), 0);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  });

  test("shows why a token was rejected, and accepts another", async (t) => {
    const gateway = await Gateway.start(t);
    const page = await openTab(t, browser);
    await page.goto(buildPlaygroundUrl(gateway, { token: createToken({ iat: 1, exp: 2 }) }));
    await page.getByRole("alert").getByText("TOKEN_EXPIRED").waitFor();
    await page.getByLabel("Token or link").fill(createToken());
    await page.keyboard.press("Enter");
    await waitForStatus(page, "online");
  });
});
