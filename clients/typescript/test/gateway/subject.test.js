// A token function that starts to return another user's tokens.
import assert from "node:assert/strict";
import { test } from "node:test";
import { HaipChatTransport } from "haip-gateway-client/ai";
import { Gateway, createToken } from "../support/gateway.js";
import { Network } from "../support/network.js";

const SUBJECT_CHANGED = { code: "SUBJECT_CHANGED" };

async function startTransport(t) {
  const gateway = await Gateway.start(t);
  const login = { sub: "first" };
  const fetchToken = () => (login.sub ? createToken(login) : Promise.reject(new Error("logged out")));
  const transport = new HaipChatTransport({ url: gateway.url, token: fetchToken, agent: "echo" });
  t.after(() => transport.close());
  const sendPrompt = (text) =>
    transport.sendMessages({ chatId: "chat", messages: [{ id: text, role: "user", parts: [{ type: "text", text }] }] });
  await Array.fromAsync(await sendPrompt("private"));
  return { gateway, login, transport, sendPrompt };
}

test("a client stops, and its queued prompt is not stored for the second user", async (t) => {
  const gateway = await Gateway.start(t);
  const network = new Network();
  let sub = "first";
  const client = gateway.createClient({ token: () => createToken({ sub }), dial: network.dial });
  await client.ready;
  network.goOffline();
  const answer = client.ask("private");
  sub = "second";
  network.goOnline();
  for (const promise of [answer.stored, answer.text(), client.send("later")]) {
    await assert.rejects(promise, SUBJECT_CHANGED);
  }
  assert.equal((await gateway.fetch("/conversations/chat", { claims: { sub } })).status, 404);
});

test("a worker stops at the token renewal, and ends its conversations", async (t) => {
  let sub = "first";
  const fetchToken = () => createToken({ sub, role: "agent", ttlSeconds: 3 });
  const { worker, agent } = await (await Gateway.start(t)).connectPair({}, { token: fetchToken });
  sub = "second";
  await assert.rejects(worker.stopped, SUBJECT_CHANGED);
  await assert.rejects(agent.send("late"), SUBJECT_CHANGED);
});

for (const [name, callTransport] of Object.entries({
  loadMessages: ({ transport }) => transport.loadMessages("chat"),
  "loadMessages for another chat": ({ transport }) => transport.loadMessages("other"),
  reconnectToStream: ({ transport }) => transport.reconnectToStream({ chatId: "chat" }),
  sendMessages: ({ sendPrompt }) => sendPrompt("from the second user"),
})) {
  test(`${name} stops a transport whose socket is still open`, async (t) => {
    const fixture = await startTransport(t);
    fixture.login.sub = "second";
    await assert.rejects(callTransport(fixture), SUBJECT_CHANGED);
    await assert.rejects(fixture.transport.loadMessages("chat"), SUBJECT_CHANGED);
    const response = await fixture.gateway.fetch("/conversations/chat", { claims: { sub: "first" } });
    assert.equal((await response.json()).messages.length, 2);
  });
}

test("while the token function fails, a transport sends but returns no cached messages", async (t) => {
  const { login, transport, sendPrompt } = await startTransport(t);
  login.sub = undefined;
  await assert.rejects(transport.loadMessages("chat"), { code: "TOKEN_UNAVAILABLE" });
  await Array.fromAsync(await sendPrompt("again"));
  login.sub = "first";
  assert.equal((await transport.loadMessages("chat")).length, 4);
});
