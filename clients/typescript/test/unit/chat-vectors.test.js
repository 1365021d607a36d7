import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { RequestCodec } from "../../dist/chat/request.js";
import { TurnRecord } from "../../dist/chat/turn.js";
import { EventReader } from "../../dist/session/events.js";
import { EventEncoder } from "../../dist/worker/event-encoder.js";

const readVectors = (name) =>
  JSON.parse(readFileSync(new URL(`../../../../proto/chat-vectors/${name}`, import.meta.url)));

function encodeEvents(protocol, events) {
  let idCount = 0;
  const encoder = new EventEncoder("run", protocol, () => `id-${++idCount}`);
  const frames = [...events.flatMap((event) => encoder.encodeEvent(event)), ...encoder.finish()];
  return JSON.parse(JSON.stringify(frames.map(({ type, payload }) => ({ type, payload }))));
}

function decodeFrames(protocol, frames) {
  const turn = new TurnRecord("run", protocol, () => {});
  const reader = new EventReader((event) => turn.add(event), true);
  for (const frame of frames) reader.read({ ...frame, channel: "AGENT", runId: "run" }, false);
  return turn.entries.flatMap((entry) => entry.native ?? []);
}

for (const { name, protocol, events, frames } of readVectors("events.json")) {
  test(`${protocol}: ${name}`, () => {
    assert.deepEqual(encodeEvents(protocol, events), frames);
    assert.deepEqual(decodeFrames(protocol, frames), events);
  });
}

for (const { name, turns } of readVectors("requests.json")) {
  test(name, () => {
    const codec = new RequestCodec("ag-ui");
    const stored = [];
    for (const { base, messages, request, body } of turns) {
      assert.equal(codec.encode({ body: JSON.parse(body), messages }, stored[base]), request);
      stored.push(codec.decode(request, stored[base]));
      assert.deepEqual(JSON.parse(codec.encodeWithoutBase(stored.at(-1))).messages, messages);
    }
  });
}

test("a large event is fragmented, and a large or deep value is not mirrored", () => {
  const call = (input) => ({ type: "tool-input-available", toolCallId: "a", toolName: "find", input });
  const events = [call({ text: "é😀".repeat(200_000) }), call(JSON.parse(`${"[".repeat(70)}${"]".repeat(70)}`))];
  const frames = encodeEvents("ai-sdk", events);
  assert.ok(
    frames.every(({ payload }) => (payload.data ?? "").isWellFormed() && JSON.stringify(payload).length < 20_000),
  );
  assert.deepEqual(
    frames.filter(({ type }) => type === "TOOL_CALL").map(({ payload }) => payload),
    ["id-1", "id-2"].map((call_id) => ({ call_id, tool: "find" })),
  );
  assert.deepEqual(decodeFrames("ai-sdk", frames), events);
});

test("more text parts than a session may have open messages are all delivered", () => {
  const events = Array.from({ length: 40 }, (_, index) => ({ type: "text-delta", id: `${index % 20}`, delta: "x" }));
  const frames = encodeEvents("ai-sdk", events);
  let openCount = 0;
  const counts = frames.map(({ type }) => (openCount += (type === "MESSAGE_START") - (type === "MESSAGE_END")));
  assert.deepEqual([Math.max(...counts), openCount], [8, 0]);
  assert.deepEqual(decodeFrames("ai-sdk", frames), events);
});

test("a request is no base if its ranges repeat or exceed its base, and a malformed one is not decoded", () => {
  const codec = new RequestCodec("ai-sdk");
  const decode = (messages, base) => codec.decode(JSON.stringify({ protocol: "ai-sdk", body: {}, messages }), base);
  const root = decode([{ id: "a" }, { id: "b" }]);
  const range = [0, 2];
  assert.deepEqual(
    [[range], [range, range], [[0, 3]]].map((items) => decode(items, root).isResolvable),
    [true, false, false],
  );
  for (const items of [[[2, 1]], [[-1, 1]], [[0, 1.5]], [null], [{ id: 1 }], {}])
    assert.equal(decode(items, root), undefined);
  assert.equal(codec.decode("{", root), undefined);
});
