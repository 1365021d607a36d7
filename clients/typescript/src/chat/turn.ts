import { type Deferred, createDeferred } from "../promises.js";
import type { EventContent } from "../session/events.js";
import type { Payload } from "../wire/frame.js";
import { type ChatProtocol, type ChatRequest, type StoredRequest, parseObject } from "./request.js";

/** One event of the framework's own stream. `callId` is the id of the `TOOL_CALL` that mirrors it. */
export interface NativeEvent {
  type: "native";
  /** Shared with the log: clone it before passing it to code that mutates it. */
  native: Payload;
  callId: string | undefined;
}

/**
 * A `stream-event` here has either `httpStatus`, or the `callId` of a call that a client must run. A `tool-call` with
 * `isMirror` repeats a native event, and adds only who runs it.
 */
export type TurnEvent = NativeEvent | (EventContent & { isMirror?: true });

/** A run, or a message outside any run. */
export interface Turn {
  /** The run's id, else the message's. An own turn's id changes if it is retried, which precedes all of its events. */
  readonly id: string;
  /** The subject that started the turn. */
  readonly subject: string | undefined;
  /** It was sent through this `ChatLog`. */
  readonly isOwn: boolean;
  readonly isEnded: boolean;
  /** `cancel()` was called. The turn ends when the gateway confirms it. */
  readonly isCancelled: boolean;
  /** The agent answers with the framework's own events. Undefined until its first output. */
  readonly isNative: boolean | undefined;
  /** Undefined for a turn from a plain client, whose prompt is in `entries` instead. */
  readonly request: ChatRequest | undefined;
  /** The events so far, without `run-start`. Append only. Text templates are expanded, and mirrored results omitted. */
  readonly entries: readonly TurnEvent[];
  /** Settles when the gateway has stored or rejected an own turn. A retry replaces it. */
  readonly stored: Promise<void>;
  /** Yields `entries` from `start` until the turn ends. Throws if it was rejected, or the client closed first. */
  events(start?: number): AsyncGenerator<TurnEvent, void>;
  /** Cancels an open run for every device. Never rejects. */
  cancel(): Promise<void>;
}

export class TurnRecord implements Turn {
  subject: string | undefined;
  isOwn = false;
  isEnded = false;
  isNative: boolean | undefined;
  request: StoredRequest | undefined;
  entries: TurnEvent[] = [];
  stored = Promise.resolve();
  /** The id of the first turn that this one replaces. */
  supersedes: string | undefined;
  /** The id of the turn that the request's list is a delta against. */
  baseId: string | undefined;
  /** Its request, or its user message outside any run, has not ended and may never end. */
  isIncomplete = false;
  /** False for an own turn while turns that precede it in stored order may still arrive. */
  isPositioned = true;
  isCancelled = false;
  /** It has left the log. */
  isDiscarded = false;
  #error: Error | undefined;
  #changed: Deferred<void> | undefined;
  /** By message id. */
  readonly #templates = new Map<string, Payload>();
  readonly #mirroredCallIds = new Set<string>();

  constructor(
    public id: string,
    private readonly protocol: ChatProtocol,
    private readonly cancelRun: ((runId: string) => Promise<void>) | undefined,
  ) {}

  add(event: EventContent): void {
    const entry = this.#decode(event);
    if (!entry) return;
    // A retained frame would double the memory of each text part.
    const withoutFrame = "frame" in entry ? { ...entry, frame: undefined } : entry;
    this.entries.push(withoutFrame);
    if (event.type === "run-end" || (event.type === "message-end" && !this.cancelRun)) this.isEnded = true;
    this.#wakeReaders();
  }

  /** The request's list replaces the prompt and the imports that preceded it. */
  setRequest(request: StoredRequest | undefined): void {
    this.request = request;
    this.isIncomplete = false;
    if (request) this.entries = this.entries.filter((entry) => entry.type === "native" || entry.sender.role !== "user");
  }

  fail(error: Error): void {
    if (this.isEnded) return;
    this.isEnded = true;
    this.#error = error;
    this.#wakeReaders();
  }

  async *events(start = 0): AsyncGenerator<TurnEvent, void> {
    for (let index = start; ;) {
      const entry = this.entries[index];
      if (entry) {
        index++;
        yield entry;
      } else if (this.isEnded) break;
      else await (this.#changed ??= createDeferred()).promise;
    }
    if (this.#error) throw this.#error;
  }

  async cancel(): Promise<void> {
    if (this.isEnded) return;
    this.isCancelled = true;
    await this.cancelRun?.(this.id);
  }

  #decode(event: EventContent): TurnEvent | undefined {
    if (event.type === "stream-event") return this.#decodeStreamEvent(event);
    // No event completes a call that AG-UI streams as chunks, so its mirror is not announced.
    if (event.type === "tool-call" && this.isNative && this.protocol === "ag-ui")
      this.#mirroredCallIds.add(event.callId);
    if ("callId" in event && this.#mirroredCallIds.has(event.callId))
      return event.type === "tool-call" ? { ...event, isMirror: true } : undefined;
    const template = "messageId" in event ? this.#templates.get(event.messageId) : undefined;
    if (template && event.type === "text")
      return { type: "native", native: { ...template, delta: event.text }, callId: undefined };
    if (template || event.type === "audio" || event.type === "run-start") return undefined;
    if (event.sender.role !== "user") this.isNative ??= false;
    return event;
  }

  #decodeStreamEvent(event: EventContent & { type: "stream-event" }): TurnEvent | undefined {
    const { data, protocol, messageId, callId, httpStatus } = event;
    if (protocol === this.protocol) this.isNative = true;
    if (data === undefined || httpStatus !== undefined) return event;
    // A stream in another protocol, or whose start was trimmed, is read from its text and tool frames.
    const native = this.isNative ? parseObject(data) : undefined;
    if (!native) return undefined;
    if (callId) this.#mirroredCallIds.add(callId);
    if (!messageId) return { type: "native", native, callId };
    this.#templates.set(messageId, native);
    return undefined;
  }

  #wakeReaders(): void {
    this.#changed?.resolve();
    this.#changed = undefined;
  }
}
