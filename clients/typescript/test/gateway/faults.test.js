import assert from "node:assert/strict";
import { test } from "node:test";
import { Gateway, spawnHaip, waitForListenAddress } from "../support/gateway.js";
import { waitUntil } from "../support/wait-until.js";

const FRAME_COUNT = 10_000;
const numbers = Array.from({ length: FRAME_COUNT }, (_, index) => String(index));
const isText = (number) => number % 2 === 0;

async function streamFrames(peer) {
  const writer = peer.startMessage();
  for (const number of numbers) {
    if (isText(number)) writer.write(number);
    else peer.sendAudio(Buffer.from(number), { mime: "audio/opus" });
    await peer.room();
  }
  await writer.end();
}

test("10,000 text and audio frames each way survive 5% loss, duplication and reordering, with disconnects", async (t) => {
  const gateway = await Gateway.start(t);
  const faults = "--seed 1 --drop 0.05 --duplicate 0.05 --reorder 0.05 --cut-every 1000 --quiet".split(" ");
  const address = await waitForListenAddress(
    spawnHaip(t, ["chaos", "--listen", "127.0.0.1:0", "--upstream", gateway.url, ...faults]),
  );
  const { client, agent } = await gateway.connectPair({ url: `ws://${address}` });
  let disconnectCount = 0;
  client.on("state", ({ status }) => status === "reconnecting" && disconnectCount++);
  await Promise.all([streamFrames(client), streamFrames(agent)]);
  for (const { events } of [client, agent]) {
    await waitUntil(() => events.length >= FRAME_COUNT + 2, 120_000);
    const texts = events.flatMap(({ text }) => text ?? []);
    const audioTexts = events.flatMap(({ bytes }) => (bytes ? Buffer.from(bytes).toString() : []));
    assert.deepEqual([texts, audioTexts], [numbers.filter(isText), numbers.filter((number) => !isText(number))]);
  }
  assert.deepEqual(client.errors, []);
  assert.ok(disconnectCount >= 20, `only ${disconnectCount} disconnects`);
});
