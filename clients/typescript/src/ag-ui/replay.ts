import {
  type AbstractAgent,
  type AgentSubscriber,
  type BaseEvent,
  CompatibilityBoundary,
  EventType,
  type Message,
  type RunAgentInput,
  enforceEvents,
  transformChunks,
  verifyEvents,
} from "@ag-ui/client";
import {
  EMPTY,
  Observable,
  catchError,
  concat,
  defer,
  from,
  ignoreElements,
  of,
  repeat,
  startWith,
  takeUntil,
  takeWhile,
  tap,
  timer,
} from "rxjs";
import type { ChatLog } from "../chat/chat-log.js";
import type { LoggedMessage } from "../chat/plan.js";
import type { ChatMessage } from "../chat/request.js";
import type { Turn } from "../chat/turn.js";
import { HaipError } from "../errors.js";
import { type Payload, asString } from "../wire/frame.js";
import { listLoggedMessages } from "./logged-messages.js";
import { partitionLocalMessages, upsertLiterals } from "./merge.js";
import { isTerminal, translateTurn } from "./translator.js";

const SUCCESSOR_TIMEOUT_MS = 1000;

/** Replays a thread as one AG-UI run for each turn, and follows its open turns. */
export class Replay {
  /** For each `RUN_STARTED` that AG-UI has not applied yet: how it changes the messages. */
  readonly #pendingUpdates: (((messages: readonly Message[]) => readonly Message[]) | undefined)[] = [];
  /** The page's messages that follow the thread's, and that it has not sent. */
  #unsentIds = new Set<string>();

  constructor(
    private readonly input: RunAgentInput,
    private readonly knownIds: ReadonlySet<string>,
    private readonly maxEntries: number,
  ) {}

  /** AG-UI's events can only add messages, so this subscriber removes and replaces them. */
  readonly subscriber: AgentSubscriber = {
    onRunStartedEvent: ({ messages }) => toMutation(this.#pendingUpdates.shift()?.(messages)),
    onRunFinishedEvent: ({ messages }) => this.#moveUnsentToEnd(messages),
    onRunErrorEvent: ({ messages }) => this.#moveUnsentToEnd(messages),
  };

  observeLog(log: ChatLog): Observable<BaseEvent> {
    const runs = this.#generateRuns(log);
    let isDone = false;
    const nextRun = defer(() => {
      const next = runs.next();
      isDone = next.done === true;
      return next.value ?? EMPTY;
    });
    return nextRun.pipe(repeat({ delay: () => (isDone ? EMPTY : Promise.resolve()) }));
  }

  /** Lazy, because turns can be added meanwhile. It starts again if a turn that it has replayed is superseded. */
  *#generateRuns(log: ChatLog): Generator<Observable<BaseEvent>, void> {
    let turns: readonly Turn[] = [];
    let logged = new Map<string, LoggedMessage<ChatMessage>>();
    const replayedIds = new Set<string>();
    for (let index = 0; ; index++) {
      if (log.turns !== turns) {
        if (log.turns[index - 1] !== turns[index - 1]) index = 0;
        turns = log.turns;
        logged = new Map(listLoggedMessages(turns).map((entry) => [entry.message.id, entry]));
      }
      const turn = turns[index];
      if (!turn) return;
      const isFirst = index === 0;
      const isFollowed = !turn.isEnded;
      const owners = logged;
      const previousIds = new Set(isFirst ? [...replayedIds, ...this.knownIds] : []);
      yield this.#replayTurn(log, turn, (messages) => {
        const retained = isFirst ? this.#removeLogged(messages, owners, previousIds) : messages;
        return upsertLiterals(retained, turn, (id) => owners.get(id)?.turn.subject);
      });
      for (const { message } of listLoggedMessages([turn])) replayedIds.add(message.id);
      const last = turn.entries.at(-1);
      const isCancelled = last?.type === "run-end" && last.status === "CANCELLED";
      if (isFollowed && isCancelled) yield waitForSuccessor(log, new Set(turns.slice(0, index + 1)));
    }
  }

  /** A turn with invalid events ends with `RUN_ERROR`, so that it cannot make the rest of the thread unreadable. */
  #replayTurn(
    log: ChatLog,
    turn: Turn,
    update: (messages: readonly Message[]) => readonly Message[],
  ): Observable<BaseEvent> {
    const ids = { threadId: this.input.threadId, runId: asString(turn.request?.body.runId) ?? turn.id };
    let lastType: EventType | undefined;
    const endRun = (message: string, code?: string): Observable<BaseEvent> => {
      if (isTerminal(lastType)) return EMPTY;
      const error = { type: EventType.RUN_ERROR, message, code };
      if (lastType) return of(error);
      this.#pendingUpdates.push(undefined);
      return of({ type: EventType.RUN_STARTED, ...ids }, error);
    };
    const source = { run: () => from(generateTurnEvents(turn, ids)) } as unknown as AbstractAgent;
    const events = new CompatibilityBoundary().run(this.input, source).pipe(
      enforceEvents(undefined, { maxEntries: this.maxEntries }),
      transformChunks(),
      verifyEvents(),
      tap(({ type }) => {
        if (type === EventType.RUN_STARTED) this.#pendingUpdates.push(lastType ? undefined : update);
        lastType = type;
      }),
    );
    const ending = defer(() => endRun("the run's events are incomplete"));
    return concat(events, ending).pipe(
      catchError((error: unknown) => {
        const { state } = log.client;
        if (state.status === "closed") throw state.reason;
        return endRun((error as Error).message, error instanceof HaipError ? error.code : undefined);
      }),
    );
  }

  #removeLogged(
    messages: readonly Message[],
    logged: ReadonlyMap<string, unknown>,
    previousIds: ReadonlySet<string>,
  ): Message[] {
    const { preceding, unsent } = partitionLocalMessages(messages, logged, previousIds);
    this.#unsentIds = new Set(unsent.map(({ id }) => id));
    return [...preceding, ...unsent];
  }

  #moveUnsentToEnd(messages: readonly Message[]): { messages: Message[] } | undefined {
    if (this.#unsentIds.size === 0) return undefined;
    const getRank = ({ id }: Message) => Number(this.#unsentIds.has(id));
    return { messages: messages.toSorted((left, right) => getRank(left) - getRank(right)) };
  }
}

