import assert from "node:assert/strict";
import { test } from "node:test";
import { ChatLog } from "../../dist/chat/chat-log.js";
import { FakeGateway } from "../support/fake-gateway.js";

const TOKEN = `a.${btoa('{"sub":"self"}').replaceAll("=", "")}.c`;
const createMessage = (id) => ({ id, role: "user", parts: [] });

async function startFixture(t) {
  const gateway = new FakeGateway(t);
  const log = new ChatLog({ ...gateway.options, token: TOKEN }, "ai-sdk");
  t.after(() => log.client.close());
  const errors = [];
  log.client.on("error", ({ code }) => errors.push(code));
  await gateway.advanceTime(0);
  gateway.socket.completeHandshake({ extensions: ["chat", "sender"] });
  const getFrames = (turn, type) =>
    gateway.socket.data.filter((frame) => frame.run_id === turn.id && frame.type === type);
  return {
    gateway,
    log,
    errors,
    getFrames,
    getChat: (turn) => getFrames(turn, "RUN_STARTED")[0].payload.chat,
    getRequest: (turn) => JSON.parse(getFrames(turn, "MESSAGE_PART").at(-1).payload.text),
    send(ids, options) {
      const messages = ids.map(createMessage);
      return log.send({ body: { messages }, messages, prompt: ids.at(-1), ...options });
    },
    async acknowledge() {
      gateway.socket.ackAll();
      await gateway.advanceTime(0);
    },
    async reject(frame, code) {
      gateway.socket.sendFrame("ERROR", { code, message: code, related_id: frame.id });
      await gateway.advanceTime(0);
    },
    receiveTurn(run_id, request, { subject = "self", ...chat } = {}) {
      const fields = { run_id, channel: "USER", sender: { role: "user", subject } };
      gateway.socket.sendFrame("RUN_STARTED", { chat }, fields);
      for (const [message_id, text, kind] of [
        [`${run_id}-prompt`, "prompt"],
        [`${run_id}-request`, JSON.stringify({ protocol: "ai-sdk", body: {}, ...request }), "request"],
      ]) {
        gateway.socket.sendFrame("MESSAGE_START", { message_id, text, kind }, fields);
        gateway.socket.sendFrame("MESSAGE_END", { message_id }, fields);
      }
    },
  };
}

test("a request is a delta against the newest turn, also one from another tab", async (t) => {
  const { log, send, receiveTurn, getChat, getRequest } = await startFixture(t);
  receiveTurn("first", { messages: [createMessage("u1")] });
  const turn = send(["u1", "u2"], { partial: ["u1", "u2"] });
  assert.deepEqual(getChat(turn), { base: "first", has_prompt: true });
  const messages = [[0, 1], createMessage("u2")];
  assert.deepEqual(getRequest(turn), { protocol: "ai-sdk", body: { messages: null }, messages, partial: ["u2"] });
  assert.deepEqual(turn.request.literals, [{ message: createMessage("u2"), index: 1, previousId: "u1" }]);
  assert.deepEqual(log.turns[0].entries, []);
});

test("turns are in stored order when another tab sends at the same time", async (t) => {
  const { log, send, receiveTurn, acknowledge } = await startFixture(t);
  const own = send(["u1"]);
  receiveTurn("before", { messages: [] });
  await acknowledge();
  receiveTurn("after", { messages: [] });
  assert.deepEqual(
    log.turns.map(({ id }) => id),
    ["before", own.id, "after"],
  );
});

test("a superseded turn leaves the log, and its reader still receives its end", async (t) => {
  const { gateway, log, send, receiveTurn, acknowledge } = await startFixture(t);
  const own = send(["u1"]);
  await acknowledge();
  receiveTurn("edit", { messages: [] }, { supersedes: own.id });
  gateway.socket.sendFrame("RUN_FINISHED", { status: "CANCELLED" }, { run_id: own.id });
  assert.deepEqual(
    log.turns.map(({ id }) => id),
    ["edit"],
  );
  assert.deepEqual(
    (await Array.fromAsync(own.events())).map(({ status }) => status),
    ["CANCELLED"],
  );
});

test("a rejected edit fails, and restores the turns that it would have superseded", async (t) => {
  const { log, send, receiveTurn, reject, getFrames } = await startFixture(t);
  receiveTurn("first", { messages: [createMessage("u1")] }, { subject: "other" });
  const [first] = log.turns;
  const edit = send(["u1"], { supersedes: first });
  assert.deepEqual(log.turns, [edit]);
  await reject(getFrames(edit, "RUN_STARTED")[0], "UNAUTHORIZED");
  await assert.rejects(Array.fromAsync(edit.events()), { code: "UNAUTHORIZED" });
  assert.deepEqual([log.turns, getFrames(edit, "RUN_CANCEL")], [[first], []]);
});

