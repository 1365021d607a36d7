import { Client, type ClientOptions } from "../client/client.js";
import type { ImportedMessage } from "../client/request-frames.js";
import { Emitter } from "../emitter.js";
import { HaipError } from "../errors.js";
import { ignoreError } from "../promises.js";
import type { ConversationEvent, EventOf, RunStatus } from "../session/events.js";
import { newId } from "../wire/id.js";
import { type ChatProtocol, RequestCodec, type RequestContent } from "./request.js";
import { type Turn, TurnRecord } from "./turn.js";

export interface OutgoingRequest extends RequestContent {
  /** The text of the list's last message, if that is a prompt. Undefined for a continuation. */
  prompt?: string | undefined;
  supersedes?: Turn | undefined;
  /** For readers of the plain view. They are dropped if another subject has written to the conversation. */
  imports?: readonly ImportedMessage[] | undefined;
  /** The imports for a conversation that turns out to have expired: every message but the prompt. */
  listAllImports?: (() => readonly ImportedMessage[]) | undefined;
}

export interface ChatLogEvents {
  /** `turns` has changed, or a turn has a new entry or has ended. */
  change: undefined;
  /** This session must run a call of a turn that it did not send, or one that was first assigned elsewhere. */
  takeover: { turn: Turn; call: EventOf<"tool-call"> };
}

/** A conversation as a list of turns, including this client's own, which the gateway does not echo. */
export class ChatLog {
  readonly client: Client;
  readonly #emitter = new Emitter<ChatLogEvents>();
  readonly #codec: RequestCodec;
  /** In stored order. It contains superseded turns until the gateway has accepted the turn that supersedes them. */
  #records: TurnRecord[] = [];
  #turns: TurnRecord[] | undefined;
  /** `#records`, and superseded turns that have not ended. */
  readonly #recordsById = new Map<string, TurnRecord>();
  /** By run id: sends an own turn again without a base. */
  readonly #retries = new Map<string, (supersedes: string | undefined) => void>();
  #conversationId: string | undefined;
  #hasOtherWriter = false;

