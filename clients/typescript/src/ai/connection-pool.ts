import type { Client } from "../client/client.js";
import { HaipError } from "../errors.js";
import { ignoreError } from "../promises.js";
import { DEFAULT_TIMEOUT_MS } from "../socket/connection.js";
import { TokenProvider, isFatalTokenError } from "../socket/token.js";
import { asString } from "../wire/frame.js";
import { ChatConnection } from "./chat-connection.js";
import type { HaipChatTransportOptions } from "./options.js";

type PoolOptions = Omit<HaipChatTransportOptions, "prepareSendMessagesRequest">;

/** One user's connections, by chat id. After a token with a different `sub`, every call rejects. */
export class ConnectionPool {
  readonly #connections = new Map<string, ChatConnection>();
  readonly #tokens: TokenProvider;
  #subjectError: HaipError | undefined;
  /** Keeps calls in order when their token requests complete out of order. */
  #lastSubjectCheck: Promise<unknown> = Promise.resolve();

  constructor(private readonly getOptions: () => PoolOptions) {
    const readToken = () => {
      const { token } = getOptions();
      return typeof token === "function" ? token() : token;
    };
    const { token } = getOptions();
    this.#tokens = new TokenProvider(typeof token === "function" ? readToken : token);
  }

  close(chatId: string): void {
    this.#connections.get(chatId)?.client.close();
  }

  closeWhenUnused(): void {
    for (const connection of this.#connections.values()) connection.closeWhenUnused();
  }

  /** Calls `action` once the chat has joined its conversation as the current user. */
  async withConnection<T>(
    chatId: string,
    access: "read" | "write",
    signal: AbortSignal | undefined,
    action: (connection: ChatConnection) => T | Promise<T>,
  ): Promise<T> {
    signal?.throwIfAborted();
    if (this.#subjectError) throw this.#subjectError;
    const openConnection = this.#connections.get(chatId);
    const connection = openConnection ?? this.#createConnection(chatId);
    connection.keepOpen();
    const release = connection.retain();
    try {
      // A new connection fetches a token for its socket. An open one may have been authenticated as the previous user.
      const subjectCheck = openConnection && this.#tokens.canRenew ? this.#checkSubject(access) : undefined;
      const aborted = new Promise((resolve) => signal?.addEventListener("abort", resolve, { once: true }));
      await Promise.race([Promise.all([connection.client.ready, subjectCheck]), aborted]);
      signal?.throwIfAborted();
      const { state } = connection.client;
      if (state.status === "closed") throw state.reason;
      return await action(connection);
    } finally {
      release();
    }
  }

  #createConnection(chatId: string): ChatConnection {
    const options = this.getOptions();
    const token = this.#tokens.canRenew ? () => this.#fetchToken() : () => this.#getStringToken();
    const connection = new ChatConnection({ ...options, token, conversation: chatId }, options.clientTools ?? []);
    connection.client.on("state", ({ status }) => status === "closed" && this.#connections.delete(chatId));
    if (!this.#tokens.canRenew) this.#closeOnTokenExpiry(connection.client);
    this.#connections.set(chatId, connection);
    return connection;
  }

  /** Read for every socket, because a hook's later render may have a refreshed token. */
  #getStringToken(): string {
    return asString(this.getOptions().token)?.trim() ?? "";
  }

  /** A client with a token function retries after an expiry, which cannot succeed unless the string has changed. */
  #closeOnTokenExpiry(client: Client): void {
    client.on("state", ({ status, reason }) => {
      if (status === "reconnecting" && reason.code === "TOKEN_EXPIRED" && client.token === this.#getStringToken())
        client.closeWithError(reason);
    });
  }

  /** If no token is available, a read fails. A write proceeds, so that a prompt can be queued offline. */
  async #checkSubject(access: "read" | "write"): Promise<void> {
    const timeoutMs = this.getOptions().timeoutMs ?? DEFAULT_TIMEOUT_MS;
    const { promise, resolve, reject } = Promise.withResolvers();
    const onTimeout = () =>
      reject(new HaipError("TOKEN_UNAVAILABLE", `the token function timed out (timeoutMs is ${timeoutMs})`));
    const timer = setTimeout(onTimeout, timeoutMs);
    this.#fetchToken().then(resolve, reject);
    await (this.#lastSubjectCheck = Promise.allSettled([this.#lastSubjectCheck, promise]).then(ignoreError));
    clearTimeout(timer);
    await promise.catch((error: unknown) => {
      if (access === "read" || isFatalTokenError(error as HaipError)) throw error;
    });
  }

  async #fetchToken(): Promise<string> {
    try {
      return await this.#tokens.fetchToken();
    } catch (error) {
      if (error instanceof HaipError && error.code === "SUBJECT_CHANGED") {
        this.#subjectError = error;
        for (const { client } of this.#connections.values()) client.closeWithError(error);
      }
      throw error;
    }
  }
}
