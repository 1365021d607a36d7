import assert from "node:assert/strict";
import { test } from "node:test";
import { MessageMerger } from "../../dist/react/message-merger.js";

const createMessage = (id) => ({ id, role: "user", parts: [] });
const [first, second] = ["first", "second"].map(createMessage);
const toStored = (message, origin = "remote") => ({ message, origin, isRejected: () => false });

test("a superseded message is removed, and returns if the chat had already sent it again", () => {
  const merger = new MessageMerger([]);
  let local = merger.merge([], [toStored(first), toStored(second)]);
  local = merger.merge(local, [toStored(first)]);
  assert.deepEqual(local, [first]);
  assert.deepEqual(merger.merge(local, [toStored(first), toStored(second, "sent")]), [first, second]);
});

test("a message that the chat has deleted stays deleted", () => {
  const merger = new MessageMerger([]);
  const stored = [toStored(first), toStored(second, "sent")];
  merger.merge([second], stored);
  assert.deepEqual(merger.merge([], stored), []);
});

test("the chat keeps its own version of a message that it sent", () => {
  const local = [{ ...first, metadata: new Date() }];
  assert.equal(new MessageMerger([]).merge(local, [toStored(first, "sent")]), local);
});
