import { setTimeout as sleep } from "node:timers/promises";
import type { ChatMessage, ChatProtocol } from "../chat/request.js";
import { HaipError } from "../errors.js";
import type { Payload } from "../wire/frame.js";

/** The delays add up to the 15 s that the gateway waits for a worker's socket. */
const RETRY_DELAYS_MS = [100, 400, 1000, 2000, 4000, 7500];
const REQUEST_TIMEOUT_MS = 120_000;

/** A chat client's request, which the gateway has rebuilt from its deltas. */
export interface LoadedRequest {
  protocol: ChatProtocol;
  body: Payload;
  /** The page's list. */
  messages: ChatMessage[];
  /** For each message, the subject that introduced it. */
  subjects?: (string | null)[];
}

/** Loads requests from the gateway, so that a worker keeps no message list. */
export class RequestLoader {
  constructor(
    private readonly socketUrl: string,
    private readonly getToken: () => string,
  ) {}

  /** Rejects with `BASE_UNAVAILABLE` if the client must send its whole list. */
  async loadRequest(session: string, runId: string, signal: AbortSignal): Promise<LoadedRequest> {
    const url = new URL(this.socketUrl.replace(/^ws/, "http"));
    url.pathname += "/request";
    url.searchParams.delete("name");
    url.searchParams.set("session", session);
    url.searchParams.set("run", runId);
    for (let attempt = 0; ; attempt++) {
      try {
        return await this.#fetchRequest(url, signal);
      } catch (error) {
        const delayMs = RETRY_DELAYS_MS[attempt];
        if (error instanceof HaipError || delayMs === undefined) throw error;
        await sleep(delayMs, undefined, { signal });
      }
    }
  }

  /** Only a `HaipError` is permanent. A 401 passes with the next token, and a proxy may send 404 during a restart. */
  async #fetchRequest(url: URL, signal: AbortSignal): Promise<LoadedRequest> {
    const response = await fetch(url, {
      headers: { authorization: `Bearer ${this.getToken()}` },
      signal: AbortSignal.any([signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]),
    });
    if (!response.ok) {
      const { status } = response;
      const message = `GET ${url.pathname} returned HTTP status ${status}: ${await response.text()}`;
      if (status === 410) throw new HaipError("BASE_UNAVAILABLE", "the gateway no longer stores the request's base");
      throw [400, 413, 422].includes(status) ? new HaipError("PROTOCOL_VIOLATION", message) : new Error(message);
    }
    const request = (await response.json()) as Omit<LoadedRequest, "messages"> & Partial<LoadedRequest>;
    return { ...request, messages: request.messages ?? (request.body.messages as ChatMessage[]) };
  }
}
