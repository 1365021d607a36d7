import { EventSourceParserStream } from "eventsource-parser/stream";
import { HaipError } from "../errors.js";
import type { MessageWriter } from "../session/message-writer.js";
import { type Payload, asObject, asString } from "../wire/frame.js";
import { newId } from "../wire/id.js";
import type { UnsequencedFrame } from "../wire/writer.js";
import type { Conversation } from "./conversation.js";
import { EventEncoder } from "./event-encoder.js";

/** The part of an error event's text that `RUN_ERROR` has, in UTF-16 code units. */
const MAX_ERROR_TEXT_LENGTH = 1024;

/** Text, a chunk of the AI SDK's UI message stream, or an AG-UI event. */
export type ReplyPart = string | { type: string };

/** A `Response` has those chunks or events as SSE. */
export type ReplyOutput =
  string | Iterable<ReplyPart> | AsyncIterable<ReplyPart> | ReadableStream<ReplyPart> | Response;

/** Sends the output of one `reply` call. */
export class ReplyWriter {
  #text: MessageWriter | undefined;
  #encoder: EventEncoder | undefined;
  #lastSend: Promise<void> | undefined;
  #rejection: Error | undefined;

  constructor(
    private readonly conversation: Conversation,
    private readonly runId: string,
    private readonly signal: AbortSignal,
  ) {}

  /** Returns the failure that `output` reports to the page, if any. Throws if `output` does, or a frame is rejected. */
  async writeOutput(output: ReplyOutput): Promise<HaipError | undefined> {
    if (output instanceof Response && !output.ok) return this.#writeErrorResponse(output);
    for await (const part of toParts(output, this.signal)) {
      if (this.signal.aborted) return undefined;
      if (typeof part === "string") await this.#writeText(part);
      else await this.#writeEvent(part);
      const errorText = this.#encoder?.errorText;
      if (errorText !== undefined) return new HaipError("AGENT_FAILED", errorText.slice(0, MAX_ERROR_TEXT_LENGTH));
    }
    if (this.signal.aborted) return undefined;
    await this.#sendFrames(this.#encoder?.finish() ?? []);
    // Awaited, so that a run whose output was rejected does not finish with status `OK`.
    await (this.#text?.end() ?? this.#lastSend);
    if (this.#rejection) throw this.#rejection;
    return undefined;
  }

  /** A route writes a 4xx body for its page. Any other body may contain internals. */
  async #writeErrorResponse(response: Response): Promise<HaipError> {
    const { status } = response;
    const body = await response.text();
    if (status < 400 || status >= 500) throw new Error(`reply returned HTTP status ${status}: ${body}`);
    await this.#sendFrames(new EventEncoder(this.runId, "ai-sdk", newId).encodeErrorResponse(status, body));
    return new HaipError("AGENT_FAILED", `the agent rejected the request with HTTP status ${status}`);
  }

  async #writeText(text: string): Promise<void> {
    if (text) await this.#trackSend((this.#text ??= this.conversation.startMessage({ runId: this.runId })).write(text));
  }

  async #writeEvent(part: unknown): Promise<void> {
    const type = asString(asObject(part)?.type);
    if (type === undefined) throw new TypeError("each part of a reply must be a string, or an object with a `type`");
    // Only AG-UI's event types are in upper case.
    this.#encoder ??= new EventEncoder(this.runId, /^[A-Z]/.test(type) ? "ag-ui" : "ai-sdk", newId);
    await this.#sendFrames(this.#encoder.encodeEvent(part as Payload));
  }

  async #sendFrames(frames: UnsequencedFrame[]): Promise<void> {
    for (const frame of frames) await this.#trackSend(this.conversation.sendFrame(frame as DataFrame));
  }

  async #trackSend(stored: Promise<void>): Promise<void> {
    this.#lastSend = stored.catch((error: unknown) => void (this.#rejection ??= error as Error));
    await this.conversation.room();
    if (this.#rejection) throw this.#rejection;
  }
}

type DataFrame = Parameters<Conversation["sendFrame"]>[0];

/** `signal` cancels a stream immediately, even one that is waiting for its next part. */
function toParts(output: ReplyOutput, signal: AbortSignal): Iterable<unknown> | AsyncIterable<unknown> {
  if (typeof output === "string") return [output];
  if (output instanceof Response) return readServerSentEvents(output, signal);
  return output instanceof ReadableStream ? output.pipeThrough(new TransformStream(), { signal }) : output;
}

async function* readServerSentEvents({ body, headers }: Response, signal: AbortSignal): AsyncGenerator {
  const contentType = headers.get("content-type");
  if (!body || !contentType?.toLowerCase().startsWith("text/event-stream")) {
    await body?.cancel();
    throw new TypeError(`reply returned a Response with content-type ${contentType}; expected text/event-stream`);
  }
  const events = body.pipeThrough(new TextDecoderStream(), { signal }).pipeThrough(new EventSourceParserStream());
  for await (const { data } of events) {
    if (data === "[DONE]") return;
    if (data) yield JSON.parse(data);
  }
}
