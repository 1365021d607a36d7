import type { UIMessage, UIMessageChunk } from "ai";
import type { ChatSession } from "../ai/chat-session.js";
import { listToolParts } from "../ai/messages.js";
import type { ToolCallChunk } from "../ai/replay.js";
import { type TranscriptEntry, readEntryMessage } from "../ai/transcript.js";
import type { TurnView } from "../ai/turn-view.js";
import type { StoredMessage } from "./message-merger.js";

/** An update takes time linear in the number of messages, so the next one waits this many times as long. */
const IDLE_RATIO = 9;
const MAX_UPDATE_DELAY_MS = 100;

export interface FollowerHost {
  /** Returns the chat's messages after the update. */
  applyMessages(stored: StoredMessage<UIMessage>[], conversationId: string | undefined): UIMessage[];
  setIsFollowing(isFollowing: boolean): void;
  onData(chunk: UIMessageChunk): void;
  onToolCall(chunk: ToolCallChunk): void;
  /** An answer that was open has ended, or waits for a tool's output. */
  onAnswerEnd(answer: TurnView, message: UIMessage | undefined): void;
}

/** Copies a conversation to a chat: its history, and every answer that the chat's own requests do not stream. */
export class Follower {
  /** The subject's answers that are streaming, with the number of chunks that have been checked for data parts. */
  readonly #followedViews = new Map<TurnView, number>();
  readonly #knownViews = new WeakSet<TurnView>();
  readonly #unsubscribe: () => void;
  #hasHistory = false;
  #isStopped = false;
  #isUpdateQueued = false;
  #updateTimer: ReturnType<typeof setTimeout> | undefined;
  #nextUpdateTime = 0;
  #lastUpdate: Promise<void> = Promise.resolve();

  constructor(
    readonly session: ChatSession,
    private readonly host: FollowerHost,
  ) {
    this.#unsubscribe = session.log.on("change", () => this.#scheduleUpdate());
  }

  stop(): void {
    this.#isStopped = true;
    this.#unsubscribe();
    clearTimeout(this.#updateTimer);
    this.host.setIsFollowing(false);
  }

  /** Resolves once the chat shows the log's current state. Calls during an update share the next one. */
  update(): Promise<void> {
    if (this.#isUpdateQueued) return this.#lastUpdate;
    this.#isUpdateQueued = true;
    const applyLog = () => this.#applyLog();
    return (this.#lastUpdate = this.#lastUpdate.then(applyLog, applyLog));
  }

  #scheduleUpdate(): void {
    const delayMs = this.#nextUpdateTime - performance.now();
    if (delayMs <= 0) void this.update();
    else this.#updateTimer ??= setTimeout(() => void this.update(), delayMs);
  }

  async #applyLog(): Promise<void> {
    const startTime = performance.now();
    clearTimeout(this.#updateTimer);
    this.#updateTimer = undefined;
    this.#isUpdateQueued = false;
    const { page, log } = this.session;
    const conversationId = log.client.capabilities?.conversation?.id;
    // The log can advance while messages are read, so each answer's state is recorded first.
    const items = this.session.listEntries().map((entry) => {
      const isStreamed = !!entry.answer && page.isStreamed(entry.answer);
      if (!isStreamed) page.recordLoaded(entry);
      return { entry, isStreamed, isStreaming: !!entry.answer?.isStreaming };
    });
    const messages = await Promise.all(items.map(({ entry, isStreamed }) => readMessage(entry, isStreamed)));
    if (this.#isStopped) return;
    const stored = items.flatMap(({ entry: { answer, turn, isLiteralOwn }, isStreamed }, index) => {
      const message = messages[index];
      let origin: StoredMessage<UIMessage>["origin"] = !answer && isLiteralOwn ? "sent" : "remote";
      if (answer && (isStreamed || page.isStreamed(answer))) origin = "streamed";
      return message
        ? { message, origin, isRejected: () => turn.isOwn && turn.isEnded && turn.entries.length === 0 }
        : [];
    });
    const localMessages = this.host.applyMessages(stored, conversationId);
    for (const { id } of localMessages) page.recordShown(id);
    this.host.setIsFollowing(items.some(({ isStreamed, isStreaming }) => isStreaming && !isStreamed));
    for (const { entry, isStreamed, isStreaming } of items) {
      if (!entry.answer || entry.answer.turn.subject !== log.subject) continue;
      const findMessage = () => localMessages.findLast(({ id }) => id === entry.id);
      if (isStreamed) this.#followedViews.delete(entry.answer);
      else this.#reportProgress(entry.answer, isStreaming, findMessage);
      this.#knownViews.add(entry.answer);
      if (!isStreaming && !page.hasOpenStream(entry.answer)) this.#runAssignedCalls(entry.answer, findMessage);
    }
    this.#hasHistory = true;
    const endTime = performance.now();
    this.#nextUpdateTime = endTime + Math.min((endTime - startTime) * IDLE_RATIO, MAX_UPDATE_DELAY_MS);
  }

  #reportProgress(view: TurnView, isStreaming: boolean, findMessage: () => UIMessage | undefined): void {
    const isKnown = view.turn.isOwn || this.#knownViews.has(view);
    const isNew = isKnown ? isStreaming : isStreaming || this.#hasHistory;
    const checkedCount = this.#followedViews.get(view) ?? (isNew ? (isKnown ? view.chunks.length : 0) : undefined);
    if (checkedCount === undefined) return;
    for (const chunk of view.chunks.slice(checkedCount)) if (chunk.type.startsWith("data-")) this.host.onData(chunk);
    if (isStreaming) this.#followedViews.set(view, view.chunks.length);
    else {
      this.#followedViews.delete(view);
      this.host.onAnswerEnd(view, findMessage());
    }
  }

  /** Calls are run only once the answer has stopped streaming, because until then the agent may answer them itself. */
  #runAssignedCalls(view: TurnView, findMessage: () => UIMessage | undefined): void {
    if (view.status !== "OK" && !view.isWaiting) return;
    for (const call of view.listUnclaimedCalls()) {
      const part = listToolParts(findMessage()).findLast(({ toolCallId }) => toolCallId === call.toolCallId);
      if (part?.state === "input-available" && view.claimCall(call)) this.host.onToolCall(call);
    }
  }
}

/** An answer that the chat streams itself is not reduced a second time: the merge needs only its id. */
function readMessage(entry: TranscriptEntry, isStreamed: boolean): Promise<UIMessage | undefined> {
  return isStreamed ? Promise.resolve({ id: entry.id, role: "assistant", parts: [] }) : readEntryMessage(entry);
}
