// Serves the page and the route, as a web framework would.
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { build } from "esbuild";
import { POST } from "./route.js";

const { PORT = 3000, HAIP_URL = "ws://127.0.0.1:8080", HAIP_TOKEN } = process.env;
if (!HAIP_TOKEN) throw new Error("HAIP_TOKEN is not set: use the output of `haip token`");

const html = await readFile(join(import.meta.dirname, "index.html"));
const bundle = await build({
  entryPoints: [join(import.meta.dirname, "app.jsx")],
  define: { HAIP_URL: JSON.stringify(HAIP_URL) },
  bundle: true,
  jsx: "automatic",
  write: false,
});

const routes = new Map([
  ["GET /", () => new Response(html, { headers: { "content-type": "text/html" } })],
  ["GET /app.js", () => new Response(bundle.outputFiles[0].text, { headers: { "content-type": "text/javascript" } })],
  // A real app returns a token for the user who is logged in.
  ["GET /api/token", () => new Response(HAIP_TOKEN)],
  ["POST /api/chat", POST],
]);

async function handleRequest(incoming, outgoing) {
  const { method } = incoming;
  const url = new URL(incoming.url, "http://localhost");
  const route = routes.get(`${method} ${url.pathname}`) ?? (() => new Response("Not found", { status: 404 }));
  const controller = new AbortController();
  outgoing.on("close", () => controller.abort());
  const body = method === "POST" ? incoming : undefined;
  const response = await route(new Request(url, { method, body, duplex: "half", signal: controller.signal }));
  await pipeline(response.body, outgoing.writeHead(response.status, Object.fromEntries(response.headers)));
}

const server = createServer((incoming, outgoing) => {
  handleRequest(incoming, outgoing).catch((error) => {
    if (outgoing.headersSent) return;
    console.error(error);
    outgoing.writeHead(500).end();
  });
});
server.listen(PORT, "127.0.0.1", () => console.log(`Open http://127.0.0.1:${server.address().port}`));
