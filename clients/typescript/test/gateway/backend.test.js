import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import Ajv from "ajv/dist/2020.js";
import addFormats from "ajv-formats";
import { Conversations } from "haip-gateway-client";
import { Webhook } from "standardwebhooks";
import { Gateway, createTempDirectory, createToken, getText } from "../support/gateway.js";
import { readProto } from "../support/proto.js";
import { waitUntil } from "../support/wait-until.js";

const ajv = addFormats(new Ajv({ strict: false })).addSchema({ ...readProto("openapi.json"), $id: "openapi" });
const createSecret = () => `whsec_${randomBytes(32).toString("base64")}`;

function assertSchema(name, value) {
  assert.ok(ajv.validate({ $ref: `openapi#/components/schemas/${name}` }, value), ajv.errorsText());
  return value;
}

test("a service posts to, lists and deletes one subject's conversations", async (t) => {
  const gateway = await Gateway.start(t);
  const [subject, name] = ["a&b/c d", "x/y?z%"];
  const service = new Conversations({ url: gateway.url, token: createToken({ role: "service" }) });
  const user = new Conversations({ url: gateway.url, token: createToken({ sub: subject }) });
  const client = gateway.createClient({ token: createToken({ sub: subject }), conversation: name });
  await client.ready;
  const message = { id: "job-1", role: "assistant", text: "Your export is ready." };
  const posted = await service.forSubject(subject).postMessages(name, [message, message]);
  assert.deepEqual(assertSchema("PostedMessages", posted), { stored: 1, duplicates: 1 });
  await waitUntil(() => getText(client) === message.text);
  await service.forSubject(subject).postMessages("second", message, { agent: "demo" });
  await service.forShared("room").postMessages("room", message);

  const first = assertSchema("ConversationPage", await user.list({ limit: 1 }));
  const second = await user.list({ cursor: first.nextCursor });
  const listed = [...first.conversations, ...second.conversations].map(({ name, agent }) => `${name} ${agent}`);
  assert.deepEqual(listed.sort(), ["second demo", `${name} echo`]);
  assert.equal(assertSchema("Conversation", await user.get(name)).messages[0].text, message.text);
  await assert.rejects(service.forSubject("other").get(name), { code: "conversation_not_found" });
  await assert.rejects(user.postMessages(name, message), { code: "forbidden" });
  await assert.rejects(user.delete(".."), TypeError);

  assert.equal(await user.delete("second"), undefined);
  assert.deepEqual(assertSchema("DeletedSubject", await service.deleteSubject(subject)), { deletedConversations: 1 });
  assert.deepEqual(await user.list(), { conversations: [] });
  await gateway.process.kill();
  await assert.rejects(user.list(), { code: "DISCONNECTED" });
});

test("a webhook verifies with the Standard Webhooks library, after a kill and a receiver that was down", async (t) => {
  const [secret, requests] = [createSecret(), []];
  const receiver = createServer(async (request, response) => {
    requests.push({ headers: request.headers, body: await text(request) });
    response.writeHead(requests.length === 1 ? 503 : 204).end();
  });
  t.after(() => receiver.close());
  await once(receiver.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${receiver.address().port}/`;
  const gateway = await Gateway.start(t, "--webhook-url", url, "--webhook-secret", secret);
  const prompt = 'grüße "😀"';
  await gateway.createClient().ask(prompt).ending;
  await waitUntil(() => requests.length === 1);
  await gateway.restart();
  await waitUntil(() => requests.length === 2);

  assert.equal(requests[0].headers["webhook-id"], requests[1].headers["webhook-id"]);
  for (const { headers, body } of requests) {
    const { data } = assertSchema("RunFinishedEvent", new Webhook(secret).verify(body, headers));
    assert.deepEqual([data.subject, ...data.messages.map(({ text }) => text)], ["tester", prompt, prompt]);
    assert.throws(() => new Webhook(createSecret()).verify(body, headers));
  }
});

test("the backend in docs/backend.md stores each finished message", async (t) => {
  const [source] = /(?<=```js\n)\/\/ backend\.js.*?(?=```)/s.exec(
    readFileSync(new URL("../../../../docs/backend.md", import.meta.url), "utf8"),
  );
  const [secret, path] = [createSecret(), join(createTempDirectory(), "messages.db")];
  const env = { ...process.env, HAIP_WEBHOOK_SECRET: secret, DATABASE: path, PORT: "0" };
  const backend = spawn(process.execPath, ["--input-type=module", "--eval", source], { env, cwd: import.meta.dirname });
  t.after(() => backend.kill());
  const [url] = /http:\S+/.exec(await once(backend.stdout, "data"));
  const gateway = await Gateway.start(t, "--webhook-url", url, "--webhook-secret", secret);
  await gateway.createClient().ask("hello").ending;

  using database = new DatabaseSync(path, { readOnly: true, timeout: 5000 });
  const query = database.prepare("SELECT subject, conversation, role, text FROM messages ORDER BY ended_at, position");
  await waitUntil(() => query.all().length === 2);
  const rows = query.all().map((row) => Object.values(row).join(" "));
  assert.deepEqual(rows, ["tester chat user hello", "tester chat assistant hello"]);
  assert.equal((await fetch(url, { method: "POST", body: "{}" })).status, 401);
});
