import type { UIMessage } from "ai";
import type { ConversationEvent } from "../session/events.js";
import type { TranscriptEntry } from "./transcript.js";
import type { TurnView } from "./turn-view.js";

/** How long after its run has ended a resume replays an answer that the page may have stored a part of. */
const REPLAY_WINDOW_MS = 60_000;

let clock = 0;

/** A logical time. A request's list was read at the call, so what the page is shown later is not missing from it. */
export function readLogicalTime(): number {
  return ++clock;
}

/** Tracks what the page has been given, because the AI SDK shows its messages to a transport only when it sends. */
export class PageState {
  /** The logical time since which the page has had a message, by its id or answer. Each request resets it. */
  readonly #shownTimes = new Map<string | TurnView, number>();
  #hasSent = false;
  /** The ids of the messages that were still streaming when the page loaded them. */
  readonly #incompleteIds = new Set<string>();
  /** How many chunks of an answer the page had when it last caught up. Infinite if it stopped the answer. */
  readonly #deliveredCounts = new WeakMap<TurnView, number>();
  /** Like `#deliveredCounts`, for the stream of the page's own request only. */
  readonly #streamedCounts = new WeakMap<TurnView, number>();
  readonly #streamingViews = new Set<TurnView>();
  /** By run id: when each run ended that was open at, or started with, the newest turn. */
  readonly #endTimes = new Map<string | undefined, number>();

  recordEvent({ type, runId, frame }: ConversationEvent): void {
    if (type === "run-start") this.#endTimes.clear();
    if (type === "run-end") this.#endTimes.set(runId, frame.ts);
  }

  get hasSent(): boolean {
    return this.#hasSent;
  }

  recordShown(key: string | TurnView): void {
    if (!this.#shownTimes.has(key)) this.#shownTimes.set(key, readLogicalTime());
  }

  recordLoaded({ id, answer }: TranscriptEntry): void {
    if (answer?.isStreaming) this.#incompleteIds.add(id).add(answer.turn.id);
    else {
      this.#incompleteIds.delete(id);
      if (answer) this.recordDelivered(answer);
    }
  }

  recordSent(messages: readonly UIMessage[]): void {
    this.#hasSent = true;
    this.#shownTimes.clear();
    for (const { id } of messages) this.recordShown(id);
  }

  /** Marks `view` as written by the page's own request, until the result is called. */
  startStream(view: TurnView): () => void {
    let isEnded = false;
    this.#streamingViews.add(view);
    return () => {
      if (!isEnded) this.#streamingViews.delete(view);
      isEnded = true;
    };
  }

  recordStreamed(view: TurnView): void {
    this.#streamedCounts.set(view, view.chunks.length);
    this.recordDelivered(view);
    if (view.hasContent) this.recordShown(view);
  }

  /** The page has stopped reading `view`, and shows as much of it as it ever will. */
  recordStopped(view: TurnView): void {
    this.recordStreamed(view);
    this.#streamedCounts.set(view, Infinity);
    this.#deliveredCounts.set(view, Infinity);
  }

  recordDelivered(view: TurnView): void {
    this.#deliveredCounts.set(view, view.chunks.length);
    this.#incompleteIds.delete(view.turn.id);
  }

  recordReplayed(id: string): void {
    this.#incompleteIds.delete(id);
  }

  wasShownBefore({ id, answer }: TranscriptEntry, logicalTime: number): boolean {
    return [id, answer].some((key) => key !== undefined && (this.#shownTimes.get(key) ?? Infinity) < logicalTime);
  }

  hasOpenStream(view: TurnView): boolean {
    return this.#streamingViews.has(view);
  }

  /** The stream of the page's own request is writing `view`, or has written all of it. */
  isStreamed(view: TurnView): boolean {
    return this.#streamingViews.has(view) || (this.#streamedCounts.get(view) ?? -1) >= view.chunks.length;
  }

  needsReplay({ id, answer, isIdProvisional }: TranscriptEntry): boolean {
    if (!answer) return this.#incompleteIds.has(id);
    if (this.#isDelivered(answer)) return answer.isStreaming && this.#deliveredCounts.get(answer) !== Infinity;
    if (!answer.turn.isEnded || this.#incompleteIds.has(answer.turn.id) || this.#deliveredCounts.has(answer))
      return true;
    // Under a provisional id, the replay would duplicate the page's own copy.
    return !isIdProvisional && Date.now() - (this.#endTimes.get(answer.turn.id) ?? -Infinity) < REPLAY_WINDOW_MS;
  }

  /** The ids in `messages` of the answers that the page may have only a part of. */
  listPartialIds(entries: readonly TranscriptEntry[], messages: readonly UIMessage[]): string[] {
    const nextIds = new Map(messages.map(({ id }, index) => [id, messages[index + 1]?.id]));
    return entries.flatMap(({ id, answer, isIdProvisional }, index) => {
      const isStopped = !!answer && this.#deliveredCounts.get(answer) === Infinity;
      if (!answer || isStopped || (answer.turn.isEnded && this.#isDelivered(answer))) return [];
      return (isIdProvisional ? nextIds.get(entries[index - 1]?.id ?? "") : undefined) ?? id;
    });
  }

  #isDelivered(view: TurnView): boolean {
    return (this.#deliveredCounts.get(view) ?? -1) >= view.chunks.length;
  }
}
