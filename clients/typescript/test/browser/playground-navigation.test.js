// Signing in, choosing an agent, and moving between conversations.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { launchBrowser, openTab, buildPlaygroundUrl, sendMessage } from "../support/browser.js";
import { Gateway, createTempDirectory, createToken, spawnHaip, waitForListenAddress } from "../support/gateway.js";
import { clickButton, openPlayground, waitForStatus, waitForTexts, waitForValue } from "../support/playground.js";

const browser = await launchBrowser();
after(() => browser.close());

const getPicker = (page) => page.getByRole("combobox", { name: "Agent" });
const waitForAgent = (page, name) => waitForValue(() => getPicker(page).inputValue(), name);

async function runAndWaitForLoad(page, action) {
  await Promise.all([page.waitForEvent("load"), action()]);
  await page.locator("#prompt:enabled").waitFor();
}

describe("playground navigation", { concurrency: 2 }, () => {
  test("opens on the configured default agent, and the picker changes it", async (t) => {
    const flags = ["--openai-url", "http://127.0.0.1:1/v1", "--openai-model", "model"];
    const { page } = await openPlayground(t, browser, {}, { flags });
    await waitForAgent(page, "openai");
    const options = await getPicker(page).locator("option").allTextContents();
    assert.deepEqual(options, ["demo", "echo", "openai", "Your worker…"]);
    await runAndWaitForLoad(page, () => getPicker(page).selectOption("echo"));
    await sendMessage(page, "hello");
    await waitForTexts(page, "hello", "hello");
  });

  test("opens on the demo agent if none is configured, and accepts a worker's name", async (t) => {
    const { gateway, page } = await openPlayground(t, browser);
    await waitForAgent(page, "demo");
    gateway.createWorker({ name: "a&b", reply: () => "from the worker" });
    page.once("dialog", (dialog) => dialog.accept("a&b"));
    await runAndWaitForLoad(page, () => getPicker(page).selectOption("Your worker…"));
    await sendMessage(page, "hello");
    await waitForTexts(page, "hello", "from the worker");
  });

  test("Back and Forward move between chats", async (t) => {
    const { page } = await openPlayground(t, browser, { agent: "echo" });
    await sendMessage(page, "first");
    await waitForTexts(page, "first", "first");
    await runAndWaitForLoad(page, () => clickButton(page, "New chat"));
    await sendMessage(page, "second");
    await waitForTexts(page, "second", "second");
    await runAndWaitForLoad(page, () => page.evaluate(() => history.back()));
    await waitForTexts(page, "first", "first");
    await runAndWaitForLoad(page, () => page.evaluate(() => history.forward()));
    await waitForTexts(page, "second", "second");
  });

  test("lists conversations by page, retries a failed page, and opens one", async (t) => {
    const { gateway, page } = await openPlayground(t, browser);
    await gateway.createClient({ conversation: "a&b #1", agent: "echo" }).ask("earlier").text();
    const summary = { agent: "echo", updatedAt: "2027-01-02T03:04:05.000Z" };
    const responses = [
      { json: { conversations: [{ ...summary, name: "x", preview: "<b>new</b>", activeRun: {} }], nextCursor: "c+1" } },
      { status: 503, json: { error: { code: "unavailable", message: "the store is unavailable" } } },
      { json: { conversations: [{ ...summary, name: "a&b #1", preview: "earlier" }] } },
    ];
    const cursors = [];
    await page.route(/\/conversations\?/, (route) => {
      cursors.push(new URL(route.request().url()).searchParams.get("cursor"));
      return route.fulfill(responses.shift());
    });
    await clickButton(page, "Chats");
    await page.getByRole("link", { name: /<b>new<\/b>.*answering/ }).waitFor();
    await clickButton(page, "Show more");
    await page.getByText("Cannot list conversations: the store is unavailable").waitFor();
    await clickButton(page, "Retry");
    await runAndWaitForLoad(page, () => page.getByRole("link", { name: /earlier/ }).click());
    await waitForTexts(page, "earlier", "earlier");
    assert.deepEqual(cursors, [null, "c+1", "c+1"]);
  });

  test("accepts a pasted line of the start-up banner", async (t) => {
    const gateway = await Gateway.start(t);
    const page = await openTab(t, browser);
    await page.goto(`http://${gateway.address}/`);
    await page.getByLabel("Token or link").fill(`  Playground:  ${buildPlaygroundUrl(gateway, { agent: "echo" })} `);
    await runAndWaitForLoad(page, () => page.keyboard.press("Enter"));
    await waitForAgent(page, "echo");
  });

  test("the sign-in page's command creates a token for a gateway with its own data directory", async (t) => {
    const env = { HAIP_JWT_SECRET: undefined };
    const server = spawnHaip(t, ["serve", "--listen", "127.0.0.1:0", "--data-dir", createTempDirectory()], env);
    const page = await openTab(t, browser);
    await page.goto(`http://${await waitForListenAddress(server)}/`);
    const [, ...args] = (await page.locator("#sign-in pre").textContent()).split(" ");
    const command = spawnHaip(t, args.with(args.indexOf("DIR"), /with its data in (.+)/.exec(server.output)[1]), env);
    await command.exited;
    await page.getByLabel("Token or link").fill(command.output);
    await runAndWaitForLoad(page, () => page.keyboard.press("Enter"));
    await waitForStatus(page, "online");
  });

  test("opens a confined token's conversation, and offers no other", async (t) => {
    const token = createToken({ conversation: "salle-é" });
    const { gateway, page } = await openPlayground(t, browser, { token, agent: "echo", conversation: "other" });
    await gateway.createClient({ token, conversation: "salle-é" }).ask("shared").text();
    await waitForTexts(page, "shared", "shared");
    assert.equal(await page.getByRole("button", { name: /New chat|Chats/ }).count(), 0);
    assert.ok(await getPicker(page).isDisabled());
  });

  test("keeps the header in place during a reconnect at phone width", async (t) => {
    const { page } = await openPlayground(t, browser, {}, { viewport: { width: 360, height: 740 } });
    const getBoxes = () =>
      page.evaluate(() => {
        scrollTo(0, 0);
        return [...document.querySelectorAll(".bar, #links > *")].map((node) => node.getBoundingClientRect().toJSON());
      });
    const onlineBoxes = await getBoxes();
    await clickButton(page, "Cut connection");
    await waitForStatus(page, "reconnecting");
    assert.deepEqual(await getBoxes(), onlineBoxes);
  });
});
