// Validates a real gateway's output against the files in proto/.
import assert from "node:assert/strict";
import { test } from "node:test";
import Ajv from "ajv/dist/2020.js";
import addFormats from "ajv-formats";
import { newId } from "haip-gateway-client";
import { Gateway, getEvents } from "../support/gateway.js";
import { Network } from "../support/network.js";
import { isValidFrame, readProto } from "../support/proto.js";
import { waitUntil } from "../support/wait-until.js";

const openapi = readProto("openapi.json");
const ajv = addFormats(new Ajv({ strict: false })).addSchema({ ...openapi, $id: "openapi" });

function assertMatches(pointer, value) {
  assert.ok(ajv.validate({ $ref: `openapi${pointer}` }, value), `${ajv.errorsText()}: ${JSON.stringify(value)}`);
}

/** Sends a request, validates the response against `operation`, and returns the body. */
async function sendRequest(gateway, operation, status, { id, query = "", ...options } = {}) {
  const [method, route] = operation.split(" ");
  const reply = await gateway.fetch(route.replace(/{\w+}/, id) + query, { method, ...options });
  const text = await reply.text();
  assert.equal(reply.status, status, `${operation}: ${text}`);
  const declared = openapi.paths[route][method.toLowerCase()].responses[status];
  const { content } = declared.$ref ? openapi.components.responses[declared.$ref.split("/").at(-1)] : declared;
  if (!content) return text;
  const type = reply.headers.get("content-type").split(";")[0];
  assert.deepEqual([type], Object.keys(content));
  if (type !== "application/json") return text;
  const path = encodeURIComponent(route.replaceAll("/", "~1"));
  const response = declared.$ref ?? `#/paths/${path}/${method.toLowerCase()}/responses/${status}`;
  assertMatches(`${response}/content/application~1json/schema`, JSON.parse(text));
  return JSON.parse(text);
}

async function readEventKinds(gateway, id) {
  const stream = await sendRequest(gateway, "GET /runs/{runId}/events", 200, { id });
  const events = [...stream.matchAll(/^data: ?(.*)$/gm)].map(([, data]) => JSON.parse(data));
  for (const event of events) assertMatches("#/components/schemas/RunEvent", event);
  return events.map(({ kind }) => kind);
}

test("frames of every type, from the gateway and to it, pass the frame schema", async (t) => {
  const networks = [new Network(), new Network()];
  const gateway = await Gateway.start(t);
  const { client, agent } = await gateway.connectPair({ dial: networks[0].dial }, { dial: networks[1].dial });
  const [finished, failed, cancelled] = ["a", "b", "c"].map((text) => client.ask(text));
  await waitUntil(() => getEvents(agent, "message-end").length === 3);
  const call = { callId: newId(), runId: finished.runId };
  agent.sendFrame({ channel: "AGENT", type: "TOOL_LIST", payload: { tools: [{ name: "tool" }] } });
  agent.sendFrame({ channel: "AGENT", type: "TOOL_SCHEMA", payload: { tool: "tool", schema: {} } });
  agent.callTool(call, "tool", {});
  agent.updateTool(call, { progress: 50 });
  agent.cancelTool(call, "enough");
  agent.finishTool(call, null, "CANCELLED");
  agent.sendAudio(new Uint8Array(4), { mime: "audio/opus", durationMs: 0.4 });
  agent.finishRun(finished.runId, { summary: "done" });
  agent.failRun(failed.runId, { code: "FAILED", message: "no" });
  client.cancel(cancelled.runId, { playedMs: 12.5 });
  await Promise.all([finished.ending, failed.ending, cancelled.ending]);
  client.pause("AGENT");
  client.resume("AGENT");
  client.requestReplay(1, 2);
  client.wake();
  await assert.rejects(client.cancel(newId()), { code: "RUN_NOT_FOUND" });
  await gateway.createClient({ dial: networks[0].dial }).ready;

  const envelopes = networks.flatMap(({ frames }) => frames.map(({ envelope }) => envelope));
  for (const envelope of envelopes) assert.ok(isValidFrame(envelope), JSON.stringify(envelope));
  const allTypes = [...readProto("frame.schema.json").definitions.type.enum, "HISTORY_END", "TOOL_ASSIGN"];
  assert.deepEqual(new Set(envelopes.map(({ type }) => type)), new Set(allTypes));
});

test("run and conversation responses match the OpenAPI file", async (t) => {
  const gateway = await Gateway.start(t, "--agent-grace", "1s");
  const start = (sessionId, agent, status = 202) =>
    sendRequest(gateway, "POST /runs", status, { body: { sessionId, prompt: "hello", agent } });
  const [echoed, slow, orphan] = [await start("a", "echo"), await start("b", "demo"), await start("c", "absent")];
  await start("b", "demo", 409);
  assert.ok((await sendRequest(gateway, "GET /conversations/{name}", 200, { id: "b" })).activeRun);
  await sendRequest(gateway, "POST /runs/{runId}/cancel", 200, { id: slow.runId });
  const kinds = await Promise.all([echoed, slow, orphan].map(({ runId }) => readEventKinds(gateway, runId)));
  assert.deepEqual(new Set(kinds.flat()), new Set(["activity", "result", "cancelled", "error"]));

  const id = echoed.runId;
  await sendRequest(gateway, "GET /runs/{runId}/events", 204, { id, headers: { "last-event-id": kinds[0].length } });
  await sendRequest(gateway, "GET /runs/{runId}/events", 400, { id, query: "?after=01" });
  await sendRequest(gateway, "POST /runs", 400, { body: {} });
  await sendRequest(gateway, "POST /runs", 401, { body: {}, claims: { aud: "other" } });
  await sendRequest(gateway, "GET /conversations/{name}", 200, { id: "a" });
  await sendRequest(gateway, "DELETE /conversations/{name}", 204, { id: "a" });
  await sendRequest(gateway, "GET /conversations/{name}", 404, { id: "a" });
  await sendRequest(gateway, "POST /runs/{runId}/cancel", 404, { id });
});

test("the agent list matches the OpenAPI file, omits workers, and needs a token", async (t) => {
  const gateway = await Gateway.start(t, "--default-agent", "support");
  await gateway.connectPair();
  const expected = { agents: [{ name: "demo" }, { name: "echo" }], defaultAgent: "support" };
  assert.deepEqual(await sendRequest(gateway, "GET /agents", 200), expected);
  await sendRequest(gateway, "GET /agents", 401, { headers: { authorization: "" } });
});

test("operator route responses match the OpenAPI file", async (t) => {
  const gateway = await Gateway.start(t);
  for (const route of ["/health", "/ready"])
    await sendRequest(gateway, `GET ${route}`, 200, { headers: { authorization: "" } });
  for (const route of ["/metrics", "/stats"]) {
    await sendRequest(gateway, `GET ${route}`, 200, { claims: { role: "admin" } });
    await sendRequest(gateway, `GET ${route}`, 401);
  }
});
