import type { ChatTransport, UIMessage, UIMessageChunk } from "ai";
import { ConnectionPool } from "./connection-pool.js";
import { type HaipChatTransportOptions, type SendOptions, buildRequestBody } from "./options.js";
import { readLogicalTime } from "./page-state.js";

/**
 * A transport for the AI SDK, in place of `DefaultChatTransport`. The chat's id is the conversation name.
 * It belongs to one user: once `token` returns a different `sub`, every call rejects with `SUBJECT_CHANGED`.
 */
export class HaipChatTransport<Message extends UIMessage = UIMessage> implements ChatTransport<Message> {
  readonly resumeStreamIsReplay = true;
  readonly #pool: ConnectionPool;

  constructor(readonly options: HaipChatTransportOptions<Message>) {
    this.#pool = new ConnectionPool(() => options);
  }

  async sendMessages(request: SendOptions<Message>): Promise<ReadableStream<UIMessageChunk>> {
    const logicalTime = readLogicalTime();
    return this.#pool.withConnection(request.chatId, "write", request.abortSignal, async ({ session }) =>
      session.send({ ...request, logicalTime, body: await buildRequestBody(this.options, request) }),
    );
  }

  /**
   * Streams every answer that is open, or that the page may have only a part of.
   * Aborting this stream does not cancel a run: a second resume aborts the first in the same way as `stop()`.
   */
  reconnectToStream(options: {
    chatId: string;
    abortSignal?: AbortSignal;
  }): Promise<ReadableStream<UIMessageChunk> | null> {
    const { chatId, abortSignal } = options;
    return this.#pool.withConnection(chatId, "read", abortSignal, ({ session }) => session.resume(abortSignal));
  }

  /** Cancels the chat's open runs. Call it together with `stop()`, which cannot cancel a resumed answer. */
  cancel(chatId: string): Promise<void> {
    return this.#pool.withConnection(chatId, "write", undefined, ({ session }) => session.cancel());
  }

  /** The conversation's messages, for `useChat({ messages })` in an app that does not store them. */
  loadMessages(chatId: string): Promise<Message[]> {
    return this.#pool.withConnection(chatId, "read", undefined, ({ session }) => session.loadMessages()) as Promise<
      Message[]
    >;
  }

  /**
   * With `chatId`, closes that chat's socket immediately. Without it, closes each socket once it is unused, because
   * the AI SDK's `dispose()` does not say which chat it disposes. Runs continue, and a later call reconnects.
   */
  close(chatId?: string): void {
    if (chatId === undefined) this.#pool.closeWhenUnused();
    else this.#pool.close(chatId);
  }
}
