import type { Assignee, ConversationEvent, EventOf } from "../session/events.js";
import { type Frame, asString } from "../wire/frame.js";

/** The number of pending calls that the gateway tracks. */
const MAX_PENDING_CALLS = 256;

/** Decides which tool calls this client runs: those of the agent that the gateway assigns to its session, once each. */
export class ToolAssignments {
  /** By call id, from a `TOOL_ASSIGN` until its `TOOL_CALL`. */
  readonly #assignees = new Map<string, Assignee>();
  /** The unanswered calls that this client has not run. */
  readonly #pendingCalls = new Map<string, EventOf<"tool-call">>();

  /** Reads a `TOOL_ASSIGN`. For a takeover by `session`, returns the call to run. */
  readAssignment({ payload }: Frame, session: string): EventOf<"tool-call"> | undefined {
    const callId = asString(payload.call_id) ?? "";
    const isAssignee = payload.session === session;
    if (payload.is_takeover !== true) {
      setBounded(this.#assignees, callId, isAssignee ? "self" : payload.session ? "other" : "none");
      return undefined;
    }
    const call = isAssignee ? this.#pendingCalls.get(callId) : undefined;
    if (call) this.#pendingCalls.delete(callId);
    return call && { ...call, history: false, isTakeover: true, assignee: "self" };
  }

  /** Returns `event`, marked as history if it is a call that this client must not run. */
  filter(event: ConversationEvent): ConversationEvent {
    if (event.type === "tool-done" || event.type === "tool-cancel") this.#pendingCalls.delete(event.callId);
    if (event.type !== "tool-call") return event;
    if (event.sender.role === "user") return { ...event, history: true };
    const assignee = this.#assignees.get(event.callId);
    this.#assignees.delete(event.callId);
    if (!event.history && (assignee ?? "self") === "self") return { ...event, assignee };
    setBounded(this.#pendingCalls, event.callId, event);
    return { ...event, assignee, history: true };
  }

  /** A call that this client has answered is not run, even if a takeover is already in flight. */
  recordSent({ type, payload }: Pick<Frame, "type" | "payload">): void {
    if (type === "TOOL_DONE" || type === "TOOL_CANCEL") this.#pendingCalls.delete(asString(payload.call_id) ?? "");
  }
}

function setBounded<Value>(map: Map<string, Value>, key: string, value: Value): void {
  map.set(key, value);
  if (map.size > MAX_PENDING_CALLS) map.delete(map.keys().next().value ?? "");
}
