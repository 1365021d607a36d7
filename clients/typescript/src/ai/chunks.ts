import type { UIMessageChunk } from "ai";
import type { EventContent, RunStatus } from "../session/events.js";

/** Translates the text and tool frames of one run into chunks, in the order that the AI SDK requires. */
export class ChunkTranslator {
  /** The unanswered calls that the app runs. */
  readonly pendingClientCallIds = new Set<string>();
  /** The unanswered calls that the agent runs. The SDK throws on an output for an unknown call. */
  readonly #pendingAgentCallIds = new Set<string>();
  readonly #openTextIds = new Set<string>();
  #hasStarted = false;
  #needsStep = true;

  constructor(private readonly messageId: string) {}

  /** `isClientCall` applies only to a tool call: if false, the call must not reach `onToolCall`. */
  translate(event: EventContent, isClientCall: boolean): UIMessageChunk[] {
    switch (event.type) {
      case "text": {
        if (event.role !== "assistant") return [];
        const id = event.messageId;
        const chunks = this.#startStep();
        if (!this.#openTextIds.has(id)) chunks.push({ type: "text-start", id });
        this.#openTextIds.add(id);
        return [...chunks, { type: "text-delta", id, delta: event.text }];
      }
      case "message-end":
        return this.#openTextIds.delete(event.messageId) ? [{ type: "text-end", id: event.messageId }] : [];
      case "tool-call": {
        const { callId: toolCallId, tool: toolName, params: input } = event;
        const call = { type: "tool-input-available", toolCallId, toolName, input } as const;
        (isClientCall ? this.pendingClientCallIds : this.#pendingAgentCallIds).add(toolCallId);
        const chunks = this.#startStep();
        return isClientCall
          ? [...chunks, ...this.#closeTexts(), call]
          : [...chunks, { ...call, providerExecuted: true }];
      }
      case "tool-done":
        return this.#translateToolOutput(event.callId, event.status, event.result);
      case "tool-cancel":
        return this.#translateToolOutput(event.callId, "CANCELLED", event.reason);
      case "run-end": {
        // A new step keeps `sendAutomaticallyWhen` from sending the previous step's outputs again.
        const chunks = this.#hasStarted || event.status === "OK" ? [...this.#startStep(), ...this.#closeTexts()] : [];
        return event.status === "OK" ? [...chunks, ...createFinishChunks(this.pendingClientCallIds.size > 0)] : chunks;
      }
      default:
        return [];
    }
  }

  #startStep(): UIMessageChunk[] {
    if (!this.#needsStep) return [];
    const chunks: UIMessageChunk[] = this.#hasStarted ? [...this.#closeTexts(), { type: "finish-step" }] : [];
    this.#hasStarted = true;
    this.#needsStep = false;
    // `start` comes last because it makes the SDK publish the message, and `start-step` does not.
    return [...chunks, { type: "start-step" }, { type: "start", messageId: this.messageId }];
  }

  #translateToolOutput(toolCallId: string, status: RunStatus, output: unknown): UIMessageChunk[] {
    if (this.pendingClientCallIds.delete(toolCallId)) this.#needsStep = this.pendingClientCallIds.size === 0;
    else if (!this.#pendingAgentCallIds.delete(toolCallId)) return [];
    if (status === "OK") return [{ type: "tool-output-available", toolCallId, output }];
    const errorText = typeof output === "string" ? output : `the tool call ended as ${status}`;
    return [{ type: "tool-output-error", toolCallId, errorText }];
  }

  #closeTexts(): UIMessageChunk[] {
    const ids = [...this.#openTextIds];
    this.#openTextIds.clear();
    return ids.map((id) => ({ type: "text-end", id }));
  }
}

export function createFinishChunks(awaitsToolOutput: boolean): UIMessageChunk[] {
  return [{ type: "finish-step" }, { type: "finish", finishReason: awaitsToolOutput ? "tool-calls" : "stop" }];
}
