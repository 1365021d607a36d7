// The parts of the package that need a browser, bundled as an app would bundle them.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { build } from "esbuild";
import { newId } from "haip-gateway-client";
import { getDurationMs } from "haip-gateway-client/voice";
import { launchBrowser, openTab } from "../support/browser.js";
import { Gateway, getEvents, waitForConversation, createToken } from "../support/gateway.js";
import { TONE_HZ, installToneMicrophone, setToneGain } from "../support/microphone.js";
import { startStatusServer, startThrottledProxy } from "../support/proxy.js";
import { waitUntil } from "../support/wait-until.js";

const RATE = 16_000;
const browser = await launchBrowser();
after(() => browser.close());

const contents = `export * from "haip-gateway-client"; export * from "haip-gateway-client/voice";`;
const stdin = { contents, resolveDir: import.meta.dirname };
const bundle = await build({ stdin, bundle: true, globalName: "window.haip", write: false });

async function openApp(t) {
  const gateway = await Gateway.start(t);
  const page = await openTab(t, browser);
  await page.goto(`http://${gateway.address}/`);
  await page.evaluate(bundle.outputFiles[0].text);
  return { gateway, page, options: { url: gateway.url, token: createToken(), agent: "bot" } };
}

/** A page with a `Speaker` whose output samples are appended to `window.playedSamples`. */
async function openSpeakerPage(t) {
  const { gateway, page, options } = await openApp(t);
  const opened = waitForConversation(gateway.createWorker());
  await page.getByRole("heading", { level: 1 }).click();
  await page.evaluate(
    async ({ options, sampleRate }) => {
      const context = new AudioContext({ sampleRate });
      const source = `registerProcessor("tap", class extends AudioWorkletProcessor {
        process([[left = new Float32Array(128), right = left]]) { this.port.postMessage([left, right]); return true; }
      })`;
      await context.audioWorklet.addModule(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
      const output = new AudioWorkletNode(context, "tap", { numberOfOutputs: 0 });
      window.playedSamples = [];
      window.rightSamples = [];
      output.port.onmessage = ({ data: [left, right] }) => {
        window.playedSamples.push(...left.map((sample) => Math.round(sample * 32_768)));
        window.rightSamples.push(...right.map((sample) => Math.round(sample * 32_768)));
      };
      window.errors = [];
      const onError = ({ code }) => window.errors.push(code);
      window.client = window.haip.connect(options);
      window.speaker = new window.haip.Speaker(window.client, { output, bufferMs: 1000, onError });
      await window.speaker.unlock();
    },
    { options, sampleRate: RATE },
  );
  const agent = await opened;
  const runId = newId();
  agent.startRun(runId);
  /** Sends chunks of an odd length, so that they split samples. */
  const sendSamples = (samples, mime = `audio/pcm;rate=${RATE}`) => {
    const bytes = new Uint8Array(Int16Array.from(samples).buffer);
    for (let start = 0; start < bytes.length; start += 1001) {
      agent.sendAudio(bytes.subarray(start, start + 1001), { mime, runId });
    }
  };
  return { page, agent, runId, sendSamples };
}

const countPlayedSamples = (page) => page.evaluate(() => window.playedSamples.filter(Boolean).length);

test("chunks play as one continuous signal", async (t) => {
  const { page, sendSamples } = await openSpeakerPage(t);
  const ramp = Array.from({ length: RATE / 2 }, (_, index) => index + 1);
  sendSamples(ramp);
  await waitUntil(() => page.evaluate((last) => window.playedSamples.includes(last), ramp.at(-1)));
  const playedSamples = await page.evaluate(() => window.playedSamples.slice(window.playedSamples.findIndex(Boolean)));
  assert.deepEqual(playedSamples.slice(0, ramp.length), ramp);
});

test("two-channel PCM plays at its sample rate, with each channel on its side", async (t) => {
  const { page, sendSamples } = await openSpeakerPage(t);
  const ramp = Array.from({ length: RATE / 2 }, (_, index) => index + 1);
  sendSamples(
    ramp.flatMap((sample) => [sample, -sample]),
    `audio/pcm;rate=${RATE};channels=2`,
  );
  await waitUntil(() => page.evaluate((last) => window.playedSamples.includes(last), ramp.at(-1)));
  const channels = await page.evaluate(() => [
    window.playedSamples.filter(Boolean),
    window.rightSamples.filter(Boolean),
  ]);
  assert.deepEqual(channels, [ramp, ramp.map((sample) => -sample)]);
});

test("the microphone sends Opus packets, which play at their pitch after an invalid packet", async (t) => {
  const { page, agent, runId } = await openSpeakerPage(t);
  await page.evaluate(installToneMicrophone);
  await page.evaluate(async () => {
    window.microphone = await window.haip.startMicrophone(window.client, { codec: "opus" });
  });
  await setToneGain(page, 0.3);
  await waitUntil(() => getEvents(agent, "audio").length >= 75);
  await page.evaluate(() => window.microphone.stop());
  await waitUntil(() => getEvents(agent, "message-end")[0]);
  assert.equal(agent.events.at(-1).type, "message-end");
  const chunks = getEvents(agent, "audio");
  for (const { mime, bytes, durationMs } of chunks) {
    assert.deepEqual([mime, durationMs, getDurationMs({ mime, bytes })], ["audio/opus", 20, 20]);
  }
  const bitrate = (chunks.reduce((sum, { bytes }) => sum + bytes.length, 0) * 8 * 50) / chunks.length;
  assert.ok(bitrate < 40_000, `${bitrate} bit/s`);

  // Code 3 with a frame count of zero is invalid.
  for (const bytes of [Uint8Array.of(3, 0), ...chunks.map(({ bytes }) => bytes)]) {
    agent.sendAudio(bytes, { mime: "audio/opus", runId });
  }
  await waitUntil(
    async () => (await countPlayedSamples(page)) > RATE && !(await page.evaluate(() => window.speaker.playing)),
  );
  const samples = await page.evaluate(() => window.playedSamples);
  const periodCount = samples.filter((sample, index) => sample >= 3000 && samples[index - 1] < 3000).length;
  // A sine wave exceeds half of its amplitude for two thirds of the time. Counting samples ignores any capture underrun.
  const toneSeconds = (samples.filter((sample) => Math.abs(sample) > 0.15 * 32_768).length * 1.5) / RATE;
  assert.ok(Math.abs(periodCount / toneSeconds - TONE_HZ) < 40, `${periodCount} periods in ${toneSeconds} s`);
  assert.deepEqual(await page.evaluate(() => window.errors), ["UNPLAYABLE"]);
});

test("a complete WAV file plays after an undecodable chunk", async (t) => {
  const { page, agent, runId } = await openSpeakerPage(t);
  // The header of 1,600 mono 16-bit samples at 16 kHz.
  const header = "52494646a40c000057415645666d74201000000001000100803e0000007d00000200100064617461800c0000";
  agent.sendAudio(new Uint8Array(9), { mime: "audio/mpeg", runId });
  agent.sendAudio(Buffer.concat([Buffer.from(header, "hex"), Buffer.alloc(3200, 1)]), { mime: "audio/wav", runId });
  await waitUntil(async () => (await countPlayedSamples(page)) === 1600);
  assert.deepEqual(await page.evaluate(() => window.errors), ["UNPLAYABLE"]);
});

test("interrupt stops playback and reports the played duration to the agent", async (t) => {
  const { page, agent, runId, sendSamples } = await openSpeakerPage(t);
  sendSamples(Array(RATE * 30).fill(1000));
  await agent.finishRun(runId);
  await waitUntil(async () => (await countPlayedSamples(page)) > RATE / 2);
  assert.equal(await page.evaluate(() => (window.speaker.interrupt(), window.speaker.playing)), false);
  const cancel = await waitUntil(() => getEvents(agent, "run-cancel")[0]);
  await waitUntil(() => page.evaluate((rate) => !window.playedSamples.slice(-rate / 2).some(Boolean), RATE));
  const playedMs = ((await countPlayedSamples(page)) / RATE) * 1000;
  assert.equal(cancel.runId, runId);
  assert.ok(Math.abs(cancel.playedMs - playedMs) < 250, `reported ${cancel.playedMs} ms, played ${playedMs} ms`);
});

for (const [target, event] of [
  ["window", "online"],
  ["document", "visibilitychange"],
]) {
  test(`${event} reconnects without waiting for the backoff`, async (t) => {
    const { page, options } = await openApp(t);
    const dialCount = await page.evaluate(
      async ({ options, target, event }) => {
        const sockets = [];
        const dial = (url, protocols, events) => (sockets.push(events), { close() {} });
        const flushMicrotasks = async () => {
          for (let index = 0; index < 20; index++) await null;
        };
        window.haip.connect({ ...options, dial });
        await flushMicrotasks();
        sockets[0].close(1006, "");
        window[target].dispatchEvent(new Event(event));
        await flushMicrotasks();
        return sockets.length;
      },
      { options, target, event },
    );
    assert.equal(dialCount, 2);
  });
}

test("a large history frame finishes on a slow link, although the browser reports no progress", async (t) => {
  const { gateway, page, options } = await openApp(t);
  await (await gateway.connectPair()).client.send("x".repeat(600_000));
  const { url } = await startThrottledProxy(gateway, { downloadRate: 250_000 });
  const length = await page.evaluate(
    async (options) => {
      let length = 0;
      const client = window.haip.connect(options);
      client.on("event", ({ text }) => (length += text?.length ?? 0));
      await client.ready;
      return length;
    },
    { ...options, url, conversation: "chat", idleMs: 300, timeoutMs: 1200 },
  );
  assert.equal(length, 600_000);
});

test("HTTP status 404 stops the client, and 502 is retried", async (t) => {
  // Not the playground's page, whose content security policy blocks HTTP requests to other origins.
  const page = await openTab(t, browser);
  await page.goto((await startStatusServer(t, 200)).url.replace("ws", "http"));
  await page.evaluate(bundle.outputFiles[0].text);
  const states = [];
  for (const httpStatus of [404, 502]) {
    const { url } = await startStatusServer(t, httpStatus);
    const getFirstState = (options) =>
      new Promise((resolve) => {
        window.haip.connect(options).on("state", ({ status, reason }) => resolve([status, reason.code]));
      });
    states.push(await page.evaluate(getFirstState, { url, token: createToken() }));
  }
  assert.deepEqual(states, [
    ["closed", "UPGRADE_REFUSED"],
    ["reconnecting", "DISCONNECTED"],
  ]);
});
