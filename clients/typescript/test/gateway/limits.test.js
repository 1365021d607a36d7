// A gateway whose limits are lower than the package assumes.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Gateway, getEvents, getText } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

test("audio over the limit is rejected, and what follows it arrives", async (t) => {
  const { client, agent } = await (await Gateway.start(t, "--max-binary-size", "64KiB")).connectPair();
  for (const [sender, receiver] of [
    [client, agent],
    [agent, client],
  ]) {
    const sends = [10, 100_000, 20].map((size) => sender.sendAudio(new Uint8Array(size), { mime: "audio/opus" }));
    const outcomes = await Promise.all(sends.map((sent) => sent.catch(({ code }) => code)));
    assert.deepEqual(outcomes, [undefined, "TOO_LARGE", undefined]);
    await waitUntil(() => getEvents(receiver, "audio").length === 2);
    assert.deepEqual(
      getEvents(receiver, "audio").map(({ bytes }) => bytes.length),
      [10, 20],
    );
  }
});

test("a larger frame that was received is not marked oversized", async (t) => {
  const { client, agent } = await (await Gateway.start(t, "--max-binary-size", "16KiB")).connectPair();
  const long = "x".repeat(16_000);
  const sends = [client.send(long), client.sendAudio(new Uint8Array(20_000), { mime: "audio/opus" })];
  assert.deepEqual(await Promise.all(sends.map((sent) => sent.catch(({ code }) => code))), [undefined, "TOO_LARGE"]);
  await waitUntil(() => getText(agent, "user") === long);
});

test("a limit below the handshake's size stops the client", async (t) => {
  const client = (await Gateway.start(t, "--max-text-size", "100")).createClient();
  await assert.rejects(client.ready, { code: "TOO_LARGE" });
});

for (const [flag, code] of [
  ["--max-text-size", "TOO_LARGE"],
  ["--max-message-size", "LIMIT_EXCEEDED"],
]) {
  const tooLong = "\u0001".repeat(16_000);

  test(`a prompt over ${flag} fails, and the agent never receives it as complete`, async (t) => {
    const gateway = await Gateway.start(t, flag, "64KiB");
    const prompts = [];
    gateway.createWorker({ reply: ({ text }) => (prompts.push(text), text) });
    const client = gateway.createClient({ agent: "bot" });
    await assert.rejects(client.ask(tooLong.repeat(5)).text(), { code });
    assert.equal(await client.ask("short").text(), "short");
    assert.deepEqual(prompts, ["short"]);
  });

  test(`a reply over ${flag} fails its run`, async (t) => {
    const gateway = await Gateway.start(t, flag, "64KiB");
    gateway.createWorker({ reply: () => ["start", tooLong.repeat(5)] });
    const client = gateway.createClient({ agent: "bot" });
    await assert.rejects(client.ask("go").text());
    assert.match(getText(client), /^start/);
  });
}
