import { spawn } from "node:child_process";
import { createHmac, randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { connect } from "haip-gateway-client";
import { serveAgent } from "haip-gateway-client/worker";
import { waitUntil } from "./wait-until.js";

const DEFAULT_BINARY = fileURLToPath(new URL("../../../../target/debug/haip", import.meta.url));
const BINARY = resolve(process.env.HAIP_BIN ?? DEFAULT_BINARY);
const SECRET = randomBytes(24).toString("hex");

export function createToken({ ttlSeconds = 600, ...claims } = {}) {
  const iat = Math.floor(Date.now() / 1000);
  const body = { sub: "tester", iss: "haip-gateway", aud: "haip", iat, exp: iat + ttlSeconds, ...claims };
  const unsigned = [{ alg: "HS256" }, body].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"));
  return [...unsigned, createHmac("sha256", SECRET).update(unsigned.join(".")).digest("base64url")].join(".");
}

export function createTempDirectory() {
  const directory = mkdtempSync(join(tmpdir(), "haip-ts-"));
  process.once("exit", () => rmSync(directory, { recursive: true, force: true }));
  return directory;
}
process.setMaxListeners(0);
// The runner sends this signal to a file that has timed out. Exiting runs the cleanup handlers.
process.once("SIGTERM", () => process.exit(1));

/** Runs `haip` until the test ends. */
export function spawnHaip(t, args, env) {
  const child = spawn(BINARY, args, { env: { ...process.env, HAIP_JWT_SECRET: SECRET, ...env } });
  const running = { output: "", exited: once(child, "close") };
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (running.output += text));
  running.kill = (signal = "SIGKILL") => (child.kill(signal), running.exited);
  t.after(() => running.kill());
  process.prependOnceListener("exit", () => child.kill("SIGKILL"));
  return running;
}

/** Returns the address that `running` listens on. The process picks its port, so that tests cannot race for one. */
export function waitForListenAddress(running) {
  const exited = running.exited.then(() => Promise.reject(new Error(`haip exited: ${running.output}`)));
  return Promise.race([waitUntil(() => /listening on (\S+),/.exec(running.output)?.[1]), exited]);
}

/** A real gateway on loopback. Its peers are closed when the test ends. */
export class Gateway {
  static async start(t, ...flags) {
    const gateway = Object.assign(new Gateway(), {
      t,
      flags,
      address: "127.0.0.1:0",
      directory: createTempDirectory(),
    });
    await gateway.start();
    return gateway;
  }

  async start() {
    this.process = spawnHaip(this.t, ["serve", "--listen", this.address, "--data-dir", this.directory, ...this.flags]);
    this.address = await waitForListenAddress(this.process);
    this.url = `ws://${this.address}`;
  }

  async restart(signal) {
    await this.process.kill(signal);
    await this.start();
  }

  /** Creates a client that records its `events` and `errors`. */
  createClient(options) {
    const client = connect({
      url: this.url,
      token: createToken(),
      conversation: "chat",
      maxBackoffMs: 300,
      ...options,
    });
    Object.assign(client, { events: [], errors: [] });
    client.on("event", (event) => client.events.push(event));
    client.on("error", (error) => client.errors.push(error.code));
    this.t.after(() => client.close());
    return client;
  }

  createWorker(options) {
    const defaults = { url: this.url, token: createToken({ role: "agent" }), name: "bot", maxBackoffMs: 300 };
    const worker = serveAgent({ ...defaults, ...options });
    this.t.after(() => worker.close());
    return worker;
  }

  /** A client, and the agent's end of its conversation. */
  async connectPair(clientOptions, workerOptions) {
    const worker = this.createWorker(workerOptions);
    const client = this.createClient({ agent: "bot", ...clientOptions });
    return { client, worker, agent: await waitForConversation(worker) };
  }

  fetch(path, { claims, body, headers, method = body ? "POST" : "GET" } = {}) {
    return fetch(`http://${this.address}${path}`, {
      method,
      body: JSON.stringify(body),
      headers: { authorization: `Bearer ${createToken(claims)}`, "content-type": "application/json", ...headers },
    });
  }
}

/** Resolves with the next conversation that is assigned to `worker`, which records its `events`. */
export function waitForConversation(worker) {
  return new Promise((done) => {
    const stop = worker.on("conversation", (conversation) => {
      stop();
      conversation.events = [];
      conversation.on("event", (event) => conversation.events.push(event));
      done(conversation);
    });
  });
}

export const getEvents = (peer, type) => peer.events.filter((event) => event.type === type);

export const getText = (peer, role = "assistant") =>
  getEvents(peer, "text")
    .flatMap((event) => (event.role === role ? event.text : []))
    .join("");
