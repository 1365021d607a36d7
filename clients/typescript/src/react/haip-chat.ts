import { Chat } from "@ai-sdk/react";
import { type UIMessage, type UIMessageChunk, generateId } from "ai";
import type { ChatConnection } from "../ai/chat-connection.js";
import { ConnectionPool } from "../ai/connection-pool.js";
import { type SendOptions, buildRequestBody } from "../ai/options.js";
import { readLogicalTime } from "../ai/page-state.js";
import type { HaipChatTransport } from "../ai/transport.js";
import type { TurnView } from "../ai/turn-view.js";
import { Emitter } from "../emitter.js";
import { HaipError } from "../errors.js";
import { ignoreError } from "../promises.js";
import { Follower, type FollowerHost } from "./follower.js";
import { MessageMerger, type StoredMessage } from "./message-merger.js";

// `@ai-sdk/react` may have its own copy of `ai`, whose `ChatInit` is incompatible with the app's.
type ChatInit<Message extends UIMessage> = ConstructorParameters<typeof Chat<Message>>[0];

export interface HaipChatOptions<Message extends UIMessage> extends Omit<ChatInit<Message>, "transport"> {
  transport: HaipChatTransport<Message>;
}

interface Subscription {
  connection: ChatConnection;
  follower: Follower;
  unsubscribe: () => void;
}

/**
 * The `Chat` of one `useHaipChat` call. It has a session of its own, like a tab, and uses only the options of the
 * app's transport. It opens no socket until it is mounted or sends.
 */
export class HaipChat<Message extends UIMessage> extends Chat<Message> {
  #options: HaipChatOptions<Message>;
  readonly #pool: ConnectionPool;
  readonly #merger: MessageMerger<Message>;
  readonly #emitter = new Emitter<{ change: undefined }>();
  #subscription: Subscription | undefined;
  #conversationId: string | undefined;
  #mountCount = 0;
  /** Aborted by an unmount. It ends the chat's streams, but not their runs. */
  #unmountController = new AbortController();
  #lastGeneratedId: string | undefined;
  #isFollowing = false;
  #isObsolete = false;
  #isTransportStable = false;
  /** `sendAutomaticallyWhen` was skipped because a followed answer was streaming. */
  #hasDeferredSend = false;

  constructor(options: HaipChatOptions<Message>) {
    super({
      ...options,
      id: options.id ?? (options.generateId ?? generateId)(),
      generateId: () => (this.#lastGeneratedId = (options.generateId ?? generateId)()),
      transport: {
        sendMessages: (request) => this.#sendRequest(request),
        reconnectToStream: () => Promise.resolve(null),
      },
      onToolCall: (event) => this.#getCallbacks().onToolCall?.(event),
      onData: (part) => this.#getCallbacks().onData?.(part),
      onFinish: (event) => {
        // The answer may have advanced since the stream paused for a tool's output.
        void this.#subscription?.follower.update();
        this.#getCallbacks().onFinish?.(event);
      },
      onError: (error) => this.#getCallbacks().onError?.(error),
      sendAutomaticallyWhen: (event) => {
        const isDeferred = this.#isFollowingLastMessage();
        this.#hasDeferredSend ||= isDeferred;
        return !isDeferred && (this.#options.sendAutomaticallyWhen?.(event) ?? false);
      },
    });
    this.#options = options;
    this.#pool = new ConnectionPool(() => this.#options.transport.options);
    this.#merger = new MessageMerger(options.messages ?? []);

    const { stop, addToolOutput } = this;
    this.stop = async () => {
      // The acknowledgement is not awaited, so that the chat also stops while offline.
      if (this.#subscription) void this.#subscription.connection.session.cancel();
      else this.#withFollower("write", undefined, ({ session }) => session.cancel()).catch(ignoreError);
      await stop();
    };
    this.resumeStream = () => this.#follow();
    this.addToolOutput = async (output) => {
      await addToolOutput(output);
      // A worker's run waits for the output, and the SDK would not send one that belongs to an earlier message.
      const { messages } = this;
      this.#withFollower("write", undefined, ({ session }) => session.sendToolOutputs(messages)).catch(ignoreError);
    };
  }

  readonly subscribe = (listener: () => void): (() => void) => this.#emitter.on("change", listener);

  /** An answer that this chat did not request is streaming. */
  readonly getIsFollowing = (): boolean => this.#isFollowing;

  readonly getHasHistory = (): boolean => this.#conversationId !== undefined;

  /** The token belongs to another user now, who needs a chat of their own. */
  readonly getIsObsolete = (): boolean => this.#isObsolete;

  setOptions(options: HaipChatOptions<Message>): void {
    const { transport } = this.#options;
    const isSameTransport = options.transport === transport;
    // A transport that is replaced on every render signals nothing. One that is memoized may belong to a new login.
    const isReplaced = !isSameTransport && this.#isTransportStable;
    const hasNewToken =
      typeof transport.options.token === "string" && options.transport.options.token !== transport.options.token;
    this.#isTransportStable = isSameTransport && options !== this.#options;
    this.#options = options;
    if (isReplaced || hasNewToken) void this.#follow();
  }

  /** Follows the conversation until the result is called. */
  mount(): () => void {
    if (this.#unmountController.signal.aborted) this.#unmountController = new AbortController();
    this.#mountCount++;
    void this.#follow();
    // StrictMode mounts again synchronously, which must not interrupt a request.
    return () => queueMicrotask(() => --this.#mountCount === 0 && this.#unmount());
  }

  #unmount(): void {
    this.#unmountController.abort();
    this.#subscription?.unsubscribe();
    // Closing the session lets the gateway assign its tool calls to another tab.
    this.#pool.closeWhenUnused();
  }

  /** After an unmount, the app's callbacks may refer to another chat. */
  #getCallbacks(): Partial<HaipChatOptions<Message>> {
    return this.#unmountController.signal.aborted ? {} : this.#options;
  }

  async #follow(): Promise<void> {
    const { signal } = this.#unmountController;
    try {
      await this.#withFollower("read", signal, () => {
        if (this.error instanceof HaipError && this.error.code.startsWith("TOKEN_")) this.clearError();
      });
    } catch (error) {
      if (!signal.aborted) this.#reportError(error as Error);
    }
  }

