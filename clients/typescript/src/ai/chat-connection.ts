import { ChatLog } from "../chat/chat-log.js";
import type { Client, ClientOptions } from "../client/client.js";
import { ChatSession } from "./chat-session.js";

const IDLE_TIMEOUT_MS = 60_000;

/** Owns one chat's client, and closes it when it is no longer used. */
export class ChatConnection {
  readonly client: Client;
  readonly session: ChatSession;
  #idleTimer: ReturnType<typeof setTimeout> | undefined;
  /** Pending transport calls, open streams, unacknowledged sends and mounted hooks. */
  #referenceCount = 0;
  #closesWhenUnused = false;

  constructor(options: ClientOptions, clientTools: readonly string[]) {
    const log = new ChatLog(options, "ai-sdk");
    this.client = log.client;
    this.session = new ChatSession(log, clientTools, () => this.retain());
    this.client.on("state", ({ status }) => status === "closed" && clearTimeout(this.#idleTimer));
  }

  /** `useChat` never closes a transport, and an app may create one on every render, so an idle chat closes itself. */
  keepOpen(): void {
    this.#closesWhenUnused = false;
    this.#restartIdleTimer();
  }

  /** Defers `closeWhenUnused` until the returned function is called. Only its first call has an effect. */
  retain(): () => void {
    let isReleased = false;
    this.#referenceCount++;
    return () => {
      if (isReleased) return;
      isReleased = true;
      if (--this.#referenceCount === 0 && this.#closesWhenUnused) this.client.close();
    };
  }

  closeWhenUnused(): void {
    this.#closesWhenUnused = true;
    if (this.#referenceCount === 0) this.client.close();
  }

  #restartIdleTimer(): void {
    clearTimeout(this.#idleTimer);
    this.#idleTimer = setTimeout(() => {
      if (this.client.openRuns.length || this.#referenceCount) this.#restartIdleTimer();
      else this.client.close();
    }, IDLE_TIMEOUT_MS);
  }
}
