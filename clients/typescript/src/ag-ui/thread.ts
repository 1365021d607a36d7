import { ChatLog } from "../chat/chat-log.js";
import type { ClientOptions } from "../client/client.js";

const IDLE_TIMEOUT_MS = 60_000;

/** One thread's connection. AG-UI never disposes an agent, so the connection closes itself when it is unused. */
export class Thread {
  readonly log: ChatLog;
  #referenceCount = 0;
  #idleTimer: ReturnType<typeof setTimeout> | undefined;

  constructor(options: ClientOptions, onClose: () => void) {
    this.log = new ChatLog(options, "ag-ui");
    this.log.client.on("state", ({ status }) => {
      if (status !== "closed") return;
      clearTimeout(this.#idleTimer);
      onClose();
    });
  }

  /** Keeps the connection open until the returned function is called, and for the idle timeout after that. */
  retain(): () => void {
    const { client } = this.log;
    this.#referenceCount++;
    clearTimeout(this.#idleTimer);
    return () => {
      if (--this.#referenceCount === 0 && client.state.status !== "closed")
        this.#idleTimer = setTimeout(() => client.close(), IDLE_TIMEOUT_MS);
    };
  }
}
