import { dial } from "#dial";
import { Emitter } from "../emitter.js";
import { HaipError } from "../errors.js";
import type { LinkHost, LinkStatus } from "../link/link.js";
import { createDeferred } from "../promises.js";
import { type ConversationEvent, EventReader } from "../session/events.js";
import { type MessageOptions, OutgoingMessage } from "../session/message-writer.js";
import { Outbox, type QueueOptions } from "../session/outbox.js";
import { Sender } from "../session/sender.js";
import { TimedLink } from "../session/timed-link.js";
import { Connection, type ConnectionOptions, type State } from "../socket/connection.js";
import { buildEndpointUrl } from "../socket/endpoint.js";
import { type Capabilities, type Channel, type Extension, type Frame, getCapabilities } from "../wire/frame.js";
import { newId } from "../wire/id.js";
import { type Answer, RunRecord } from "./answer.js";
import { Recovery } from "./recovery.js";
import { Deduplicator } from "./deduplicator.js";
import { type RequestOptions, buildOpeningFrames } from "./request-frames.js";
import { ToolAssignments } from "./tool-assignments.js";

const EXTENSIONS = ["sender", "history_end", "tool_assignment"] as const;
/** A send that fails with one of these has not opened its run. */
const START_REJECTION_CODES = ["QUEUE_FULL", "RUN_LIMIT_EXCEEDED", "BASE_UNAVAILABLE"];

export type History = "compact" | "none" | "all" | `after:${string}`;

export interface ClientOptions extends ConnectionOptions, QueueOptions {
  /** Clients with the same name and subject share the conversation. Default: a new conversation. */
  conversation?: string | undefined;
  /** An existing conversation must have this agent. Default: the one that it has, or else the gateway's default. */
  agent?: string | undefined;
  /** Which history to receive. Default `compact`. */
  history?: History | undefined;
}

export interface ClientEvents {
  /** Events from the agent and other clients, exactly once and in order. */
  event: ConversationEvent;
  /** A run has started: on this client, on another peer, or in history. */
  answer: Answer;
  state: State;
  /** History has been delivered. `rejoined`: the previous session was lost, including any audio in flight. */
  joined: { rejoined: boolean };
  /** A rejected send, or a warning. The client stays connected. */
  error: HaipError;
}

/** Joins a conversation. Returns immediately: sends are queued until the socket is open. */
export function connect(options: ClientOptions): Client {
  return new Client(options);
}

export class Client extends Sender {
  /** The capabilities from the gateway's `HAI` at the last join. */
  capabilities: Capabilities | undefined;
  protected readonly outbox: Outbox;
  readonly #emitter = new Emitter<ClientEvents>();
  readonly #reader: EventReader;
  readonly #toolAssignments = new ToolAssignments();
  readonly #deduplicator = new Deduplicator();
  readonly #runs = new Map<string | undefined, RunRecord>();
  readonly #paused = new Set<Channel>();
  readonly #ready = createDeferred();
  readonly #connection: Connection;
  #session: TimedLink;
  #history: History | undefined;
  /** Undefined until the session's first `HAI`, and infinite while `HISTORY_END` is awaited. */
  #remainingHistoryFrames: number | undefined;
  /** The deduplicator's anchor from before every open run and every unacknowledged send. */
  #rejoinAfter: string | undefined;
  #recovery: Recovery | undefined;
  #hasJoined = false;

  /** Resolves once the first history has been delivered. Rejects if the client stops before that. */
  readonly ready = this.#ready.promise;

