import assert from "node:assert/strict";
import { test } from "node:test";
import { FakeGateway } from "../support/fake-gateway.js";

const EXTENSIONS = ["sender", "history_end", "tool_assignment"];
const AGENT = { role: "agent", subject: "fleet" };
const MEMBER = { role: "user", subject: "member" };

async function startFixture(t, capabilities) {
  const gateway = new FakeGateway(t);
  const client = await gateway.connect();
  const fixture = { gateway, client, events: [], executed: [], joinCount: 0 };
  client.on("joined", () => fixture.joinCount++);
  client.on("event", (event) => {
    fixture.events.push(event);
    if (event.type === "tool-call" && !event.history) fixture.executed.push(event.callId);
  });
  gateway.socket.completeHandshake({ extensions: EXTENSIONS, ...capabilities });
  fixture.assign = (call_id, session, fields) =>
    gateway.socket.sendFrame("TOOL_ASSIGN", { call_id, session, ...fields });
  fixture.call = (call_id, sender = AGENT) => gateway.socket.sendFrame("TOOL_CALL", { call_id, tool: "t" }, { sender });
  fixture.takeOver = (callId) => fixture.assign(callId, client.inspect().session, { is_takeover: true });
  return fixture;
}

for (const history_frames of [0, 1, 5]) {
  test(`history ends at HISTORY_END when history_frames is ${history_frames}`, async (t) => {
    const fixture = await startFixture(t, { history_frames });
    fixture.call("first");
    fixture.call("second");
    assert.equal(fixture.joinCount, 0);
    fixture.gateway.socket.sendFrame("HISTORY_END");
    fixture.call("live");
    assert.deepEqual([fixture.joinCount, fixture.executed], [1, ["live"]]);
  });
}

test("each text event has the sender of its own message", async (t) => {
  const { gateway, events } = await startFixture(t);
  const senders = { first: MEMBER, second: { role: "user", subject: "other" }, third: AGENT };
  for (const [message_id, sender] of Object.entries(senders))
    gateway.socket.sendFrame("MESSAGE_START", { message_id, author: "agent" }, { sender });
  for (const message_id of Object.keys(senders)) gateway.socket.sendFrame("MESSAGE_PART", { message_id, text: "x" });
  assert.deepEqual(
    events.map(({ sender }) => sender),
    [...Object.values(senders), ...Object.values(senders)],
  );
});

test("a client runs only the agent's calls that are assigned to it", async (t) => {
  const { gateway, client, events, executed, assign, call } = await startFixture(t);
  gateway.socket.sendFrame("HISTORY_END");
  for (const [callId, session] of Object.entries({ own: client.inspect().session, other: "other", none: null })) {
    assign(callId, session);
    call(callId);
  }
  call("member", MEMBER);
  assert.deepEqual([executed, events.length], [["own"], 4]);
});

test("a takeover runs an unanswered call of the agent once", async (t) => {
  const { gateway, client, executed, assign, call, takeOver } = await startFixture(t);
  for (const callId of ["history", "answered elsewhere", "answered here", "taken by another"]) call(callId);
  gateway.socket.sendFrame("HISTORY_END");
  call("executed");
  call("member", MEMBER);
  gateway.socket.sendFrame("TOOL_DONE", { call_id: "answered elsewhere" });
  client.finishTool({ callId: "answered here" }, 1);
  assign("taken by another", "other", { is_takeover: true });
  for (const callId of ["history", "history", "answered elsewhere", "answered here", "executed", "member"])
    takeOver(callId);
  assert.deepEqual(executed, ["executed", "history"]);
});
