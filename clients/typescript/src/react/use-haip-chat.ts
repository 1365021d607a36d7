"use client";

import { type UseChatHelpers, useChat } from "@ai-sdk/react";
import type { UIMessage } from "ai";
import { useEffect, useState, useSyncExternalStore } from "react";
import { HaipChatTransport } from "../ai/transport.js";
import { parseClaims } from "../socket/token.js";
import { HaipChat, type HaipChatOptions } from "./haip-chat.js";

export interface UseHaipChatOptions<Message extends UIMessage = UIMessage> extends HaipChatOptions<Message> {
  /** The minimum interval between renders of streamed messages, in milliseconds. */
  throttle?: number;
  experimental_throttle?: number;
  /** Has no effect: open answers are always resumed. */
  resume?: boolean;
}

export type UseHaipChatHelpers<Message extends UIMessage = UIMessage> = UseChatHelpers<Message> & {
  /** False until `messages` includes the stored conversation. */
  isHistoryLoaded: boolean;
};

/**
 * `useChat` for a conversation in the gateway. It loads the history, follows every open answer, and shows the turns of
 * other tabs. Unmounting never cancels an answer, and `stop()` always does.
 */
export function useHaipChat<Message extends UIMessage = UIMessage>(
  options: UseHaipChatOptions<Message>,
): UseHaipChatHelpers<Message> {
  if (!(options.transport instanceof HaipChatTransport))
    throw new TypeError("useHaipChat requires a HaipChatTransport as its `transport` option");
  const key = getChatKey(options);
  const createState = () => ({ key, chat: new HaipChat(options) });
  const [state, setState] = useState(createState);
  const isFollowing = useSyncExternalStore(state.chat.subscribe, state.chat.getIsFollowing, () => false);
  const isHistoryLoaded = useSyncExternalStore(state.chat.subscribe, state.chat.getHasHistory, () => false);
  const isObsolete = useSyncExternalStore(state.chat.subscribe, state.chat.getIsObsolete, () => false);
  // React discards this render, and repeats it with the new state.
  if (state.key !== key || isObsolete) setState(createState());

  const { chat } = state;
  useEffect(() => chat.setOptions(options));
  useEffect(() => chat.mount(), [chat]);
  const helpers = useChat({ chat, throttle: options.throttle ?? options.experimental_throttle });
  return {
    ...helpers,
    isHistoryLoaded,
    status: helpers.status === "ready" && isFollowing ? "streaming" : helpers.status,
  };
}

/** Identifies the conversation by value, because an app may create a transport on every render. */
function getChatKey<Message extends UIMessage>({ id, transport }: UseHaipChatOptions<Message>): string {
  const { url, token } = transport.options;
  return JSON.stringify([id, url, typeof token === "string" ? parseClaims(token).sub : typeof token]);
}
