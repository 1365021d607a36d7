import type { HaipError } from "../errors.js";
import { endsWithHighSurrogate } from "../wire/bytes.js";
import {
  type Bytes,
  type Frame,
  type Payload,
  type SenderIdentity,
  asNumber,
  asObject,
  asString,
  parseError,
} from "../wire/frame.js";

export type RunStatus = "OK" | "CANCELLED" | "ERROR";
/** `other` is a message on `SYSTEM` or on a custom channel. */
export type Role = "user" | "assistant" | "other";

export type Assignee = "self" | "other" | "none";

type EventDetails =
  /** `author` is the sender's own, unverified label. Only an agent receives `claims`: the payload of the sender's token. */
  | { type: "message-start"; messageId: string; role: Role; author: string | undefined; claims: Payload | undefined }
  | { type: "text"; messageId: string; role: Role; text: string }
  | { type: "message-end"; messageId: string; role: Role }
  | { type: "audio"; messageId: string; mime: string; bytes: Bytes; durationMs: number | undefined }
  | { type: "run-start"; chat?: { base: string | undefined; supersedes: string | undefined; hasPrompt: boolean } }
  | { type: "run-cancel"; playedMs: number | undefined }
  | { type: "run-end"; status: RunStatus; summary?: string | undefined; error?: HaipError }
  /** `isTakeover`: the call was emitted before as history, and is now this client's to run. */
  | {
      type: "tool-call";
      callId: string;
      tool: string;
      params: Payload;
      isTakeover?: true;
      /** @internal Which session the gateway assigned the call to. Absent in compact history. */
      assignee?: Assignee | undefined;
    }
  | { type: "tool-update"; callId: string; progress: number | undefined; partial: unknown }
  | { type: "tool-done"; callId: string; status: RunStatus; result: unknown }
  | { type: "tool-cancel"; callId: string; reason: string | undefined }
  | { type: "tool-list" | "tool-schema" }
  /** Only with the `chat` extension: a framework's request. */
  | { type: "request"; json: string; claims: Payload | undefined }
  /** Only with the `chat` extension: an `EVENT`, with its fragments joined. */
  | {
      type: "stream-event";
      data: string | undefined;
      protocol: string | undefined;
      messageId: string | undefined;
      callId: string | undefined;
      httpStatus: number | undefined;
    };

export type EventContent = EventDetails & {
  runId: string | undefined;
  sender: SenderIdentity;
  /** Display the event, but do not act on it: it precedes this session's join, or is a call that another peer runs. */
  history: boolean;
};

export type ConversationEvent = EventContent & { frame: Frame };

export type EventOf<Type extends ConversationEvent["type"]> = ConversationEvent & { type: Type };

interface OpenMessage {
  runId: string | undefined;
  sender: SenderIdentity;
  claims: Payload | undefined;
  isRequest: boolean;
  /** A request's text so far. Otherwise a trailing high surrogate, so that every `text` event is well-formed. */
  withheldText: string;
}

/** Converts data frames to events. */
export class EventReader {
  readonly #openMessages = new Map<string, OpenMessage>();
  /** By run id: the joined fragments of an `EVENT` that has not ended. */
  readonly #fragments = new Map<string | undefined, Payload>();
  #agent: SenderIdentity = { role: "agent" };

  constructor(
    private readonly emit: (event: ConversationEvent) => void,
    private readonly readsRequests: boolean,
  ) {}

