// A model that needs no API key.
import { simulateReadableStream } from "ai";
import { MockLanguageModelV4 } from "ai/test";

const STORY_WORD_COUNT = 100;
const usage = { inputTokens: {}, outputTokens: {} };

function createTextChunks(text) {
  return [
    { type: "text-start", id: "text" },
    ...text.split(/(?<= )/).map((delta) => ({ type: "text-delta", id: "text", delta })),
    { type: "text-end", id: "text" },
    { type: "finish", finishReason: { unified: "stop" }, usage },
  ];
}

function createChunks(prompt) {
  const { role, content } = prompt.at(-1);
  if (role === "tool") return createTextChunks(content[0].output.value ?? "I have not refunded it.");
  const text = content.map((part) => part.text ?? "").join("");
  const file = content.find(({ type }) => type === "file");
  if (file) return createTextChunks(`I received a file of type ${file.mediaType}.`);
  if (/story/i.test(text)) {
    const words = Array.from({ length: STORY_WORD_COUNT }, (_, index) => `word${index + 1}`);
    return createTextChunks(`${words.join(" ")} The end.`);
  }
  if (!/refund/i.test(text)) return createTextChunks(`Message ${prompt.length} says: ${text}`);
  return [
    { type: "tool-call", toolCallId: crypto.randomUUID(), toolName: "refund", input: '{"orderId":"A-17"}' },
    { type: "finish", finishReason: { unified: "tool-calls" }, usage },
  ];
}

export const scriptedModel = new MockLanguageModelV4({
  doStream: ({ prompt }) => ({ stream: simulateReadableStream({ chunks: createChunks(prompt), chunkDelayInMs: 60 }) }),
});
