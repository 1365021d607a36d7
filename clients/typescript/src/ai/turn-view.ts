import { APICallError, type UIMessage, type UIMessageChunk } from "ai";
import type { Turn, TurnEvent } from "../chat/turn.js";
import { getRunError } from "../client/answer.js";
import type { Assignee, EventContent, RunStatus } from "../session/events.js";
import { ChunkTranslator } from "./chunks.js";
import { MessageReducer } from "./message-reducer.js";
import { mergeToolResponses } from "./messages.js";
import type { ToolCallChunk } from "./replay.js";

interface ToolCall {
  chunk: ToolCallChunk;
  assignee: Assignee | undefined;
  /** It has an output, or has been passed to `onToolCall`. */
  isClaimed: boolean;
}

/** One turn in the AI SDK's terms. `update` reads the turn's new events. */
export class TurnView {
  /** The answer so far. Append only. A native run's chunks are the agent's own. */
  readonly chunks: UIMessageChunk[] = [];
  /** The text messages of a client that sends no request, by id. */
  readonly plainMessages = new Map<string, UIMessage>();
  /** The answer's id, from its last `start` chunk that has one. */
  messageId: string | undefined;
  status: RunStatus | undefined;
  error: Error | undefined;
  /** The agent has called one of `clientTools`, and expects the output in this run. */
  hasInRunCalls = false;
  /** By the id of the `TOOL_CALL`. */
  readonly #calls = new Map<string, ToolCall>();
  /** The model agent's calls. Their outputs go in the next request. */
  readonly #announcedCallIds = new Set<string>();
  #translator: ChunkTranslator | undefined;
  #entryCount = 0;
  #reducer: MessageReducer | undefined;
  #reducedCount = 0;
  #cached: { inputs: unknown[]; message: UIMessage } | undefined;

  /** `initialMessage` is the assistant message that the turn continues. */
  constructor(
    readonly turn: Turn,
    readonly initialMessage: UIMessage | undefined,
    private readonly clientTools: readonly string[],
  ) {}

  /** The run is open, and cannot proceed until the app provides a tool's output. */
  get isWaiting(): boolean {
    return this.hasInRunCalls && !this.turn.isEnded && !!this.#translator?.pendingClientCallIds.size;
  }

  get isStreaming(): boolean {
    return !this.turn.isEnded && !this.isWaiting;
  }

  /** A route may write data parts before the `start` that has the message's id. */
  get isIdPending(): boolean {
    return this.isStreaming && this.chunks.every(({ type }) => /^(data-|message-metadata$)/.test(type));
  }

  /** A chat that has read `chunks` certainly shows a message. */
  get hasContent(): boolean {
    return this.chunks.some(({ type }) => /^(text|reasoning|tool|source|file)/.test(type));
  }

  isAwaitingOutput(toolCallId: string): boolean {
    return this.isWaiting && !!this.#translator?.pendingClientCallIds.has(toolCallId);
  }

