import { type BaseEvent, EventType } from "@ag-ui/client";
import { parseJson } from "../chat/request.js";
import type { Turn, TurnEvent } from "../chat/turn.js";
import { getRunError } from "../client/answer.js";
import { HaipError } from "../errors.js";
import { asObject } from "../wire/frame.js";

export interface RunIds {
  threadId: string;
  runId: string;
}

/**
 * Yields a turn's AG-UI events from the entry at `start`. It throws where `HttpAgent` would: for a failure that the
 * agent did not report in an event.
 */
export async function* translateTurn(turn: Turn, ids: RunIds, start = 0): AsyncGenerator<BaseEvent, void> {
  const translator = new Translator(ids);
  let index = start;
  for await (const entry of turn.events(start)) {
    index++;
    yield* translator.translate(entry);
    // AG-UI provides a tool's result only between runs, so the stream ends at a call that a worker waits for.
    if (entry.type === "tool-call" && isAwaitedCall(turn, index - 1)) {
      yield* translator.finish();
      return;
    }
  }
  if (!turn.isNative) yield* translator.finish();
}

/** Whether the entry at `index` is an unanswered call to one of the page's tools, in a run that stays open for it. */
export function isAwaitedCall({ entries, isEnded, request }: Turn, index: number): boolean {
  const call = entries[index];
  if (isEnded || call?.type !== "tool-call" || call.isMirror) return false;
  const tools = request?.body.tools;
  const isPageTool = Array.isArray(tools) && tools.some((tool) => asObject(tool)?.name === call.tool);
  // Any other entry with this id is its result, or the `EVENT` with which the model agent announces that it finishes.
  return isPageTool && !entries.some((entry) => entry !== call && "callId" in entry && entry.callId === call.callId);
}

export function getResultMessageId(callId: string): string {
  return `${callId}-result`;
}

export function isTerminal(type: EventType | undefined): boolean {
  return type === EventType.RUN_FINISHED || type === EventType.RUN_ERROR;
}

export function createAbortEvent(): BaseEvent {
  return { type: EventType.RUN_ERROR, message: "the run was cancelled", code: "abort" };
}

/** Passes native events through, and builds the events of a run that has only text and tool frames. */
class Translator {
  #state: "idle" | "open" | "ended" = "idle";
  #httpError: Error | undefined;
  #lastMessageId: string | undefined;
  readonly #openMessageIds = new Set<string>();

  constructor(private readonly ids: RunIds) {}

  translate(entry: TurnEvent): BaseEvent[] {
    if (entry.type === "native") {
      const event = structuredClone(entry.native) as BaseEvent;
      this.#state = isTerminal(event.type) ? "ended" : "open";
      return [event];
    }
    if (this.#state === "ended") return [];
    if (entry.type === "stream-event" && entry.httpStatus !== undefined)
      this.#httpError = createHttpError(entry.httpStatus, entry.data ?? "");
    if (entry.type === "run-end" && entry.status === "ERROR") throw this.#httpError ?? getRunError(entry);
    if (entry.type === "run-end" && entry.status === "CANCELLED") {
      this.#state = "ended";
      return [createAbortEvent()];
    }
    const events = this.#translateFrame(entry);
    return events.length ? [...this.#start(), ...events] : [];
  }

  finish(): BaseEvent[] {
    if (this.#state === "ended") return [];
    const ends = [...this.#openMessageIds].map((messageId) => ({ type: EventType.TEXT_MESSAGE_END, messageId }));
    return [...this.#start(), ...ends, { type: EventType.RUN_FINISHED, ...this.ids }];
  }

  #start(): BaseEvent[] {
    if (this.#state !== "idle") return [];
    this.#state = "open";
    return [{ type: EventType.RUN_STARTED, ...this.ids }];
  }

  #translateFrame(entry: Exclude<TurnEvent, { type: "native" }>): BaseEvent[] {
    switch (entry.type) {
      case "text": {
        const { messageId, role, text: delta } = entry;
        if (role === "other") return [];
        const content = { type: EventType.TEXT_MESSAGE_CONTENT, messageId, delta };
        if (this.#openMessageIds.has(messageId)) return [content];
        this.#openMessageIds.add(messageId);
        this.#lastMessageId = role === "assistant" ? messageId : undefined;
        return [{ type: EventType.TEXT_MESSAGE_START, messageId, role }, content];
      }
      case "message-end": {
        const { messageId } = entry;
        return this.#openMessageIds.delete(messageId) ? [{ type: EventType.TEXT_MESSAGE_END, messageId }] : [];
      }
      case "tool-call": {
        const { callId: toolCallId, tool: toolCallName, params } = entry;
        if (entry.isMirror || entry.sender.role === "user") return [];
        const parentMessageId = (this.#lastMessageId ??= toolCallId);
        return [
          { type: EventType.TOOL_CALL_START, toolCallId, toolCallName, parentMessageId },
          { type: EventType.TOOL_CALL_ARGS, toolCallId, delta: JSON.stringify(params) },
          { type: EventType.TOOL_CALL_END, toolCallId },
        ];
      }
      case "tool-done":
      case "tool-cancel": {
        const { callId: toolCallId } = entry;
        const result = entry.type === "tool-done" ? entry.result : (entry.reason ?? "the call was cancelled");
        const content = typeof result === "string" ? result : JSON.stringify(result ?? null);
        this.#lastMessageId = undefined;
        return [{ type: EventType.TOOL_CALL_RESULT, messageId: getResultMessageId(toolCallId), toolCallId, content }];
      }
      default:
        return [];
    }
  }
}

/** Has the members of `HttpAgent`'s error for the same response. */
function createHttpError(status: number, body: string): Error {
  const payload = parseJson(body) ?? body;
  const text = typeof payload === "string" ? payload : JSON.stringify(payload);
  return Object.assign(new HaipError("AGENT_FAILED", `HTTP ${status}: ${text}`), { status, payload });
}
