// examples/react-chat in Chromium, with this package's dependencies in place of its own.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { parseJsonEventStream, uiMessageChunkSchema } from "ai";
import { launchBrowser, openTab, sendMessage } from "../support/browser.js";
import { startBackend } from "../support/chat-backends.js";
import { Gateway, createTempDirectory, createToken } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

const PACKAGE_ROOT = join(import.meta.dirname, "../..");
const STORY = `${Array.from({ length: 100 }, (_, index) => `word${index + 1}`).join(" ")} The end.`;
const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

const browser = await launchBrowser();
after(() => browser.close());

function installExample() {
  const directory = createTempDirectory();
  const filter = (path) => !path.endsWith("node_modules");
  cpSync(join(PACKAGE_ROOT, "../../examples/react-chat"), directory, { recursive: true, filter });
  mkdirSync(join(directory, "node_modules/@ai-sdk"), { recursive: true });
  for (const name of Object.keys(JSON.parse(readFileSync(join(directory, "package.json"))).dependencies)) {
    const target = name === "haip-gateway-client" ? PACKAGE_ROOT : join(PACKAGE_ROOT, "node_modules", name);
    symlinkSync(target, join(directory, "node_modules", name));
  }
  return directory;
}

/** Starts the example behind a proxy, which suspends a story after its second word until `resumeStory` is called. */
async function startExample(t) {
  const cwd = installExample();
  const example = await startBackend(t, async function* (body) {
    const response = await fetch(`${example.pageUrl}/api/chat`, { method: "POST", body: JSON.stringify(body) });
    for await (const { value } of parseJsonEventStream({ stream: response.body, schema: uiMessageChunkSchema })) {
      if (value.delta === "word3 ") await new Promise((resolve) => (example.resumeStory = resolve));
      yield value;
    }
  });
  const configPath = join(cwd, "haip.toml");
  writeFileSync(configPath, readFileSync(configPath, "utf8").replace("http://127.0.0.1:3000", example.url));
  const gateway = await Gateway.start(t, "--config", configPath);
  const env = { ...process.env, PORT: 0, HAIP_URL: gateway.url, HAIP_TOKEN: createToken(), MODEL: undefined };
  const server = spawn(process.execPath, ["server.js"], { cwd, env, stdio: ["ignore", "pipe", "inherit"] });
  t.after(() => server.kill());
  example.pageUrl = /http:\S+/.exec(await once(server.stdout, "data"))[0];
  return example;
}

const readTexts = (page) => page.locator("article p").allTextContents();
const getButton = (page, name) => page.getByRole("button", { name, exact: true });

async function waitForTexts(pages, expected) {
  for (const page of pages) {
    const isComplete = async () =>
      (await readTexts(page)).join() === expected.join() && getButton(page, "Send").isEnabled();
    await waitUntil(isComplete, 30_000).catch(() => {});
    assert.deepEqual([await readTexts(page), await getButton(page, "Send").isEnabled()], [expected, true]);
  }
}

test("the React example", async (t) => {
  const example = await startExample(t);
  let chatCount = 0;

  /** Two tabs of a new conversation. */
  async function openTabs(t) {
    const page = await openTab(t, browser);
    const pages = [page, await page.context().newPage()];
    chatCount++;
    await Promise.all(pages.map((tab) => tab.goto(`${example.pageUrl}/#chat-${chatCount}`)));
    return pages;
  }

  await t.test("an answer continues after a reload, and in a second tab", async (t) => {
    const pages = await openTabs(t);
    await sendMessage(pages[0], "a story");
    await pages[0].getByText("word2").waitFor();
    await Promise.all(pages.map((page) => page.reload()));
    for (const page of pages) {
      await page.getByText("word2").waitFor();
      assert.equal(await getButton(page, "Stop").isEnabled(), true);
    }
    (await waitUntil(() => example.resumeStory))();
    await waitForTexts(pages, ["a story", STORY]);
  });

  await t.test("Stop in a second tab cancels the answer", async (t) => {
    const pages = await openTabs(t);
    await sendMessage(pages[0], "a story");
    await pages[1].getByText("word2").waitFor();
    await getButton(pages[1], "Stop").click();
    await waitUntil(() => example.abortCount === 1);
    await pages[1].reload();
    await waitForTexts(pages, ["a story", "word1 word2 "]);
  });

  await t.test("an edit replaces the later turns", async (t) => {
    const pages = await openTabs(t);
    await sendMessage(pages[0], "one");
    await waitForTexts(pages, ["one", "Message 1 says: one"]);
    await sendMessage(pages[1], "two");
    await waitForTexts(pages, ["one", "Message 1 says: one", "two", "Message 3 says: two"]);
    await getButton(pages[1], "Edit").first().click();
    await sendMessage(pages[1], "edited");
    await waitForTexts(pages, ["edited", "Message 1 says: edited"]);
    await pages[1].reload();
    await waitForTexts(pages, ["edited", "Message 1 says: edited"]);
  });

  await t.test("an approval can be given after a reload", async (t) => {
    const pages = await openTabs(t);
    await sendMessage(pages[0], "refund my order");
    await getButton(pages[1], "Approve").waitFor();
    await pages[0].reload();
    await getButton(pages[0], "Approve").click();
    await waitForTexts(pages, ["refund my order", "Order A-17 was refunded"]);
    assert.equal(await getButton(pages[1], "Approve").count(), 0);
  });

  await t.test("an image reaches the model, and is shown after a reload", async (t) => {
    const pages = await openTabs(t);
    await pages[0]
      .getByLabel("Image")
      .setInputFiles({ name: "dot.png", mimeType: "image/png", buffer: Buffer.from(PNG, "base64") });
    await sendMessage(pages[0], "look");
    await waitForTexts(pages, ["look", "I received a file of type image/png."]);
    await pages[0].reload();
    for (const page of pages)
      assert.equal(await page.getByAltText("dot.png").getAttribute("src"), `data:image/png;base64,${PNG}`);
  });
});