/** An edit cancels the run that it supersedes before its own request is complete. Emits no event. */
function waitForSuccessor(log: ChatLog, replayed: ReadonlySet<Turn>): Observable<never> {
  const changes = new Observable((subscriber) => log.on("change", () => subscriber.next(undefined)));
  return changes.pipe(
    startWith(undefined),
    takeWhile(() => log.turns.every((turn) => replayed.has(turn))),
    takeUntil(timer(SUCCESSOR_TIMEOUT_MS)),
    ignoreElements(),
  );
}

function toMutation(messages: readonly Message[] | undefined): { messages: Message[] } | undefined {
  return messages && { messages: messages as Message[] };
}

/** The run starts with its request's messages and state, without waiting for the agent's first event. */
async function* generateTurnEvents(turn: Turn, ids: { threadId: string; runId: string }): AsyncGenerator<BaseEvent> {
  const first = turn.entries.find((entry) => entry.type === "native");
  const original = first?.native.type === EventType.RUN_STARTED ? first.native : undefined;
  const start: BaseEvent = { ...ids, ...structuredClone(original), type: EventType.RUN_STARTED };
  const { request } = turn;
  if (request) {
    const echoed = (original?.input as Payload | undefined)?.messages;
    const messages = [
      ...request.literals.map(({ message }) => message),
      ...(Array.isArray(echoed) ? (echoed as unknown[]) : []),
    ];
    start.input = structuredClone({ ...request.body, messages });
  }
  yield start;
  if (request?.body.state !== undefined)
    yield { type: EventType.STATE_SNAPSHOT, snapshot: structuredClone(request.body.state) };
  let isOpen = true;
  for await (const event of translateTurn(turn, ids)) {
    if (!isOpen || event.type !== EventType.RUN_STARTED) yield event;
    isOpen = !isTerminal(event.type);
  }
}
