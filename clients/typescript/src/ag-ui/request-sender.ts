import type { RunAgentInput, ToolMessage } from "@ag-ui/client";
import type { ChatLog } from "../chat/chat-log.js";
import { convertToImports, planRequest } from "../chat/plan.js";
import type { ChatMessage } from "../chat/request.js";
import type { Turn } from "../chat/turn.js";
import { getText, listLoggedMessages } from "./logged-messages.js";
import { isAwaitedCall } from "./translator.js";

/** The turn that answers an input, and the index of the first entry that the page lacks. */
export interface TurnPosition {
  turn: Turn;
  start: number;
}

/** `deletedIds` are the logged messages that the page had and has removed. */
export function sendInput(log: ChatLog, input: RunAgentInput, deletedIds: ReadonlySet<string>): TurnPosition {
  return sendToolResults(log, input) ?? { turn: sendRequest(log, input, deletedIds), start: 0 };
}

function sendRequest(log: ChatLog, input: RunAgentInput, deletedIds: ReadonlySet<string>): Turn {
  const { turns } = log;
  const messages: ChatMessage[] = input.messages;
  const last = messages.at(-1);
  const prompt = last?.role === "user" && !input.resume?.length ? getText(last) : undefined;
  const logged = listLoggedMessages(turns);
  const hasPrompt = prompt !== undefined;
  const plan = planRequest({ turns, logged, messages, hasPrompt, knownIds: deletedIds, getContent: getText });
  const imports = convertToImports(plan.missing, getText);
  const listAllImports = () => convertToImports(hasPrompt ? messages.slice(0, -1) : messages, getText);
  const partial = logged.flatMap(({ message, turn }) => (turn.isEnded || turn.isCancelled ? [] : message.id));
  return log.send({ body: input, messages, prompt, partial, supersedes: plan.supersedes, imports, listAllImports });
}

/** If `input` ends with results that a worker's open run waits for, sends them and continues that run. */
function sendToolResults(log: ChatLog, { messages }: RunAgentInput): TurnPosition | undefined {
  if (messages.at(-1)?.role !== "tool") return undefined;
  const results = new Map(
    messages.flatMap((message) => (message.role === "tool" ? [[message.toolCallId, message]] : [])),
  );
  let position: TurnPosition | undefined;
  for (const turn of log.turns.filter(({ isEnded }) => !isEnded)) {
    for (const [index, entry] of [...turn.entries.entries()]) {
      const result = entry.type === "tool-call" ? results.get(entry.callId) : undefined;
      if (!result || !isAwaitedCall(turn, index)) continue;
      sendToolResult(log, turn, result);
      position = { turn, start: index + 1 };
    }
  }
  return position;
}

function sendToolResult(log: ChatLog, turn: Turn, { toolCallId, content, error }: ToolMessage): void {
  // The worker would wait indefinitely for a result that was rejected.
  log.finishTool(turn, toolCallId, error ?? content, error === undefined ? "OK" : "ERROR").catch(() => turn.cancel());
}
