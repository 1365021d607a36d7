import { HaipError } from "../errors.js";
import { getMessageId } from "../link/outgoing.js";
import { createDeferred, ignoreError } from "../promises.js";
import { endsWithHighSurrogate } from "../wire/bytes.js";
import type { Channel } from "../wire/frame.js";
import { newId } from "../wire/id.js";
import type { UnsequencedFrame } from "../wire/writer.js";
import type { Outbox } from "./outbox.js";

/** In UTF-16 code units. Even fully escaped, a part stays under 100 KiB. */
const MAX_PART_LENGTH = 16_384;

export interface MessageOptions {
  messageId?: string | undefined;
  runId?: string | undefined;
  threadId?: string | undefined;
  author?: string | undefined;
  channel?: Channel | undefined;
}

/** A streamed text message. Each promise resolves when the gateway has stored that part. */
export interface MessageWriter {
  readonly id: string;
  write(text: string): Promise<void>;
  /** Rejects if any part of the message was rejected. */
  end(text?: string): Promise<void>;
}

export class OutgoingMessage implements MessageWriter {
  id: string;
  text = "";
  #started = false;
  #ended = false;
  #failure: HaipError | undefined;

  /** The message is in `unfinished` from its first frame until its end is stored or it fails. */
  constructor(
    private readonly outbox: Outbox,
    private readonly unfinished: Set<OutgoingMessage>,
    private readonly options: MessageOptions & { channel: Channel; kind?: "request" | undefined },
  ) {
    this.id = options.messageId ?? newId();
  }

  write(text: string): Promise<void> {
    return this.#enqueue(text, false);
  }

  end(text = ""): Promise<void> {
    return this.#enqueue(text, true);
  }

  /** Enqueues or rejects `precedingFrames` and the complete texts of new messages atomically. */
  static enqueueAll(
    outbox: Outbox,
    precedingFrames: UnsequencedFrame[],
    texts: [OutgoingMessage, string][],
  ): Promise<void> {
    const frames = texts.flatMap(([message, text]) => message.#appendText(text, true));
    const stored = outbox.enqueue([...precedingFrames, ...frames], (error) => {
      for (const [message] of texts) message.#recordFailure(error);
    });
    const completion = Promise.all(texts.map(([message]) => message.#trackUntilStored(stored))).then(ignoreError);
    completion.catch(ignoreError);
    return completion;
  }

  #enqueue(text: string, end: boolean): Promise<void> {
    // A message that lost a part must never end, or it would appear complete.
    if (this.#failure || this.#ended) {
      const rejection = createDeferred();
      rejection.reject(this.#failure ?? new HaipError("CLOSED", `message ${this.id} has already ended`));
      return rejection.promise;
    }
    const unsequencedFrames = this.#appendText(text, end);
    if (unsequencedFrames.length === 0) return Promise.resolve();
    const stored = this.outbox.enqueue(unsequencedFrames, this.#recordFailure);
    if (end) return this.#trackUntilStored(stored);
    this.#trackUnlessFailed();
    return stored;
  }

  #appendText(text: string, end: boolean): UnsequencedFrame[] {
    const unsequencedFrames = this.#buildFrames(text, !this.#started, end);
    this.#started = true;
    this.#ended = end;
    this.text += text;
    return unsequencedFrames;
  }

  #trackUntilStored(stored: Promise<void>): Promise<void> {
    this.#trackUnlessFailed();
    const completion = stored.then(() => {
      this.unfinished.delete(this);
      if (this.#failure) throw this.#failure;
    });
    completion.catch(ignoreError);
    return completion;
  }

  /** Call after a session is lost. Another session cannot continue a message, so a partially sent one is restarted. */
  recover(isFullyStored: boolean): void {
    const pending = [...this.outbox.pending].filter((frame) => getMessageId(frame) === this.id);
    const [first] = pending;
    if (isFullyStored) for (const frame of pending) frame.settle();
    else if (first ? first.type !== "MESSAGE_START" || first.isSequenced : !this.#ended) {
      this.id = newId();
      this.outbox.replace(pending, this.#buildFrames(this.text, true, this.#ended), this.#recordFailure);
    }
  }

  readonly #recordFailure = (error: HaipError): void => {
    this.#failure ??= error;
    this.unfinished.delete(this);
  };

  #trackUnlessFailed(): void {
    if (!this.#failure) this.unfinished.add(this);
  }

  #buildFrames(text: string, start: boolean, end: boolean): UnsequencedFrame[] {
    const { channel, runId, threadId, author, kind } = this.options;
    const unsequencedFrame = (type: UnsequencedFrame["type"], extraFields?: object): UnsequencedFrame => {
      return { channel, type, payload: { message_id: this.id, ...extraFields }, runId, threadId };
    };
    return [
      ...(start ? [unsequencedFrame("MESSAGE_START", { author, kind })] : []),
      ...splitText(text).map((part) => unsequencedFrame("MESSAGE_PART", { text: part })),
      ...(end ? [unsequencedFrame("MESSAGE_END")] : []),
    ];
  }
}

/** Splits `text` between code points, into parts of at most `maxLength` UTF-16 code units. */
export function splitText(text: string, maxLength = MAX_PART_LENGTH): string[] {
  const parts: string[] = [];
  for (let start = 0; start < text.length;) {
    let part = text.slice(start, start + maxLength);
    if (part.length === maxLength && endsWithHighSurrogate(part)) part = part.slice(0, -1);
    parts.push(part);
    start += part.length;
  }
  return parts;
}
