import {
  AbstractAgent,
  type AgentConfig,
  type AgentStateMutation,
  type AgentSubscriber,
  type BaseEvent,
  EventType,
  type RunAgentInput,
  type RunAgentParameters,
  type RunAgentResult,
  enforceOutgoingInput,
} from "@ag-ui/client";
import { Observable, filter, from, switchMap, tap } from "rxjs";
import type { ChatLog } from "../chat/chat-log.js";
import type { Turn } from "../chat/turn.js";
import type { ClientOptions } from "../client/client.js";
import type { HaipError } from "../errors.js";
import { ignoreError } from "../promises.js";
import { TokenProvider, isFatalTokenError } from "../socket/token.js";
import { listLoggedMessages } from "./logged-messages.js";
import { Replay } from "./replay.js";
import { sendInput } from "./request-sender.js";
import { Thread } from "./thread.js";
import { createAbortEvent, translateTurn } from "./translator.js";

export interface HaipAgentConfig extends AgentConfig, Omit<ClientOptions, "conversation" | "history"> {}

/**
 * An AG-UI agent that replaces `HttpAgent`. Its `threadId` is the conversation name. It belongs to one user.
 * It has no `#` members, because `clone()` does not call the constructor.
 */
export class HaipAgent extends AbstractAgent {
  /** The controller of the latest run. Aborting it cancels the run for every device. */
  abortController = new AbortController();
  private config: HaipAgentConfig;
  private tokens: TokenProvider;
  private threads = new Map<string, Thread>();
  /** The logged messages that `messages` has had. If one is missing later, the application has deleted it. */
  private known = { threadId: "", ids: new Set<string>() };
  private replays = new WeakMap<RunAgentInput, Replay>();
  private latestInput: RunAgentInput | undefined;

  constructor(config: HaipAgentConfig) {
    super(config);
    this.config = config;
    this.tokens = new TokenProvider(config.token);
  }

  override runAgent(
    parameters?: RunAgentParameters & { abortController?: AbortController },
    subscriber?: AgentSubscriber,
  ): Promise<RunAgentResult> {
    this.abortController = parameters?.abortController ?? new AbortController();
    return super.runAgent(parameters, subscriber);
  }

  /** Loads the thread's messages, state and interrupts, and resolves when its open runs have ended. */
  override connectAgent(parameters?: RunAgentParameters, subscriber?: AgentSubscriber): Promise<RunAgentResult> {
    this.abortController = new AbortController();
    // `apply` needs the replay before `connect` is called. The input is prepared synchronously.
    const connecting = super.connectAgent(parameters, subscriber);
    if (this.latestInput) this.replays.set(this.latestInput, this.createReplay(this.latestInput));
    return connecting;
  }

  /** Unsubscribing does not cancel the run. */
  run(input: RunAgentInput): Observable<BaseEvent> {
    const { threadId, runId } = input;
    let turn: Turn | undefined;
    const openStream = (log: ChatLog) => {
      const body = enforceOutgoingInput(input, { maxEntries: this.maxEnforcedEntries });
      const deletedIds = this.getKnownIds(threadId).difference(new Set(this.messages.map(({ id }) => id)));
      const position = sendInput(log, body, deletedIds);
      turn = position.turn;
      const answeredIds = new Set(body.messages.map((message) => message.role === "tool" && message.toolCallId));
      const isEcho = (event: BaseEvent) =>
        position.start > 0 && event.type === EventType.TOOL_CALL_RESULT && answeredIds.has(event.toolCallId as string);
      return from(translateTurn(turn, { threadId, runId }, position.start)).pipe(filter((event) => !isEcho(event)));
    };
    return this.observeThread(threadId, openStream, () => void turn?.cancel());
  }

  /** Cancels the run for every device. During `connectAgent()` it cancels every open run. */
  override abortRun(): void {
    this.abortController.abort();
  }

  /** Closes the sockets immediately. Runs continue without this agent, and a later call reconnects. */
  close(): void {
    for (const { log } of this.threads.values()) log.client.close();
  }

