import { type ChatProtocol, parseJson } from "../chat/request.js";
import { splitText } from "../session/message-writer.js";
import { type DataType, type Payload, asObject, asString } from "../wire/frame.js";
import type { UnsequencedFrame } from "../wire/writer.js";

/** Past this count the oldest open message is ended, and its text part continues in a new one. */
const MAX_OPEN_MESSAGES = 8;
/** In UTF-16 code units of JSON, so that a mirror fits in a frame. */
const MAX_MIRRORED_LENGTH = 256 << 10;
/** The gateway accepts a depth of 64, which includes the envelope and the payload. */
const MAX_MIRRORED_DEPTH = 60;

/**
 * Encodes one run's AI SDK chunks or AG-UI events as frames. Text is sent once, in messages, and tool calls are
 * mirrored, so that clients without the `chat` extension can read both.
 */
export class EventEncoder {
  /** The text of an error event. It ends the run. */
  errorText: string | undefined;
  #frames: UnsequencedFrame[] = [];
  #isProtocolSent = false;
  /** By the stream's id for the text part. */
  readonly #openMessages = new Map<string, { messageId: string; template: string }>();
  /** The `call_id` of each mirrored call that has no result yet, by `toolCallId`. */
  readonly #callIds = new Map<string, string>();
  /** The AG-UI calls whose arguments are incomplete, by `toolCallId`. */
  readonly #partialCalls = new Map<string, { name: string; json: string }>();
  /** What AG-UI's `*_CHUNK` events continue. They have no end event of their own. */
  #chunkStream: { type: string; id: string } | undefined;

  constructor(
    private readonly runId: string,
    private readonly protocol: ChatProtocol,
    private readonly createId: () => string,
  ) {}

  encodeEvent(event: Payload): UnsequencedFrame[] {
    if (this.protocol === "ai-sdk") this.#encodeAiSdkChunk(event);
    else this.#encodeAgUiEvent(event);
    return this.#frames.splice(0);
  }

  encodeErrorResponse(status: number, body: string): UnsequencedFrame[] {
    this.#pushData(body, { http_status: status });
    return this.#frames.splice(0);
  }

  /** Ends the text that a complete stream has left open. */
  finish(): UnsequencedFrame[] {
    for (const partId of this.#openMessages.keys()) this.#endText(partId);
    return this.#frames.splice(0);
  }

  #encodeAiSdkChunk(chunk: Payload): void {
    const { type } = chunk;
    const partId = String(chunk.id);
    const toolCallId = String(chunk.toolCallId);
    if (type === "text-start" || type === "text-end") this.#endText(partId);
    if (type === "text-delta") this.#pushDelta(partId, chunk);
    else if (type === "tool-input-available") this.#pushCall(chunk, toolCallId, String(chunk.toolName), chunk.input);
    else this.#pushData(JSON.stringify(chunk));
    if (type === "tool-output-available" && chunk.preliminary !== true)
      this.#pushResult(toolCallId, "OK", chunk.output);
    else if (type === "tool-output-error") this.#pushResult(toolCallId, "ERROR", chunk.errorText);
    else if (type === "tool-output-denied") this.#pushResult(toolCallId, "CANCELLED", undefined);
    else if (type === "error") this.errorText = asString(chunk.errorText) ?? "";
  }

  #encodeAgUiEvent(event: Payload): void {
    const type = String(event.type);
    const id = this.#trackChunkStream(type, asString(type.startsWith("TOOL_") ? event.toolCallId : event.messageId));
    if (type === "TEXT_MESSAGE_START" || type === "TEXT_MESSAGE_END") this.#endText(id);
    if (type === "TEXT_MESSAGE_CONTENT" || type === "TEXT_MESSAGE_CHUNK") this.#pushDelta(id, event);
    else if (type === "TOOL_CALL_END" && this.#partialCalls.has(id)) this.#completeCall(id, event);
    else this.#pushData(JSON.stringify(event));
    if (type === "TOOL_CALL_START" || type === "TOOL_CALL_ARGS" || type === "TOOL_CALL_CHUNK") {
      const { name, json } = this.#partialCalls.get(id) ?? { name: String(event.toolCallName), json: "" };
      this.#partialCalls.set(id, { name, json: json + (asString(event.delta) ?? "") });
    } else if (type === "TOOL_CALL_RESULT") this.#pushResult(id, "OK", event.content);
    else if (type === "RUN_ERROR") this.errorText = asString(event.message) ?? "";
  }

