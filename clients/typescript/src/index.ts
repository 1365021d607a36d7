export { dial } from "#dial";
export type { Answer } from "./client/answer.js";
export { Client, type ClientEvents, type ClientOptions, type History, connect } from "./client/client.js";
export { type ErrorCode, HaipError } from "./errors.js";
export type { Credit } from "./link/credit.js";
export type { LinkStatus } from "./link/link.js";
export { Conversations, type ConversationsOptions } from "./rest/conversations.js";
export type {
  ActiveRun,
  ConversationInfo,
  ConversationPage,
  NewMessage,
  RunFinishedEvent,
  StoredMessage,
  Transcript,
} from "./rest/types.js";
export type { ConversationEvent, EventOf, Role, RunStatus } from "./session/events.js";
export type { MessageOptions, MessageWriter } from "./session/message-writer.js";
export type { AudioOptions, ToolCallRef } from "./session/sender.js";
export type { State } from "./socket/connection.js";
export type { Dial, Socket, SocketEvents } from "./socket/socket.js";
export type { TokenSource } from "./socket/token.js";
export type { Capabilities, Channel, Frame, Message, SenderIdentity } from "./wire/frame.js";
export { newId } from "./wire/id.js";
export { FrameReader } from "./wire/reader.js";
