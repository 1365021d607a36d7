import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { Gateway, createTempDirectory, createToken } from "../support/gateway.js";

const root = fileURLToPath(new URL("../..", import.meta.url));
const node = process.execPath;

test("the tarball, installed in an empty directory, has its types and runs the README's example", async (t) => {
  const cwd = createTempDirectory();
  const run = async (command, args, env) =>
    (await promisify(execFile)(command, args, { cwd, env: { ...process.env, ...env }, timeout: 90_000 })).stdout;
  // Without scripts, because a rebuild would rewrite files that other tests are loading.
  const tarball = (await run("npm", ["pack", root, "--ignore-scripts", "--silent"])).trim();
  await run("npm", ["install", "--prefix", cwd, "--prefer-offline", "--no-audit", "--no-fund", `./${tarball}`]);

  const example = /```js\n(.*?)```/s.exec(readFileSync(join(root, "README.md"), "utf8"))[1];
  const gateway = await Gateway.start(t);
  writeFileSync(join(cwd, "chat.mjs"), example.replace("127.0.0.1:8080", gateway.address));
  assert.equal(await run(node, ["chat.mjs"], { HAIP_TOKEN: createToken() }), "Hello, gateway");
  await assert.rejects(run(node, ["chat.mjs"], { HAIP_TOKEN: undefined }), { code: 1, stderr: /token is missing/ });

  const manual = readFileSync(join(root, "../../docs/typescript.md"), "utf8");
  const worker = /```js\n(import \{ serveAgent.*?)```/s.exec(manual)[1];
  writeFileSync(join(cwd, "worker.mjs"), worker.replace("127.0.0.1:8080", gateway.address));
  await assert.rejects(run(node, ["worker.mjs"], { HAIP_TOKEN: createToken() }), {
    code: 1,
    stderr: /must have the role `agent`/,
  });

  const typed = `
    import { connect } from "haip-gateway-client";
    import { Speaker } from "haip-gateway-client/voice";
    import { serveAgent } from "haip-gateway-client/worker";
    new Speaker(connect({ url: "", token: "" }));
    // @ts-expect-error: a prompt has no such field
    serveAgent({ url: "", token: "", name: "", reply: (prompt) => prompt.missing });`;
  writeFileSync(join(cwd, "typed.mts"), typed);
  await run(join(root, "node_modules/.bin/tsc"), ["--noEmit", "--strict", "--module", "nodenext", "typed.mts"]);
});
