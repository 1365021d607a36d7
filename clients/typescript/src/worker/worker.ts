import { Emitter } from "../emitter.js";
import { HaipError } from "../errors.js";
import { isSocketFatal } from "../link/link.js";
import type { QueueOptions } from "../session/outbox.js";
import { Connection, type ConnectionOptions, type State } from "../socket/connection.js";
import { dial } from "../socket/dial-node.js";
import { buildEndpointUrl } from "../socket/endpoint.js";
import type { Frame } from "../wire/frame.js";
import { Conversation } from "./conversation.js";
import { ReplyRunner, type Reply } from "./reply-runner.js";
import { RequestLoader } from "./request-loader.js";

export interface WorkerOptions extends ConnectionOptions, QueueOptions {
  /** The agent name that clients request. The token requires the role `agent`. */
  name: string;
  /** Answers each user message in a run. Omit it to handle a conversation's events directly. */
  reply?: Reply;
}

export interface WorkerEvents {
  /** The gateway has assigned a conversation to this worker. Add its listeners synchronously. */
  conversation: Conversation;
  state: State;
  /** A rejected send, or an exception from `reply` (see `cause`). The worker stays connected. */
  error: HaipError;
}

/** Serves an agent: many conversations on one socket that reconnects and resumes automatically. */
export function serveAgent(options: WorkerOptions): Worker {
  return new Worker(options);
}

export class Worker {
  /** Resolves after `close()`, and rejects on a permanent failure. An unhandled rejection ends the process. */
  readonly stopped: Promise<void>;
  readonly #emitter = new Emitter<WorkerEvents>();
  readonly #conversations = new Map<string, Conversation>();
  readonly #connection: Connection;
  readonly #requestLoader: RequestLoader;

  constructor(private readonly options: WorkerOptions) {
    const url = buildEndpointUrl(options.url, "/haip/agent", { name: options.name });
    this.#requestLoader = new RequestLoader(url, () => this.#connection.token);
    this.stopped = new Promise((resolve, reject) => {
      this.on("state", ({ status, reason }) => {
        if (status !== "closed") return;
        if (reason.code === "CLOSED") resolve();
        else reject(reason);
      });
    });
    this.#connection = new Connection(options, options.dial ?? dial, {
      getUrl: () => url,
      onOpen: () => {
        for (const { session } of this.#conversations.values()) session.withLink((link, now) => link.open(now));
        this.#connection.ping();
      },
      receive: (frame) => this.#receiveFrame(frame),
      sendProbe: () => this.#connection.ping(),
      onDisconnect: (reason) => this.#handleDisconnect(reason),
      onStateChange: (state) => {
        if (state.status === "closed")
          for (const conversation of this.#conversations.values()) conversation.end(state.reason);
        this.#emitter.emit("state", state);
      },
    });
  }

  /** Returns a function that removes the listener. */
  on<Name extends keyof WorkerEvents>(name: Name, listener: (value: WorkerEvents[Name]) => void): () => void {
    return this.#emitter.on(name, listener);
  }

  get state(): State {
    return this.#connection.state;
  }

  /** Closes permanently. After the grace period, the gateway reassigns the conversations to another worker. */
  close(): void {
    this.#connection.disconnect(new HaipError("CLOSED", "the worker was closed"), "never");
  }

  #receiveFrame(frame: Frame): void {
    // The handshake's pong may be queued behind a long backlog, and any frame shows that the token was accepted.
    this.#connection.markEstablished();
    if (this.state.status !== "online") return;
    const conversation =
      this.#conversations.get(frame.session) ?? (frame.type === "HAI" && this.#acceptConversation(frame));
    if (conversation) conversation.session.withLink((link, now) => link.receive(frame, now));
  }

  #acceptConversation(hello: Frame): Conversation {
    const { reply } = this.options;
    const reportError = (error: HaipError) => this.#reportError(error);
    // Without `reply`, the application answers the visible prompt, so it must not be told to wait for a request.
    const conversation = new Conversation(hello, this.options, reply ? ["sender", "chat"] : ["sender"], {
      transmit: (encodedFrame) => this.#connection.transmit(encodedFrame),
      reportError,
      onEnd: () => this.#conversations.delete(hello.session),
    });
    this.#conversations.set(hello.session, conversation);
    conversation.session.withLink((link, now) => link.open(now));
    if (reply)
      new ReplyRunner(conversation, {
        reply,
        subject: this.#connection.subject,
        requestLoader: this.#requestLoader,
        reportError,
      });
    this.#emitter.emit("conversation", conversation);
    return conversation;
  }

  #reportError(error: HaipError): void {
    // The gateway has detached that one session, and a session can be resumed only on a new socket.
    if (isSocketFatal(error.code)) this.#connection.disconnect(error, "keep-backoff");
    else this.#emitter.emit("error", error);
  }

  #handleDisconnect(reason: HaipError): void {
    const sessions = [...this.#conversations.values()].map(({ session }) => session);
    for (const session of sessions) session.disconnect();
    if (reason.code !== "TOO_LARGE") return;
    const links = sessions.map(({ link }) => ({ link, size: link.largestUnackedSize }));
    const [largest] = links.sort((left, right) => right.size - left.size);
    if (!largest?.link.markLargestOversized()) this.#connection.disconnect(reason, "never");
  }
}
