import { type UIMessage, type UIMessageChunk, readUIMessageStream } from "ai";

/**
 * Builds one assistant message from chunks, with the AI SDK's own reducer. That reducer copies the message for each
 * chunk and cannot be paused, so deltas are joined, and each `read` restarts it from the last completed part.
 */
export class MessageReducer {
  /** The message before `#chunks`. */
  #checkpoint: UIMessage;
  #chunks: UIMessageChunk[] = [];
  /** The length of the longest prefix of `#chunks` after which no part is streaming. */
  #checkpointLength = 0;
  #streamingPartCount = 0;
  #hasFailed = false;
  #isStale = false;
  #message: Promise<UIMessage | undefined>;

  /** `initialMessage` is the message that the chunks continue. */
  constructor(initialMessage: UIMessage | undefined) {
    this.#checkpoint = initialMessage ?? { id: "", role: "assistant", parts: [] };
    this.#message = Promise.resolve(initialMessage);
  }

  push(chunk: UIMessageChunk): void {
    // A chat stops reading at an error.
    this.#hasFailed ||= chunk.type === "error";
    if (this.#hasFailed) return;
    this.#isStale = true;
    const previous = this.#chunks.at(-1);
    const joined = previous && joinDeltas(previous, chunk);
    if (joined) this.#chunks[this.#chunks.length - 1] = joined;
    else this.#chunks.push(chunk);
    if (chunk.type === "text-start" || chunk.type === "reasoning-start") this.#streamingPartCount++;
    if (chunk.type === "text-end" || chunk.type === "reasoning-end") this.#streamingPartCount--;
    const completesPart = ["text-end", "reasoning-end", "tool-output-available"].includes(chunk.type);
    if (completesPart && this.#streamingPartCount === 0) this.#checkpointLength = this.#chunks.length;
  }

  /** The message after every pushed chunk, with an unspecified `id`. Undefined until a chat would show it. */
  read(): Promise<UIMessage | undefined> {
    if (!this.#isStale) return this.#message;
    const completedChunks = this.#chunks.splice(0, this.#checkpointLength);
    const remainingChunks = [...this.#chunks];
    this.#checkpointLength = 0;
    this.#isStale = false;
    return (this.#message = this.#message.then(async (previous) => {
      const completed = await reduceChunks(this.#checkpoint, completedChunks);
      this.#checkpoint = completed ?? this.#checkpoint;
      return (await reduceChunks(this.#checkpoint, remainingChunks)) ?? completed ?? previous;
    }));
  }
}

function joinDeltas(first: UIMessageChunk, second: UIMessageChunk): UIMessageChunk | undefined {
  if (first.type === "tool-input-delta" && second.type === first.type && second.toolCallId === first.toolCallId) {
    return { ...second, inputTextDelta: first.inputTextDelta + second.inputTextDelta };
  }
  if (first.type !== "text-delta" && first.type !== "reasoning-delta") return undefined;
  if (second.type !== first.type || second.id !== first.id) return undefined;
  return { ...first, ...second, delta: first.delta + second.delta };
}

/** Returns undefined if no chunk updates the message. An invalid chunk ends the message, as it does in a chat. */
async function reduceChunks(message: UIMessage, chunks: UIMessageChunk[]): Promise<UIMessage | undefined> {
  if (chunks.length === 0) return undefined;
  const stream = new ReadableStream<UIMessageChunk>({
    start(controller) {
      for (const chunk of chunks) {
        // Unlike a chat, this reducer would discard the message's parts at a different `messageId`.
        if (chunk.type === "start" && chunk.messageId != null) controller.enqueue({ ...chunk, messageId: message.id });
        // The reducer inserts a data chunk itself into the message, and mutates it later.
        else controller.enqueue({ ...chunk });
      }
      controller.close();
    },
  });
  let result: UIMessage | undefined;
  for await (result of readUIMessageStream({ message: structuredClone(message), stream }));
  return result;
}