for (const source of ["gateway", "agent"]) {
  test(`BASE_UNAVAILABLE from the ${source} is retried once, with the whole list`, async (t) => {
    const { gateway, log, errors, send, receiveTurn, acknowledge, reject, getFrames, getChat, getRequest } =
      await startFixture(t);
    receiveTurn("first", { messages: [createMessage("u1")] });
    const turn = send(["u1", "u2"]);
    const failedId = turn.id;
    const failRun = () => gateway.socket.sendFrame("RUN_ERROR", { code: "BASE_UNAVAILABLE" }, { run_id: turn.id });
    if (source === "gateway") await reject(getFrames(turn, "RUN_STARTED")[0], "BASE_UNAVAILABLE");
    else await acknowledge().then(failRun);
    assert.notEqual(turn.id, failedId);
    assert.deepEqual(getChat(turn), { has_prompt: true, ...(source === "agent" && { supersedes: failedId }) });
    assert.deepEqual(getRequest(turn).messages, ["u1", "u2"].map(createMessage));
    assert.deepEqual([log.turns.length, turn.entries, errors], [2, [], []]);
    await acknowledge().then(failRun);
    assert.equal(turn.entries[0].error.code, "BASE_UNAVAILABLE");
  });
}

test("a rejected import does not fail its turn, and none is sent after another subject has written", async (t) => {
  const { send, receiveTurn, acknowledge, reject, getFrames } = await startFixture(t);
  const imports = [{ role: "assistant", text: "x".repeat(200_000) }];
  const turn = send(["u1"], { imports });
  const frames = getFrames(turn, "MESSAGE_IMPORT");
  assert.equal(frames.map(({ payload }) => payload.text).join(""), imports[0].text);
  await reject(frames[0], "UNAUTHORIZED");
  await acknowledge();
  await turn.stored;
  receiveTurn("other", { messages: [] }, { subject: "other" });
  assert.deepEqual(getFrames(send(["u2"], { imports }), "MESSAGE_IMPORT"), []);
});

test("a turn in another protocol is read from its plain frames, and one with no complete request is hidden", async (t) => {
  const { gateway, log, receiveTurn } = await startFixture(t);
  gateway.socket.sendFrame("RUN_STARTED", { chat: {} }, { run_id: "incomplete" });
  receiveTurn("run", { protocol: "ag-ui", messages: [] });
  const fields = { run_id: "run" };
  gateway.socket.sendFrame("EVENT", { protocol: "ag-ui", data: "{}", message_id: "answer" }, fields);
  gateway.socket.sendFrame("MESSAGE_START", { message_id: "answer", text: "answer" }, fields);
  const [{ request, isNative, entries }, ...others] = log.turns;
  assert.deepEqual([request, isNative, others], [undefined, false, []]);
  assert.deepEqual(
    entries.flatMap(({ text }) => text ?? []),
    ["prompt", "answer"],
  );
});

test("a conversation that expired while the client was offline starts with no turns", async (t) => {
  const { gateway, log, send, receiveTurn, getChat } = await startFixture(t);
  receiveTurn("first", { messages: [createMessage("u1")] });
  await gateway.loseSession([], { extensions: ["chat"], conversation: { id: "new" } });
  assert.deepEqual(log.turns, []);
  assert.deepEqual(getChat(send(["u1", "u2"])), { has_prompt: true });
});

test("a rejoin repeats no event of an ended run, or of an open run of any length", async (t) => {
  const { gateway, log } = await startFixture(t);
  const createEvent = (run_id, index) => [
    "EVENT",
    { protocol: "ai-sdk", data: "{}" },
    { run_id, id: `${run_id}-${index}` },
  ];
  const history = [
    ["RUN_STARTED", {}, { run_id: "ended" }],
    createEvent("ended", 0),
    ["RUN_FINISHED", {}, { run_id: "ended" }],
    ["RUN_STARTED", {}, { run_id: "open" }],
    ...Array.from({ length: 21_000 }, (_, index) => createEvent("open", index)),
  ];
  for (const frame of history.slice(0, -1)) gateway.socket.sendFrame(...frame);
  await gateway.loseSession(history, { extensions: ["chat"] });
  assert.deepEqual(
    log.turns.map(({ entries }) => entries.length),
    [2, 21_000],
  );
});