  /** Ends the open chunk stream unless this event continues it. Returns the id that the event applies to. */
  #trackChunkStream(type: string, id: string | undefined): string {
    const stream = this.#chunkStream;
    if (stream?.type === type && (id ?? stream.id) === stream.id) return stream.id;
    if (/^(RAW|RUN_ERROR|ACTIVITY_\w+|REASONING_ENCRYPTED_VALUE|SUBAGENT_STARTED)$/.test(type)) return id ?? "";
    if (stream?.type === "TEXT_MESSAGE_CHUNK") this.#endText(stream.id);
    else if (stream) this.#completeCall(stream.id, undefined);
    const isChunk = type === "TEXT_MESSAGE_CHUNK" || type === "TOOL_CALL_CHUNK";
    this.#chunkStream = isChunk ? { type, id: id ?? "" } : undefined;
    return id ?? "";
  }

  #completeCall(toolCallId: string, endEvent: Payload | undefined): void {
    const call = this.#partialCalls.get(toolCallId);
    this.#partialCalls.delete(toolCallId);
    if (call) this.#pushCall(endEvent, toolCallId, call.name, parseJson(call.json || "{}"));
  }

  #pushDelta(partId: string, event: Payload): void {
    const delta = asString(event.delta);
    if (!delta) {
      this.#pushData(JSON.stringify(event));
      return;
    }
    const open = this.#openMessages.get(partId);
    const [oldestPartId = ""] = this.#openMessages.keys();
    if (!open && this.#openMessages.size === MAX_OPEN_MESSAGES) this.#endText(oldestPartId);
    const messageId = open?.messageId ?? this.createId();
    const template = JSON.stringify({ ...event, delta: "" });
    if (template !== open?.template) this.#pushData(template, { message_id: messageId });
    this.#openMessages.set(partId, { messageId, template });
    if (!open) this.#pushFrame("MESSAGE_START", { message_id: messageId });
    for (const text of splitText(delta)) this.#pushFrame("MESSAGE_PART", { message_id: messageId, text });
  }

  #endText(partId: string): void {
    const open = this.#openMessages.get(partId);
    this.#openMessages.delete(partId);
    if (open) this.#pushFrame("MESSAGE_END", { message_id: open.messageId });
  }

  #pushCall(event: Payload | undefined, toolCallId: string, tool: string, input: unknown): void {
    const callId = this.createId();
    this.#callIds.set(toolCallId, callId);
    if (event) this.#pushData(JSON.stringify(event), { call_id: callId });
    const value = toMirroredValue(input);
    const params = value === undefined || (asObject(value) && !Array.isArray(value)) ? value : { input: value };
    this.#pushFrame("TOOL_CALL", { call_id: callId, tool, params });
  }

  #pushResult(toolCallId: string, status: string, result: unknown): void {
    const callId = this.#callIds.get(toolCallId);
    this.#callIds.delete(toolCallId);
    if (callId) this.#pushFrame("TOOL_DONE", { call_id: callId, status, result: toMirroredValue(result) });
  }

  #pushData(data: string, annotation?: Payload): void {
    const fragments = data ? splitText(data) : [data];
    for (const [index, fragment] of fragments.entries()) {
      const protocol = this.#isProtocolSent ? undefined : this.protocol;
      this.#isProtocolSent = true;
      const more = index < fragments.length - 1 || undefined;
      this.#pushFrame("EVENT", { protocol, data: fragment, ...annotation, more });
    }
  }

  #pushFrame(type: DataType, payload: Payload): void {
    this.#frames.push({ channel: "AGENT", type, payload, runId: this.runId });
  }
}

/** Returns undefined for a value that would exceed a frame's limits. Chat clients still have it, in its `EVENT`. */
function toMirroredValue(value: unknown): unknown {
  if (value === undefined || JSON.stringify(value).length > MAX_MIRRORED_LENGTH) return undefined;
  return exceedsDepth(value, MAX_MIRRORED_DEPTH) ? undefined : value;
}

function exceedsDepth(value: unknown, maxDepth: number): boolean {
  const object = asObject(value);
  return !!object && (maxDepth === 0 || Object.values(object).some((member) => exceedsDepth(member, maxDepth - 1)));
}
