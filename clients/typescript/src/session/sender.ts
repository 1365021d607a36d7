import type { Bytes, Channel, DataType, Payload } from "../wire/frame.js";
import { newId } from "../wire/id.js";
import type { UnsequencedFrame } from "../wire/writer.js";
import type { RunStatus } from "./events.js";
import { type MessageOptions, type MessageWriter, OutgoingMessage } from "./message-writer.js";
import type { Outbox } from "./outbox.js";

export interface AudioOptions {
  mime: string;
  /** Identifies the utterance. By default all audio from this sender shares one id. */
  messageId?: string | undefined;
  runId?: string | undefined;
  durationMs?: number | undefined;
}

/** Identifies a tool call. Tool events also satisfy this interface. */
export interface ToolCallRef {
  callId: string;
  runId?: string | undefined;
}

/** The send methods of clients and agents. Each promise resolves when the gateway has stored the frames. */
export abstract class Sender {
  protected abstract readonly outbox: Outbox;
  protected readonly unfinished = new Set<OutgoingMessage>();
  readonly #utteranceId = newId();

  constructor(
    private readonly textChannel: Channel,
    private readonly audioChannel: Channel,
  ) {}

  /** Sends a complete text message of any length. */
  send(text: string, options?: MessageOptions): Promise<void> {
    return this.createMessage(options).end(text);
  }

  /** Streams a text message. Nothing is sent until the first `write`. */
  startMessage(options?: MessageOptions): MessageWriter {
    return this.createMessage(options);
  }

  sendAudio(bytes: Uint8Array, { mime, messageId, runId, durationMs }: AudioOptions): Promise<void> {
    const duration_ms = durationMs === undefined ? undefined : String(Math.round(durationMs));
    const payload = { message_id: messageId ?? this.#utteranceId, mime, duration_ms };
    return this.sendFrame({ channel: this.audioChannel, type: "AUDIO_CHUNK", payload, runId, audio: bytes as Bytes });
  }

  startRun(runId: string): Promise<void> {
    return this.sendRunFrame("RUN_STARTED", runId, {});
  }

  finishRun(runId: string, result: { status?: RunStatus; summary?: string } = {}): Promise<void> {
    return this.sendRunFrame("RUN_FINISHED", runId, { status: result.status ?? "OK", summary: result.summary });
  }

  failRun(runId: string, { code, message }: { code: string; message: string }): Promise<void> {
    return this.sendRunFrame("RUN_ERROR", runId, { code, message });
  }

  callTool(call: ToolCallRef, tool: string, params?: Payload): Promise<void> {
    return this.#sendToolFrame("TOOL_CALL", call, { tool, params });
  }

  updateTool(call: ToolCallRef, update: { progress?: number; partial?: unknown }): Promise<void> {
    return this.#sendToolFrame("TOOL_UPDATE", call, { status: "RUNNING", ...update });
  }

  finishTool(call: ToolCallRef, result: unknown, status: RunStatus = "OK"): Promise<void> {
    return this.#sendToolFrame("TOOL_DONE", call, { status, result });
  }

  cancelTool(call: ToolCallRef, reason?: string): Promise<void> {
    return this.#sendToolFrame("TOOL_CANCEL", call, { reason });
  }

  /** Sends any data frame, such as `TOOL_LIST`, with sequencing, flow control and replay. */
  sendFrame(unsequencedFrame: UnsequencedFrame & { type: DataType }): Promise<void> {
    return this.outbox.enqueue([unsequencedFrame]);
  }

  /** Resolves when the send queue is at most half full. Await it in a producer loop for backpressure. */
  room(): Promise<void> {
    return this.outbox.waitForCapacity();
  }

  protected createMessage(options: MessageOptions = {}, kind?: "request"): OutgoingMessage {
    const channel = options.channel ?? this.textChannel;
    return new OutgoingMessage(this.outbox, this.unfinished, { ...options, channel, kind });
  }

  protected sendRunFrame(type: DataType, runId: string, payload: Payload): Promise<void> {
    return this.sendFrame({ channel: "SYSTEM", type, payload, runId });
  }

  #sendToolFrame(type: DataType, { callId, runId }: ToolCallRef, extraFields: Payload): Promise<void> {
    return this.sendFrame({ channel: this.textChannel, type, payload: { call_id: callId, ...extraFields }, runId });
  }
}
