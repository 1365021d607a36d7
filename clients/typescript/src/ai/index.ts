export type { HaipChatTransportOptions } from "./options.js";
export { HaipChatTransport } from "./transport.js";
