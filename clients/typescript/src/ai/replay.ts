import { type UIMessage, type UIMessageChunk, getToolName, isToolUIPart } from "ai";
import type { ToolPart } from "./messages.js";

export type ToolCallChunk = UIMessageChunk & { type: "tool-input-available" };

/**
 * Returns a chunk that shows the call and does not reach `onToolCall`.
 *
 * The AI SDK skips `onToolCall` only if `providerExecuted` is true, but it also copies that member to the message,
 * where it stops `sendAutomaticallyWhen` and changes the model's prompt. It reads the member once for the message and
 * then again for the callback, so only the later read returns true.
 */
export function suppressToolCallback(chunk: ToolCallChunk): ToolCallChunk {
  if (chunk.providerExecuted) return chunk;
  let readCount = 0;
  const get = () => (readCount++ === 0 ? chunk.providerExecuted : true);
  return Object.defineProperty({ ...chunk }, "providerExecuted", { get, enumerable: true });
}

/** The chunks that rebuild the parts and metadata of `message`, without calling `onToolCall`. */
export function* convertToChunks(message: UIMessage): Generator<UIMessageChunk, void> {
  if (message.metadata != null) yield { type: "message-metadata", messageMetadata: message.metadata };
  for (const [index, part] of message.parts.entries()) {
    if (isToolUIPart(part)) yield* convertToolPart(part);
    else if (part.type === "step-start") yield { type: "start-step" };
    else if (part.type === "text" || part.type === "reasoning") {
      const { type, text, state, ...members } = part;
      const id = (type === "reasoning" ? part.id : undefined) ?? `replayed-${index}`;
      yield { ...members, type: `${type}-start`, id };
      yield { type: `${type}-delta`, id, delta: text };
      if (state !== "streaming") yield { ...members, type: `${type}-end`, id };
    }
    // Every other part has the same members as its chunk.
    else yield { ...part };
  }
}

function* convertToolPart(part: ToolPart): Generator<UIMessageChunk, void> {
  const { toolCallId, input, approval } = part;
  const call = {
    toolCallId,
    toolName: getToolName(part),
    dynamic: part.type === "dynamic-tool",
    title: part.title,
    toolMetadata: part.toolMetadata,
    providerExecuted: part.providerExecuted,
    providerMetadata: part.callProviderMetadata,
  };
  if (part.state === "input-streaming") {
    yield { ...call, type: "tool-input-start", inputEncoding: part.inputEncoding };
    yield { type: "tool-input-delta", toolCallId, inputTextDelta: part.rawInput ?? "" };
    return;
  }
  yield suppressToolCallback({ ...call, type: "tool-input-available", input });
  if (approval) {
    const { id: approvalId, descriptor: approvalDescriptor, requestReason, approved, reason, ...members } = approval;
    yield {
      ...members,
      type: "tool-approval-request",
      toolCallId,
      approvalId,
      approvalDescriptor,
      reason: requestReason,
    };
    if (approved !== undefined) yield { type: "tool-approval-response", approvalId, approved, reason };
  }
  if (part.state === "output-denied") yield { type: "tool-output-denied", toolCallId };
  if (part.state !== "output-available" && part.state !== "output-error") return;
  const result = { toolCallId, providerMetadata: part.resultProviderMetadata };
  if (part.state === "output-error") yield { ...result, type: "tool-output-error", errorText: part.errorText };
  else yield { ...result, type: "tool-output-available", output: part.output, preliminary: part.preliminary };
}
