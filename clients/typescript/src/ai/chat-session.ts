import type { UIMessage, UIMessageChunk } from "ai";
import type { ChatLog } from "../chat/chat-log.js";
import { type RequestPlan, convertToImports, planRequest } from "../chat/plan.js";
import type { Turn } from "../chat/turn.js";
import { HaipError } from "../errors.js";
import { type ChunkGenerator, continueAnswer, replayAnswer, streamAnswer, toStream } from "./answer-stream.js";
import { getText, listToolParts } from "./messages.js";
import { PageState } from "./page-state.js";
import { convertToChunks } from "./replay.js";
import { Transcript, type TranscriptEntry, readEntryMessage } from "./transcript.js";
import type { TurnView } from "./turn-view.js";

export interface SendRequest {
  body: object;
  messages: UIMessage[];
  trigger: "submit-message" | "regenerate-message";
  messageId: string | undefined;
  abortSignal: AbortSignal | undefined;
  /** The id that the chat gives to a new answer whose stream has none. */
  generatedId?: string | undefined;
  /** `readLogicalTime()` when the chat passed `messages`. */
  logicalTime: number;
  /** The chat is this session's only one, and is kept up to date by other means than its streams. */
  isFollowed?: boolean;
}

/** The AI SDK's operations on one conversation, for one page. */
export class ChatSession {
  readonly page = new PageState();
  readonly #transcript: Transcript;
  /** The workers' runs that have been sent a tool output since the last request. */
  readonly #advancedViews = new Set<TurnView>();

  /** `retain` keeps the client open until its result is called. */
  constructor(
    readonly log: ChatLog,
    clientTools: readonly string[],
    private readonly retain: () => () => void,
  ) {
    this.#transcript = new Transcript(clientTools);
    log.client.on("event", (event) => this.page.recordEvent(event));
    log.on("takeover", ({ turn, call }) => this.#getView(turn)?.recordTakeover(call.callId));
  }

  listEntries(): TranscriptEntry[] {
    return this.#transcript.listEntries(this.log.turns);
  }

  async loadMessages(): Promise<UIMessage[]> {
    const entries = this.listEntries();
    for (const entry of entries) this.page.recordLoaded(entry);
    // A resume could not replace a message whose id changes.
    const identified = entries.filter(({ answer, literal }) => !!literal || !answer?.isIdPending);
    const messages = (await Promise.all(identified.map(readEntryMessage))).filter((message) => message !== undefined);
    // A later load may have another purpose than to fill the page, whose next list would then seem to delete messages.
    if (!this.page.hasSent) for (const { id } of messages) this.page.recordShown(id);
    return structuredClone(messages);
  }

  send(request: SendRequest): ReadableStream<UIMessageChunk> {
    const { messages } = request;
    request.abortSignal?.throwIfAborted();
    const continued = findContinuedMessage(request);
    const hasPrompt = !continued && (messages.at(-1)?.role ?? "assistant") !== "assistant";
    const continuedEntry = this.listEntries().find(({ id }) => id === continued?.id);
    if (continuedEntry && continuedEntry.turn.subject !== this.log.subject)
      throw new HaipError("UNAUTHORIZED", `message ${continuedEntry.id} belongs to another subject's turn`);
    this.sendToolOutputs(messages);
    const advancedViews = [...this.#advancedViews];
    this.#advancedViews.clear();
    const openView = continuedEntry?.answer?.hasInRunCalls ? continuedEntry.answer : undefined;
    // A call without a prompt that only delivers late outputs makes no request.
    const isRequest = !openView && !(continued && advancedViews.length > 0);
    const view = isRequest ? this.#sendTurn(request, hasPrompt, continued?.id ?? request.generatedId) : openView;
    const otherViews = request.isFollowed ? [] : advancedViews.filter((other) => other !== view);
    const cancelRuns = () => {
      if (view) this.page.recordStopped(view);
      for (const { turn } of view ? [view, ...otherViews] : otherViews) this.#retainUntil(turn.cancel());
    };
    request.abortSignal?.addEventListener("abort", cancelRuns, { once: true });
    const chunks = this.#streamRequest(view, openView && continued, otherViews, messages);
    return this.#openStream(chunks, request.abortSignal, view && this.page.startStream(view));
  }

  /** Streams every answer that the page may lack a part of. Returns null if there is none. */
  resume(abortSignal: AbortSignal | undefined): ReadableStream<UIMessageChunk> | null {
    const entries = this.listEntries().filter((entry) => this.page.needsReplay(entry));
    return entries.length ? this.#openStream(this.#replayEntries(entries), abortSignal) : null;
  }

  /** Cancels every open run, except those that wait for another subject. */
  async cancel(): Promise<void> {
    const { turns, subject } = this.log;
    const openTurns = turns.filter((turn) => !turn.isEnded);
    const cancelled = openTurns.filter((turn) => turn.subject === subject || !this.#getView(turn)?.isWaiting);
    await Promise.all(cancelled.map((turn) => turn.cancel()));
  }

  /** Sends each output in `messages` that a worker's open run is waiting for. */
  sendToolOutputs(messages: readonly UIMessage[]): void {
    for (const { id, answer } of this.listEntries()) {
      if (!answer?.isWaiting || answer.turn.subject !== this.log.subject) continue;
      for (const part of listToolParts(messages.findLast((message) => message.id === id))) {
        if (part.state !== "output-available" && part.state !== "output-error") continue;
        if (!answer.isAwaitingOutput(part.toolCallId)) continue;
        const [status, result] =
          part.state === "output-error" ? (["ERROR", part.errorText] as const) : (["OK", part.output] as const);
        const stored = this.log.finishTool(answer.turn, part.toolCallId, result, status);
        // The agent would wait indefinitely for an output that was rejected.
        this.#retainUntil(stored.catch(() => answer.turn.cancel()));
        this.#advancedViews.add(answer);
      }
    }
  }

  #getView(turn: Turn): TurnView | undefined {
    this.listEntries();
    return this.#transcript.getView(turn);
  }

  #sendTurn(request: SendRequest, hasPrompt: boolean, answerId: string | undefined): TurnView {
    const { body, messages } = request;
    const entries = this.listEntries();
    const { supersedes, missing } = this.#planRequest(request, entries, hasPrompt);
    const imports = convertToImports(missing, getText);
    const listAllImports = () => convertToImports(hasPrompt ? messages.slice(0, -1) : messages, getText);
    const lastMessage = messages.at(-1);
    const prompt = hasPrompt && lastMessage ? getText(lastMessage) : undefined;
    const partial = this.page.listPartialIds(entries, messages);
    const turn = this.log.send({ body, messages, partial, answerId, prompt, supersedes, imports, listAllImports });
    this.page.recordSent(messages);
    this.#retainUntil(turn.stored);
    const view = this.#getView(turn);
    if (!view) throw new HaipError("CLOSED", "the chat's client was closed");
    return view;
  }

  #planRequest(request: SendRequest, entries: TranscriptEntry[], hasPrompt: boolean): RequestPlan<UIMessage> {
    const { messages } = request;
    const logged = entries.map(({ id, literal, turn }) => {
      const message: UIMessage = literal?.id === id ? literal : { id, role: "assistant", parts: [] };
      return { message, turn };
    });
    const pageIds = new Set(messages.map(({ id }) => id));
    // A chat that is created without messages shares this session with its predecessor, and has deleted nothing.
    const isSameChat = request.isFollowed === true || entries.some(({ id }) => pageIds.has(id));
    const knownIds = new Set(
      entries.flatMap((entry) => (isSameChat && this.page.wasShownBefore(entry, request.logicalTime) ? entry.id : [])),
    );
    return planRequest({ turns: this.log.turns, logged, messages, hasPrompt, knownIds, getContent: getText });
  }

