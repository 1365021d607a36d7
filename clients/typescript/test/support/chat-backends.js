// HTTP backends for AI SDK tests, and gateways whose agent "bot" calls them.
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { Gateway, createTempDirectory } from "./gateway.js";

/**
 * An SSE server. `respond(body, index)` returns the events to stream, or `{ status, text }`.
 * `requests` has the text of each request's body, and `abortCount` counts the responses that were cut short.
 */
export async function startBackend(t, respond) {
  const backend = { requests: [], abortCount: 0 };
  const server = createServer(async (request, response) => {
    const body = await text(request);
    response.on("close", () => (backend.abortCount += !response.writableEnded));
    const events = await respond(JSON.parse(body), backend.requests.push(body) - 1);
    if (events.status) return response.writeHead(events.status).end(events.text);
    response.writeHead(200, { "content-type": "text/event-stream" }).flushHeaders();
    for await (const event of events) response.write(`data: ${JSON.stringify(event)}\n\n`);
    response.end("data: [DONE]\n\n");
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return Object.assign(backend, { url: `http://127.0.0.1:${server.address().port}` });
}

export function startConfiguredGateway(t, agentSettings, ...flags) {
  const path = join(createTempDirectory(), "haip.toml");
  writeFileSync(path, `[agents.bot]\n${agentSettings}\n`);
  return Gateway.start(t, "--config", path, ...flags);
}

/** A gateway in front of an AI SDK route. */
export async function startRouteGateway(t, respond, ...flags) {
  const route = await startBackend(t, respond);
  return { route, gateway: await startConfiguredGateway(t, `protocol = "ai-sdk"\nurl = "${route.url}"`, ...flags) };
}

/** A gateway in front of a model. `respond(messages)` returns deltas, in which a string is text. */
export async function startModelGateway(t, respond) {
  const model = await startBackend(t, async function* ({ messages }) {
    for await (const delta of respond(messages)) {
      yield { choices: [{ delta: typeof delta === "string" ? { content: delta } : delta }] };
    }
    yield { choices: [{ delta: {}, finish_reason: "stop" }] };
  });
  return { model, gateway: await startConfiguredGateway(t, `url = "${model.url}/v1"\nmodel = "m"`) };
}

export function createTextChunks(id, ...deltas) {
  const deltaChunks = deltas.map((delta) => ({ type: "text-delta", id, delta }));
  return [{ type: "text-start", id }, ...deltaChunks, { type: "text-end", id }];
}

/** A complete answer of one step. */
export function createAnswerChunks(messageId, ...chunks) {
  const ending = [{ type: "finish-step" }, { type: "finish" }];
  return [{ type: "start", messageId }, { type: "start-step" }, ...chunks, ...ending];
}
