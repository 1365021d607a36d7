// The mock route and the gateway process.
import { execFileSync, spawn } from "node:child_process";
import { createHmac, randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempDisposableSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { buffer } from "node:stream/consumers";

const CLOCK_TICKS_PER_SECOND = Number(execFileSync("getconf", ["CLK_TCK"]));
const BACKLOG = 4096;

const formatEvent = (event) => `data: ${JSON.stringify(event)}\n\n`;

/** A route that answers with `deltas`, the first at once and the others `intervalMs` apart. */
export async function startRoute({ deltas, intervalMs, onBody }) {
  const events = deltas.map((delta) => formatEvent({ type: "text-delta", id: "t", delta }));
  const prefix = [{ type: "start" }, { type: "start-step" }, { type: "text-start", id: "t" }].map(formatEvent).join("");
  const suffix = [{ type: "text-end", id: "t" }, { type: "finish-step" }, { type: "finish" }].map(formatEvent).join("");
  const server = createServer({ noDelay: true }, async (request, response) => {
    const body = await buffer(request).catch(() => undefined);
    if (!body) return;
    onBody?.(body);
    response.writeHead(200, { "content-type": "text/event-stream" }).write(prefix + events[0]);
    const endResponse = (text) => response.end(`${text}${suffix}data: [DONE]\n\n`);
    if (!intervalMs) return endResponse(events.slice(1).join(""));
    let index = 1;
    const timer = setInterval(() => {
      if (index < events.length) return response.write(events[index++]);
      clearInterval(timer);
      endResponse("");
    }, intervalMs);
    response.on("close", () => clearInterval(timer));
  });
  await once(server.listen(0, "127.0.0.1", BACKLOG), "listening");
  return {
    url: `http://127.0.0.1:${server.address().port}/api/chat`,
    [Symbol.dispose]: () => server.close().closeAllConnections(),
  };
}

/** A gateway with default settings and a new data directory, whose default agent posts to `routeUrl`. */
export async function startGateway(routeUrl) {
  await using stack = new AsyncDisposableStack();
  const directory = stack.use(mkdtempDisposableSync(join(tmpdir(), "haip-bench-"))).path;
  const [config, dataDirectory, secret] = [
    join(directory, "haip.toml"),
    join(directory, "data"),
    randomBytes(24).toString("hex"),
  ];
  writeFileSync(config, `default_agent = "chat"\n[agents.chat]\nprotocol = "ai-sdk"\nurl = "${routeUrl}"\n`);
  const flags = ["--listen", "127.0.0.1:0", "--config", config, "--data-dir", dataDirectory, "--log", "warn"];
  const child = spawn(process.env.HAIP_BIN ?? "target/release/haip", ["serve", ...flags], {
    env: { HAIP_JWT_SECRET: secret },
    stdio: ["ignore", "pipe", "inherit"],
  });
  const exited = once(child, "exit");
  process.once("exit", () => child.kill("SIGKILL"));
  stack.defer(() => (child.kill("SIGKILL"), exited));
  const failStart = () => Promise.reject(new Error("the gateway did not start"));
  const [banner] = await Promise.race([once(createInterface(child.stdout), "line"), exited.then(failStart)]);
  const resources = stack.move();
  return {
    address: banner.match(/listening on ([^,]+)/)[1],
    dataDirectory,
    signToken(subject) {
      const now = Math.floor(Date.now() / 1000);
      const parts = [{ alg: "HS256" }, { sub: subject, iat: now, exp: now + 3600, iss: "haip-gateway", aud: "haip" }];
      const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
      return `${signed}.${createHmac("sha256", secret).update(signed).digest("base64url")}`;
    },
    readCpuSeconds() {
      const fields = readFileSync(`/proc/${child.pid}/stat`, "utf8").split(") ")[1].split(" ");
      return (Number(fields[11]) + Number(fields[12])) / CLOCK_TICKS_PER_SECOND;
    },
    /** `field` is a line of /proc/PID/status, such as VmHWM. */
    readMemoryMib: (field) => readFileSync(`/proc/${child.pid}/status`, "utf8").match(`${field}:\\s+(\\d+)`)[1] / 1024,
    [Symbol.asyncDispose]: () => resources.disposeAsync(),
  };
}
