import assert from "node:assert/strict";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { spawnHaip } from "../support/gateway.js";

test("the client passes every rule of haip check --client", async (t) => {
  const echoClient = fileURLToPath(new URL("../support/echo-client.js", import.meta.url));
  // The checker starts a process for each rule at once, which is slow beside the other tests.
  const check = spawnHaip(t, ["check", "--client", "--timeout", "20s", "--", process.execPath, echoClient]);
  const [exitCode] = await check.exited;
  assert.equal(exitCode, 0, check.output);
  assert.match(check.output, / 0 failed, 0 skipped/);
});
