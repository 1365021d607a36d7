import { APICallError, type UIMessage, type UIMessageChunk } from "ai";
import { createFinishChunks } from "./chunks.js";
import { getTextLength, listToolParts } from "./messages.js";
import { convertToChunks, suppressToolCallback } from "./replay.js";
import type { TurnView } from "./turn-view.js";

export type ChunkGenerator = AsyncGenerator<UIMessageChunk, void>;

/**
 * Yields the answer's chunks until its run ends. The AI SDK provides a tool's output only between streams, so this
 * also stops when a worker waits for one. `onCaughtUp` is called when no chunk of `view` remains to be yielded.
 */
export async function* streamAnswer(view: TurnView, onCaughtUp: () => void): ChunkGenerator {
  for await (const chunk of followChunks(view, onCaughtUp)) yield prepareChunk(view, chunk);
}

/** Like `streamAnswer`, for a worker's run that `message` has the first part of. */
export async function* continueAnswer(view: TurnView, message: UIMessage, onCaughtUp: () => void): ChunkGenerator {
  const callIds = new Set(listToolParts(message).map(({ toolCallId }) => toolCallId));
  for (const { toolCallId } of listToolParts(view.initialMessage)) callIds.delete(toolCallId);
  let skippedLength = getTextLength(message) - getTextLength(view.initialMessage);
  let hasOpenStep = message.parts.at(-1)?.type === "step-start";
  const openTextIds = new Set<string>();
  for await (let chunk of followChunks(view, onCaughtUp)) {
    if (chunk.type === "text-delta") {
      const { id, delta } = chunk;
      chunk = { ...chunk, delta: delta.slice(Math.max(skippedLength, 0)) };
      skippedLength -= delta.length;
      if (!chunk.delta) continue;
      if (!openTextIds.has(id)) yield { type: "text-start", id };
      openTextIds.add(id);
    } else if (chunk.type === "text-start" || (chunk.type === "text-end" && !openTextIds.delete(chunk.id))) continue;
    else if (chunk.type === "tool-input-available" && callIds.delete(chunk.toolCallId)) continue;
    else if (chunk.type === "start-step") {
      if (skippedLength > 0 || callIds.size > 0) continue;
      if (hasOpenStep) {
        hasOpenStep = false;
        continue;
      }
    }
    yield prepareChunk(view, chunk);
  }
}

/** Like `streamAnswer`, for a resumed chat, which discards its version of the message at the first `start`. */
export async function* replayAnswer(
  view: TurnView,
  getMessageId: () => string,
  onCaughtUp: () => void,
): ChunkGenerator {
  while (view.isIdPending) await view.waitForUpdate();
  const isEmpty = view.chunks.every(({ type }) => type === "abort" || type === "error");
  const messageId = getMessageId();
  if (!isEmpty) yield { type: "start", messageId };
  if (!isEmpty && view.initialMessage) yield* convertToChunks(structuredClone(view.initialMessage));
  for await (const chunk of streamAnswer(view, onCaughtUp))
    yield chunk.type === "start" ? { ...chunk, messageId } : chunk;
}

async function* followChunks(view: TurnView, onCaughtUp: () => void): ChunkGenerator {
  const openTextIds = new Set<string>();
  view.update();
  for (let index = 0; ;) {
    const chunk = view.chunks[index];
    if (chunk) {
      index++;
      if (chunk.type === "text-start") openTextIds.add(chunk.id);
      if (chunk.type === "text-end") openTextIds.delete(chunk.id);
      yield chunk;
    } else if (view.isWaiting) break;
    else {
      const isEnded = view.turn.isEnded;
      await view.waitForUpdate();
      if (isEnded && index === view.chunks.length) break;
    }
  }
  onCaughtUp();
  if (!view.isWaiting) return;
  for (const id of openTextIds) yield { type: "text-end", id };
  yield* createFinishChunks(true);
}

/** Returns a copy, because the SDK and the app may mutate a chunk. */
function prepareChunk(view: TurnView, chunk: UIMessageChunk): UIMessageChunk {
  if (chunk.type === "error" && APICallError.isInstance(view.error)) throw view.error;
  if (chunk.type === "text-delta" || chunk.type === "reasoning-delta") return chunk;
  if (chunk.type !== "tool-input-available" || view.claimCall(chunk)) return structuredClone(chunk);
  return suppressToolCallback(structuredClone(chunk));
}

/**
 * If the generator throws, the stream errors: the SDK treats a closed stream as a complete answer.
 * `onClose` may be called more than once.
 */
export function toStream(source: ChunkGenerator, onClose: () => void): ReadableStream<UIMessageChunk> {
  let isCancelled = false;
  return new ReadableStream<UIMessageChunk>(
    {
      async pull(controller) {
        const next = await source.next().catch((error: unknown) => {
          onClose();
          throw error;
        });
        if (isCancelled) return;
        if (next.done) {
          controller.close();
          onClose();
        } else controller.enqueue(next.value);
      },
      cancel() {
        isCancelled = true;
        onClose();
      },
    },
    { highWaterMark: 0 },
  );
}
