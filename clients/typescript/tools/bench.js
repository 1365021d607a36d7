// Prints the package's browser bundle size, and a Node client's receive throughput.
import assert from "node:assert/strict";
import { fork } from "node:child_process";
import { once } from "node:events";
import { cpus } from "node:os";
import { fileURLToPath } from "node:url";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";
import { connect } from "haip-gateway-client";

const PARTS = 500_000;
const ROUNDS = 5;

async function printSize(...entries) {
  const contents = entries.map((entry) => `export * from "haip-gateway-client${entry}";`).join("");
  const stdin = { contents, resolveDir: fileURLToPath(new URL(".", import.meta.url)) };
  const options = { stdin, bundle: true, external: ["ai"], minify: true, format: "esm", write: false };
  const [bundle] = (await build(options)).outputFiles;
  const kib = ({ length }) => `${(length / 1024).toFixed(1)} KiB`;
  console.log(
    `client${entries.join(" + ")}: ${kib(bundle.contents)} minified, ${kib(gzipSync(bundle.contents))} gzipped`,
  );
}

async function receiveAll(port) {
  const started = performance.now();
  const cpuBefore = process.cpuUsage();
  const client = connect({ url: `ws://127.0.0.1:${port}`, token: "not.checked.here" });
  let received = 0;
  await new Promise((done) => {
    client.on("event", ({ type }) => {
      if (type === "text") received++;
      if (type === "message-end") done();
    });
  });
  const { user, system } = process.cpuUsage(cpuBefore);
  const rate = (PARTS / (performance.now() - started)) * 1000;
  client.close();
  assert.equal(received, PARTS);
  return { rate: Math.round(rate), cpuMicros: (user + system) / PARTS };
}

await printSize("");
await printSize("", "/voice");
await printSize("", "/ai");

const feeder = fork(new URL("bench-feeder.js", import.meta.url), [String(PARTS)]);
const [port] = await once(feeder, "message");
const rounds = [];
for (let round = 0; round < ROUNDS; round++) rounds.push(await receiveAll(port));
feeder.disconnect();

rounds.sort((left, right) => left.rate - right.rate);
const median = rounds[ROUNDS >> 1];
console.log(
  `Node ${process.version} on ${cpus().length} x ${cpus()[0].model}, ${ROUNDS} rounds of ${PARTS} text frames`,
);
console.log(`median ${median.rate} frames a second (${rounds[0].rate} to ${rounds.at(-1).rate})`);
console.log(`${median.cpuMicros.toFixed(1)} µs of the client's CPU a frame`);
