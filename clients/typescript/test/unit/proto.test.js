import assert from "node:assert/strict";
import { test } from "node:test";
import { FRAME_TYPES } from "../../dist/wire/frame.js";
import { isValidFrame, readProto } from "../support/proto.js";

function* findReferences(node) {
  if (typeof node !== "object" || node === null) return;
  if (typeof node.$ref === "string") yield node.$ref;
  for (const child of Object.values(node)) yield* findReferences(child);
}

for (const name of ["asyncapi.json", "openapi.json", "frame.schema.json"]) {
  test(`every reference in ${name} resolves`, () => {
    const all = [...findReferences(readProto(name))];
    assert.ok(all.length > 0);
    for (const reference of all) {
      const [file, pointer = ""] = reference.split("#");
      const keys = pointer.split("/").slice(1);
      assert.ok(
        keys.reduce((node, key) => node?.[key], readProto(file || name)),
        reference,
      );
    }
  });
}

test("the schema and the client define the same frame types", () => {
  assert.deepEqual(readProto("frame.schema.json").definitions.type.enum, FRAME_TYPES);
});

test("the schema rejects malformed frames", () => {
  const payload = { message_id: "m", text: "" };
  const validFrame = { id: "i", session: "s", seq: "1", ts: "0", channel: "USER", type: "MESSAGE_PART", payload };
  assert.ok(isValidFrame(validFrame));
  for (const invalidFields of [
    { seq: 1 },
    { seq: "01" },
    { id: "" },
    { type: "FILE" },
    { payload: {} },
    { extra: 1 },
  ]) {
    assert.ok(!isValidFrame({ ...validFrame, ...invalidFields }), JSON.stringify(invalidFields));
  }
});
