import assert from "node:assert/strict";
import { test } from "node:test";
import Ajv from "ajv";
import { isValidFrame, readProto } from "../support/proto.js";

const envelope = { id: "i", session: "s", seq: "1", ts: "0", channel: "AGENT", run_id: "r" };

test("the frames of the chat vectors pass the frame schema", () => {
  const frames = readProto("chat-vectors/events.json").flatMap((vector) => vector.frames);
  assert.ok(frames.some(({ type }) => type === "EVENT"));
  for (const frame of frames) assert.ok(isValidFrame({ ...envelope, ...frame }), JSON.stringify(frame));
});

test("the requests of the chat vectors pass the request schema", () => {
  const isValidRequest = new Ajv().compile(readProto("frame.schema.json").definitions.chat_request);
  const turns = readProto("chat-vectors/requests.json").flatMap((vector) => vector.turns);
  assert.ok(turns.length > 0);
  for (const { request } of turns) assert.ok(isValidRequest(JSON.parse(request)), request);
  assert.ok(!isValidRequest({ protocol: "ai-sdk", body: {}, messages: [[0]] }));
});

test("the schema rejects malformed frames of the chat extension", () => {
  const message = { message_id: "m", role: "user", text: "" };
  assert.ok(isValidFrame({ ...envelope, type: "MESSAGE_IMPORT", payload: message }));
  for (const invalidFields of [
    { type: "EVENT", payload: { data: {} } },
    { type: "EVENT", payload: {}, channel: "USER" },
    { type: "EVENT", payload: {}, run_id: undefined },
    { type: "MESSAGE_IMPORT", payload: { ...message, role: "system" } },
    { type: "RUN_STARTED", payload: { chat: { base: 1 } } },
  ]) {
    assert.ok(!isValidFrame({ ...envelope, ...invalidFields }), JSON.stringify(invalidFields));
  }
});
