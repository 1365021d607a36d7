import type { ImportedMessage } from "../client/request-frames.js";
import type { ChatMessage } from "./request.js";
import type { Turn } from "./turn.js";

/** One of the log's messages, and the turn that introduced it. */
export interface LoggedMessage<Message extends ChatMessage> {
  message: Message;
  turn: Turn;
}

export interface PlanInput<Message extends ChatMessage> {
  /** `ChatLog.turns`. */
  turns: readonly Turn[];
  /** The messages of `turns`, in display order. Only a user message needs its content. */
  logged: readonly LoggedMessage<Message>[];
  /** The page's list. */
  messages: readonly Message[];
  /** Whether the list's last message is a prompt. */
  hasPrompt: boolean;
  /** The ids that the page has sent, loaded or streamed. Only these can have been deleted by it. */
  knownIds: ReadonlySet<string>;
  /** The part of a user message whose change is an edit. It is compared as JSON. */
  getContent: (message: Message) => unknown;
}

export interface RequestPlan<Message extends ChatMessage> {
  /** The first turn that the request replaces. All later turns are replaced with it. */
  supersedes: Turn | undefined;
  /** The page's messages, other than the prompt, that the surviving turns lack. */
  missing: Message[];
}

/** Compares the page's list with the log, to find edits, regenerations, deletions and messages to import. */
export function planRequest<Message extends ChatMessage>(input: PlanInput<Message>): RequestPlan<Message> {
  const { turns, logged, messages, hasPrompt } = input;
  const replacedTurns = new Set([...findRewritten(input), ...findDeleted(input)].map(({ turn }) => turn));
  const index = turns.findIndex((turn) => replacedTurns.has(turn));
  const superseded = new Set(index < 0 ? [] : turns.slice(index));
  const survivingIds = new Set(logged.flatMap(({ message, turn }) => (superseded.has(turn) ? [] : message.id)));
  const earlier = hasPrompt ? messages.slice(0, -1) : messages;
  const lastShared = earlier.findLastIndex(({ id }) => survivingIds.has(id));
  return { supersedes: turns[index], missing: earlier.slice(skipAnswer(earlier, lastShared)) };
}

/** The plain view of `messages`: the text of the user's and the assistant's. */
export function convertToImports<Message extends ChatMessage>(
  messages: readonly Message[],
  getText: (message: Message) => string,
): ImportedMessage[] {
  return messages.flatMap((message) => {
    const { role } = message;
    const text = role === "user" || role === "assistant" ? getText(message) : "";
    return text ? { role: role as ImportedMessage["role"], text } : [];
  });
}

/** The user messages that the page has edited, and a prompt that it sends again. */
function findRewritten<Message extends ChatMessage>(input: PlanInput<Message>): LoggedMessage<Message>[] {
  const { logged, messages, hasPrompt, getContent } = input;
  const pageMessages = new Map(messages.map((message) => [message.id, message]));
  const promptId = hasPrompt ? messages.at(-1)?.id : undefined;
  return logged.filter(({ message }) => {
    const current = pageMessages.get(message.id);
    if (!current || message.role !== "user") return false;
    return message.id === promptId || JSON.stringify(getContent(current)) !== JSON.stringify(getContent(message));
  });
}

/** The messages that the page had and has removed from the end of its list. */
function findDeleted<Message extends ChatMessage>(input: PlanInput<Message>): LoggedMessage<Message>[] {
  const { logged, messages, knownIds } = input;
  const pageIndexes = new Map(messages.map(({ id }, index) => [id, index]));
  const lastShared = logged.findLastIndex(({ message }) => pageIndexes.has(message.id));
  const pageIndex = pageIndexes.get(logged[lastShared]?.message.id ?? "") ?? -1;
  const hasAnswer = skipAnswer(messages, pageIndex) > pageIndex + 1;
  const loggedMessages = logged.map(({ message }) => message);
  const rest = logged.slice(hasAnswer ? skipAnswer(loggedMessages, lastShared) : lastShared + 1);
  return rest.filter(({ message }) => knownIds.has(message.id));
}

/**
 * The index after `index` and, if that is a user message, after its answer. An answer is matched by position, because
 * a framework generates a local id for one whose stream has none.
 */
function skipAnswer(messages: readonly ChatMessage[], index: number): number {
  let next = index + 1;
  if (messages[index]?.role === "user") while ((messages[next]?.role ?? "user") !== "user") next++;
  return next;
}
