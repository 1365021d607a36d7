import { type DynamicToolUIPart, type ToolUIPart, type UIMessage, isToolUIPart } from "ai";
import { asObject } from "../wire/frame.js";

export type ToolPart = ToolUIPart | DynamicToolUIPart;

/** A stored message may come from any member of a shared conversation, so its shape is checked before use. */
export function isUIMessage(value: unknown): value is UIMessage {
  const { id, role, parts } = asObject(value) ?? {};
  const hasParts = Array.isArray(parts) && parts.every((part) => typeof asObject(part)?.type === "string");
  return typeof id === "string" && typeof role === "string" && hasParts;
}

export function getText({ parts }: UIMessage): string {
  return parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("\n");
}

export function getTextLength(message: UIMessage | undefined): number {
  return message?.parts.reduce((length, part) => length + (part.type === "text" ? part.text.length : 0), 0) ?? 0;
}

export function listToolParts(message: UIMessage | undefined): ToolPart[] {
  return message?.parts.filter(isToolUIPart) ?? [];
}

/** Returns `message` with the tool outputs and approval responses that only `source` has, or `message` itself. */
export function mergeToolResponses<Message extends UIMessage>(message: Message, source: UIMessage): Message {
  const sourceParts = new Map(listToolParts(source).map((part) => [part.toolCallId, part]));
  const parts = message.parts.map((part) => {
    if (!isToolUIPart(part)) return part;
    const sourcePart = sourceParts.get(part.toolCallId);
    return sourcePart && isResponseTo(sourcePart, part) ? sourcePart : part;
  });
  return parts.every((part, index) => part === message.parts[index]) ? message : { ...message, parts };
}

function isResponseTo({ state }: ToolPart, request: ToolPart): boolean {
  if (request.state === "approval-requested" && state === "approval-responded") return true;
  const awaitsOutput = request.state === "input-available" || request.state.startsWith("approval-");
  return awaitsOutput && (state === "output-available" || state === "output-error");
}
