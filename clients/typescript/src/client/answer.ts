import { HaipError } from "../errors.js";
import { type Deferred, createDeferred } from "../promises.js";
import type { ConversationEvent, EventOf } from "../session/events.js";

/** One run. Iterating yields the agent's text from the start, and throws if the run fails. */
export interface Answer extends AsyncIterable<string> {
  readonly runId: string;
  readonly ended: boolean;
  /** The run's terminal event, with any status. Rejects if the prompt is rejected or the client closes first. */
  readonly ending: Promise<EventOf<"run-end">>;
  /** All events of the run except audio. */
  events(): AsyncGenerator<ConversationEvent, void>;
  /** The complete text, once the run has ended. */
  text(): Promise<string>;
  /** Cancels the run for every device. Breaking out of a loop does not. */
  cancel(): Promise<void>;
}

export class RunRecord implements Answer {
  ended = false;
  #events: ConversationEvent[] = [];
  #ending = createDeferred<EventOf<"run-end">>();
  #changed: Deferred<void> | undefined;
  readonly ending = this.#ending.promise;

  constructor(
    readonly runId: string,
    readonly cancel: () => Promise<void>,
  ) {}

  add(event: ConversationEvent): void {
    if (event.type === "audio") return;
    this.#events.push(event);
    if (event.type === "run-end") {
      this.ended = true;
      this.#ending.resolve(event);
    }
    this.#wakeReaders();
  }

  fail(error: HaipError): void {
    this.ended = true;
    this.#ending.reject(error);
    this.#wakeReaders();
  }

  discardEvents(): void {
    this.#events = [];
  }

  async *events(): AsyncGenerator<ConversationEvent, void> {
    for (let index = 0; ;) {
      const event = this.#events[index];
      if (event) {
        index++;
        yield event;
      } else if (this.ended) break;
      else await (this.#changed ??= createDeferred()).promise;
    }
    await this.ending;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<string, void> {
    for await (const event of this.events()) {
      if (event.type === "text" && event.role === "assistant") yield event.text;
      if (event.type === "run-end" && event.status === "ERROR") throw getRunError(event);
    }
  }

  async text(): Promise<string> {
    let fullText = "";
    for await (const text of this) fullText += text;
    return fullText;
  }

  #wakeReaders(): void {
    this.#changed?.resolve();
    this.#changed = undefined;
  }
}

export function getRunError({ error, summary }: Pick<EventOf<"run-end">, "error" | "summary">): HaipError {
  return error ?? new HaipError("AGENT_FAILED", summary ?? "the run failed");
}