  override clone(): HaipAgent {
    const cloned = super.clone() as HaipAgent;
    cloned.abortController = new AbortController();
    cloned.config = this.config;
    cloned.tokens = this.tokens;
    cloned.threads = new Map();
    cloned.known = structuredClone(this.known);
    cloned.replays = new WeakMap();
    return cloned;
  }

  protected override connect(input: RunAgentInput): Observable<BaseEvent> {
    const replay = this.replays.get(input) ?? this.createReplay(input);
    const openStream = (log: ChatLog) => replay.observeLog(log);
    const cancelRuns = (log: ChatLog) => log.turns.forEach((turn) => void turn.cancel());
    return this.observeThread(input.threadId, openStream, cancelRuns);
  }

  protected override apply(
    input: RunAgentInput,
    events: Observable<BaseEvent>,
    subscribers: AgentSubscriber[],
    options?: { coalesce?: boolean },
  ): Observable<AgentStateMutation> {
    const replay = this.replays.get(input);
    if (!replay) return super.apply(input, events, subscribers, options);
    return super.apply(input, events, [replay.subscriber, ...subscribers], { coalesce: true, ...options });
  }

  protected override onFinalize(input: RunAgentInput, subscribers: AgentSubscriber[]): Promise<void> {
    const pageIds = new Set(this.messages.map(({ id }) => id));
    const knownIds = this.getKnownIds(input.threadId);
    for (const { message } of listLoggedMessages(this.threads.get(input.threadId)?.log.turns ?? []))
      if (pageIds.has(message.id)) knownIds.add(message.id);
    return super.onFinalize(input, subscribers);
  }

  protected override prepareRunAgentInput(parameters?: RunAgentParameters): RunAgentInput {
    return (this.latestInput = super.prepareRunAgentInput(parameters));
  }

  private createReplay(input: RunAgentInput): Replay {
    return new Replay(input, this.getKnownIds(input.threadId), this.maxEnforcedEntries);
  }

  private getKnownIds(threadId: string): Set<string> {
    if (this.known.threadId !== threadId) this.known = { threadId, ids: new Set() };
    return this.known.ids;
  }

  /** Calls `openStream` once the thread is joined. An abort calls `cancel`, and ends the stream even while offline. */
  private observeThread(
    threadId: string,
    openStream: (log: ChatLog) => Observable<BaseEvent>,
    cancel: (log: ChatLog) => void,
  ): Observable<BaseEvent> {
    const { signal } = this.abortController;
    return new Observable((subscriber) => {
      signal.throwIfAborted();
      const openThread = this.threads.get(threadId);
      const thread = openThread ?? this.createThread(threadId);
      const { log } = thread;
      let lastType: EventType | undefined;
      const handleAbort = () => {
        cancel(log);
        if (lastType !== EventType.RUN_ERROR) subscriber.next(createAbortEvent());
        subscriber.complete();
      };
      signal.addEventListener("abort", handleAbort);
      subscriber.add(() => signal.removeEventListener("abort", handleAbort));
      subscriber.add(thread.retain());
      // An open socket may have been authenticated as the previous user.
      const ready = Promise.all([log.client.ready, openThread && this.checkSubject(log)]);
      return from(ready)
        .pipe(
          switchMap(() => openStream(log)),
          tap(({ type }) => (lastType = type)),
        )
        .subscribe(subscriber);
    });
  }

  /** If no token is available, the run proceeds, so that it can be queued offline. */
  private async checkSubject(log: ChatLog): Promise<void> {
    await this.tokens.fetchToken().then(ignoreError, (cause: unknown) => {
      const error = cause as HaipError;
      if (!isFatalTokenError(error)) return;
      log.client.closeWithError(error);
      throw error;
    });
  }

  private createThread(threadId: string): Thread {
    const token = this.tokens.canRenew ? () => this.tokens.fetchToken() : this.config.token;
    const thread = new Thread({ ...this.config, token, conversation: threadId }, () => this.threads.delete(threadId));
    this.threads.set(threadId, thread);
    return thread;
  }
}
