import { HaipError } from "../errors.js";
import { getMessageId } from "../link/outgoing.js";
import type { OutgoingMessage } from "../session/message-writer.js";
import type { Outbox } from "../session/outbox.js";
import type { Frame } from "../wire/frame.js";
import { getFrameKey } from "./deduplicator.js";

/**
 * After a session is lost, determines from history which unacknowledged frames were stored, so that none is duplicated.
 */
export class Recovery {
  #endedMessages = new Set<string | undefined>();
  #frames = new Set<string>();

  readHistory(frame: Frame): void {
    if (frame.type === "MESSAGE_END") this.#endedMessages.add(getMessageId(frame));
    else if (getMessageId(frame) === undefined) this.#frames.add(getFrameKey(frame));
  }

  /** A run whose start is neither in history nor in `outbox` will never end. */
  hasRun(runId: string, outbox: Outbox): boolean {
    const start = getFrameKey({ type: "RUN_STARTED", id: "", runId });
    return this.#frames.has(start) || [...outbox.pending].some((frame) => getFrameKey(frame) === start);
  }

  /** Settles the stored frames, so that `outbox` contains only those that must be resent. */
  apply(outbox: Outbox, unfinished: Iterable<OutgoingMessage>): void {
    for (const message of [...unfinished]) message.recover(this.#endedMessages.has(message.id));
    const sessionLostError = new HaipError("SESSION_LOST", "the session was lost, and this audio may not have arrived");
    for (const frame of outbox.pending) {
      if (!frame.isSequenced) continue;
      // History contains no audio, and a reported failure is preferable to audio that plays twice.
      if (frame.audio) frame.settle(sessionLostError);
      else if (this.#frames.has(getFrameKey(frame))) frame.settle();
    }
  }
}
