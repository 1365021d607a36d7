export { HaipError } from "../errors.js";
export type { ConversationEvent } from "../session/events.js";
export type { Message, SenderIdentity } from "../wire/frame.js";
export { newId } from "../wire/id.js";
export type { Conversation, ConversationEvents } from "./conversation.js";
export type { Prompt, PromptFile, UiMessage } from "./prompt.js";
export type { Reply } from "./reply-runner.js";
export type { ReplyOutput, ReplyPart } from "./reply-writer.js";
export { Worker, type WorkerEvents, type WorkerOptions, serveAgent } from "./worker.js";