  /**
   * A stream can write to only one message. The messages of `otherViews`, whose runs have got a late tool output, are
   * therefore updated in place, and a final `start` makes the chat publish them.
   */
  async *#streamRequest(
    view: TurnView | undefined,
    pausedMessage: UIMessage | undefined,
    otherViews: TurnView[],
    messages: UIMessage[],
  ): ChunkGenerator {
    if (view) {
      const onCaughtUp = () => this.page.recordStreamed(view);
      const chunks = pausedMessage ? continueAnswer(view, pausedMessage, onCaughtUp) : streamAnswer(view, onCaughtUp);
      for await (const chunk of chunks) {
        if (chunk.type === "error") this.page.recordStopped(view);
        yield chunk;
      }
    }
    for (const other of otherViews) {
      other.update();
      while (other.isStreaming) await other.waitForUpdate();
      const message = messages.find(({ id }) => id === other.messageId);
      if (!message) continue;
      this.page.recordDelivered(other);
      Object.assign(message, structuredClone(await other.readMessage(message.id, message)));
      yield { type: "start", messageId: view ? view.messageId : messages.at(-1)?.id };
    }
  }

  /** A `start` with another id makes a resumed chat begin another message. */
  async *#replayEntries(entries: TranscriptEntry[]): ChunkGenerator {
    let firstError: UIMessageChunk | undefined;
    for (const { id, answer, literal } of entries) {
      if (answer) {
        const getMessageId = () => this.listEntries().find((entry) => entry.answer === answer)?.id ?? id;
        for await (const chunk of replayAnswer(answer, getMessageId, () => this.page.recordDelivered(answer))) {
          // A chat stops reading at an error, which would truncate the remaining answers.
          if (chunk.type === "error") firstError ??= chunk;
          else yield chunk;
        }
        if (answer.hasContent) this.page.recordShown(answer);
      } else if (literal) {
        yield { type: "start", messageId: id };
        yield* convertToChunks(structuredClone(literal));
      }
      this.page.recordReplayed(id);
    }
    if (firstError) yield firstError;
  }

  #openStream(
    chunks: ChunkGenerator,
    abortSignal: AbortSignal | undefined,
    onClose?: () => void,
  ): ReadableStream<UIMessageChunk> {
    const release = this.retain();
    const close = () => {
      onClose?.();
      release();
    };
    abortSignal?.addEventListener("abort", close, { once: true });
    return toStream(chunks, close);
  }

  #retainUntil(operation: Promise<unknown>): void {
    const release = this.retain();
    operation.then(release, release);
  }
}

/** The assistant message that the chat writes the answer to, unless it starts a new one. */
function findContinuedMessage({ messages, trigger, messageId }: SendRequest): UIMessage | undefined {
  if (trigger === "regenerate-message") return undefined;
  const message = messages.find(({ id }) => id === messageId) ?? messages.at(-1);
  return message?.role === "assistant" ? message : undefined;
}
