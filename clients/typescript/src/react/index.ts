export { type HaipChatTransportOptions, HaipChatTransport } from "../ai/index.js";
export { type UseHaipChatHelpers, type UseHaipChatOptions, useHaipChat } from "./use-haip-chat.js";
