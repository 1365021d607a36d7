import type { Client } from "../client/client.js";
import { type SampleSink, startCapture } from "./capture.js";
import type { MicrophoneOptions } from "./microphone.js";
import { SpeechDetector } from "./speech-detector.js";
import { UtteranceSender, checkCodec } from "./utterance-sender.js";

/** The audio before the detection of speech that is sent too, so that the first syllable is complete. */
const PRE_ROLL_MS = 300;

export interface CallOptions extends MicrophoneOptions {
  /** The silence that ends an utterance. It is sent as part of the utterance. Default 700. */
  silenceMs?: number;
  /** Called before an utterance's first chunk. For barge-in, call `Speaker.interrupt` here. */
  onSpeechStart?: (messageId: string) => void;
  /** Called after an utterance's last chunk. */
  onSpeechEnd?: (messageId: string) => void;
}

export interface Call {
  /** Releases the microphone, and ends any utterance in progress. */
  stop(): Promise<void>;
}

/** Keeps the microphone open, and sends each period of speech as an utterance. Call it from a click or a key press. */
export async function startCall(client: Client, options: CallOptions = {}): Promise<Call> {
  await checkCodec(options);
  return { stop: await startCapture(options, (sampleRate) => new SpeechSegmenter(client, sampleRate, options)) };
}

class SpeechSegmenter implements SampleSink {
  readonly #detector: SpeechDetector;
  readonly #preRoll: Float32Array<ArrayBuffer>[] = [];
  #utterance: UtteranceSender | undefined;
  #lastEnd = Promise.resolve();

  constructor(
    private readonly client: Client,
    private readonly sampleRate: number,
    private readonly options: CallOptions,
  ) {
    this.#detector = new SpeechDetector(options.silenceMs ?? 700);
  }

  write(samples: Float32Array<ArrayBuffer>): void {
    const durationMs = (samples.length * 1000) / this.sampleRate;
    const isSpeaking = this.#detector.processChunk(samples, durationMs);
    if (isSpeaking) this.#utterance ??= this.#startUtterance();
    if (this.#utterance) {
      this.#utterance.write(samples);
      if (!isSpeaking) void this.end();
      return;
    }
    this.#preRoll.push(samples);
    if ((this.#preRoll.length - 1) * durationMs >= PRE_ROLL_MS) this.#preRoll.shift();
  }

  end(): Promise<void> {
    const utterance = this.#utterance;
    this.#utterance = undefined;
    if (utterance) this.#lastEnd = utterance.end().then(() => this.options.onSpeechEnd?.(utterance.messageId));
    return this.#lastEnd;
  }

  #startUtterance(): UtteranceSender {
    const utterance = new UtteranceSender(this.client, this.sampleRate, this.options);
    this.options.onSpeechStart?.(utterance.messageId);
    for (const samples of this.#preRoll.splice(0)) utterance.write(samples);
    return utterance;
  }
}
