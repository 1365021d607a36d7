import type { Message } from "@ag-ui/client";
import type { Turn } from "../chat/turn.js";
import { asObject } from "../wire/frame.js";
import { getResultMessageId } from "./translator.js";

/**
 * Returns the page's messages that a replay does not create: those that precede the log's, and those that follow them.
 * A later one in `previousIds` has been in the log, so it was superseded and is dropped.
 */
export function partitionLocalMessages(
  messages: readonly Message[],
  logged: ReadonlyMap<string, unknown>,
  previousIds: ReadonlySet<string>,
): { preceding: Message[]; unsent: Message[] } {
  const isLogged = (message: Message) =>
    logged.has(message.id) || (message.role === "tool" && logged.has(getResultMessageId(message.toolCallId)));
  const isLocal = (message: Message) => !isLogged(message) && !previousIds.has(message.id);
  const firstLogged = messages.findIndex(isLogged);
  if (firstLogged >= 0)
    return { preceding: messages.slice(0, firstLogged), unsent: messages.slice(firstLogged).filter(isLocal) };
  const local = messages.filter(isLocal);
  const unsentStart = local.findLastIndex(({ role }) => role !== "user") + 1;
  return { preceding: local.slice(0, unsentStart), unsent: local.slice(unsentStart) };
}

/**
 * Applies the literals of `turn` that AG-UI would ignore or misplace: changed messages, and new ones that precede an
 * existing one. Returns `messages` itself if there are none, because AG-UI clones any other result.
 */
export function upsertLiterals(
  messages: readonly Message[],
  { request, subject }: Turn,
  getOwner: (id: string) => string | undefined,
): readonly Message[] {
  let result = messages;
  let nextIndex: number | undefined;
  for (const { message } of request?.literals.toReversed() ?? []) {
    const literal = message as Message;
    // A result that the page sent to a worker was replayed under another id.
    const resultId = literal.role === "tool" ? getResultMessageId(literal.toolCallId) : undefined;
    const index = result.findLastIndex(({ id }) => id === literal.id || id === resultId);
    if (index < 0) {
      if (nextIndex !== undefined) result = result.toSpliced(nextIndex, 0, literal);
      continue;
    }
    nextIndex = index;
    const isReplaceable = getOwner(literal.id) === subject && !request?.partial.includes(literal.id);
    if (isReplaceable && !containsValue(result[index], literal)) result = result.with(index, literal);
  }
  return result;
}

/** Deep equality, except that `actual` may have members that AG-UI removed from the outgoing message. */
function containsValue(actual: unknown, expected: unknown): boolean {
  const [actualObject, expectedObject] = [asObject(actual), asObject(expected)];
  if (!actualObject || !expectedObject) return actual === expected;
  if (Array.isArray(expected) && actualObject.length !== expected.length) return false;
  return Object.entries(expectedObject).every(([key, value]) => containsValue(actualObject[key], value));
}
