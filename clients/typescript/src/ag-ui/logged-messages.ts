import { type Message, contentToText } from "@ag-ui/client";
import type { LoggedMessage } from "../chat/plan.js";
import type { ChatMessage } from "../chat/request.js";
import type { Turn, TurnEvent } from "../chat/turn.js";
import { type Payload, asObject, asString } from "../wire/frame.js";
import { getResultMessageId } from "./translator.js";

/** The messages of ended turns, so that a request does not read every event again. */
const cachedMessages = new WeakMap<Turn, { entryCount: number; messages: ChatMessage[] }>();

/** The messages that replaying `turns` can create, each with the turn that introduced it. */
export function listLoggedMessages(turns: readonly Turn[]): LoggedMessage<ChatMessage>[] {
  const logged = new Map<string, LoggedMessage<ChatMessage>>();
  for (const turn of turns) {
    for (const { message } of turn.request?.literals ?? []) {
      const earlier = logged.get(message.id)?.turn ?? turn;
      if (earlier.subject === turn.subject) logged.set(message.id, { message, turn: earlier });
    }
    for (const message of listEventMessages(turn)) {
      const earlier = logged.get(message.id);
      if (!earlier || message.role === "user") logged.set(message.id, { message, turn: earlier?.turn ?? turn });
    }
  }
  return [...logged.values()];
}

/** Empty for content that is malformed. Any member of the conversation can have written it. */
export function getText(message: ChatMessage): string {
  const { content } = message as ChatMessage & Payload;
  const isValid = typeof content === "string" || (Array.isArray(content) && content.every(asObject));
  return isValid ? contentToText(content as (Message & { role: "user" })["content"]) : "";
}

function listEventMessages(turn: Turn): ChatMessage[] {
  const cached = cachedMessages.get(turn);
  if (cached?.entryCount === turn.entries.length) return cached.messages;
  const messages = new Map<string, ChatMessage>();
  for (const entry of turn.entries) {
    if (entry.type === "text" && entry.role === "user") {
      const earlier = messages.get(entry.messageId);
      const message = { id: entry.messageId, role: "user", content: (earlier ? getText(earlier) : "") + entry.text };
      messages.set(message.id, message);
    } else if (entry.type === "native" && entry.native.type === "MESSAGES_SNAPSHOT") {
      const snapshot: unknown[] = Array.isArray(entry.native.messages) ? entry.native.messages : [];
      for (const message of snapshot.filter(isMessage)) messages.set(message.id, message);
    } else {
      for (const id of getMessageIds(entry)) if (id && !messages.has(id)) messages.set(id, { id, role: "assistant" });
    }
  }
  cachedMessages.set(turn, { entryCount: turn.entries.length, messages: [...messages.values()] });
  return [...messages.values()];
}

function getMessageIds(entry: TurnEvent): (string | undefined)[] {
  if (entry.type === "text" && entry.role === "assistant") return [entry.messageId];
  if (entry.type === "tool-call" && !entry.isMirror) return [entry.callId];
  if (entry.type === "tool-done" || entry.type === "tool-cancel") return [getResultMessageId(entry.callId)];
  if (entry.type !== "native") return [];
  const { messageId, parentMessageId, toolCallName, toolCallId } = entry.native;
  // A call with no parent creates a message with the call's id.
  return [asString(messageId ?? parentMessageId ?? (toolCallName === undefined ? undefined : toolCallId))];
}

function isMessage(value: unknown): value is ChatMessage {
  return typeof asObject(value)?.id === "string";
}
