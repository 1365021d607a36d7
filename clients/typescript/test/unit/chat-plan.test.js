import assert from "node:assert/strict";
import { test } from "node:test";
import { planRequest } from "../../dist/chat/plan.js";

/** `u1` is a user message and `a1` an answer. A trailing `'` changes the content. */
const parseMessages = (text) =>
  text
    .split(" ")
    .map((content) => ({ id: content.replace("'", ""), role: content[0] === "u" ? "user" : "assistant", content }));

const LOG = "u1 a1 | u2 a2";

// The name, the log's turns, the page's list, the index of the superseded turn, the imports, and the known ids.
for (const [name, log, page, supersedes, missing, known = log.replaceAll("| ", "")] of [
  ["a new prompt", LOG, "u1 a1 u2 a2 u3", undefined, ""],
  ["an edit", LOG, "u1'", 0, ""],
  ["an edit that keeps the later messages", LOG, "u1 a1 u2' a2 u3", 1, "u2 a2"],
  ["a regeneration", LOG, "u1 a1 u2", 1, ""],
  ["a deleted answer", LOG, "u1 a1 u2 u3", 1, "u2"],
  ["a cleared chat", LOG, "u3", 0, ""],
  ["a turn that the page never had", LOG, "u1 a1 u3", undefined, "", "u1 a1"],
  ["messages dropped from the front", LOG, "u2 a2 u3", undefined, ""],
  ["an answer with a local id", LOG, "u1 a1 u2 a9 u3", undefined, ""],
  ["a changed answer", LOG, "u1 a1 u2 a2'", undefined, ""],
  ["an expired conversation", "", "u1 a1 u2", undefined, "u1 a1"],
  ["messages that the page added", LOG, "u1 a1 u2 a2 a3 u3 u4", undefined, "a3 u3"],
  ["an edit in the turn that imported its predecessors", "u1 a1 u2 a2", "u1 a1 u2'", 0, "u1 a1"],
]) {
  test(`the plan for ${name}`, () => {
    const turns = log ? log.split(" | ").map(parseMessages) : [];
    const messages = parseMessages(page);
    const plan = planRequest({
      turns,
      logged: turns.flatMap((turn) => turn.map((message) => ({ message, turn }))),
      messages,
      hasPrompt: messages.at(-1).role === "user",
      knownIds: new Set(known.split(" ")),
      getContent: ({ content }) => content,
    });
    assert.equal(plan.supersedes, turns[supersedes]);
    assert.equal(plan.missing.map(({ id }) => id).join(" "), missing);
  });
}
