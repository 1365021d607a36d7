import assert from "node:assert/strict";
import { test } from "node:test";
import { getChannelCount, getDurationMs } from "../../dist/voice/format.js";
import { PcmDecoder, encodePcm, pcmRate } from "../../dist/voice/pcm.js";
import { SpeechDetector } from "../../dist/voice/speech-detector.js";
import { Timeline } from "../../dist/voice/timeline.js";

test("PCM decodes across a chunk boundary inside a sample, and clips instead of wrapping", () => {
  const bytes = encodePcm(Float32Array.of(0.5, -0.25, -3, 3));
  const decoder = new PcmDecoder();
  const samples = [...decoder.decode(bytes.subarray(0, 3)), ...decoder.decode(bytes.subarray(3))];
  assert.deepEqual(samples, [0.5, -0.25, -1, 32_767 / 32_768]);
});

test("the rate comes from the MIME type", () => {
  const mimeTypes = ["audio/pcm; rate=16000", "audio/pcm", "audio/pcmu", "audio/wav"];
  assert.deepEqual(mimeTypes.map(pcmRate), [16_000, 24_000, undefined, undefined]);
});

test("a late chunk follows without a gap, and the jitter buffer refills after an underrun", () => {
  const timeline = new Timeline(0.25);
  const starts = [1, 1.7, 1.71, 5].map((now) => timeline.schedule(0.5, now, 16_000));
  assert.deepEqual(starts, [1.25, 1.75, 2.25, 5.25]);
});

test("the channel count comes from the MIME type, and must be 1 to 32", () => {
  const parameters = ["", "; channels=2", ";channels=2;rate=8000", ";channels=0", ";channels=33", ";channels=two"];
  const channelCounts = parameters.map((parameter) => getChannelCount(`audio/pcm${parameter}`));
  assert.deepEqual(channelCounts, [1, 2, 2, undefined, undefined, undefined]);
});

test("a chunk's duration comes from its PCM length or its Opus header", () => {
  const chunks = [
    ["audio/pcm;rate=16000;channels=2", new Uint8Array(640)],
    ["audio/opus", Uint8Array.of(3 << 3)], // One SILK frame of 60 ms.
    ["audio/opus", Uint8Array.of((13 << 3) | 2)], // Two hybrid frames of 20 ms.
    ["audio/opus", Uint8Array.of((16 << 3) | 3, 0x83)], // Three CELT frames of 2.5 ms.
    ["audio/opus", Buffer.from("OggS")],
  ];
  assert.deepEqual(
    chunks.map(([mime, bytes]) => getDurationMs({ mime, bytes })),
    [10, 60, 40, 7.5, undefined],
  );
});

test("speech detection ignores clicks and short pauses, and adapts to steady noise", () => {
  const detector = new SpeechDetector(700);
  const processLevel = (level, durationMs) =>
    Array.from({ length: durationMs / 20 }, () => detector.processChunk(new Float32Array(320).fill(level), 20));
  assert.ok(![...processLevel(0.5, 80), ...processLevel(0, 100)].includes(true));
  assert.deepEqual(processLevel(0.2, 100), [false, false, false, false, true]);
  assert.ok(![...processLevel(0, 680), ...processLevel(0.2, 1000)].includes(false));
  assert.deepEqual(processLevel(0, 700).slice(-2), [true, false]);
  assert.equal(processLevel(0.04, 4000).at(-1), false);
  assert.equal(processLevel(0.3, 100).at(-1), true);
});
