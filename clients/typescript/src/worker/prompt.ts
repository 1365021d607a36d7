import type { ChatMessage } from "../chat/request.js";
import { type Message, type Payload, type SenderIdentity, asObject, asString } from "../wire/frame.js";
import type { Conversation } from "./conversation.js";
import type { LoadedRequest } from "./request-loader.js";

export interface PromptFile {
  /** A `data:` URL for an upload. The client chose it, so validate any other URL before fetching it. */
  url: string;
  mediaType: string | undefined;
  filename: string | undefined;
}

/** Assignable to the AI SDK's `UIMessage`, which this package does not depend on. */
export interface UiMessage {
  id: string;
  role: "system" | "user" | "assistant";
  metadata?: unknown;
  // eslint-disable-next-line @typescript-eslint/no-explicit-any
  parts: any[];
}

export interface PromptContent {
  /** Empty if the page continues an answer, as after a tool's output or an approval. */
  text: string;
  /** The prompt's id: the page's own, if it sent a list. Undefined for a continuation. */
  messageId: string | undefined;
  files: PromptFile[];
  /**
   * The text of the page's list. For a client that sends none: the recent messages in stored order, ending with this
   * prompt, where an unfinished answer has its text so far.
   */
  messages: Message[];
  /** An AI SDK page's list with all of its parts, for `convertToModelMessages`. Otherwise the text of `messages`. */
  uiMessages: UiMessage[];
  /** What an AI SDK or AG-UI client would have posted to a route. Otherwise empty. */
  body: Payload;
}

export interface Prompt extends PromptContent {
  sender: SenderIdentity;
  /** The verified payload of the sender's token. */
  claims: Payload;
  runId: string;
  /** Aborted when the run is cancelled or the conversation ends. */
  signal: AbortSignal;
  /** For audio and tool calls. */
  conversation: Conversation;
}

export function buildPlainContent(messages: Message[]): PromptContent {
  const prompt = messages.at(-1);
  const uiMessages = messages.map(toUiMessage);
  return { text: prompt?.text ?? "", messageId: prompt?.id, files: [], messages, uiMessages, body: {} };
}

/** A page can send any text as the assistant's. `agentMessages` has what the agent is known to have written. */
export function buildRequestContent(
  request: LoadedRequest,
  { hasPrompt, sender }: { hasPrompt: boolean; sender: SenderIdentity },
  agentMessages: readonly Message[],
): PromptContent {
  const { protocol, body, messages: list, subjects } = request;
  const agentSenders = new Map(agentMessages.map((message) => [message.text, message.sender]));
  const messages = list.flatMap((message, index): Message[] => {
    const { id, role } = message;
    const texts = getTexts(message);
    if (role !== "user" && (role !== "assistant" || texts.length === 0)) return [];
    const isFromAgent = role === "assistant" && texts.every((text) => agentSenders.has(text));
    const agent = isFromAgent ? agentSenders.get(texts[0] ?? "") : undefined;
    const subject = subjects?.[index] ?? sender.subject;
    return [{ id, role, text: texts.join("\n"), sender: agent ?? { role: "user", subject } }];
  });
  const prompt = hasPrompt ? list.at(-1) : undefined;
  return {
    text: prompt ? getTexts(prompt).join("\n") : "",
    messageId: prompt?.id,
    files: prompt ? getParts(prompt).flatMap(toFile) : [],
    messages,
    uiMessages: protocol === "ai-sdk" ? (list as UiMessage[]) : messages.map(toUiMessage),
    body,
  };
}

function toUiMessage({ id, role, text }: Message): UiMessage {
  return { id, role, parts: [{ type: "text", text }] };
}

/** The AI SDK's `parts`, or AG-UI's `content`. A client wrote them, so they are read leniently. */
function getParts(message: ChatMessage): Payload[] {
  const { parts, content } = message as ChatMessage & Payload;
  const items = parts ?? content;
  if (typeof items === "string") return [{ type: "text", text: items }];
  return Array.isArray(items) ? items.map(asObject).filter((item) => item !== undefined) : [];
}

function getTexts(message: ChatMessage): string[] {
  return getParts(message).flatMap(({ type, text }) => (type === "text" && typeof text === "string" && text) || []);
}

function toFile(part: Payload): PromptFile[] {
  const source = asObject(part.source);
  const mediaType = asString(part.mediaType ?? source?.mimeType);
  const value = asString(part.type === "file" ? part.url : source?.value);
  if (value === undefined) return [];
  const url = source?.type === "data" ? `data:${mediaType ?? ""};base64,${value}` : value;
  return [{ url, mediaType, filename: asString(part.filename) }];
}
