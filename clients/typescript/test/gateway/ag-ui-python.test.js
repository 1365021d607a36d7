import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { HttpAgent } from "@ag-ui/client";
import {
  createAgent,
  getSnapshot,
  readStoredTexts,
  reloadAgent,
  sendPrompt,
  startRouteGateway,
} from "../support/ag-ui.js";

const resolvePath = (path) => fileURLToPath(new URL(path, import.meta.url));
// scripts/test-typescript creates this environment.
const PYTHON = process.env.AG_UI_PYTHON ?? resolvePath("../../../../target/ag-ui-backend/bin/python");

async function startBackend(t) {
  const child = spawn(PYTHON, [resolvePath("../python/ag_ui_backend.py")], { stdio: ["ignore", "pipe", "inherit"] });
  t.after(() => child.kill("SIGKILL"));
  const exited = once(child, "close").then(([code]) => assert.fail(`the backend exited with ${code}`));
  const [port] = await Promise.race([once(child.stdout, "data"), exited]);
  return `http://127.0.0.1:${Number(port)}/`;
}

/** Numbers the backend's random ids in order of appearance. */
function normalizeIds(value) {
  const numbers = new Map();
  const json = JSON.stringify(value).replaceAll(/[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}/g, (id) =>
    numbers.getOrInsert(id, numbers.size),
  );
  return JSON.parse(json);
}

/** Returns the snapshot after each run. `reload` returns the agent that sends the approval. */
async function runScenario(firstAgent, reload) {
  await sendPrompt(firstAgent, "refund");
  const snapshots = [structuredClone(getSnapshot(firstAgent))];
  const agent = await reload();
  const resume = agent.pendingInterrupts.map(({ id }) => ({
    interruptId: id,
    status: "resolved",
    payload: { approved: true },
  }));
  await agent.runAgent({ resume });
  snapshots.push(structuredClone(getSnapshot(agent)));
  await sendPrompt(agent, "thanks");
  return [...snapshots, getSnapshot(agent), getSnapshot(await reload())];
}

test("a pydantic-ai backend gives the same thread through the gateway, with a reload before its approval", async (t) => {
  const url = await startBackend(t);
  const config = { threadId: "chat", initialState: { balance: 10 } };
  const direct = new HttpAgent({ url, ...config });
  const expected = await runScenario(direct, () => direct);
  assert.equal(expected[0].pendingInterrupts.length, 1);
  assert.deepEqual(expected[1].state, { balance: 15 });

  const gateway = await startRouteGateway(t, url);
  const actual = await runScenario(createAgent(gateway, config), () => reloadAgent(gateway));
  assert.deepEqual(normalizeIds(actual), normalizeIds(expected));
  const answer = expected[1].messages.at(-1).content;
  assert.match(answer, /"refund_order":"refunded"/);
  assert.deepEqual(await readStoredTexts(gateway), ["refund", answer, "thanks", answer]);
});
