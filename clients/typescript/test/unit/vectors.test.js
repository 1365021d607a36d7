import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { isValidFrame, readProto, listVectorFiles } from "../support/proto.js";
import { ScriptedLink } from "../support/scripted-link.js";

/** `actual`, without the object keys that `expected` does not mention. */
function pickExpectedKeys(actual, expected) {
  if (typeof expected !== "object" || typeof actual !== "object" || Array.isArray(expected)) return actual;
  return Object.fromEntries(Object.keys(expected).map((key) => [key, pickExpectedKeys(actual[key], expected[key])]));
}

function runStep(peer, step, stepLabel) {
  if (step.open) peer.open();
  else if (step.cut) peer.link.disconnect();
  else if (step.send) peer.send(step.send);
  else if (step.receive) peer.receive(step.receive);
  else peer.advanceTime(step.wait);

  const { sent, delivered } = peer.takeOutput();
  for (const envelope of sent) assert.ok(isValidFrame(envelope), `${stepLabel}: the frame violates the schema`);
  const actual = {
    sent: sent
      .filter(({ type }) => type !== "FLOW_UPDATE")
      .map((frame, index) => pickExpectedKeys(frame, step.sent?.[index])),
    delivered: delivered.map(({ seq }) => String(seq)),
    failed: peer.failure,
  };
  const expected = { sent: step.sent ?? [], delivered: step.delivered ?? [], failed: step.failed };
  assert.deepEqual({ stepLabel, ...actual }, { stepLabel, ...expected });
  assert.ok(peer.highestAck >= Number(step.acked ?? 0), `${stepLabel}: acknowledged only ${peer.highestAck}`);
}

for (const file of listVectorFiles()) {
  describe(file, () => {
    for (const { name, steps } of readProto(file).cases) {
      test(name, () => {
        const peer = new ScriptedLink();
        steps.forEach((step, index) => runStep(peer, step, `step ${index + 1}`));
      });
    }
  });
}
