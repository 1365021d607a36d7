// Stored bytes and memory of one long conversation whose first message has an image.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { buildBody, buildMessage, connectGatewayClient } from "./clients.mjs";
import { startGateway, startRoute } from "./servers.mjs";

const IMAGE_BYTES = 150_000;
const WORDS_PER_ANSWER = 30;
const MIB = 1 << 20;

export async function measureGrowth(turnCount) {
  const deltas = Array.from({ length: WORDS_PER_ANSWER }, (_, index) => `word${index} `);
  let [lastBody, postedBytes] = [undefined, 0];
  using route = await startRoute({ deltas, onBody: (body) => (postedBytes += (lastBody = body).length) });
  await using gateway = await startGateway(route.url);
  using client = await connectGatewayClient(gateway, "user");
  const idleMib = gateway.readMemoryMib("RssAnon");

  const image = {
    type: "file",
    mediaType: "image/png",
    url: `data:image/png;base64,${randomBytes(IMAGE_BYTES).toString("base64")}`,
  };
  const [messages, latencies] = [[], []];
  for (let turn = 0; turn < turnCount; turn++) {
    const prompt = buildMessage("user", randomBytes(40).toString("hex"));
    if (turn === 0) prompt.parts.push(image);
    const newMessages = turn === 0 ? [prompt] : [buildMessage("assistant", deltas.join("")), prompt];
    messages.push(...newMessages);
    const sentAt = performance.now();
    await client.sendMessages(newMessages, () => (latencies[turn] ??= performance.now() - sentAt));
  }
  assert.ok(lastBody.toString() === JSON.stringify(buildBody(messages)), "the last request lacks part of the list");

  const files = readdirSync(gateway.dataDirectory, { recursive: true }).map((name) =>
    statSync(join(gateway.dataDirectory, name)),
  );
  const round = (value) => Number(value.toFixed(1));
  return {
    turns: turnCount,
    "posted MiB": round(postedBytes / MIB),
    "on disk MiB": round(files.reduce((total, file) => total + file.blocks * 512, 0) / MIB),
    "added heap MiB": round(gateway.readMemoryMib("RssAnon") - idleMib),
    "peak RSS MiB": round(gateway.readMemoryMib("VmHWM")),
    "last first token ms": round(
      latencies
        .slice(-9)
        .toSorted((a, b) => a - b)
        .at(-5) ?? latencies.at(-1),
    ),
  };
}