  constructor(
    private readonly options: ClientOptions,
    private readonly extraExtensions: readonly Extension[] = [],
  ) {
    super("USER", "AUDIO_IN");
    const emitEvent = (event: ConversationEvent) => this.#dispatchEvent(this.#toolAssignments.filter(event));
    this.#reader = new EventReader(emitEvent, extraExtensions.includes("chat"));
    this.#history = options.history;
    this.#buildUrl(); // Throws synchronously for an invalid `url`.
    this.outbox = new Outbox(options, {
      onEnqueue: (frames) => {
        this.#updateRejoinAnchor();
        for (const frame of frames) {
          this.#deduplicator.recordSent(frame);
          this.#toolAssignments.recordSent(frame);
        }
      },
      reportError: (error) => {
        // The sender of the request retries it.
        if (error.code !== "BASE_UNAVAILABLE") this.#emitter.emit("error", error);
      },
    });
    this.#session = this.#createSession();
    this.#attachOutbox();
    this.#connection = new Connection(options, options.dial ?? dial, {
      getUrl: () => this.#buildUrl(),
      onOpen: () => this.#session.withLink((link, now) => link.open(now)),
      receive: (frame) => this.#session.withLink((link, now) => link.receive(frame, now)),
      sendProbe: () => this.#session.withLink((link, now) => link.sendPing(now)),
      onDisconnect: (reason) => this.#handleDisconnect(reason),
      onStateChange: (state) => {
        if (state.status === "closed") this.#handleClose(state.reason);
        this.#emitter.emit("state", state);
      },
    });
  }

  /** Returns a function that removes the listener. */
  on<Name extends keyof ClientEvents>(name: Name, listener: (value: ClientEvents[Name]) => void): () => void {
    return this.#emitter.on(name, listener);
  }

  get state(): State {
    return this.#connection.state;
  }

  /** @internal The latest socket's token. */
  get token(): string {
    return this.#connection.token;
  }

  /** @internal The token's `sub`. */
  get subject(): string | undefined {
    return this.#connection.subject;
  }

  /** The runs that have not ended, oldest first. */
  get openRuns(): Answer[] {
    return [...this.#runs.values()];
  }

  /** Sends a prompt in a run of its own. `stored` resolves when the gateway has the prompt. */
  ask(text: string, options: MessageOptions = {}): Answer & { stored: Promise<void> } {
    const runId = options.runId ?? newId();
    const start = { channel: "SYSTEM", type: "RUN_STARTED", payload: {}, runId } as const;
    const stored = OutgoingMessage.enqueueAll(
      this.outbox,
      [start],
      [[this.createMessage({ ...options, runId }), text]],
    );
    return Object.assign(this.#trackOwnRun(runId, stored), { stored });
  }

  /** @internal Sends one turn of the `chat` extension. */
  sendRequest(request: RequestOptions): Answer & { stored: Promise<void> } {
    const { runId, prompt, json } = request;
    const texts: [OutgoingMessage, string][] = [[this.createMessage({ runId }, "request"), json]];
    if (prompt !== undefined) texts.unshift([this.createMessage({ runId }), prompt]);
    const stored = OutgoingMessage.enqueueAll(this.outbox, buildOpeningFrames(request), texts);
    return Object.assign(this.#trackOwnRun(runId, stored, [...START_REJECTION_CODES, "UNAUTHORIZED"]), { stored });
  }

  /** @internal See `Link.sendBarrier`. If the session is lost first, `callback` is never called. */
  sendBarrier(callback: () => void): void {
    this.#session.withLink((link, now) => link.sendBarrier(callback, now));
  }

  override startRun(runId: string): Promise<void> {
    const stored = super.startRun(runId);
    this.#trackOwnRun(runId, stored);
    return stored;
  }

  /** Cancels a run for every device. `playedMs` reports to the agent how much of its audio was played. */
  cancel(runId: string, { playedMs }: { playedMs?: number } = {}): Promise<void> {
    const played_ms = playedMs === undefined ? undefined : Math.round(playedMs);
    return this.sendRunFrame("RUN_CANCEL", runId, { run_id: runId, played_ms });
  }

  /** Pauses `channel` at the gateway until `resume`, across reconnects. History is never paused. */
  pause(channel: Channel): void {
    this.#paused.add(channel);
    this.#applyPauses();
  }

  resume(channel: Channel): void {
    this.#paused.delete(channel);
    this.#session.withLink((link, now) => link.setPaused(channel, false, now));
  }

  /** Signals that the network may have changed. In a browser the client detects that automatically. */
  wake(): void {
    this.#connection.wake();
  }

  /** For debugging tools: the session's counters. */
  inspect(): LinkStatus {
    return this.#session.link.inspect();
  }

  /** For debugging tools: requests a replay of the range. Duplicates are not delivered. */
  requestReplay(from: number, to: number): void {
    this.#session.withLink((link, now) => link.requestReplay(from, to, now));
  }

  /** Closes permanently. Unacknowledged sends are rejected. Runs continue without this client. */
  close(): void {
    this.closeWithError(new HaipError("CLOSED", "the client was closed"));
  }

  /** @internal */
  closeWithError(reason: HaipError): void {
    this.#connection.disconnect(reason, "never");
  }

  #buildUrl(): string {
    const { url, agent } = this.options;
    const conversation = this.options.conversation ?? this.capabilities?.conversation?.name;
    return buildEndpointUrl(url, "/haip/websocket", { conversation, agent, history: this.#history });
  }

  #createSession(): TimedLink {
    const host: Omit<LinkHost, "getTimestamp"> = {
      transmit: (encodedFrame) => this.#connection.transmit(encodedFrame),
      onHandshake: () => this.#connection.markEstablished(),
      deliver: (frame) => this.#deliverFrame(frame),
      reportError: (error) => this.#emitter.emit("error", error),
      onFailure: (error) => this.#handleSessionFailure(error),
    };
    return new TimedLink(newId(), host, [...EXTENSIONS, ...this.extraExtensions]);
  }

  /** A paused channel would block the end of history, so its channels are paused only after it has arrived. */
  #applyPauses(): void {
    for (const channel of this.#paused) {
      const mayCarryHistory =
        this.#remainingHistoryFrames !== 0 && (channel !== "AUDIO_OUT" || this.#history === "all");
      if (!mayCarryHistory) this.#session.withLink((link, now) => link.setPaused(channel, true, now));
    }
  }

  #attachOutbox(): void {
    this.outbox.attach((frame) => this.#session.withLink((link, now) => link.send(frame, now)));
  }

  #deliverFrame(frame: Frame): void {
    if (frame.type === "HAI") {
      this.#handleHello(getCapabilities(frame));
      return;
    }
    if (frame.type === "HISTORY_END") {
      if (this.#remainingHistoryFrames !== 0) this.#completeJoin();
      return;
    }
    // Only `all` includes audio in history; live audio may overtake history that is blocked on credit.
    const history = !!this.#remainingHistoryFrames && (!frame.audio || this.#history === "all");
    const recovery = history ? this.#recovery : undefined;
    recovery?.readHistory(frame);
    const undelivered = this.#deduplicator.filter(frame, !!recovery, this.#paused.size === 0);
    if (undelivered?.type === "TOOL_ASSIGN") {
      const call = this.#toolAssignments.readAssignment(undelivered, this.#session.link.session);
      if (call) this.#dispatchEvent(call);
    } else if (undelivered) this.#reader.read(undelivered, history);
    if (history && this.#remainingHistoryFrames && --this.#remainingHistoryFrames === 0) this.#completeJoin();
  }

  #handleHello(capabilities: Capabilities): void {
    const isReplaced = this.capabilities && this.capabilities.conversation?.id !== capabilities.conversation?.id;
    this.capabilities = capabilities;
    this.#remainingHistoryFrames = capabilities.extensions?.includes("history_end")
      ? Infinity
      : (capabilities.history_frames ?? 0);
    if (isReplaced) this.#emitter.emit("error", createHistoryLostError());
    if (this.#remainingHistoryFrames === 0) this.#completeJoin();
  }

  #completeJoin(): void {
    this.#remainingHistoryFrames = 0;
    this.#applyPauses();
    const recovery = this.#recovery;
    if (recovery) {
      recovery.apply(this.outbox, this.unfinished);
      for (const run of this.#runs.values()) {
        if (recovery.hasRun(run.runId, this.outbox)) continue;
        this.#runs.delete(run.runId);
        run.fail(createHistoryLostError());
      }
      this.#recovery = undefined;
      this.#attachOutbox();
    }
    const rejoined = this.#hasJoined;
    this.#hasJoined = true;
    this.#ready.resolve();
    this.#emitter.emit("joined", { rejoined });
  }

  #dispatchEvent(event: ConversationEvent): void {
    const { type, runId } = event;
    if (type === "run-start" && runId && !this.#runs.has(runId)) this.#trackRun(runId);
    this.#runs.get(runId)?.add(event);
    if (type === "run-end") this.#runs.delete(runId);
    this.#emitter.emit("event", event);
  }

  #trackRun(runId: string): RunRecord {
    this.#updateRejoinAnchor();
    const run = new RunRecord(runId, () => this.cancel(runId));
    this.#runs.set(runId, run);
    this.#emitter.emit("answer", run);
    return run;
  }

  /** A run whose prompt was rejected would otherwise stay open indefinitely, and count against the run limit. */
  #trackOwnRun(runId: string, stored: Promise<void>, startRejectionCodes = START_REJECTION_CODES): RunRecord {
    const run = this.#trackRun(runId);
    stored.catch((cause: unknown) => {
      const error = cause as HaipError;
      if (!this.#runs.delete(runId)) return;
      run.fail(error);
      if (!startRejectionCodes.includes(error.code)) void run.cancel();
    });
    return run;
  }

  #updateRejoinAnchor(): void {
    if (this.outbox.pending.size + this.unfinished.size + this.#runs.size === 0)
      this.#rejoinAfter = this.#deduplicator.anchor;
  }

  #handleDisconnect(reason: HaipError): void {
    this.#session.disconnect();
    // If no data frame can be discarded, the next socket would fail in the same way.
    if (reason.code === "TOO_LARGE" && !this.#session.link.markLargestOversized())
      this.#connection.disconnect(reason, "never");
    if (isLostSession(reason)) this.#replaceSession();
  }

  #handleSessionFailure(error: HaipError): void {
    const isResumeRejected = this.state.status !== "online" && this.#remainingHistoryFrames !== undefined;
    this.#connection.disconnect(error, isLostSession(error) ? "keep-backoff" : "never");
    // The gateway is reachable, so skip the backoff that accumulated during the outage.
    if (isResumeRejected) this.#connection.wake();
  }

  #replaceSession(): void {
    const isJoinRejected = this.#remainingHistoryFrames === undefined;
    const isTrimmed = isJoinRejected && !!this.#history?.startsWith("after:");
    this.#updateRejoinAnchor();
    if (isTrimmed) {
      this.#history = "compact";
      this.#rejoinAfter = this.#deduplicator.anchor = undefined;
    } else if (this.#rejoinAfter) this.#history = `after:${this.#rejoinAfter}`;
    else if (!isJoinRejected && !this.#history?.startsWith("after:")) this.#history = "compact";
    this.#remainingHistoryFrames = undefined;
    this.#recovery = new Recovery();
    this.outbox.detach();
    this.#session = this.#createSession();
    this.#applyPauses();
    if (isTrimmed) this.#emitter.emit("error", createHistoryLostError());
  }

  #handleClose(reason: HaipError): void {
    this.#ready.reject(reason);
    for (const run of this.#runs.values()) {
      if (reason.code === "SUBJECT_CHANGED") run.discardEvents();
      run.fail(reason);
    }
    this.#runs.clear();
    this.outbox.close(reason);
    this.unfinished.clear();
  }
}

function isLostSession({ code }: HaipError): boolean {
  return code === "RESUME_FAILED" || code === "REPLAY_TOO_OLD";
}

function createHistoryLostError(): HaipError {
  return new HaipError("HISTORY_LOST", "the gateway no longer stores some of the frames that this client missed");
}