  constructor(
    options: ClientOptions,
    private readonly protocol: ChatProtocol,
  ) {
    this.#codec = new RequestCodec(protocol);
    this.client = new Client(options, ["chat"]);
    this.client.on("event", (event) => this.#handleEvent(event));
    this.client.on("answer", ({ runId, ending }) => {
      ending.catch((error: unknown) => this.#handleRunFailure(runId, error as HaipError));
    });
    this.client.on("joined", () => this.#checkConversation());
    this.client.on("state", ({ status, reason }) => status === "closed" && this.#handleClose(reason));
  }

  /** In stored order, without superseded turns. It is a new array whenever a turn is added, removed or moved. */
  get turns(): readonly Turn[] {
    return this.#getTurns();
  }

  /** The token's `sub`. Defined after `client.ready`. */
  get subject(): string | undefined {
    return this.client.subject;
  }

  /** Returns a function that removes the listener. */
  on<Name extends keyof ChatLogEvents>(name: Name, listener: (value: ChatLogEvents[Name]) => void): () => void {
    return this.#emitter.on(name, listener);
  }

  /** Call after `client.ready`. A turn that is rejected leaves `turns`, and its `events()` throws. */
  send(request: OutgoingRequest): Turn {
    if (!this.client.capabilities?.extensions?.includes("chat"))
      throw new HaipError("UNSUPPORTED_TYPE", "the gateway does not have the `chat` extension; upgrade it");
    const turns = this.#getTurns();
    const index = turns.findIndex((turn) => turn === request.supersedes);
    const previous = turns.findLast((turn, turnIndex) => (index < 0 || turnIndex < index) && turn.request);
    const base = previous?.request?.isResolvable ? previous : undefined;
    const json = this.#codec.encode(request, base?.request);
    const record = this.#createRecord(newId(), true);
    Object.assign(record, { subject: this.client.subject, isOwn: true, baseId: base?.id });
    record.supersedes = request.supersedes?.id;
    record.request = this.#codec.decode(json, base?.request);
    const { prompt, listAllImports } = request;
    const conversationId = this.#conversationId;
    const stored = record.request;
    if (base && stored) {
      this.#retries.set(record.id, (supersedes) => {
        // The page may have mutated its messages since, so the list is rebuilt from the log.
        const fullJson = this.#codec.encodeWithoutBase(stored);
        this.#removeRecord(record);
        Object.assign(record, { id: newId(), baseId: undefined, supersedes });
        record.request = this.#codec.decode(fullJson, undefined);
        const imports = conversationId === this.#conversationId ? request.imports : listAllImports?.();
        this.#sendRecord(record, fullJson, { prompt, imports });
      });
    }
    this.#sendRecord(record, json, request);
    return record;
  }

  /** Sends a tool's result to the agent, and records it in `turn`. */
  finishTool(turn: Turn, callId: string, result: unknown, status: RunStatus = "OK"): Promise<void> {
    const runId = turn.id;
    const sender = { role: "user", subject: this.client.subject } as const;
    this.#recordsById.get(runId)?.add({ type: "tool-done", callId, status, result, runId, history: false, sender });
    this.#emitter.emit("change", undefined);
    return this.client.finishTool({ callId, runId }, result, status);
  }

  #sendRecord(
    record: TurnRecord,
    json: string,
    { prompt, imports }: Pick<OutgoingRequest, "prompt" | "imports">,
  ): void {
    const { id: runId, baseId: base, supersedes } = record;
    record.isPositioned = false;
    this.#records.push(record);
    this.#recordsById.set(runId, record);
    const markPositioned = () => record.id === runId && (record.isPositioned = true);
    this.client.sendBarrier(markPositioned);
    const allowedImports = this.#hasOtherWriter ? [] : (imports ?? []);
    const { stored } = this.client.sendRequest({ runId, base, supersedes, imports: allowedImports, prompt, json });
    record.stored = stored;
    stored.then(() => markPositioned() && this.#discardSuperseded(record), ignoreError);
    this.#invalidateTurns();
  }

  #handleEvent(event: ConversationEvent): void {
    this.#checkConversation();
    const { sender } = event;
    if (sender.role === "user" && event.type === "message-start" && sender.subject !== this.client.subject)
      this.#hasOtherWriter = true;
    const id = event.runId ?? ("messageId" in event ? event.messageId : undefined);
    const record = id === undefined ? undefined : (this.#recordsById.get(id) ?? this.#startRecord(id, event));
    if (!record || (event.type === "run-end" && this.#retryAfterAgentError(record, event))) return;
    const { isIncomplete } = record;
    if (event.type === "request") {
      // Only the first request of the run's own subject counts, as at the gateway.
      if (!record.isIncomplete || sender.subject !== record.subject) return;
      record.setRequest(this.#codec.decode(event.json, this.#recordsById.get(record.baseId ?? "")?.request));
    } else if (event.type !== "tool-call" || !event.isTakeover) record.add(event);
    if (record.isEnded && !event.runId) record.isIncomplete = false;
    if (event.type === "run-end" && record.isDiscarded) this.#recordsById.delete(record.id);
    if (record.isIncomplete !== isIncomplete) this.#turns = undefined;
    this.#emitter.emit("change", undefined);
    if (event.type === "tool-call" && !event.history && (event.isTakeover || !record.isOwn))
      this.#emitter.emit("takeover", { turn: record, call: event });
  }

  /** A message can also start a run's record, because the run's start may have been trimmed. */
  #startRecord(id: string, event: ConversationEvent): TurnRecord | undefined {
    if (event.type !== "run-start" && (event.type !== "message-start" || event.role === "other")) return undefined;
    const record = this.#createRecord(id, event.runId !== undefined);
    const chat = event.type === "run-start" ? event.chat : undefined;
    Object.assign(record, { subject: event.sender.subject, baseId: chat?.base, supersedes: chat?.supersedes });
    record.isIncomplete = !!chat || (event.runId === undefined && event.sender.role === "user");
    this.#records.splice(this.#records.findLastIndex(({ isPositioned }) => isPositioned) + 1, 0, record);
    this.#recordsById.set(id, record);
    this.#discardSuperseded(record);
    this.#turns = undefined;
    return record;
  }

  #createRecord(id: string, isRun: boolean): TurnRecord {
    const cancelRun = (runId: string) => this.client.cancel(runId).catch(ignoreError);
    return new TurnRecord(id, this.protocol, isRun ? cancelRun : undefined);
  }

  #retryAfterAgentError(record: TurnRecord, { error }: EventOf<"run-end">): boolean {
    const retry = this.#takeRetry(record, error);
    if (!retry) return false;
    this.#discardSuperseded(record);
    retry(record.id);
    return true;
  }

  #handleRunFailure(runId: string, error: HaipError): void {
    const record = this.#recordsById.get(runId);
    if (!record) return;
    const retry = this.#takeRetry(record, error);
    if (retry) {
      retry(record.supersedes);
      return;
    }
    if (record.isOwn && record.entries.length === 0) this.#removeRecord(record);
    record.fail(error);
    this.#invalidateTurns();
  }

  #takeRetry(record: TurnRecord, error: HaipError | undefined): ((supersedes: string | undefined) => void) | undefined {
    const retry = this.#retries.get(record.id);
    this.#retries.delete(record.id);
    return error?.code === "BASE_UNAVAILABLE" && !record.isCancelled ? retry : undefined;
  }

