// CPU for each chunk, and the latency that the gateway adds to the first token.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { buildMessage, connectGatewayClient, createDirectClient } from "./clients.mjs";
import { startGateway, startRoute } from "./servers.mjs";

const ANSWER_SECONDS = 3;

export async function measureLoad({ answerCount, chunksPerSecond, seconds }) {
  const deltas = Array.from({ length: ANSWER_SECONDS * chunksPerSecond }, (_, index) => `w${index} `);
  using route = await startRoute({ deltas, intervalMs: 1000 / chunksPerSecond });
  const workload = { answerCount, seconds, expectedText: deltas.join("") };
  const direct = await runClients(
    workload,
    () => createDirectClient(route.url),
    () => 0,
  );
  await using gateway = await startGateway(route.url);
  const proxied = await runClients(
    workload,
    (index) => connectGatewayClient(gateway, `user-${index}`),
    gateway.readCpuSeconds,
  );
  const round = (value) => Number(value.toFixed(2));
  return {
    answers: answerCount,
    "chunks/s": Math.round(proxied.chunkCount / seconds),
    "CPU µs/chunk": round((proxied.cpuSeconds * 1e6) / proxied.chunkCount),
    "direct p50 ms": round(direct.p50),
    "added p50 ms": round(proxied.p50 - direct.p50),
    "added p99 ms": round(proxied.p99 - direct.p99),
    "generator load": round(Math.max(direct.generatorLoad, proxied.generatorLoad)),
  };
}

/** Each client sends its next prompt when an answer ends. Their starts are spread over one answer, the warm-up. */
async function runClients({ answerCount, seconds, expectedText }, createClient, readCpuSeconds) {
  using clients = new DisposableStack();
  const [connected, latencies] = [[], []];
  for (let index = 0; index < answerCount; index++) connected.push(clients.use(await createClient(index)));
  let [isRunning, chunkCount] = [true, 0];

  async function runClient(client, index) {
    await sleep((index / answerCount) * ANSWER_SECONDS * 1000);
    for (let previousAnswer = []; isRunning; previousAnswer = [buildMessage("assistant", expectedText)]) {
      const sentAt = performance.now();
      let text = "";
      await client.sendMessages([...previousAnswer, buildMessage("user", "Tell me more.")], (delta) => {
        if (!text) latencies.push(performance.now() - sentAt);
        text += delta;
        chunkCount++;
      });
      assert.equal(text, expectedText);
    }
  }

  async function measureInterval() {
    await sleep(ANSWER_SECONDS * 1000);
    [latencies.length, chunkCount] = [0, 0];
    const [cpuSecondsBefore, loopBefore] = [readCpuSeconds(), performance.eventLoopUtilization()];
    await sleep(seconds * 1000);
    isRunning = false;
    const getPercentile = (fraction) => latencies.toSorted((a, b) => a - b)[Math.floor(latencies.length * fraction)];
    const [cpuSeconds, loop] = [readCpuSeconds() - cpuSecondsBefore, performance.eventLoopUtilization(loopBefore)];
    return {
      chunkCount,
      cpuSeconds,
      generatorLoad: loop.utilization,
      p50: getPercentile(0.5),
      p99: getPercentile(0.99),
    };
  }

  const [result] = await Promise.all([measureInterval(), ...connected.map(runClient)]);
  return result;
}
