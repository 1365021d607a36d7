import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { text as readText } from "node:stream/consumers";
import { HaipAgent } from "haip-gateway-client/ag-ui";
import { Gateway, createTempDirectory, createToken } from "./gateway.js";

/** An AG-UI route. `respond(input, signal)` yields its events, or returns an HTTP status. `bodies` has the raw requests. */
export async function startRoute(t, respond) {
  const route = { bodies: [], abortCount: 0 };
  const server = createServer(async (request, response) => {
    const body = await readText(request);
    route.bodies.push(body);
    const abort = new AbortController();
    response.on("close", () => response.writableEnded || (route.abortCount++, abort.abort()));
    const events = respond(JSON.parse(body), abort.signal);
    if (typeof events === "number")
      return response.writeHead(events, { "content-type": "application/json" }).end('{"error":"quota"}');
    response.writeHead(200, { "content-type": "text/event-stream" });
    for await (const event of events) response.write(`data: ${JSON.stringify(event)}\n\n`);
    response.end();
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => (server.close(), server.closeAllConnections()));
  route.url = `http://127.0.0.1:${server.address().port}/`;
  return route;
}

/** A gateway whose agent `bot` posts to `url`. */
export function startRouteGateway(t, url, ...flags) {
  return startAgentGateway(t, `protocol = "ag-ui"\nurl = "${url}"`, ...flags);
}

/** A gateway whose agent `bot` has the TOML `settings`. */
export function startAgentGateway(t, settings, ...flags) {
  const path = join(createTempDirectory(), "haip.toml");
  writeFileSync(path, `[agents.bot]\n${settings}\n`);
  return Gateway.start(t, "--config", path, ...flags);
}

export function createAgent(gateway, options) {
  const agent = new HaipAgent({ url: gateway.url, token: createToken(), agent: "bot", threadId: "chat", ...options });
  gateway.t.after(() => agent.close());
  return agent;
}

/** The prompt's id is its text. */
export function sendPrompt(agent, content, parameters, subscriber) {
  agent.addMessage({ id: content, role: "user", content });
  return agent.runAgent({ runId: `run-${content}`, ...parameters }, subscriber);
}

export async function reloadAgent(gateway, options) {
  const agent = createAgent(gateway, options);
  await agent.connectAgent();
  return agent;
}

export const getSnapshot = ({ messages, state, pendingInterrupts }) => ({ messages, state, pendingInterrupts });
export const getContents = ({ messages }) => messages.map(({ content }) => content);

export async function readStoredTexts(gateway) {
  const { messages } = await (await gateway.fetch("/conversations/chat")).json();
  return messages.map(({ text }) => text);
}

export function* generateText(messageId, ...deltas) {
  yield { type: "TEXT_MESSAGE_START", messageId, role: "assistant" };
  for (const delta of deltas) yield { type: "TEXT_MESSAGE_CONTENT", messageId, delta };
  yield { type: "TEXT_MESSAGE_END", messageId };
}

export function* generateCall(toolCallId, toolCallName, parentMessageId) {
  yield { type: "TOOL_CALL_START", toolCallId, toolCallName, parentMessageId };
  for (const delta of ['{"city":', '"Oslo"}']) yield { type: "TOOL_CALL_ARGS", toolCallId, delta };
  yield { type: "TOOL_CALL_END", toolCallId };
}

/** Wraps `generateEvents` in a run. It returns the members of `RUN_FINISHED`. */
export const inRun = (generateEvents) =>
  async function* (input, signal) {
    const ids = { threadId: input.threadId, runId: input.runId };
    yield { type: "RUN_STARTED", ...ids };
    const ending = yield* generateEvents(input, signal);
    yield { type: "RUN_FINISHED", ...ids, ...ending };
  };