  /** Calls `action` once the chat shows the history. */
  async #withFollower<T>(
    access: "read" | "write",
    signal: AbortSignal | undefined,
    action: (connection: ChatConnection) => T | Promise<T>,
  ): Promise<T> {
    const result = this.#pool.withConnection(this.id, access, signal, async (connection) => {
      if (!this.#unmountController.signal.aborted && this.#subscription?.connection !== connection)
        this.#subscribeTo(connection);
      await this.#subscription?.follower.update();
      return action(connection);
    });
    if (this.#unmountController.signal.aborted) this.#pool.closeWhenUnused();
    return result;
  }

  #subscribeTo(connection: ChatConnection): void {
    const follower = new Follower(connection.session, this.#createFollowerHost());
    const release = connection.retain();
    const removeListener = connection.client.on("state", ({ status, reason }) => {
      if (status !== "closed") return;
      unsubscribe();
      this.#reportError(reason);
    });
    const unsubscribe = () => {
      this.#subscription = undefined;
      follower.stop();
      removeListener();
      release();
    };
    this.#subscription = { connection, follower, unsubscribe };
  }

  #createFollowerHost(): FollowerHost {
    type Callbacks = Required<HaipChatOptions<Message>>;
    return {
      applyMessages: (stored, conversationId) => {
        if (conversationId !== this.#conversationId) this.#merger.forgetStored();
        const isFirst = this.#conversationId === undefined;
        this.#conversationId = conversationId;
        const merged = this.#merger.merge(this.messages, stored as StoredMessage<Message>[]);
        if (merged !== this.messages) this.messages = merged;
        if (isFirst) this.#emitter.emit("change", undefined);
        return merged;
      },
      setIsFollowing: (isFollowing) => {
        if (isFollowing === this.#isFollowing) return;
        this.#isFollowing = isFollowing;
        this.#emitter.emit("change", undefined);
      },
      onData: (chunk) => this.#options.onData?.(chunk as Parameters<Callbacks["onData"]>[0]),
      onToolCall: (chunk) => {
        const event = { toolCall: structuredClone(chunk) } as Parameters<Callbacks["onToolCall"]>[0];
        Promise.try(() => this.#options.onToolCall?.(event)).catch((error: unknown) =>
          this.#reportError(error as Error),
        );
      },
      onAnswerEnd: (answer, message) => this.#handleAnswerEnd(answer, message as Message | undefined),
    };
  }

  async #sendRequest(request: SendOptions<Message>): Promise<ReadableStream<UIMessageChunk>> {
    const logicalTime = readLogicalTime();
    const generatedId = this.#lastGeneratedId;
    const { signal } = this.#unmountController;
    const hadHistory = !!this.#subscription;
    this.#hasDeferredSend = false;
    const stream = await this.#withFollower("write", request.abortSignal, async ({ session }) => {
      const lastIndex = this.messages.findLastIndex(({ id }) => id === request.messages.at(-1)?.id);
      const messages = hadHistory || lastIndex < 0 ? request.messages : this.messages.slice(0, lastIndex + 1);
      const body = await buildRequestBody(this.#options.transport.options, { ...request, messages });
      return session.send({ ...request, messages, body, generatedId, logicalTime, isFollowed: !!this.#subscription });
    });
    return stream.pipeThrough(new TransformStream<UIMessageChunk, UIMessageChunk>(), { signal });
  }

  #isFollowingLastMessage(): boolean {
    if (!this.#isFollowing) return false;
    const entry = this.#subscription?.connection.session
      .listEntries()
      .findLast(({ id }) => id === this.lastMessage?.id);
    return !!entry?.answer?.isStreaming && !entry.answer.hasInRunCalls;
  }

  #handleAnswerEnd({ status, error, chunks }: TurnView, message: Message | undefined): void {
    if (error) this.#reportError(error);
    const finishReason = chunks.findLast((chunk) => chunk.type === "finish")?.finishReason;
    const outcome = { isAbort: status === "CANCELLED", isError: !!error, isDisconnect: false, finishReason };
    if (message) this.#options.onFinish?.({ message, messages: this.messages, ...outcome });
    if (this.#hasDeferredSend && status === "OK") void this.#sendDeferred();
  }

  async #sendDeferred(): Promise<void> {
    this.#hasDeferredSend = false;
    if (await this.#options.sendAutomaticallyWhen?.({ messages: this.messages })) await this.sendMessage();
  }

  #reportError(error: Error): void {
    if (error instanceof HaipError && error.code === "SUBJECT_CHANGED") {
      this.#isObsolete = true;
      this.#emitter.emit("change", undefined);
    }
    // A request in progress reports its own outcome.
    if (this.status === "submitted" || this.status === "streaming" || this.error === error) return;
    this.#getCallbacks().onError?.(error);
    this.setStatus({ status: "error", error });
  }
}
