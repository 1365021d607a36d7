import { setTimeout as sleep } from "node:timers/promises";

/** Polls until `predicate` returns a truthy value, and returns that value. */
export async function waitUntil(predicate, timeoutMs = 15_000) {
  for (const deadline = Date.now() + timeoutMs; Date.now() < deadline; await sleep(10)) {
    const value = await predicate();
    if (value) return value;
  }
  throw new Error(`timed out after ${timeoutMs} ms waiting for: ${predicate}`);
}
