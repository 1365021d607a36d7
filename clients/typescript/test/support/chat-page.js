// The AI SDK's `Chat`, which is what `useChat` runs, over a gateway.
import { Chat } from "@ai-sdk/react";
import { HaipChatTransport } from "haip-gateway-client/ai";
import { createToken } from "./gateway.js";

export function createTransport(gateway, options) {
  const defaults = { url: gateway.url, token: createToken(), agent: "bot", maxBackoffMs: 300 };
  const transport = new HaipChatTransport({ ...defaults, ...options });
  gateway.t.after(() => (transport.close("chat"), transport.close()));
  return transport;
}

export function createPage(gateway, { transport, clientTools, agent = "bot", ...options } = {}) {
  transport ??= createTransport(gateway, { clientTools, agent });
  return new Chat({ id: "chat", transport, ...options });
}

/** A page that has loaded the history, and has started to resume. `resumed` resolves when that stream ends. */
export async function loadPage(gateway, { clientTools, agent = "bot", token = createToken(), ...options } = {}) {
  const transport = createTransport(gateway, { clientTools, agent, token });
  const page = createPage(gateway, { transport, messages: await transport.loadMessages("chat"), ...options });
  return Object.assign(page, { resumed: page.resumeStream() });
}

export function createIdGenerator(prefix) {
  let count = 0;
  return () => `${prefix}${++count}`;
}

export const toJson = (value) => JSON.parse(JSON.stringify(value));

export const listTexts = ({ messages }) => messages.map(({ parts }) => parts.map((part) => part.text ?? "").join(""));

export const listToolParts = ({ messages }) => messages.flatMap(({ parts }) => parts.filter((part) => part.toolCallId));

/** The texts of the conversation's plain view. */
export async function fetchStoredTexts(gateway, path = "/conversations/chat") {
  const { messages = [] } = await (await gateway.fetch(path)).json();
  return messages.map(({ text }) => text);
}
