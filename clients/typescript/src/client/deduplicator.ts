import { type OutgoingFrame, getMessageId } from "../link/outgoing.js";
import { type Frame, asString, isRunTerminal } from "../wire/frame.js";

/** The maximum number of tracked messages, and of other frames: a few MiB. A rejoin replays only from `anchor`. */
const MAX_TRACKED_ENTRIES = 20_000;

interface MessageProgress {
  /** The length of the text that was delivered to the application. */
  deliveredLength: number;
  /** The length of the text that was received in this session. */
  receivedLength: number;
  ended: boolean;
}

/** Tracks delivered frames, so that a new session's history delivers none of them again. */
export class Deduplicator {
  /** The id of a message up to which everything was delivered. A rejoin needs only the history after it. */
  anchor: string | undefined;
  #messages = new Map<string, MessageProgress>();
  #open = new Set<string>();
  #frames = new Set<string>();
  /** The ids of each open run's `EVENT`s, which can outnumber `MAX_TRACKED_ENTRIES`. */
  readonly #eventIds = new Map<string | undefined, Set<string>>();

  /** Frames that this client sends reappear in a later session's history. */
  recordSent(frame: OutgoingFrame): void {
    const messageId = getMessageId(frame);
    if ((frame.type === "MESSAGE_START" || frame.type === "MESSAGE_IMPORT") && messageId)
      this.#trackMessage(messageId, true);
    else if (!messageId && !frame.audio) this.#trackFrame(getFrameKey(frame));
  }

  /** Returns the undelivered part of `frame`. `mayAnchor` is false while earlier frames may be on a paused channel. */
  filter(frame: Frame, rejoining: boolean, mayAnchor: boolean): Frame | undefined {
    if (frame.audio) return frame;
    const messageId = getMessageId(frame);
    if (messageId !== undefined) return this.#filterMessage(frame, messageId, mayAnchor);
    if (frame.type === "EVENT") return this.#filterEvent(frame, rejoining);
    if (isRunTerminal(frame.type)) this.#eventIds.delete(frame.runId);
    const key = getFrameKey(frame);
    if (rejoining && this.#frames.has(key)) return undefined;
    this.#trackFrame(key);
    return frame;
  }

  #filterEvent(frame: Frame, rejoining: boolean): Frame | undefined {
    const ids = this.#eventIds.get(frame.runId) ?? new Set();
    if (rejoining && (ids.has(frame.id) || this.#frames.has(getFrameKey({ ...frame, type: "RUN_FINISHED" }))))
      return undefined;
    this.#eventIds.set(frame.runId, ids.add(frame.id));
    return frame;
  }

  #filterMessage(frame: Frame, messageId: string, mayAnchor: boolean): Frame | undefined {
    const tracked = this.#messages.get(messageId);
    if (tracked?.ended) return undefined;
    if (frame.type === "MESSAGE_END") {
      if (tracked) tracked.ended = true;
      if (this.#open.delete(messageId) && this.#open.size === 0 && mayAnchor) this.anchor = messageId;
      return frame;
    }
    const progress = tracked ?? this.#trackMessage(messageId, false);
    const restarted = tracked && frame.type === "MESSAGE_START";
    if (restarted) progress.receivedLength = 0;
    const text = asString(frame.payload.text) ?? "";
    const duplicateLength = progress.deliveredLength - progress.receivedLength;
    progress.receivedLength += text.length;
    progress.deliveredLength = Math.max(progress.deliveredLength, progress.receivedLength);
    if (!restarted && duplicateLength === 0) return frame;
    return { ...frame, type: "MESSAGE_PART", payload: { ...frame.payload, text: text.slice(duplicateLength) } };
  }

  #trackMessage(messageId: string, ended: boolean): MessageProgress {
    const progress = { deliveredLength: 0, receivedLength: 0, ended };
    this.#messages.set(messageId, progress);
    if (!ended) this.#open.add(messageId);
    for (const evictedId of evictOldest(this.#messages)) this.#open.delete(evictedId);
    return progress;
  }

  #trackFrame(key: string): void {
    evictOldest(this.#frames.add(key));
  }
}

/** The deduplication key of a non-message frame. A run has one start and one terminal frame, from any sender. */
export function getFrameKey({ type, id, runId }: Pick<OutgoingFrame, "type" | "id" | "runId">): string {
  if (type === "RUN_STARTED" || isRunTerminal(type)) return `${isRunTerminal(type) ? "end" : "start"} ${runId ?? id}`;
  return `${type} ${id}`;
}

/** Evicts the oldest 10% in one batch, because finding the oldest key gets slower with each single deletion. */
function evictOldest(entries: Map<string, unknown> | Set<string>): string[] {
  if (entries.size <= MAX_TRACKED_ENTRIES) return [];
  const oldest = [...entries.keys()].slice(0, MAX_TRACKED_ENTRIES / 10);
  for (const key of oldest) entries.delete(key);
  return oldest;
}