  read(frame: Frame, history: boolean): void {
    if (frame.type.startsWith("MESSAGE_")) {
      this.#readMessageFrame(frame, history);
      return;
    }
    const runId = (frame.type === "RUN_CANCEL" ? asString(frame.payload.run_id) : undefined) ?? frame.runId;
    const details = frame.type === "EVENT" ? this.#joinFragments(frame) : parseDetails(frame);
    if (details?.type === "run-end") this.#forgetRun(runId);
    if (details) this.emit({ ...details, runId, sender: this.#getSender(frame), history, frame });
  }

  #readMessageFrame(frame: Frame, history: boolean): void {
    const { type, payload, runId } = frame;
    const messageId = String(payload.message_id);
    const role = getRole(frame);
    const isLast = type === "MESSAGE_END";
    const message =
      (type !== "MESSAGE_START" && this.#openMessages.get(messageId)) || this.#openMessage(messageId, frame);
    const { sender, claims } = message;
    if (isLast) this.#openMessages.delete(messageId);
    let text = message.withheldText + (asString(payload.text) ?? "");
    if (message.isRequest) {
      message.withheldText = text;
      if (isLast) this.emit({ type: "request", json: text, claims, runId, sender, history, frame });
      return;
    }
    message.withheldText = !isLast && endsWithHighSurrogate(text) ? text.slice(-1) : "";
    if (message.withheldText) text = text.slice(0, -1);
    if (type === "MESSAGE_START") {
      const author = asString(payload.author);
      this.emit({ type: "message-start", messageId, role, author, claims, runId, sender, history, frame });
    }
    if (text) this.emit({ type: "text", messageId, role, text, runId, sender, history, frame });
    if (isLast) this.emit({ type: "message-end", messageId, role, runId, sender, history, frame });
  }

  #openMessage(messageId: string, frame: Frame): OpenMessage {
    const sender = this.#getSender(frame);
    const isRequest = this.readsRequests && sender.role === "user" && frame.payload.kind === "request";
    const message = { runId: frame.runId, sender, claims: frame.sender?.claims, isRequest, withheldText: "" };
    this.#openMessages.set(messageId, message);
    return message;
  }

  #joinFragments({ payload, runId }: Frame): EventDetails | undefined {
    const previous = this.#fragments.get(runId);
    const joined = previous ? { ...previous, ...payload, data: String(previous.data) + String(payload.data) } : payload;
    if (payload.more === true) {
      this.#fragments.set(runId, joined);
      return undefined;
    }
    if (previous) this.#fragments.delete(runId);
    return {
      type: "stream-event",
      data: asString(joined.data),
      protocol: asString(joined.protocol),
      messageId: asString(joined.message_id),
      callId: asString(joined.call_id),
      httpStatus: asNumber(joined.http_status),
    };
  }

  /** A client's message that was cut short never ends. */
  #forgetRun(runId: string | undefined): void {
    this.#fragments.delete(runId);
    for (const [id, message] of this.#openMessages) if (message.runId === runId) this.#openMessages.delete(id);
  }

  /** Without an envelope field, the role follows from the channel, which the gateway restricts to one side. */
  #getSender(frame: Frame): SenderIdentity {
    if (!frame.sender) {
      const role = getRole(frame);
      return role === "assistant" ? this.#agent : { role: role === "user" ? "user" : "gateway" };
    }
    const { role, subject } = frame.sender;
    const sender = subject === undefined ? { role } : { role, subject };
    if (role === "agent") this.#agent = sender;
    return sender;
  }
}

function getRole({ channel }: Frame): Role {
  if (channel === "AGENT" || channel === "AUDIO_OUT") return "assistant";
  return channel === "USER" || channel === "AUDIO_IN" ? "user" : "other";
}

function parseDetails(frame: Frame): EventDetails {
  const { payload } = frame;
  const callId = asString(payload.call_id) ?? "";
  const status = payload.status === "CANCELLED" || payload.status === "ERROR" ? payload.status : "OK";
  switch (frame.type) {
    case "AUDIO_CHUNK":
      return {
        type: "audio",
        messageId: String(payload.message_id),
        mime: String(payload.mime),
        bytes: frame.audio ?? new Uint8Array(),
        durationMs: asNumber(payload.duration_ms),
      };
    case "RUN_STARTED": {
      const chat = asObject(payload.chat);
      if (!chat) return { type: "run-start" };
      const hasPrompt = chat.has_prompt === true;
      return {
        type: "run-start",
        chat: { base: asString(chat.base), supersedes: asString(chat.supersedes), hasPrompt },
      };
    }
    case "RUN_CANCEL":
      return { type: "run-cancel", playedMs: asNumber(payload.played_ms) };
    case "RUN_FINISHED":
      return { type: "run-end", status, summary: asString(payload.summary) };
    case "RUN_ERROR":
      return { type: "run-end", status: "ERROR", error: parseError(frame) };
    case "TOOL_CALL":
      return { type: "tool-call", callId, tool: String(payload.tool), params: asObject(payload.params) ?? {} };
    case "TOOL_UPDATE":
      return { type: "tool-update", callId, progress: asNumber(payload.progress), partial: payload.partial };
    case "TOOL_DONE":
      return { type: "tool-done", callId, status, result: payload.result };
    case "TOOL_CANCEL":
      return { type: "tool-cancel", callId, reason: asString(payload.reason) };
    default:
      return { type: frame.type === "TOOL_LIST" ? "tool-list" : "tool-schema" };
  }
}