  update(): void {
    const { entries, isEnded } = this.turn;
    for (let entry; (entry = entries[this.#entryCount]); this.#entryCount++) {
      // The next entry is the call's mirror, which says who runs it.
      const isCall = entry.type === "native" && entry.callId && entry.native.type === "tool-input-available";
      if (isCall && !isEnded && this.#entryCount === entries.length - 1) return;
      this.#readEntry(entry);
    }
  }

  /** Resolves after the turn's next event, or if it has ended. Rejects if it was rejected or the client closed. */
  async waitForUpdate(): Promise<void> {
    await this.turn.events(this.turn.entries.length).next();
    this.update();
  }

  recordTakeover(callId: string): void {
    this.update();
    const call = this.#calls.get(callId);
    if (call) call.assignee = "self";
  }

  /** Returns true at most once for each call, and only if this client must run it. */
  claimCall(chunk: ToolCallChunk): boolean {
    const call = this.#calls.values().find((call) => call.chunk === chunk);
    if (!call) return this.turn.isOwn;
    // A call that was made while every client was offline goes back to the turn's sender.
    const isAssigned = call.assignee === "self" || (this.turn.isOwn && call.assignee !== "other");
    if (!isAssigned || call.isClaimed) return false;
    return (call.isClaimed = true);
  }

  listUnclaimedCalls(): ToolCallChunk[] {
    return [...this.#calls.values()].flatMap(({ chunk, isClaimed }) => (isClaimed ? [] : chunk));
  }

  /**
   * The answer under `id`, with the tool outputs and approvals of `responses`. The result is the same object until
   * it changes, and undefined until a chat would show it.
   */
  async readMessage(id: string, responses: UIMessage | undefined): Promise<UIMessage | undefined> {
    const reducer = (this.#reducer ??= new MessageReducer(this.initialMessage));
    for (const chunk of this.chunks.slice(this.#reducedCount)) reducer.push(chunk);
    this.#reducedCount = this.chunks.length;
    const reduced = await reducer.read();
    if (!reduced) return undefined;
    const inputs = [reduced, id, responses];
    if (!this.#cached?.inputs.every((input, index) => input === inputs[index])) {
      const message = { ...reduced, id };
      this.#cached = { inputs, message: responses ? mergeToolResponses(message, responses) : message };
    }
    return this.#cached.message;
  }

  #readEntry(entry: TurnEvent): void {
    if (entry.type === "native") this.#addChunk(entry.native as UIMessageChunk, entry.callId);
    else if (entry.type === "stream-event") this.#readStreamEvent(entry);
    else if (entry.type === "text" && entry.role !== "other" && (entry.role === "user" || entry.sender.role === "user"))
      this.#appendPlainText(entry.messageId, entry.role, entry.text);
    else {
      if (!this.turn.isNative) this.#translateEvent(entry);
      const call = "callId" in entry ? this.#calls.get(entry.callId) : undefined;
      if (call && entry.type === "tool-call") call.assignee = entry.history ? (entry.assignee ?? "none") : "self";
      if (call && (entry.type === "tool-done" || entry.type === "tool-cancel")) call.isClaimed = true;
      if (entry.type === "run-end") this.#readEnding(entry);
    }
  }

  #translateEvent(event: EventContent): void {
    // A call from a client is not part of the answer.
    if (event.type === "tool-call" && event.sender.role === "user") return;
    const callId = event.type === "tool-call" ? event.callId : undefined;
    const isAnnounced = callId !== undefined && this.#announcedCallIds.has(callId);
    const isInRun = event.type === "tool-call" && !isAnnounced && this.clientTools.includes(event.tool);
    this.hasInRunCalls ||= isInRun;
    this.#translator ??= new ChunkTranslator(this.initialMessage?.id ?? this.turn.id);
    for (const chunk of this.#translator.translate(event, isAnnounced || isInRun)) this.#addChunk(chunk, callId);
  }

  #readStreamEvent({ callId, httpStatus: statusCode, data }: EventContent & { type: "stream-event" }): void {
    if (callId !== undefined) this.#announcedCallIds.add(callId);
    if (statusCode === undefined) return;
    const message = data?.length ? data : "Failed to fetch the chat response.";
    this.error = new APICallError({ message, statusCode, responseBody: data, url: "", requestBodyValues: undefined });
  }

  #readEnding(event: EventContent & { type: "run-end" }): void {
    this.status = event.status;
    if (event.status === "CANCELLED") this.chunks.push({ type: "abort" });
    if (event.status !== "ERROR") return;
    this.error ??= getRunError(event);
    this.chunks.push({ type: "error", errorText: this.error.message });
  }

  #addChunk(chunk: UIMessageChunk, callId: string | undefined): void {
    this.chunks.push(chunk);
    if (chunk.type === "start" && typeof chunk.messageId === "string") this.messageId = chunk.messageId;
    if (chunk.type === "tool-input-available" && callId !== undefined && !chunk.providerExecuted)
      this.#calls.set(callId, { chunk, assignee: undefined, isClaimed: false });
  }

  #appendPlainText(id: string, role: UIMessage["role"], text: string): void {
    const previous = this.plainMessages.get(id)?.parts[0];
    const previousText = previous?.type === "text" ? previous.text : "";
    this.plainMessages.set(id, { id, role, parts: [{ type: "text", text: previousText + text }] });
  }
}
