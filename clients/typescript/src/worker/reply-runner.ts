import { HaipError } from "../errors.js";
import type { ConversationEvent, EventOf } from "../session/events.js";
import type { Payload } from "../wire/frame.js";
import { newId } from "../wire/id.js";
import type { Conversation } from "./conversation.js";
import { MessageHistory } from "./message-history.js";
import { type Prompt, type PromptContent, buildPlainContent, buildRequestContent } from "./prompt.js";
import { type ReplyOutput, ReplyWriter } from "./reply-writer.js";
import type { RequestLoader } from "./request-loader.js";

/** Answers one prompt. */
export type Reply = (prompt: Prompt) => ReplyOutput | Promise<ReplyOutput>;

export interface ReplyHost {
  reply: Reply;
  /** The `sub` of the worker's token. */
  subject: string | undefined;
  requestLoader: RequestLoader;
  reportError(error: HaipError): void;
}

type ContentLoader = (runId: string, signal: AbortSignal) => PromptContent | Promise<PromptContent>;

/** Runs a `Reply` for each request of one conversation, and for each finished user message that has none. */
export class ReplyRunner {
  readonly #history: MessageHistory;
  readonly #running = new Set<{ runId: string; abort: AbortController }>();
  /** By run id: the runs whose request has not arrived. */
  readonly #awaitedRequests = new Map<string | undefined, { subject: string | undefined; hasPrompt: boolean }>();

  constructor(
    private readonly conversation: Conversation,
    private readonly host: ReplyHost,
  ) {
    this.#history = new MessageHistory(conversation.earlier, { role: "agent", subject: host.subject }, (callback) =>
      conversation.session.withLink((link, now) => link.sendBarrier(callback, now)),
    );
    conversation.onEnqueue = (frames) => {
      for (const frame of frames) this.#history.recordSent(frame);
    };
    conversation.on("event", (event) => this.#handleEvent(event));
    conversation.on("end", (reason) => {
      for (const { abort } of this.#running) abort.abort(reason);
    });
  }

  #handleEvent(event: ConversationEvent): void {
    const { runId, sender } = event;
    const prompt = this.#history.recordReceived(event);
    const awaited = this.#awaitedRequests.get(runId);
    if (event.type === "run-start" && event.chat) {
      this.#awaitedRequests.set(runId, { subject: sender.subject, hasPrompt: event.chat.hasPrompt });
    } else if (event.type === "run-cancel" || event.type === "run-end") {
      this.#awaitedRequests.delete(runId);
      for (const run of this.#running) if (run.runId === runId) run.abort.abort();
    } else if (awaited && awaited.subject === sender.subject) {
      if (event.type === "request") this.#answerRequest(event, awaited.hasPrompt);
    } else if (prompt) void this.#runReply(event, prompt.claims, () => buildPlainContent(prompt.messages));
  }

  #answerRequest(event: EventOf<"request">, hasPrompt: boolean): void {
    this.#awaitedRequests.delete(event.runId);
    void this.#runReply(event, event.claims, async (runId, signal) => {
      const request = await this.host.requestLoader.loadRequest(this.conversation.session.link.session, runId, signal);
      return buildRequestContent(request, { hasPrompt, sender: event.sender }, this.#history.getAgentMessages());
    });
  }

  async #runReply(event: ConversationEvent, claims: Payload | undefined, loadContent: ContentLoader): Promise<void> {
    const { conversation } = this;
    const run = { runId: event.runId ?? newId(), abort: new AbortController() };
    const { runId, abort } = run;
    const { signal } = abort;
    this.#running.add(run);
    if (!event.runId) {
      // In a shared conversation, the subject that a run belongs to answers its tool calls.
      const start = {
        channel: "SYSTEM",
        type: "RUN_STARTED",
        payload: { subject: event.sender.subject },
        runId,
      } as const;
      conversation.sendFrame(start).catch((error: unknown) => abort.abort(error));
    }
    let failure: HaipError | undefined;
    try {
      // A plain prompt's reply starts synchronously, so that its listeners receive the events that follow the prompt.
      const loading = loadContent(runId, signal);
      const content = loading instanceof Promise ? await loading : loading;
      signal.throwIfAborted();
      const prompt = { ...content, sender: event.sender, claims: claims ?? {}, runId, signal, conversation };
      failure = await new ReplyWriter(conversation, runId, signal).writeOutput(await this.host.reply(prompt));
    } catch (cause) {
      if (!signal.aborted) failure = this.#reportFailure(cause);
    }
    await conversation.room();
    this.#running.delete(run);
    if (!signal.aborted) void (failure ? conversation.failRun(runId, failure) : conversation.finishRun(runId));
  }

  /** Returns the error for the client. An exception may contain secrets or internals, so its text is not sent. */
  #reportFailure(cause: unknown): HaipError {
    if (cause instanceof HaipError && cause.code === "BASE_UNAVAILABLE") return cause;
    const failure = new HaipError("AGENT_FAILED", "the agent could not answer", { cause });
    this.host.reportError(failure);
    return failure;
  }
}
