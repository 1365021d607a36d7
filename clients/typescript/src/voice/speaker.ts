import type { Client } from "../client/client.js";
import { HaipError } from "../errors.js";
import type { ConversationEvent, EventOf } from "../session/events.js";
import { StreamDecoder } from "./stream-decoder.js";
import { type ScheduledChunk, Timeline, getPlayedSeconds } from "./timeline.js";

const MAX_INTERRUPTED_KEYS = 64;

export interface SpeakerOptions {
  /** The jitter buffer: how late a chunk may be without a gap. Default 80. */
  bufferMs?: number;
  /** Set it to the agent's rate, so that chunks are not resampled one by one: 48,000 for Opus. Default 24,000. */
  sampleRate?: number;
  /** The destination node, such as an analyser. Default: the output device, through a new `AudioContext`. */
  output?: AudioNode;
  /** Called for a chunk that cannot be played. Default: `reportError`. */
  onError?: (error: HaipError) => void;
}

/** One run's audio, or one message's if it has no run. */
interface Utterance {
  key: string;
  runId: string | undefined;
  runEnded: boolean;
  finishedSeconds: number;
}

/** Plays the agent's audio without gaps: PCM, Opus packets, or chunks that are each a complete audio file. */
export class Speaker {
  readonly #output: AudioNode;
  readonly #context: AudioContext;
  readonly #timeline: Timeline;
  readonly #removeListener: () => void;
  readonly #scheduled = new Map<AudioBufferSourceNode, ScheduledChunk & { utterance: Utterance }>();
  /** The keys of interrupted utterances, whose chunks may still be in flight. */
  #interruptedKeys: string[] = [];
  #latestUtterance: Utterance | undefined;
  #stream: { utterance: Utterance; mime: string; decoder: StreamDecoder } | undefined;
  #decodeQueue = Promise.resolve();
  /** The utterance of each chunk in `#decodeQueue`, oldest first. */
  readonly #queuedUtterances: Utterance[] = [];
  #isClosed = false;

  constructor(
    private readonly client: Client,
    private readonly options: SpeakerOptions = {},
  ) {
    this.#output = options.output ?? new AudioContext({ sampleRate: options.sampleRate ?? 24_000 }).destination;
    this.#context = this.#output.context as AudioContext;
    this.#timeline = new Timeline((options.bufferMs ?? 80) / 1000);
    this.#removeListener = client.on("event", (event) => this.#handleEvent(event));
  }

  get playing(): boolean {
    return this.#scheduled.size > 0;
  }

  /** Browsers block audio until a user gesture. Call this from a click or a key press. */
  unlock(): Promise<void> {
    return this.#context.resume();
  }

  /** Stops playback immediately, and cancels the runs that were playing, reporting the played duration of each. */
  interrupt(): void {
    const activeUtterances = new Set([...this.#scheduled.values()].map(({ utterance }) => utterance));
    for (const utterance of this.#queuedUtterances) {
      if (!this.#interruptedKeys.includes(utterance.key)) activeUtterances.add(utterance);
    }
    // During an underrun nothing is scheduled, but the run is still producing audio.
    if (this.#latestUtterance?.runId && !this.#latestUtterance.runEnded) activeUtterances.add(this.#latestUtterance);
    for (const utterance of activeUtterances) {
      const playedMs = this.#getUtterancePlayedSeconds(utterance) * 1000;
      this.#stopUtterance(utterance.key);
      if (utterance.runId) void this.client.cancel(utterance.runId, { playedMs });
    }
  }

  close(): void {
    this.#isClosed = true;
    this.#removeListener();
    void this.#decodeQueue.then(() => this.#stream?.decoder.close());
    for (const { utterance } of [...this.#scheduled.values()]) this.#stopUtterance(utterance.key);
    if (!this.options.output) void this.#context.close();
  }

  #handleEvent(event: ConversationEvent): void {
    if (event.history) return;
    if (event.type === "audio") this.#enqueueChunk(event);
    if (!event.runId) return;
    if (event.type === "run-end" && this.#latestUtterance?.runId === event.runId) this.#latestUtterance.runEnded = true;
    const cancelled = event.type === "run-cancel" || (event.type === "run-end" && event.status === "CANCELLED");
    if (cancelled) this.#stopUtterance(event.runId);
  }

  #enqueueChunk(event: EventOf<"audio">): void {
    const { runId } = event;
    const key = runId ?? event.messageId;
    if (this.#interruptedKeys.includes(key)) return;
    if (this.#latestUtterance?.key !== key) {
      this.#latestUtterance = { key, runId, runEnded: false, finishedSeconds: 0 };
    }
    const utterance = this.#latestUtterance;
    this.#queuedUtterances.push(utterance);
    // Chained, because the browser may finish decoding two files in either order.
    this.#decodeQueue = this.#decodeQueue
      .then(() => this.#decodeChunk(event, utterance))
      .then((buffer) => {
        if (buffer && !this.#isClosed && !this.#interruptedKeys.includes(key)) this.#playBuffer(buffer, utterance);
      })
      .catch((cause: unknown) => {
        const onError = this.options.onError ?? reportError;
        onError(new HaipError("UNPLAYABLE", `cannot decode an audio chunk with MIME type ${event.mime}`, { cause }));
      })
      .finally(() => this.#queuedUtterances.shift());
  }

  async #decodeChunk(event: EventOf<"audio">, utterance: Utterance): Promise<AudioBuffer | undefined> {
    if (this.#isClosed || this.#interruptedKeys.includes(utterance.key)) return undefined;
    if (this.#stream?.utterance !== utterance || this.#stream.mime !== event.mime) {
      this.#stream?.decoder.close();
      this.#stream = { utterance, mime: event.mime, decoder: new StreamDecoder(this.#context) };
    }
    return this.#stream.decoder.decode(event);
  }

  #playBuffer(buffer: AudioBuffer, utterance: Utterance): void {
    const { currentTime, sampleRate } = this.#context;
    const seconds = buffer.duration;
    const start = this.#timeline.schedule(seconds, currentTime, sampleRate);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.onended = () => {
      if (this.#scheduled.delete(source)) utterance.finishedSeconds += seconds;
    };
    source.connect(this.#output);
    source.start(start);
    this.#scheduled.set(source, { start, seconds, utterance });
  }

  #getUtterancePlayedSeconds(utterance: Utterance): number {
    const chunks = [...this.#scheduled.values()].filter((chunk) => chunk.utterance === utterance);
    return chunks.reduce(
      (sum, chunk) => sum + getPlayedSeconds(chunk, this.#context.currentTime),
      utterance.finishedSeconds,
    );
  }

  #stopUtterance(key: string): void {
    if (!this.#interruptedKeys.includes(key))
      this.#interruptedKeys = [...this.#interruptedKeys, key].slice(-MAX_INTERRUPTED_KEYS);
    if (this.#latestUtterance?.key === key) this.#latestUtterance = undefined;
    this.#timeline.endsAt = 0;
    for (const [source, { start, seconds, utterance }] of this.#scheduled) {
      if (utterance.key === key) {
        source.stop();
        this.#scheduled.delete(source);
      } else this.#timeline.endsAt = start + seconds;
    }
  }
}
