import { HaipError } from "../errors.js";
import { buildEndpointUrl } from "../socket/endpoint.js";
import { TokenProvider, type TokenSource } from "../socket/token.js";
import { asObject, asString } from "../wire/frame.js";
import type { ConversationPage, NewMessage, Transcript } from "./types.js";

const SOCKET_PATH = "/haip/websocket";
const REQUEST_TIMEOUT_MS = 60_000;

export interface ConversationsOptions {
  /** The same URL as for `connect`. */
  url: string | URL;
  token: TokenSource;
  /** With a service's token: the user to act for. */
  subject?: string | undefined;
  /** With a service's token: the shared conversation to act on. */
  shared?: string | undefined;
}

type Query = Record<string, string | undefined>;

/** Lists, reads, writes to and deletes conversations over HTTP. A failure has the gateway's code, or `DISCONNECTED`. */
export class Conversations {
  readonly #tokens: TokenProvider;

  constructor(private readonly options: ConversationsOptions) {
    this.#tokens = new TokenProvider(options.token);
  }

  /** With a service's token: acts for the user `subject`. */
  forSubject(subject: string): Conversations {
    // Without it, a name would select a shared conversation.
    if (!subject) throw new TypeError("subject must be a non-empty string");
    return new Conversations({ ...this.options, subject });
  }

  /** With a service's token: acts on the shared conversation `name`. */
  forShared(name: string): Conversations {
    return new Conversations({ ...this.options, shared: name });
  }

  /** `cursor` is the `nextCursor` of the previous page. */
  list({ limit, cursor }: { limit?: number | undefined; cursor?: string | undefined } = {}): Promise<ConversationPage> {
    return this.#sendRequest("GET", ["conversations"], { limit: limit?.toString(), cursor });
  }

  get(name: string): Promise<Transcript> {
    return this.#sendRequest("GET", ["conversations", name]);
  }

  delete(name: string): Promise<undefined> {
    return this.#sendRequest("DELETE", ["conversations", name]);
  }

  /**
   * With a service's token: appends finished messages, and starts no run. It creates the conversation if necessary,
   * with `agent` or else the default agent. It is safe to repeat after a failure.
   */
  postMessages(
    name: string,
    messages: NewMessage | NewMessage[],
    { agent }: { agent?: string | undefined } = {},
  ): Promise<{ stored: number; duplicates: number }> {
    return this.#sendRequest("POST", ["conversations", name, "messages"], { agent }, messages);
  }

  /** With a service's token: deletes all of the conversations of `subject`. */
  deleteSubject(subject: string): Promise<{ deletedConversations: number }> {
    return this.#sendRequest("DELETE", ["subjects", subject]);
  }

  #buildUrl(path: string[], query: Query): URL {
    // A URL has no way to spell these segments, so the request would go to another route.
    const invalid = path.findIndex((segment) => !segment || segment === "." || segment === "..");
    if (invalid >= 0) throw new TypeError(`the name ${JSON.stringify(path[invalid])} cannot be part of a URL's path`);
    const { url: base, subject, shared } = this.options;
    const url = new URL(buildEndpointUrl(base, SOCKET_PATH, { subject, conversation: shared, ...query }));
    url.protocol = url.protocol.replace("ws", "http");
    url.pathname = [url.pathname.slice(0, -SOCKET_PATH.length), ...path.map(encodeURIComponent)].join("/");
    return url;
  }

  async #sendRequest<T>(method: string, path: string[], query: Query = {}, body?: unknown): Promise<T> {
    const url = this.#buildUrl(path, query);
    const headers = { authorization: `Bearer ${await this.#tokens.fetchToken()}`, "content-type": "application/json" };
    const payload = body === undefined ? null : JSON.stringify(body);
    let response: Response, result: unknown;
    try {
      response = await fetch(url, { method, headers, body: payload, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
      const isJson = response.headers.get("content-type")?.startsWith("application/json");
      result = isJson ? await response.json() : await response.body?.cancel();
    } catch (cause) {
      throw new HaipError("DISCONNECTED", `${method} ${url.pathname} got no complete response`, { cause });
    }
    if (response.status === 204 || (response.ok && result !== undefined)) return result as T;
    const error = asObject(asObject(result)?.error);
    const fallback = `${method} ${url.pathname} got HTTP status ${String(response.status)}, and no gateway's response`;
    throw new HaipError(asString(error?.code) ?? "DISCONNECTED", asString(error?.message) ?? fallback);
  }
}