  #removeRecord(record: TurnRecord): void {
    this.#records = this.#records.filter((other) => other !== record);
    this.#recordsById.delete(record.id);
  }

  #discardSuperseded(record: TurnRecord): void {
    if (record.supersedes === undefined) return;
    const start = this.#records.findLastIndex(({ id }) => id === record.supersedes);
    const end = this.#records.lastIndexOf(record);
    if (start >= 0 && start < end) this.#discardRecords(this.#records.splice(start, end - start));
  }

  /** An open turn's readers still need the terminal event, which the gateway sends. */
  #discardRecords(records: TurnRecord[]): void {
    for (const record of records) {
      record.isDiscarded = true;
      if (record.isEnded) this.#recordsById.delete(record.id);
    }
  }

  /** A conversation that expired or was deleted while this client was offline is replaced by an empty one. */
  #checkConversation(): void {
    const id = this.client.capabilities?.conversation?.id;
    if (id === this.#conversationId) return;
    const isReplaced = this.#conversationId !== undefined;
    this.#conversationId = id;
    if (!isReplaced) return;
    this.#hasOtherWriter = false;
    this.#discardRecords(this.#records.filter(({ isPositioned }) => isPositioned));
    this.#records = this.#records.filter(({ isDiscarded }) => !isDiscarded);
    this.#invalidateTurns();
  }

  #handleClose(reason: HaipError): void {
    for (const record of this.#recordsById.values()) {
      if (reason.code === "SUBJECT_CHANGED") record.entries = [];
      record.fail(reason);
    }
    if (reason.code === "SUBJECT_CHANGED") this.#records = [];
    this.#recordsById.clear();
    this.#retries.clear();
    this.#invalidateTurns();
  }

  #getTurns(): TurnRecord[] {
    if (this.#turns) return this.#turns;
    const turns: TurnRecord[] = [];
    for (const record of this.#records) {
      const isPending = record.supersedes !== undefined && this.#recordsById.has(record.supersedes);
      const index = isPending ? turns.findLastIndex(({ id }) => id === record.supersedes) : -1;
      if (index >= 0) turns.length = index;
      if (!record.isIncomplete) turns.push(record);
    }
    return (this.#turns = turns);
  }

  #invalidateTurns(): void {
    this.#turns = undefined;
    this.#emitter.emit("change", undefined);
  }
}
